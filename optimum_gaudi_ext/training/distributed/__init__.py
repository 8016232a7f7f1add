"""Makes several ranks give the results of one process."""
