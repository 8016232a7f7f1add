"""The output folder of a job: its run file, its stored rows, the result and its upload."""
