"""Applies a plan. The only importer of the SDK, and the only writer of `os.environ`."""
