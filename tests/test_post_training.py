"""The TRL trainers' losses, metrics, reads and graphs, against TRL's own on the CPU."""

import dataclasses
import functools
import json
import os
import random
from pathlib import Path
from unittest import mock

import datasets
import peft
import pytest
import torch
import transformers
from torch._dynamo.utils import counters

from optimum_gaudi_ext.simulator import read_counts
from tests.support import tiny
from tests.support.counting import InSteps, breaks

if __name__ == "forked_test":  # Once, and not in each rank of each test.
    import optimum_gaudi_ext.trl  # noqa: F401

pytestmark = pytest.mark.compat
ONLINE = ("GRPO", "RLOO")
KINDS = ("SFT", "DPO", "KTO", "Reward", *ONLINE)
OURS_ALONE = ("per_second", "mfu", "memory", "graph", "time", "flos", "train_loss")


@pytest.fixture(autouse=True)
def _saved_models():
    model = tiny.model("llama", vocabulary=257, initializer_range=0.2, pad_token_id=0)
    ends = model.lm_head.weight.data[0]
    ends *= 4  # So that some completions end early.
    scorer = transformers.LlamaForSequenceClassification(
        transformers.LlamaConfig(**{**model.config.to_dict(), "id2label": {0: "reward"}})
    )
    for folder, one in (("tiny", model), ("scorer", scorer)):
        one.save_pretrained(folder)
        tiny.padding_tokenizer().save_pretrained(folder)


def records(kind, count=256):
    generator = random.Random(0)

    def text():
        return "".join(generator.choices("abcdefgh ", k=generator.randint(2, 14)))

    columns = {"SFT": ("prompt", "completion"), "KTO": ("prompt", "completion")}
    columns |= dict.fromkeys(ONLINE, ("prompt", "letter"))
    names = columns.get(kind, ("prompt", "chosen", "rejected"))
    label = (lambda: {"label": generator.random() < 0.5}) if kind == "KTO" else dict
    return [{name: text() for name in names} | label() for _ in range(count)]


def reward(completion_ids, letter, **_):
    return [sum(ids) % 7 + len(word) for ids, word in zip(completion_ids, letter, strict=True)]


def sample(probabilities, num_samples):
    """The card has a generator of its own, so both draw by this noise, which is fixed."""
    noise = torch.rand(probabilities.shape, generator=torch.Generator().manual_seed(0))
    return (probabilities / -noise.log().to(probabilities.device)).argmax(-1, keepdim=True)


def make(kind, ours=True, lora=False, rewards=(reward,), **flags):
    from optimum_gaudi_ext import trl as gaudi_trl  # isort: skip
    import trl

    flags = {**tiny.FLAGS, **tiny.SGD, "learning_rate": 0.01, "bf16": False, **flags}
    options = {"train_dataset": datasets.Dataset.from_list(records(kind))}
    if kind in ONLINE:
        flags |= {"num_generations": 2, "max_completion_length": 12, "beta": 0.1}
        options["reward_funcs"] = list(rewards)
    module, prefix = (gaudi_trl, "Gaudi") if ours else (trl, "")
    device = {"use_lazy_mode": not flags.get("torch_compile")} if ours else {"use_cpu": True}
    args = getattr(module, f"{prefix}{kind}Config")(**flags, **device)
    if lora:
        options["peft_config"] = peft.LoraConfig(
            task_type="SEQ_CLS" if kind == "Reward" else "CAUSAL_LM"
        )
    torch.manual_seed(0)
    model = "scorer" if kind == "Reward" else "tiny"
    return getattr(module, f"{prefix}{kind}Trainer")(model, args=args, **options)


def trls_class(trainer):
    return next(base for base in type(trainer).__mro__ if base.__module__.startswith("trl."))


def logs(trainer, **options):
    with mock.patch("torch.multinomial", sample):
        trainer.train(**options)
    steps = [log for log in trainer.state.log_history if "loss" in log]
    assert len(steps) == trainer.args.max_steps
    return [
        {
            name: float("nan" if value is None else value)
            for name, value in log.items()
            if not any(p in name for p in OURS_ALONE)
        }
        for log in steps
    ]


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4, equal_nan=True)


@pytest.mark.hpu
@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        *((kind, {"lora": lora}) for kind in KINDS for lora in (False, True)),
        ("SFT", {"packing": True, "max_length": 32, "gradient_accumulation_steps": 2}),
        ("DPO", {"loss_type": ["hinge", "ipo", "sigmoid_norm"], "loss_weights": [1, 0.01, 2]}),
        ("DPO", {"loss_type": ["apo_zero"]}),
        ("KTO", {"loss_type": "apo_zero_unpaired", "undesirable_weight": 1.2}),
        ("GRPO", {"rewards": (reward, "scorer"), "gradient_accumulation_steps": 2}),
        ("GRPO", {"num_iterations": 2, "epsilon": 1e-3}),
        ("GRPO", {"top_entropy_quantile": 0.5, "entropy_coef": 0.1, "loss_type": "cispo"}),
    ],
    ids=lambda value: value if isinstance(value, str) else ", ".join(value),
)
def test_they_log_what_trl_does(kind, flags):
    found = logs(make(kind, shape_buckets=2, **flags))
    assert_same(found, logs(make(kind, ours=False, **flags)))


@pytest.mark.hpu
@pytest.mark.parametrize("kind", KINDS)
def test_a_resume_goes_on_as_an_unbroken_run(kind):
    flags = {"lora": True, "save_strategy": "steps", "save_steps": 2}
    whole = logs(make(kind, **flags))
    resumed = logs(make(kind, **flags), resume_from_checkpoint="out/checkpoint-2")
    for log in (*whole, *resumed):
        del log["num_tokens"]  # Most of TRL's trainers count anew.
    assert_same(resumed, whole)


def store_trls_logs(kind):
    found = logs(make(kind, ours=False, lora=True, output_dir="stock"))
    Path(f"expected-{os.environ['RANK']}.json").write_text(json.dumps(found))


@pytest.fixture
def kind_on_two_ranks(request, fork_server):
    fork_server.run(store_trls_logs, {"kind": request.param}, ranks=2)
    return request.param


@pytest.mark.hpu(ranks=2)
@pytest.mark.parametrize("kind_on_two_ranks", KINDS, indirect=True)
def test_on_two_ranks(kind_on_two_ranks):
    expected = json.loads(Path(f"expected-{os.environ['RANK']}.json").read_text())
    assert_same(logs(make(kind_on_two_ranks, lora=True)), expected)


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        *((kind, {}) for kind in KINDS),
        ("SFT", {"packing": True, "max_length": 32}),
        ("GRPO", {"rewards": ["scorer"]}),
    ],
    ids=lambda value: value if isinstance(value, str) else ", ".join(value),
)
def test_with_buckets_the_graphs_settle(kind, flags):
    flags = {"max_steps": 30, "logging_steps": 10, "bf16": True, "shape_buckets": 2, **flags}
    counted = InSteps(trainer := make(kind, **flags))
    base, shapes = trls_class(trainer), []

    def training_step(self, model, inputs, *rest, own=base.training_step):
        loss = own(self, model, inputs, *rest)
        scored = self._buffered_inputs[0] if kind in ONLINE else {}
        shapes.append([scored[name].shape for name in ("prompt_ids", "completion_ids") if scored])
        return loss

    with mock.patch.object(base, "training_step", training_step):
        trainer.train()
    # A rare pair of a prompt's and a completion's lengths may first come late.
    known = [step for step in range(20, 30) if shapes[step] in shapes[:step]]
    assert len(known) >= 7
    assert [counted.graphs[step] for step in known] == [0] * len(known)
    assert sum(counted.reads) == 0 or kind in ("Reward", *ONLINE)


def test_the_least_and_the_greatest_metric_skip_nan_as_trls_do():
    from optimum_gaudi_ext.trl import host  # isort: skip
    from trl.trainer import utils

    for values in map(torch.tensor, ([2.0, torch.nan, -1.0], [torch.nan] * 2)):
        found, expected = ([one.nanmin(values), one.nanmax(values)] for one in (host, utils))
        assert_same(found, expected)


def compiled(kind, **flags):
    """A run in compile mode: the logs, how many graphs, and the shapes that the model got."""
    trainer, shapes = make(kind, torch_compile=True, **flags), set()
    stock, packings = trainer.compute_loss, set()

    def noting(model, batch, *positional, **keywords):
        ids = [value.shape for name, value in batch.items() if name.endswith("_ids")]
        shapes.add(tuple(ids))
        if "cu_seq_lens_q" in batch:
            packings.add((batch["max_length_q"], len(batch["cu_seq_lens_q"])))
        return stock(model, batch, *positional, **keywords)

    trainer.compute_loss = noting
    before = read_counts().compiled_graphs
    counters.clear()
    found = logs(trainer)
    assert not breaks()
    assert len(packings) != 1, "they must vary"
    assert trainer.gaudi_plan.mode == "compile"
    return found, read_counts().compiled_graphs - before, len(shapes)


PACKED = {"packing": True, "max_length": 32, "per_device_train_batch_size": 8}
long = functools.partial(
    pytest.param, marks=pytest.mark.long(reason="it compiles a model for each shape")
)


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("kind", "flags", "models"),
    [
        ("SFT", {**PACKED, "shape_buckets": 1}, 1),
        long("DPO", {"lora": True, "shape_buckets": 1}, 2),
        long("SFT", {"shape_buckets": 2}, 1),
        long("SFT", {"padding_free": True, "max_length": None, "shape_buckets": 2}, 1),
        long("SFT", {"loss_type": "dft", "lora": True, "shape_buckets": 1}, 1),
        long("DPO", {"shape_buckets": 1}, 2),
        long("GRPO", {"shape_buckets": 1}, 2),
    ],
    ids=lambda value: ", ".join(value) if isinstance(value, dict) else str(value),
)
def test_they_compile_whole_and_once_for_each_shape(kind, flags, models):
    found, graphs, shapes = compiled(kind, **flags)
    assert graphs == models * shapes <= models * (2 if kind == "GRPO" else flags["shape_buckets"])
    flags = {name: value for name, value in flags.items() if name != "shape_buckets"}
    expected = logs(make(kind, ours=False, **flags))
    for log in (*found, *expected):
        del log["num_tokens"]  # With no mask, TRL counts a bucket's padding too.
    assert_same(found, expected)


def reads_of_the_rest(kind):
    """In each step, but for those in `generate()` and for the rewards."""

    def apart(function):
        def call(*positional, **keywords):
            before, result = read_counts().host_reads, function(*positional, **keywords)
            excused[len(counted.reads)] += read_counts().host_reads - before
            return result

        return call

    flags = {"max_steps": 3, "logging_steps": 3, "num_iterations": 2, "bf16": True}
    counted, excused = InSteps(trainer := make(kind, rewards=(reward, "scorer"), **flags)), [0] * 3
    trainer.model.generation_config.use_cache = False  # The stock loop would warn.
    trainer.model.generate = apart(trainer.model.generate)
    base = trls_class(trainer)
    with mock.patch.object(base, "_calculate_rewards", apart(base._calculate_rewards)):
        trainer.train()
    assert "clip_ratio/high_max" in trainer.state.log_history[0]
    return [reads - known for reads, known in zip(counted.reads, excused, strict=True)]


@pytest.mark.simulated
@pytest.mark.parametrize(("kind", "log_probs"), [("GRPO", 0), ("RLOO", 2)])
def test_between_logs_they_read_only_completions_and_rewards(kind, log_probs):
    tokens = 1  # The second step trains on the first one's completions again.
    assert reads_of_the_rest(kind) == [tokens + log_probs, 0, tokens + log_probs]


@pytest.mark.simulated(ranks=2)
def test_on_two_ranks_grpo_reads_no_more():
    assert reads_of_the_rest("GRPO")[::2] == [1, 1]  # In the second, DDP orders its buckets.


@pytest.mark.hpu
@pytest.mark.parametrize("method", ["_generate", "compute_loss"])
def test_any_override_sees_the_card_and_the_metrics(method):
    trainer, seen = make("GRPO", max_steps=1), []

    def override(self, *given, **named):
        result = getattr(type(self).__base__, method)(self, *given, **named)
        seen.append((self.accelerator.device.type, len(self._metrics["train"]["entropy"])))
        return result

    trainer.__class__ = type("Own", (type(trainer),), {method: override})
    trainer.train()
    assert seen[0] == ("hpu", int(method == "compute_loss"))


@pytest.mark.hpu
def test_an_override_that_scores_completions_has_them_on_the_card():
    trainer = make("GRPO", max_steps=1)

    class Own(type(trainer)):
        def _generate_and_score_completions(self, inputs):
            batch = super()._generate_and_score_completions(inputs)
            batch["advantages"] += self.model(batch["completion_ids"]).logits.detach().mean((1, 2))
            return batch

    trainer.__class__ = Own
    assert logs(trainer)


@pytest.mark.hpu
def test_a_teacher_may_be_given_by_name():
    from optimum_gaudi_ext import GaudiArgumentsMixin, GaudiTrainerMixin  # isort: skip
    import trl

    config = dataclasses.dataclass(type("Ours", (GaudiArgumentsMixin, trl.DistillationConfig), {}))
    mixed = type("Mixed", (GaudiTrainerMixin, trl.DistillationTrainer), {})
    data = datasets.Dataset.from_list(records("GRPO"))
    args = config(**{**tiny.FLAGS, "max_steps": 1}, max_completion_length=4)
    trainer = mixed("tiny", teacher_model="tiny", args=args, train_dataset=data)
    assert trainer.train().training_loss == pytest.approx(0, abs=1e-3)  # It is its own teacher.


def test_they_keep_trls_defaults():
    from optimum_gaudi_ext import trl as gaudi_trl  # isort: skip
    import trl

    for kind in KINDS:
        ours = getattr(gaudi_trl, f"Gaudi{kind}Config")("out", use_cpu=True).to_dict()
        stock = getattr(trl, f"{kind}Config")("out", use_cpu=True).to_dict()
        del stock["logging_nan_inf_filter"]  # It would read the loss at each step.
        assert {name: ours[name] for name in stock} == stock
