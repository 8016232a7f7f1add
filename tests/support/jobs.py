"""Jobs that several processes must compute as one process does, with the same global batch."""

import os
import pickle
from pathlib import Path

import torch
import transformers

from optimum_gaudi_ext import GaudiTrainer
from tests.support import tiny

GLOBAL_BATCH = 4
_IGNORE_THE_COUNT = ("classes", "decoder classes", "regression", "token labels", "encoder-decoder")
BERT = {"vocab_size": 300, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
BERT |= {"num_attention_heads": 2, "hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(tiny.records(13))


def task(name):
    """A model, a collator, and a function that gives a record its labels."""
    torch.manual_seed(0)
    right, left = tiny.padding_tokenizer(), tiny.padding_tokenizer("left")
    padding, language = (
        transformers.DataCollatorWithPadding,
        transformers.DataCollatorForLanguageModeling,
    )

    def bert(head, labels=3):
        config = transformers.BertConfig(**BERT, num_labels=labels)
        return getattr(transformers, f"BertFor{head}")(config)

    def decoder_classifier():
        config = tiny.model(pad_token_id=0, num_labels=3).config
        return transformers.GPT2ForSequenceClassification(config)

    def sliding():
        settings = {**tiny.model("llama").config.to_dict(), "model_type": "mistral"}
        return transformers.MistralForCausalLM(
            transformers.MistralConfig(**settings, sliding_window=5)
        )

    return {
        "causal": lambda: (tiny.model(), language(right, mlm=False), None),
        "left padding": lambda: (tiny.model(), language(left, mlm=False), None),
        "llama": lambda: (tiny.model("llama"), language(right, mlm=False), None),
        "llama, left padding": lambda: (tiny.model("llama"), language(left, mlm=False), None),
        "sliding window": lambda: (sliding(), language(right, mlm=False), None),
        "stream": lambda: (tiny.model("llama"), transformers.default_data_collator, None),
        "flattened": lambda: (tiny.model("llama"), transformers.DataCollatorWithFlattening(), None),
        "masked": lambda: (bert("MaskedLM"), language(right, mlm_probability=0.5), None),
        "seeded masking": lambda: (
            bert("MaskedLM"),
            language(right, mlm_probability=0.5, seed=7),
            None,
        ),
        "classes": lambda: (bert("SequenceClassification"), padding(right), lambda ids: ids[0] % 3),
        "decoder classes": lambda: (decoder_classifier(), padding(left), lambda ids: ids[0] % 3),
        "regression": lambda: (
            bert("SequenceClassification", 1),
            padding(right),
            lambda ids: ids[0] / 99,
        ),
        "token labels": lambda: (
            bert("TokenClassification"),
            transformers.DataCollatorForTokenClassification(right),
            lambda ids: [token % 3 for token in ids],
        ),
        "encoder-decoder": lambda: (
            model := tiny.model("t5", pad_token_id=0),
            transformers.DataCollatorForSeq2Seq(right, model),
            lambda ids: ids[: 1 + ids[0] % 9],
        ),
    }[name]()


def mean_score_of_the_labels(evaluation):
    scores, labels = evaluation.predictions, evaluation.label_ids
    scores = scores[0] if isinstance(scores, tuple) else scores
    return {"score": float(scores[labels != -100].mean()), "rows": len(labels)}


def model_and_options(name, train_records=13, held_out_records=7):
    """With a global batch of 4, one of two ranks gets no row of the last training batch."""
    model, collator, label = task(name)
    train, held_out = (
        [{**one, **({"labels": label(one["input_ids"])} if label else {})} for one in records]
        for records in (
            tiny.uneven_records(train_records),
            tiny.uneven_records(held_out_records, seed=3),
        )
    )
    if name == "stream":
        train, held_out = Stream(), tiny.records(held_out_records)
    metrics = None if name == "flattened" else mean_score_of_the_labels
    options = {"train_dataset": train, "eval_dataset": held_out, "data_collator": collator}
    return model, {**options, "compute_metrics": metrics}


def summed_loss(outputs, labels, num_items_in_batch):
    return (outputs.logits[:, 0] - labels).square().sum() / num_items_in_batch


def mean_loss(outputs, labels, num_items_in_batch):
    return torch.nn.functional.cross_entropy(outputs.logits, labels)


def summing_override(self, model, inputs, return_outputs=False, num_items_in_batch=None):
    outputs = model(**inputs, num_items_in_batch=num_items_in_batch)
    return (outputs.loss, outputs) if return_outputs else outputs.loss


def times_the_ranks(trainer, loss):
    return loss * int(os.environ.get("WORLD_SIZE", 1))


def override_with_a_helper(self, model, inputs, return_outputs=False, num_items_in_batch=None):
    loss, outputs = summing_override(self, model, inputs, True, num_items_in_batch)
    return (times_the_ranks(self, loss), outputs) if return_outputs else times_the_ranks(self, loss)


def stateful_override(self, model, inputs, return_outputs=False, num_items_in_batch=None):
    """An extra call would move its count on, and one without gradients would fail."""
    self.calls = getattr(self, "calls", 0) + 1
    loss, outputs = summing_override(self, model, inputs, True, num_items_in_batch)
    if model.training:
        penalty = torch.autograd.grad(outputs.logits.exp().mean(), outputs.logits)[0].sum()
        loss = times_the_ranks(self, loss) * self.calls + penalty
    return (loss, outputs) if return_outputs else loss


def mean_override(self, model, inputs, return_outputs=False, num_items_in_batch=None):
    return summing_override(self, model, inputs, return_outputs)


def trainer(name, make=tiny.trainer, change_model=None, loss=None, members=(), **flags):
    data_ranks = int(os.environ.get("WORLD_SIZE", 1)) // flags.get("context_parallel_size", 1)
    sizes = {
        f"per_device_{use}_batch_size": GLOBAL_BATCH // data_ranks for use in ("train", "eval")
    }
    flags = {"optim": "sgd", "learning_rate": 0.05, "max_grad_norm": 1e3, **sizes, **flags}
    if make is tiny.trainer:
        tiny.arguments(**flags)  # Before the model, as in a script: ZeRO-3 shards it as it is made.
    model, options = model_and_options(name)
    if loss in (summed_loss, mean_loss):
        options["compute_loss_func"] = loss
    elif loss:
        base = GaudiTrainer if make is tiny.trainer else transformers.Trainer
        flags["trainer_class"] = type("Own", (base,), {"compute_loss": loss, **dict(members)})
    return make(change_model(model) if change_model else model, options=options, **flags)


def results(made, **options):
    outcome = tiny.outcome(made, **options)
    metrics = made.evaluate()
    kept = ("eval_loss", "eval_score", "eval_rows")
    return {**outcome, "metrics": {key: float(metrics[key]) for key in kept if key in metrics}}


def store_one_process(name, **flags):
    """Run the oracle, the stock Trainer, and leave its results for the ranks."""
    if name in _IGNORE_THE_COUNT and not flags.get("loss"):  # Stock accumulates those wrongly.
        steps = flags.pop("gradient_accumulation_steps", 1)
        flags["per_device_train_batch_size"] = GLOBAL_BATCH * steps
    expected = results(trainer(name, tiny.stock_trainer, use_cpu=True, output_dir="one", **flags))
    Path("expected.pickle").write_bytes(pickle.dumps(expected))


def assert_like_one_process(found, tolerance=1e-5):
    expected = pickle.loads(Path("expected.pickle").read_bytes())
    tiny.assert_same(found, {key: expected[key] for key in found}, tolerance)
    torch.distributed.barrier()
