"""The model of a job: loading it, adapting it with LoRA, merging and saving it."""
