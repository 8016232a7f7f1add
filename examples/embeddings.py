"""Train an embedding model. By default it learns to match a function's summary to its details.

gaudi-ext run examples/embeddings.py --use_habana --use_lazy_mode --bf16
"""

from optimum_gaudi_ext import sentence_transformers as gaudi  # isort: skip

import records
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.evaluation import TranslationEvaluator
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from transformers import HfArgumentParser

from optimum_gaudi_ext.utils import set_seed

parser = HfArgumentParser(gaudi.SentenceTransformerGaudiTrainingArguments, description=__doc__)
parser.add_argument("--model", default="distilbert/distilbert-base-uncased")
parser.add_argument("--data", help="JSON Lines with `anchor` and `positive`")
parser.add_argument("--max_length", type=int, default=128)
parser.set_defaults(output_dir="outputs/embeddings", num_train_epochs=1, shape_buckets=2)
args, options = parser.parse_args_into_dataclasses()
set_seed(args.seed)

data = records.load(
    options.data,
    ({"anchor": summary, "positive": text} for _, _, summary, text in records.docstrings() if text),
)
model = SentenceTransformer(options.model)
model.max_seq_length = options.max_length
trainer = gaudi.SentenceTransformerGaudiTrainer(
    model,
    args,
    train_dataset=data["train"],
    eval_dataset=data["test"],
    loss=MultipleNegativesRankingLoss(model),
    evaluator=TranslationEvaluator(data["test"]["anchor"][:], data["test"]["positive"][:]),
)
trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
trainer.save_model()
trainer.save_metrics("eval", trainer.evaluate())
