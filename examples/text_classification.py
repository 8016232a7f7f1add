"""Fine-tune a text classifier. By default it learns which package a docstring is from.

gaudi-ext run examples/text_classification.py --use_habana --torch_compile --bf16
"""

from optimum_gaudi_ext import GaudiTrainer, GaudiTrainingArguments  # isort: skip

import records
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer, HfArgumentParser

from optimum_gaudi_ext.utils import set_seed

parser = HfArgumentParser(GaudiTrainingArguments, description=__doc__)
parser.add_argument("--model", default="distilbert/distilbert-base-uncased")
parser.add_argument("--data", help="JSON Lines with `text` and `label`")
parser.add_argument("--max_length", type=int, default=128)
parser.set_defaults(
    output_dir="outputs/text-classification", num_train_epochs=1, logging_steps=20, shape_buckets=4
)
args, options = parser.parse_args_into_dataclasses()
set_seed(args.seed)

data = records.load(
    options.data,
    ({"text": f"{head} {rest}", "label": name} for name, _, head, rest in records.docstrings()),
)
labels = sorted({label for split in data.values() for label in split["label"]})
tokenizer = AutoTokenizer.from_pretrained(options.model)
model = AutoModelForSequenceClassification.from_pretrained(
    options.model,
    dtype=torch.float32,
    id2label=dict(enumerate(map(str, labels))),
    label2id={str(label): number for number, label in enumerate(labels)},
)


def encode(record):
    tokens = tokenizer(record["text"], truncation=True, max_length=options.max_length)
    return {**tokens, "labels": labels.index(record["label"])}


def accuracy(results):
    return {"accuracy": (results.predictions.argmax(-1) == results.label_ids).mean()}


data = data.map(encode, remove_columns=data["train"].column_names)
trainer = GaudiTrainer(
    model=model,
    args=args,
    train_dataset=data["train"],
    eval_dataset=data["test"],
    processing_class=tokenizer,
    compute_metrics=accuracy,
)
trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
trainer.save_model()
trainer.save_metrics("eval", trainer.evaluate())
