"""Supervised fine-tuning of a language model: a `Job` in, a `Result` out. Start at `run.py`."""
