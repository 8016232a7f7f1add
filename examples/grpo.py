"""Tune a LoRA adapter on a reward with GRPO. By default it learns to answer with numbers.

gaudi-ext run examples/grpo.py --use_habana --use_lazy_mode
"""

from optimum_gaudi_ext.trl import GaudiGRPOConfig, GaudiGRPOTrainer  # isort: skip

import records
from peft import LoraConfig
from transformers import HfArgumentParser

from optimum_gaudi_ext.utils import set_seed

parser = HfArgumentParser(GaudiGRPOConfig, description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--data", help="JSON Lines with `prompt`, a list of messages")
parser.set_defaults(
    output_dir="outputs/grpo",
    max_steps=40,
    learning_rate=1e-3,
    max_completion_length=16,
    shape_buckets=1,
)
args, options = parser.parse_args_into_dataclasses()
set_seed(args.seed)


def digits(completions, **_):
    """The reward: the share of each reply's characters that are digits."""
    replies = (completion[0]["content"] for completion in completions)
    return [sum(map(str.isdigit, reply)) / max(len(reply), 1) for reply in replies]


data = records.load(
    options.data,
    (
        {"prompt": [{"role": "user", "content": f"What is {one} plus {other}?"}]}
        for one in range(10, 20)
        for other in range(10, 20)
    ),
)
trainer = GaudiGRPOTrainer(
    options.model,
    reward_funcs=digits,
    args=args,
    train_dataset=data["train"],
    eval_dataset=data["test"],
    peft_config=LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"),
)
trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
trainer.save_model()
trainer.save_metrics("eval", trainer.evaluate())
