"""Saves that count only once whole, and what it takes to go on from one exactly."""
