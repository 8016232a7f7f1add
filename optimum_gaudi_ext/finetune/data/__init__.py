"""A job's data: names -> files -> records -> tokens -> rows, all as streams."""
