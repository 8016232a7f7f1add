"""Train a LoRA adapter with TRL. By default it learns to say what Python's functions do.

gaudi-ext run examples/lora_sft.py --use_habana --torch_compile

TRL trains in bf16 by default.
"""

from optimum_gaudi_ext.trl import GaudiSFTConfig, GaudiSFTTrainer  # isort: skip

import records
from peft import LoraConfig
from transformers import HfArgumentParser

from optimum_gaudi_ext.utils import set_seed

parser = HfArgumentParser(GaudiSFTConfig, description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument(
    "--data", help="JSON Lines with `messages`, `text`, or `prompt` and `completion`"
)
parser.add_argument("--lora_rank", type=int, default=8)
parser.set_defaults(
    output_dir="outputs/lora-sft",
    num_train_epochs=1,
    learning_rate=3e-4,
    max_length=256,
    shape_buckets=4,
)
args, options = parser.parse_args_into_dataclasses()
set_seed(args.seed)

data = records.load(
    options.data,
    (
        {
            "prompt": [{"role": "user", "content": f"What does {name}() do in {package}?"}],
            "completion": [{"role": "assistant", "content": summary}],
        }
        for package, name, summary, _ in records.docstrings()
    ),
)
trainer = GaudiSFTTrainer(
    options.model,
    args=args,
    train_dataset=data["train"],
    eval_dataset=data["test"],
    peft_config=LoraConfig(r=options.lora_rank, target_modules="all-linear", task_type="CAUSAL_LM"),
)
trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
trainer.save_model()
trainer.save_metrics("eval", trainer.evaluate())
