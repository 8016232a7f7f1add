"""Shape buckets. The oracle is the same run without them."""

import itertools

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from optimum_gaudi_ext import GaudiError, GaudiWarning
from optimum_gaudi_ext.simulator import read_counts
from optimum_gaudi_ext.training.batches import sampling
from optimum_gaudi_ext.training.batches.lengths import choose_lengths
from tests.support import jobs, tiny


@settings(derandomize=True, max_examples=80, deadline=None)
@given(st.lists(st.integers(1, 12), min_size=1, max_size=20), st.integers(1, 4))
def test_the_chosen_lengths_pad_as_little_as_any(lengths, limit):
    def tokens(buckets):
        return sum(min(bucket for bucket in buckets if bucket >= length) for length in lengths)

    others = itertools.combinations_with_replacement(sorted(set(lengths)), limit - 1)
    chosen = choose_lengths(lengths, limit)
    assert len(chosen) <= limit
    assert tokens(chosen) == min(tokens([*other, max(lengths)]) for other in others)


def run(name, **flags):
    model, options = jobs.model_and_options(name, train_records=22, held_out_records=10)
    trainer = tiny.trainer(
        model, options=options, max_steps=6, **{**tiny.SGD, "learning_rate": 0.05}, **flags
    )
    shapes = []

    def note_shape(module, _, inputs):
        if module.training:
            shapes.append(inputs["input_ids"].shape)

    model.register_forward_pre_hook(note_shape, with_kwargs=True)
    outcome, training_shapes = tiny.outcome(trainer), set(shapes)
    metrics = trainer.evaluate()
    assert trainer.data_collator is options["data_collator"]
    outcome["metrics"] = [metrics[f"eval_{key}"] for key in ("loss", "score", "rows")]
    return outcome, training_shapes


TASKS = [
    "causal",
    "left padding",
    "masked",
    "classes",
    "decoder classes",
    "token labels",
    "encoder-decoder",
]


@pytest.mark.parametrize("name", [*TASKS, "seeded masking", "regression"])
def test_results_equal_the_unbucketed_runs(name):
    (expected, many), (found, few) = run(name), run(name, shape_buckets=2)
    tiny.assert_same(found, expected, tolerance=1e-5)
    assert len({length for _, length in few}) <= 2 < len({length for _, length in many})
    assert {rows for rows, _ in few} == ({4, 2} if name == "regression" else {4})


@pytest.mark.hpu
@pytest.mark.parametrize("name", ["left padding", "classes"])
def test_on_the_hpu_and_with_accumulation(name):
    flags = {"gradient_accumulation_steps": 2, "use_lazy_mode": True}
    tiny.assert_same(run(name, shape_buckets=2, **flags)[0], run(name, **flags)[0], tolerance=1e-5)


def test_packed_rows_stay_apart():
    def train(**flags):
        model, collator, _ = jobs.task("flattened")
        options = {"train_dataset": tiny.uneven_records(), "data_collator": collator}
        trainer = tiny.trainer(model, options=options, **tiny.SGD, **flags)
        shapes = {batch["input_ids"].shape for batch in trainer.get_train_dataloader()}
        return tiny.outcome(tiny.trainer(model, options=options, **tiny.SGD, **flags)), len(shapes)

    (expected, many), (found, few) = train(), train(shape_buckets=2)
    tiny.assert_same(found, expected, tolerance=1e-5)
    assert few <= 2 < many


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(tiny.uneven_records())


@pytest.mark.parametrize("source", ["stream", "large table", "workers"])
def test_other_sources_keep_every_token(source, monkeypatch):
    import datasets

    monkeypatch.setattr(sampling, "MAX_RECORDS", 6)
    data = Stream() if source == "stream" else datasets.Dataset.from_list(tiny.uneven_records())
    options = {**tiny.causal_options(), "train_dataset": data}
    workers = int(source == "workers")
    trainer = tiny.trainer(options=options, shape_buckets=2, dataloader_num_workers=workers)
    batches = list(trainer.get_train_dataloader())
    assert len({batch["input_ids"].shape for batch in batches}) <= 2
    labels = sum(int((batch["labels"] != -100).sum()) for batch in batches)
    assert labels == sum(len(one["input_ids"]) for one in tiny.uneven_records())


def test_what_buckets_would_change_is_refused_and_what_they_cannot_pad_is_named():
    model = transformers.BertForQuestionAnswering(transformers.BertConfig(**jobs.BERT))
    records = [{"input_ids": [1, 2], "start_positions": 0, "end_positions": 1}]
    with pytest.raises(GaudiError, match="question answering"):
        tiny.trainer(model, options={"train_dataset": records}, shape_buckets=2).train()
    config = transformers.XLNetConfig(vocab_size=64, d_model=8, n_layer=1, n_head=2, num_labels=3)
    options = jobs.model_and_options("decoder classes")[1]
    reads_the_last = transformers.XLNetForSequenceClassification(config)
    with pytest.raises(GaudiError, match="change the results of XLNet"):
        tiny.trainer(reads_the_last, options=options, shape_buckets=1).train()
    options = {"train_dataset": [{"input": [1.0]}]}
    with pytest.warns(GaudiWarning, match="--shape_buckets has no effect"):
        tiny.trainer(torch.nn.Linear(1, 1), options=options, shape_buckets=2).get_train_dataloader()


@pytest.mark.simulated
def test_new_shapes_are_named_once_and_buckets_stop_new_graphs():
    flags = {"use_lazy_mode": True, "max_steps": 30, "gradient_accumulation_steps": 3}
    options = tiny.causal_options(count=200)
    trainer = tiny.trainer(options=options, shape_buckets=3, **flags)
    trainer.train()
    graphs = [log["graph_compilations"] for log in trainer.state.log_history]
    assert graphs[15] == graphs[29] <= read_counts().distinct_graphs
    with pytest.warns(GaudiWarning, match="--shape_buckets 4") as heard:
        tiny.trainer(options=options, **flags).train()
    assert len(tiny.our_warnings(heard)) == 1
