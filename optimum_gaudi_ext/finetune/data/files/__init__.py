"""From a file's bytes to its records, each as a dict of its columns."""
