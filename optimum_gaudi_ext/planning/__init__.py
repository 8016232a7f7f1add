"""Flags, a Gaudi config and facts about the host become a plan. No torch, no SDK."""
