"""How a batch is cut, packed, compiled or wrapped never changes what is learnt."""

import contextlib
import functools
import itertools
import os
import random

import pytest
import torch
import transformers
from transformers import DataCollatorForSeq2Seq, DataCollatorWithFlattening, LlamaForCausalLM

from optimum_gaudi_ext import GaudiError, GaudiTrainer, GaudiWarning
from tests.support import jobs, oracle, tiny
from tests.support.counting import breaks

IN_ORDER = {**tiny.SGD, "train_sampling_strategy": "sequential", "lr_scheduler_type": "constant"}
IN_ORDER |= {"max_steps": -1, "num_train_epochs": 1}
CHOICES = {
    "kind": list(oracle.KINDS),
    "accumulation": [1, 3],
    "packed": [False, True],
    "mode": list(tiny.MODES),
    "lora": [False, True],
    "smoothing": [0.0, 0.1],
    "ranks": [1, 2],
    "checkpointing": [False, True],
}


def chunks(items, size):
    return [items[start : start + size] for start in range(0, len(items), size)]


def steps_of(records, accumulation, ranks=1, size=2):
    return chunks(chunks(records, size), accumulation * ranks)


def trainer_for(model, records, packed=False, size=2, trainer_class=GaudiTrainer, **flags):
    padding = DataCollatorForSeq2Seq(tiny.padding_tokenizer())
    collator = DataCollatorWithFlattening() if packed else padding
    options = {"train_dataset": records, "data_collator": collator}
    flags = {**IN_ORDER, "per_device_train_batch_size": size, **flags}
    return tiny.trainer(model, trainer_class, options, **flags)


def pairs_of(case):
    return set(itertools.combinations(case.items(), 2))


def cost(case):
    return case["ranks"] * (10 if case["mode"] == "compile" else 1)


def combinations():
    """Seeded. The first few hold every pair of choices, and eight more compile."""
    cases = [dict(zip(CHOICES, one, strict=True)) for one in itertools.product(*CHOICES.values())]
    random.Random(0).shuffle(cases)
    missing, chosen = set().union(*map(pairs_of, cases)), []
    while missing:
        chosen.append(
            best := max(cases, key=lambda case: len(pairs_of(case) & missing) / cost(case))
        )
        missing -= pairs_of(best)
    more = [case for case in cases if case not in chosen and case["mode"] == "compile"][:8]
    for case in chosen + more:
        marks = [pytest.mark.simulated(ranks=case["ranks"])]
        marks += [pytest.mark.long(reason="it compiles a model for each of its shapes")] * (
            case in more
        )
        name = "-".join(v if isinstance(v, str) else f"{k}={v}" for k, v in case.items() if v)
        yield pytest.param(case, marks=marks, id=name)


@pytest.mark.parametrize("case", list(combinations()))
def test_any_combination_learns_what_plain_torch_does(case):
    """The second step is short: it has a record and no more on the last of its micro-batches."""
    kind, accumulation, ranks = case["kind"], case["accumulation"], case["ranks"]
    tiny.arguments(**(mode := tiny.MODES[case["mode"]]))
    # Compiling takes seconds for each layer, and for each token of a recurrence.
    smaller = (2, 4) if kind == "recurrent" else (1, 9)
    layers, longest = smaller if case["mode"] == "compile" else (2, 9)
    build = functools.partial(oracle.build, kind, case["lora"], num_hidden_layers=layers)
    records = oracle.records(2 * ranks * (accumulation + (accumulation > 1)) + 1, longest=longest)
    expected = oracle.after_steps(
        build(), steps_of(records, accumulation, ranks), case["smoothing"]
    )
    flags = {"gradient_accumulation_steps": accumulation, **mode}
    flags |= {"label_smoothing_factor": case["smoothing"]}
    flags |= {"gradient_checkpointing": case["checkpointing"]}
    trainer = trainer_for(build(), records, case["packed"], **flags)
    is_told = case["packed"] and kind == "recurrent" and not int(os.environ.get("RANK", 0))
    with pytest.warns(GaudiWarning, match="taken apart") if is_told else contextlib.nullcontext():
        oracle.assert_learnt(trainer, expected, tolerance=1e-4)
    assert trainer.gaudi_plan.mode == case["mode"]
    if case["mode"] == "compile":
        assert not breaks()


class Subclassed(LlamaForCausalLM):
    pass


class Holder(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.config = inner, inner.config

    def forward(self, input_ids, attention_mask=None, labels=None, **keywords):
        return self.inner(input_ids, attention_mask, labels=labels, **keywords)


class Narrow(torch.nn.Module):
    """It takes no label count, and nothing turns its cache off."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, input_ids, position_ids=None, labels=None, attention_mask=None):
        return [self.inner(input_ids, attention_mask, position_ids, labels=labels).loss]


@pytest.mark.filterwarnings("ignore:Packed batches are taken apart")
@pytest.mark.parametrize(
    ("kind", "packed"), [("dense", False), ("dense", True), ("recurrent", True)]
)
def test_a_module_of_the_users_own_around_a_decoder(kind, packed):
    records, model = oracle.records(9), Narrow(oracle.build(kind))
    expected = oracle.after_steps(oracle.build(kind), steps_of(records, 3))
    expected["weights"] = {f"inner.{name}": value for name, value in expected["weights"].items()}
    oracle.assert_learnt(
        trainer_for(model, records, packed, gradient_accumulation_steps=3), expected
    )


class Scoring(LlamaForCausalLM):
    def forward(self, input_ids, labels):
        score = super().forward(input_ids).logits[:, -1, :1]
        return {"loss": torch.nn.functional.mse_loss(score, labels)}


class Aligned(LlamaForCausalLM):
    """Its labels are shifted already."""

    def forward(self, input_ids, labels=None):
        output = super().forward(input_ids)
        if labels is None:
            return output
        loss = torch.nn.functional.cross_entropy(output.logits.mT, labels)
        return type(output)(loss=loss, logits=output.logits)


class ByRecord(LlamaForCausalLM):
    """Each record counts the same, whatever its length."""

    def forward(self, input_ids, labels):
        logits, wanted = super().forward(input_ids).logits[:, :-1].mT, labels[:, 1:]
        losses = torch.nn.functional.cross_entropy(logits, wanted, reduction="none")
        return {"loss": (losses.sum(1) / (wanted != -100).sum(1).clamp(min=1)).mean()}


@pytest.mark.parametrize(
    ("kind", "smoothing"), [(Scoring, 0), (Aligned, 0), (Aligned, 1e-7), (ByRecord, 0)]
)
def test_a_decoder_with_another_kind_of_loss(kind, smoothing):
    def made():
        model = oracle.build("dense")
        model.__class__ = kind
        return model

    def loss(model, micro_batches, _):
        return model(**transformers.default_data_collator(records))["loss"]

    records = [
        {"input_ids": one["input_ids"], "labels": [0.5 * n] if kind is Scoring else one["labels"]}
        for n, one in enumerate(tiny.records(6))
    ]
    flags = {**IN_ORDER, "gradient_accumulation_steps": 3, "per_device_train_batch_size": 2}
    flags |= {"options": {"train_dataset": records}, "label_smoothing_factor": smoothing}
    expected = oracle.after_steps(made(), [None], loss_of=loss)
    oracle.assert_learnt(tiny.trainer(made(), **flags), expected)


def test_measuring_a_loss_leaves_the_models_buffers_alone():
    model = Narrow(oracle.build("dense"))
    model.register_buffer("calls", torch.zeros(()))
    model.register_forward_hook(lambda module, *_: (module.calls.add_(1), None)[1])
    trainer_for(model, oracle.records(2)).train()
    assert model.calls == 1


def test_label_smoothing_takes_a_batchs_own_shifted_labels():
    records = [{**one, "shift_labels": one["labels"].roll(2)} for one in tiny.records(4)]
    flags = {"label_smoothing_factor": 0.1, "max_steps": 1, "remove_unused_columns": False}
    batch = transformers.default_data_collator(records)
    logits = oracle.build("dense")(batch["input_ids"], batch["attention_mask"]).logits.mT
    expected = torch.nn.functional.cross_entropy(logits, batch["shift_labels"], label_smoothing=0.1)
    trainer = tiny.trainer(oracle.build("dense"), options={"train_dataset": records}, **flags)
    assert trainer.train().training_loss == pytest.approx(expected.item(), 1e-5)


class PicksItsInputs(GaudiTrainer):
    def compute_loss(self, model, inputs, **_):
        picked = {name: inputs.get(name) for name in ("input_ids", "position_ids", "labels")}
        return model(**picked, attention_mask=inputs.get("attention_mask"), use_cache=False).loss


def test_a_loss_of_the_users_own_gets_packed_batches_as_they_were():
    records = oracle.records(4)
    expected = oracle.after_steps(oracle.build("experts"), steps_of(records, 1))
    trainer = trainer_for(oracle.build("experts"), records, True, trainer_class=PicksItsInputs)
    oracle.assert_learnt(trainer, expected)


def test_an_evaluation_leaves_out_a_batch_with_no_labels():
    records, model = oracle.records(4), oracle.build("dense")
    for record in records[:2]:
        record["labels"] = [-100] * len(record["labels"])
    found = trainer_for(model, records, per_device_eval_batch_size=2).evaluate(records)
    assert found["eval_loss"] == pytest.approx(oracle.loss(model, [records]).item(), 1e-5)


def subclassed():
    model = oracle.build("dense")
    model.__class__ = Subclassed
    return model


def with_a_tower():
    """Such a class is handed no label count, and stock smooths its labels unshifted."""
    torch.manual_seed(0)
    text = oracle.build("dense").config
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "image_size": 32}
    vision = transformers.CLIPVisionConfig(**sizes, num_attention_heads=1)
    config = transformers.LlavaConfig(vision_config=vision, text_config=text, image_token_index=1)
    model = transformers.LlavaForConditionalGeneration(config)
    model.accepts_loss_kwargs = False  # As Gemma 3 and Qwen3.5 declare.
    return model


FORMS = {
    "subclass": subclassed,
    "holder": lambda: Holder(oracle.build("dense")),
    "tower": with_a_tower,
    "gpt2": tiny.model,  # Stock counts each row's first label too.
}


@pytest.mark.parametrize("smoothing", [0, 0.1])
@pytest.mark.parametrize("form", FORMS)
def test_whatever_form_the_model_has(form, smoothing):
    records = oracle.records(9)
    expected = oracle.after_steps(FORMS[form](), steps_of(records, 3), smoothing)
    flags = {"gradient_accumulation_steps": 3, "label_smoothing_factor": smoothing}
    oracle.assert_learnt(trainer_for(FORMS[form](), records, **flags), expected)


class PassesOn(GaudiTrainer):
    def compute_loss(self, *positional, **keywords):
        return super().compute_loss(*positional, **keywords)


@pytest.mark.parametrize("trainer_class", [GaudiTrainer, PassesOn])
@pytest.mark.parametrize("size", [8, 1])
def test_a_routers_loss_counts_once_in_eight_micro_batches(size, trainer_class):
    records = oracle.records(1) * 8
    expected = oracle.after_steps(oracle.build("experts"), [[records]])
    flags = {"gradient_accumulation_steps": 8 // size, "trainer_class": trainer_class}
    oracle.assert_learnt(
        trainer_for(oracle.build("experts"), records, size=size, **flags), expected
    )


REENTRANT = {
    "gradient_checkpointing": True,
    "gradient_checkpointing_kwargs": {"use_reentrant": True},
}


def test_reentrant_checkpointing_leaves_a_routers_loss_its_gradient():
    records = oracle.records(4)
    expected = oracle.after_steps(oracle.build("experts"), steps_of(records, 1))
    oracle.assert_learnt(trainer_for(oracle.build("experts"), records, **REENTRANT), expected)


@pytest.mark.simulated
def test_fp8_which_needs_that_kind_is_refused():
    flags = {"fp8": True, "gradient_checkpointing": True}
    with pytest.raises(GaudiError, match="gives a router's loss no gradient"):
        trainer_for(oracle.build("experts"), oracle.records(4), **flags).train()


@pytest.mark.hpu
@pytest.mark.parametrize("flags", [{"shape_buckets": 1}, {"use_cache": True}], ids=str)
def test_a_packed_router_loss_counts_no_padding_and_a_cache_joins_no_records(flags):
    tiny.arguments()  # The SDK must load before any backward pass.
    records = oracle.records(8)
    expected = oracle.after_steps(oracle.build("experts"), steps_of(records, 2))
    flags = {"gradient_accumulation_steps": 2, **flags}
    oracle.assert_learnt(trainer_for(oracle.build("experts"), records, True, **flags), expected)


def mean_over_all(name):
    def loss(model, micro_batches, _):
        collator = jobs.task(name)[1]
        return model(**collator([one for batch in micro_batches for one in batch])).loss

    return loss


@pytest.mark.parametrize("name", ["classes", "regression", "token labels", "encoder-decoder"])
def test_a_model_that_ignores_the_label_count_learns_the_mean_of_its_step(name):
    model, options = jobs.model_and_options(name, train_records=9)
    records, loss = options["train_dataset"], mean_over_all(name)
    expected = oracle.after_steps(jobs.task(name)[0], steps_of(records, 3), loss_of=loss)
    flags = {**IN_ORDER, "gradient_accumulation_steps": 3, "per_device_train_batch_size": 2}
    oracle.assert_learnt(tiny.trainer(model, options=options, **flags), expected)


@pytest.mark.parametrize("head", ["Sequence", "Token"])
def test_so_does_a_decoder_that_classifies(head):
    def classifier():
        config = tiny.model("llama", pad_token_id=0, classifier_dropout=0.0).config
        return getattr(transformers, f"LlamaFor{head}Classification")(config)

    def loss(model, micro_batches, _):
        return model(**transformers.default_data_collator(sum(micro_batches, []))).loss  # noqa: RUF017

    rows = (one["input_ids"] for one in tiny.records(9))
    records = [
        {"input_ids": row.tolist(), "labels": (row % 2 if head == "Token" else row[0] % 2).tolist()}
        for row in rows
    ]
    expected = oracle.after_steps(classifier(), steps_of(records, 3), loss_of=loss)
    flags = {**IN_ORDER, "gradient_accumulation_steps": 3, "per_device_train_batch_size": 2}
    oracle.assert_learnt(
        tiny.trainer(classifier(), options={"train_dataset": records}, **flags), expected
    )


def test_a_short_micro_batch_of_a_model_with_no_labels_to_count_weighs_by_its_rows():
    def answering():
        torch.manual_seed(0)
        return transformers.BertForQuestionAnswering(transformers.BertConfig(**jobs.BERT))

    def loss(model, micro_batches, _):
        return model(**transformers.default_data_collator(sum(micro_batches, []))).loss  # noqa: RUF017

    spans = {"start_positions": 1, "end_positions": 2}
    records = [{"input_ids": one["input_ids"].tolist(), **spans} for one in tiny.records(5)]
    expected = oracle.after_steps(answering(), steps_of(records, 3), loss_of=loss)
    flags = {**IN_ORDER, "gradient_accumulation_steps": 3, "per_device_train_batch_size": 2}
    oracle.assert_learnt(
        tiny.trainer(answering(), options={"train_dataset": records}, **flags), expected
    )


@pytest.mark.hpu
@pytest.mark.parametrize(
    ("form", "accumulation", "smoothing", "mode"),
    [
        ("dense", 1, 0, "compile"),
        ("dense", 2, 0, "lazy"),
        ("experts", 2, 0.1, "eager"),
        ("tower", 1, 0, "lazy"),
        ("tower", 2, 0, "eager"),
    ],
)
def test_a_micro_batch_with_no_labels_adds_nothing(form, accumulation, smoothing, mode):
    """The first micro-batch has none, and nor has all of the last step."""
    tiny.arguments(**tiny.MODES[mode])
    make = FORMS.get(form, lambda: oracle.build(form, num_hidden_layers=1))
    records = oracle.records(8, longest=3)
    for record in (*records[:2], *records[4:]):
        record["labels"] = [-100] * 3
    expected = oracle.after_steps(make(), steps_of(records, accumulation), smoothing)
    flags = {"gradient_accumulation_steps": accumulation, "label_smoothing_factor": smoothing}
    oracle.assert_learnt(trainer_for(make(), records, **flags, **tiny.MODES[mode]), expected, 1e-4)


@pytest.mark.hpu
@pytest.mark.parametrize(
    "flags",
    [
        {"packed": True, "torch_compile": True, "skip_replacements": tiny.KERNELS},
        {"packed": True, "shape_buckets": 1},
        {"use_lazy_mode": True, "use_hpu_graphs_for_training": True, "shape_buckets": 1},
    ],
    ids=str,
)
def test_each_record_gets_the_neftune_noise_of_its_own_length(flags):
    lengths = [4, 16, 64, 4, 64, 9]
    records = [{"input_ids": [2] * n, "labels": [2] * n} for n in lengths]
    model, seen = oracle.build("dense", num_hidden_layers=1), []
    model.get_input_embeddings().weight.requires_grad_(False).zero_()

    class Recording(GaudiTrainer):
        def compute_loss(self, model, inputs, **_):
            output = model(**inputs, output_hidden_states=True)
            real = inputs["input_ids"] == 2
            seen.append(output.hidden_states[0][real].abs().amax(-1).cpu())
            return output.loss

    trainer_for(model, records, trainer_class=Recording, neftune_noise_alpha=5, **flags).train()
    tops = [part.max().item() for part in torch.cat(seen).split(lengths)]
    assert tops == pytest.approx([5 / (32 * n) ** 0.5 for n in lengths], rel=0.05)
    assert not model.get_input_embeddings()._forward_hooks
