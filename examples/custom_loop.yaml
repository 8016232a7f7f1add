# Each of these is also a flag of custom_loop.py, and the flag wins.
model: distilbert/distilgpt2
max_length: 64
batch_size: 4
gradient_accumulation_steps: 2
learning_rate: 5.0e-5
weight_decay: 0.01
max_grad_norm: 1.0
max_steps: 40
warmup_steps: 4
shape_buckets: 4
logging_steps: 5
eval_steps: 10
seed: 0
