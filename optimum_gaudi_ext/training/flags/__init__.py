"""From flags to a plan, for the arguments, the trainers and the accelerator."""
