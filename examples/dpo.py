"""Tune a LoRA adapter on preferences. By default it learns to prefer a function's own summary.

gaudi-ext run examples/dpo.py --use_habana --torch_compile
"""

from optimum_gaudi_ext.trl import GaudiDPOConfig, GaudiDPOTrainer  # isort: skip

import records
from peft import LoraConfig
from transformers import HfArgumentParser

from optimum_gaudi_ext.utils import set_seed

parser = HfArgumentParser(GaudiDPOConfig, description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--data", help="JSON Lines with `prompt`, `chosen` and `rejected`")
parser.set_defaults(
    output_dir="outputs/dpo",
    num_train_epochs=1,
    learning_rate=5e-5,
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
            "chosen": [{"role": "assistant", "content": summary}],
            "rejected": [{"role": "assistant", "content": "Read its documentation."}],
        }
        for package, name, summary, _ in records.docstrings()
    ),
)
trainer = GaudiDPOTrainer(
    options.model,
    args=args,
    train_dataset=data["train"],
    eval_dataset=data["test"],
    peft_config=LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"),
)
trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
trainer.save_model()
trainer.save_metrics("eval", trainer.evaluate())
