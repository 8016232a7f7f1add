"""Supervised fine-tuning of a language model: a `Job` in, a `Result` out. Start at `run.py`."""

FLAGS_FILE_SUFFIXES = (".yaml", ".yml", ".json")  # Of a job that is written as a file.
