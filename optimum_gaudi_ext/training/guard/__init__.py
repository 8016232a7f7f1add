"""Stops a run on NaN or SIGTERM."""
