"""The data of `gaudi-ext train`: names -> files -> records -> tokens -> rows, all as streams."""
