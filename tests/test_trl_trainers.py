"""Each trainer that TRL ships trains as it does on the CPU, or is refused with the cause.

There are two ways in: our mixins by hand, and TRL's own classes as `gaudi-ext run` patches them.
"""

import ast
import functools
import importlib.util
import inspect
import itertools
import os
import re
import sys
from pathlib import Path

import huggingface_hub.constants
import peft
import pytest
import torch
import transformers

from optimum_gaudi_ext import GaudiError, GaudiWarning, patching
from optimum_gaudi_ext.modeling import rms_norm
from optimum_gaudi_ext.modeling.introspection import outermost_stock_model
from optimum_gaudi_ext.modeling.twins import models_in
from optimum_gaudi_ext.patching.flags import hand_down
from optimum_gaudi_ext.simulator import read_counts
from tests.support import tiny
from tests.support import trl_trainers as shipped
from tests.support.counting import breaks

if __name__ == "forked_test":  # Once for all its tests, and never in pytest's own process.
    huggingface_hub.constants.HF_HUB_OFFLINE = True
    patching.install()
    importlib.import_module("optimum_gaudi_ext.trl")

pytestmark = pytest.mark.compat


@pytest.fixture(autouse=True)
def _saved_models():
    shipped.save_models()


def on_the_card(name, way, ours=(), **flags):
    if way == "mixin":
        return shipped.make(name, shipped.mixed(name), **dict(ours), **flags)
    hand_down(dict(ours))
    try:
        return shipped.make(name, shipped.classes(name), **flags)
    finally:
        hand_down(None)


def on_the_cpu(name, **flags):
    return shipped.outcome(shipped.make(name, shipped.classes(name), use_cpu=True, **flags))


def other_models(trainer):
    held = map(outermost_stock_model, models_in(vars(trainer).values()))
    return set(held) - {outermost_stock_model(trainer.model), None}


def watched(models):
    """For each, the devices, dtypes and attention with which its first layer computes."""
    seen = {model: set() for model in models}
    for model in models:
        model.model.layers[0].mlp.register_forward_hook(
            lambda _, __, out, model=model: seen[model].add(
                (out.device.type, out.dtype, model.config._attn_implementation)
            )
        )
    return seen.values()


def test_the_sweep_knows_each_trainer():
    root, found = Path(importlib.util.find_spec("trl").origin).parent, set()
    for file in (*root.glob("trainer/*.py"), *root.glob("experimental/**/*.py")):
        text, (folder, package, *_) = file.read_text(), file.relative_to(root).parts
        prefix = f"{package}." if folder == "experimental" else ""
        for line in re.findall(r"^class [^_][^:]*Trainer\b[^:]*:", text, re.MULTILINE):
            found.add(prefix + ast.parse(f"{line} ...").body[0].name.removesuffix("Trainer"))
    assert found == {*shipped.TRAINED, *shipped.REFUSED}


@pytest.mark.without_sdk
def test_trl_has_the_names_that_any_of_its_trainers_needs_to_compile():
    method = shipped.classes("Distillation")[0]._get_last_hidden_state
    assert list(inspect.signature(method).parameters)[:2] == ["self", "unwrapped_model"]
    assert issubclass(sys.modules["trl.kernels"].ChunkedLogProbFunction, torch.autograd.Function)


def cases(pairs, in_ci, reason):
    slow = pytest.mark.long(reason=reason)
    return [pytest.param(*pair, marks=() if pair in in_ci else slow) for pair in pairs]


@pytest.mark.hpu
@pytest.mark.parametrize(
    ("name", "mode"),
    cases(
        itertools.product(shipped.TRAINED, ("eager", "lazy")),
        {("gkd.GKD", "eager"), ("Distillation", "lazy"), ("sdpo.SDPO", "eager")},
        "it is one of 36 such cases, each with two runs and their oracles",
    ),
)
def test_it_trains_as_on_the_cpu_with_each_model_prepared(name, mode):
    exact, rounded = {"gradient_accumulation_steps": 2}, {"loaded": True, "bf16": None}
    ways = ("mixin", "run") if mode == "eager" else ("run", "mixin")
    for way, flags in zip(ways, (exact, rounded), strict=True):
        trainer = on_the_card(name, way, tiny.MODES[mode], **flags)
        dtype, precision = (torch.float32, "no") if flags is exact else (torch.bfloat16, "bf16")
        assert (trainer.gaudi_plan.mode, trainer.gaudi_plan.mixed_precision) == (mode, precision)
        others = other_models(trainer)
        assert len(others) >= len(shipped.TRAINED[name].models)
        seen = watched(others)
        found = shipped.outcome(trainer)
        assert list(seen) == [{("hpu", dtype, "gaudi_fused_sdpa")}] * len(others)
        hooks = trainer.model.get_input_embeddings()._forward_hooks.values()
        assert sum("require_grads" in hook.__name__ for hook in hooks) == 1, "each compiles anew"
        tiny.assert_same(found, on_the_cpu(name, **flags), 1e-5 if flags is exact else 2e-2)


@pytest.mark.long(reason="it compiles each of a trainer's models, for two shapes")
@pytest.mark.simulated
@pytest.mark.parametrize(
    ("name", "way"),
    [
        ("gkd.GKD", "run"),
        ("Distillation", "run"),
        ("cpo.CPO", "mixin"),
        ("gmpo.GMPO", "mixin"),
        ("sdpo.SDPO", "run"),
    ],
)
def test_each_family_compiles_whole_in_bf16(name, way):
    flags = {"bf16": None, "max_steps": 2}
    trainer = on_the_card(name, way, {"torch_compile": True}, **flags)
    before = read_counts().compiled_graphs  # Of the kernels' checks.
    found = shipped.outcome(trainer)
    assert read_counts().compiled_graphs > before
    assert (trainer.gaudi_plan.mode, breaks()) == ("compile", [])
    tiny.assert_same(found, on_the_cpu(name, **flags), 2e-2)


@pytest.mark.hpu
@pytest.mark.parametrize(
    ("name", "way"),
    cases(
        [
            *(("gkd.GKD", "run"), ("gold.GOLD", "mixin"), ("iw_opd.IWOPD", "run")),
            *(("cpo.CPO", "run"), ("orpo.ORPO", "mixin"), ("DPO", "mixin")),
        ],
        {("gkd.GKD", "run")},
        "one such case is in CI",
    ),
)
def test_with_lora_buckets_evaluation_and_a_resume(name, way):
    def flags(folder):
        torch.manual_seed(0)  # Of the adapter.
        events = {f"{event}_strategy": "steps" for event in ("eval", "save")}
        events |= {"eval_steps": 2, "save_steps": 2, "output_dir": folder}
        events |= {"sync_ref_model": False} if name == "DPO" else {}
        return {**events, "options": {"peft_config": peft.LoraConfig(task_type="CAUSAL_LM")}}

    def outcome(trainer, **options):
        found = shipped.outcome(trainer, **options)
        logs = trainer.state.log_history
        return found, torch.tensor([log["eval_loss"] for log in logs if "eval_loss" in log])

    ours = {"shape_buckets": 2, "use_lazy_mode": True}
    found = outcome(on_the_card(name, way, ours, **flags("card")))
    again = on_the_card(name, way, ours, **flags("again"))
    resumed = outcome(again, resume_from_checkpoint="card/checkpoint-2")
    expected = outcome(shipped.make(name, shipped.classes(name), use_cpu=True, **flags("cpu")))
    tiny.assert_same([found, resumed], [expected] * 2, 1e-5)


@pytest.mark.hpu
def test_a_call_that_wants_more_than_tokens_gets_it():
    trainer = on_the_card("gkd.GKD", "mixin", max_steps=1)
    trainer.train()
    model, prompt = trainer.model.eval(), torch.tensor([[5, 6]], device=trainer.args.device)
    asked = {"generation_config": trainer.generation_config, "return_dict_in_generate": True}
    with pytest.warns(GaudiWarning, match="runs the stock loop"):
        assert model.generate(prompt, **asked, output_scores=True).scores
    with pytest.warns(GaudiWarning, match="runs the stock loop"):
        whole = model.generate(
            prompt, max_new_tokens=2, use_cache=True, return_dict_in_generate=True
        )
    assert whole.past_key_values.get_seq_length() > 1


OF_A_KIND = [
    *("Distillation", "cpo.CPO", "gkd.GKD", "gmpo.GMPO", "gold.GOLD"),
    *("iw_opd.IWOPD", "orpo.ORPO", "sdft.SDFT", "sdpo.SDPO"),
]


def store_trls_outcomes():
    found = {name: on_the_cpu(name, gradient_accumulation_steps=2) for name in OF_A_KIND}
    torch.save(found, f"expected-{os.environ['RANK']}.pt")


@pytest.fixture
def _on_two_cpus(fork_server, _saved_models):
    fork_server.run(store_trls_outcomes, {}, ranks=2)


@pytest.mark.long(reason="it trains 9 trainers three times, each on two ranks")
@pytest.mark.hpu(ranks=2)
@pytest.mark.usefixtures("_on_two_cpus")
def test_on_two_ranks():
    found = {
        way: {
            name: shipped.outcome(on_the_card(name, way, gradient_accumulation_steps=2))
            for name in OF_A_KIND
        }
        for way in ("mixin", "run")
    }
    expected = torch.load(f"expected-{os.environ['RANK']}.pt")
    tiny.assert_same(found, dict.fromkeys(found, expected), 1e-5)


GATHER_ROWS = {"Reward": {}, "DPO": {"loss_type": "robust"}, "cpo.CPO": {"cpo_alpha": 0.0}}


def on_seven_pairs(make, rows):
    """Their second batch is short."""
    data, found = shipped.records(shipped.PAIRS, 7), {}
    sizes = {f"per_device_{kind}_batch_size": rows for kind in ("train", "eval")}
    for name, flags in GATHER_ROWS.items():
        options = {"train_dataset": data, "eval_dataset": data}
        trainer = make(name, options=options, max_steps=2, **sizes, **flags)
        found[name] = shipped.outcome(trainer)
        if name != "cpo.CPO":  # Its own prediction_step gets the repeated rows, as on stock.
            found[name]["evaluated"] = trainer.evaluate()["eval_loss"]
    return found, trainer.state.log_history[1]


def store_the_outcomes_of_one_process():
    def make(name, **flags):
        return shipped.make(name, shipped.classes(name), use_cpu=True, **flags)

    torch.save(on_seven_pairs(make, 4)[0], "expected.pt")


@pytest.fixture
def _in_one_process(fork_server, _saved_models):
    fork_server.run(store_the_outcomes_of_one_process, {})


@pytest.mark.hpu(ranks=2)
@pytest.mark.usefixtures("_in_one_process")
def test_a_trainer_that_gathers_a_value_for_each_row_takes_a_short_batch():
    found, log = on_seven_pairs(functools.partial(on_the_card, way="run"), 2)
    tiny.assert_same(found, torch.load("expected.pt"), 1e-4)
    if os.environ["RANK"] == "0":
        assert log["samples_per_second"] / log["steps_per_second"] == pytest.approx(3.5, 0.01)


@pytest.mark.hpu(ranks=2)
@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("name", ["DPO", "gkd.GKD"])
def test_under_fsdp_the_other_model_has_its_kernels(name, version):
    flags = {"seq_kd": False, "lmbda": 0.0} if name == "gkd.GKD" else {"sync_ref_model": False}
    sharding = {"fsdp": "full_shard", "fsdp_config": {"version": version}}
    trainer = on_the_card(name, "run", max_steps=2, **flags, **sharding)
    trainer.train()
    (other,) = other_models(trainer)
    norms = [part for part in other.modules() if "RMSNorm" in type(part).__name__]
    assert [part.forward.__module__ for part in norms] == [rms_norm.__name__] * 3


@pytest.mark.hpu
@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("gkd.GKD", {"teacher_model_init_kwargs": {"dtype": "bfloat16"}}),
        ("cpo.CPO", {"model_init_kwargs": {"dtype": "float32"}}),
        ("Distillation", {"teacher_model_init_kwargs": {"first": {"dtype": "bfloat16"}}}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_models_load_as_their_own_settings_say(name, flags):
    teachers = {"teacher_model": {"first": "teacher"}} if name == "Distillation" else {}
    data = shipped.records(shipped.TRAINED[name].columns).add_column("teacher_id", ["first"] * 24)
    stock = vars(transformers.PreTrainedModel)["from_pretrained"]
    trainer = on_the_card(name, "mixin", options={**teachers, "train_dataset": data}, **flags)
    assert vars(transformers.PreTrainedModel)["from_pretrained"] is stock
    assert not hasattr(trainer.model, "hf_device_map")
    assert "use_kernels" not in str(trainer.args.to_dict())
    found = {(model.device.type, model.dtype) for model in other_models(trainer)}
    assert found == (set() if name == "cpo.CPO" else {("hpu", torch.bfloat16)})


@pytest.mark.simulated
@pytest.mark.parametrize("way", ["mixin", "run"])
def test_what_needs_vllm_is_refused_with_the_arguments(way):
    always = [(name, {}, "always needs a vLLM server") for name in shipped.REFUSED.values()]
    switched = [
        (name, {switch: True}, f"--{switch} needs vLLM")
        for name in shipped.TRAINED
        for switch in ("use_vllm", "use_teacher_server")
        if hasattr(shipped.classes(name)[1], switch)
    ]
    assert {"GRPO", "RLOO", "iw_opd.IWOPD"} <= {name for name, *_ in switched}
    hand_down({} if way == "run" else None)
    for name, flags, cause in always + switched:
        config = (shipped.classes if way == "run" else shipped.mixed)(name)[1]
        with pytest.raises(GaudiError, match=cause):
            config("out", **flags)


@pytest.mark.simulated
@pytest.mark.parametrize("kind", ["GRPO", "RLOO"])
def test_our_classes_refuse_vllm_before_a_model_loads(kind):
    ours = importlib.import_module("optimum_gaudi_ext.trl")
    trainer, config = (getattr(ours, f"Gaudi{kind}{part}") for part in ("Trainer", "Config"))
    with pytest.raises(GaudiError, match="--use_vllm"):
        config("out", use_vllm=True)
    args = config("out")
    args.use_vllm = True
    with pytest.raises(GaudiError, match="--use_vllm"):
        trainer(".", reward_funcs=len, args=args)  # That folder holds no model.
    assert config("out", use_vllm=True, use_cpu=True).use_vllm


@pytest.mark.hpu
def test_continuous_batching_gives_way_with_a_warning():
    with pytest.warns(GaudiWarning, match="--use_transformers_continuous_batching is not used"):
        trainer = on_the_card("GRPO", "mixin", use_transformers_continuous_batching=True)
    tiny.assert_same(shipped.outcome(trainer), on_the_cpu("GRPO"), 1e-5)
