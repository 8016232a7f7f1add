"""Fine-tune an encoder-decoder to summarize. By default it learns to write docstrings' first lines.

gaudi-ext run examples/summarization.py --use_habana --torch_compile --bf16
"""

from optimum_gaudi_ext import GaudiSeq2SeqTrainer, GaudiSeq2SeqTrainingArguments  # isort: skip

from collections import Counter
from statistics import mean

import records
import torch
from transformers import (
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    HfArgumentParser,
)

parser = HfArgumentParser(GaudiSeq2SeqTrainingArguments, description=__doc__)
parser.add_argument("--model", default="google-t5/t5-small")
parser.add_argument("--data", help="JSON Lines with `text` and `summary`")
parser.add_argument("--prefix", default="summarize: ", help="put before each text")
parser.add_argument("--max_length", type=int, default=128)
parser.set_defaults(
    output_dir="outputs/summarization",
    num_train_epochs=1,
    learning_rate=3e-4,
    logging_steps=10,
    shape_buckets=2,
    predict_with_generate=True,
    generation_max_length=32,
    use_cache=True,  # The trainer writes this into the model's config.
)
args, options = parser.parse_args_into_dataclasses()

data = records.load(
    options.data,
    ({"text": rest, "summary": head} for *_, head, rest in records.docstrings() if rest),
)
tokenizer = AutoTokenizer.from_pretrained(options.model)
model = AutoModelForSeq2SeqLM.from_pretrained(options.model, dtype=torch.float32)


def encode(record):
    text, summary = options.prefix + record["text"], record["summary"]
    return tokenizer(text, text_target=summary, truncation=True, max_length=options.max_length)


def words(tokens):
    return Counter(tokenizer.decode(tokens[tokens >= 0], skip_special_tokens=True).lower().split())


def word_overlap(results):
    """The F1 score of shared words: ROUGE-1, without its stemming and its tokenizer."""
    pairs = zip(map(words, results.predictions), map(words, results.label_ids), strict=True)
    return {"word_f1": mean(2 * (a & b).total() / max((a + b).total(), 1) for a, b in pairs)}


data = data.map(encode, remove_columns=data["train"].column_names)
trainer = GaudiSeq2SeqTrainer(
    model=model,
    args=args,
    train_dataset=data["train"],
    eval_dataset=data["test"],
    processing_class=tokenizer,
    data_collator=DataCollatorForSeq2Seq(tokenizer),
    compute_metrics=word_overlap if args.predict_with_generate else None,
)
trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
trainer.save_model()
trainer.save_metrics("eval", trainer.evaluate())
