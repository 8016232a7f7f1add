"""Batches of a few static shapes."""
