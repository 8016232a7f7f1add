"""`gaudi-ext run` on scripts that never import us. The oracle is the same script on the CPU."""

import argparse
import copy
import dataclasses
import functools
import json
import os
import pickle
import pickletools
import shutil
import types
import warnings
import zipfile
from pathlib import Path

import pytest
import torch
import transformers
from transformers import BatchEncoding

from optimum_gaudi_ext import (
    GaudiArgumentsMixin,
    GaudiError,
    GaudiTrainer,
    GaudiTrainerMixin,
    GaudiWarning,
    patching,
)
from optimum_gaudi_ext.patching import flags, gpu_settings
from tests.patching.programs import (
    FEW_KERNELS,
    MODES,
    STEPS,
    WITH_A_LOOP,
    WITH_A_TRAINER,
    mode_of,
    on_the_cpu,
    run,
    seen,
    written,
)
from tests.support import tiny
from tests.support.jobs import BERT
from tests.support.processes import script

FUSED_ADAMW = 5e-4  # It adds epsilon before it corrects the bias, and torch's after.


def patched(**given):
    flags.hand_down(given)
    patching.install()


@pytest.mark.hpu
@pytest.mark.parametrize(
    ("mode", "form"), [*((mode, "clm") for mode in MODES), ("eager", "classes")]
)
def test_a_trainers_script_learns_what_it_does_on_the_cpu(mode, form):
    if form == "classes":
        os.environ["CLASSES"] = "1"
    name = written(WITH_A_TRAINER)
    printed, ours = run(*FEW_KERNELS, *MODES[mode], name, *STEPS), seen()
    assert (ours["device"], mode_of(ours["plan"])) == ("hpu", mode)
    assert (ours["attention"], ours["optimizer"]) == ("gaudi_fused_sdpa", "FusedAdamW")
    assert ours["classes"][0] == ("Own" if form == "clm" else "Trainer")
    assert printed.count("Gaudi plan") == 1
    assert Path("out/checkpoint-4/gaudi_manifest.json").exists()

    on_the_cpu(name, *STEPS, "--use_cpu", "--output_dir", "cpu")
    assert "GaudiTrainerMixin" not in seen()["classes"]
    assert ours["losses"] == pytest.approx(seen()["losses"], abs=FUSED_ADAMW)


@pytest.mark.hpu
@pytest.mark.parametrize("mode", MODES)
def test_a_loop_learns_what_it_does_on_the_cpu(mode):
    name = written(WITH_A_LOOP)
    printed, ours = run(*MODES[mode], *FEW_KERNELS, name), seen()
    assert (ours["device"], mode_of(ours["plan"])) == ("hpu", mode)
    assert ours["attention"] == "gaudi_fused_sdpa"
    assert printed.count("Gaudi plan") == 1
    assert Path("state/gaudi_manifest.json").exists()
    on_the_cpu(name)
    assert ours["losses"] == pytest.approx(seen()["losses"], abs=1e-4)


@pytest.mark.hpu(env={"PT_HPU_LAZY_MODE": "1"})
def test_without_flags_the_variable_decides_the_mode():
    run(written(WITH_A_TRAINER), *STEPS, "--max_steps", 1)
    assert mode_of(seen()["plan"]) == "lazy"


@pytest.mark.hpu
@pytest.mark.parametrize("mode", ["eager", "lazy"])
def test_what_is_saved_names_nothing_of_ours_and_resumes_with_and_without_us(mode):
    name, words = written(WITH_A_TRAINER), [*STEPS, "--save_steps", 2, "--hub_token", "hf_secret"]
    run(*MODES[mode], name, *words)
    unbroken = seen()["losses"]
    files = [*Path("out").rglob("*.bin"), *Path("out").rglob("*.pt"), *Path("out").rglob("*.pth")]
    assert len(files) == 9
    for file in files:
        with zipfile.ZipFile(file) as archive:
            data = archive.read(next(one for one in archive.namelist() if one.endswith(".pkl")))
        texts = [text for _, text, _ in pickletools.genops(data) if isinstance(text, str)]
        assert not [one for one in texts if any(w in one for w in ("gaudi", "habana", "hf_secret"))]
    assert "gaudi" not in Path("out/config.json").read_text()

    shutil.rmtree("out/checkpoint-4")
    words += ["--resume_from_checkpoint", "out/checkpoint-2"]
    run(*MODES[mode], name, *words)
    assert seen()["losses"] == unbroken
    on_the_cpu(name, *words, "--use_cpu")
    assert seen()["losses"] == pytest.approx(unbroken, abs=1e-4)


GPU_FLAGS = ["--tf32=true", "--use_liger_kernel", "--optim=paged_adamw_8bit", "--ddp_backend=nccl"]
GPU_LOADING = {"device_map": "auto", "attn_implementation": "flash_attention_2"}


@pytest.mark.hpu(env={"LOADING": json.dumps(GPU_LOADING)})
@pytest.mark.parametrize("mode", ["eager", "lazy"])
def test_settings_for_a_gpu_are_replaced_with_one_notice(mode):
    name = written(WITH_A_TRAINER)
    with pytest.warns(GaudiWarning) as heard:
        run(*MODES[mode], name, *STEPS, *GPU_FLAGS)
    (notice,) = tiny.our_warnings(heard)
    for setting in ("tf32", "liger", "paged_adamw_8bit", "nccl", "device_map", "flash_attention_2"):
        assert setting in notice
    ours = seen()
    assert ours["loaded on"] == "hpu"
    assert (ours["attention"], ours["optimizer"]) == ("gaudi_fused_sdpa", "FusedAdamW")
    del os.environ["LOADING"]
    on_the_cpu(name, *STEPS, "--use_cpu", "--output_dir", "cpu")
    assert ours["losses"] == pytest.approx(seen()["losses"], abs=FUSED_ADAMW)


@pytest.mark.hpu
@pytest.mark.parametrize("setting", ["tf32", "device_map"])
def test_strict_makes_a_replaced_setting_an_error(setting):
    if setting == "device_map":
        os.environ["LOADING"] = json.dumps({"device_map": "auto"})
    words = [written(WITH_A_TRAINER), *STEPS, "--tf32", setting == "tf32"]
    assert f"replaced: {setting}" in run("--gaudi_strict", *words, status=2)
    assert not list(Path().glob("out/*"))


@pytest.mark.hpu
@pytest.mark.parametrize("user", ["loop", "trainer"])
def test_flash_attention_that_is_put_into_a_loaded_models_config_is_replaced(user):
    from accelerate import Accelerator

    patched()
    model = tiny.model("llama")
    model.config._attn_implementation = "flash_attention_2"
    with pytest.warns(GaudiWarning, match="flash_attention_2"):
        (Accelerator().prepare if user == "loop" else tiny.stock_trainer)(model)
    assert model.config._attn_implementation == "gaudi_fused_sdpa"


def packed_for_flash_attention(model, **given):
    """The model as a GPU's program loads it, two records, and a row that holds both."""
    patched(**given)
    model.save_pretrained("model")
    loaded = type(model).from_pretrained("model", attn_implementation="flash_attention_2")
    records = tiny.uneven_records(2)
    return loaded, records, transformers.DataCollatorWithFlattening()(records)


@pytest.mark.hpu
@pytest.mark.parametrize("mode", tiny.MODES)
def test_a_loop_keeps_packed_records_apart_as_flash_attention_did(mode):
    from accelerate import Accelerator

    plain = tiny.model("llama", num_hidden_layers=1, initializer_range=0.3)
    given = {"skip_replacements": tiny.KERNELS[1:], **tiny.MODES[mode]}
    model, records, batch = packed_for_flash_attention(plain, **given)
    with pytest.warns(GaudiWarning, match="flash_attention_2"):
        model = Accelerator().prepare(model.train())
    alone = torch.cat([plain(torch.tensor([one["input_ids"]])).logits for one in records], 1)
    tokens, positions = (batch[name].to("hpu") for name in ("input_ids", "position_ids"))
    tiny.assert_same(model(tokens, position_ids=positions).logits.cpu(), alone, 1e-4)
    if mode != "compile":
        model.eval()
        found = model(input_ids=tokens, position_ids=positions, use_cache=True).logits
        tiny.assert_same(found.cpu(), alone, 1e-4)
        assert model(input_ids=tokens[:, :2], position_ids=positions[:, :2]).past_key_values


@pytest.mark.hpu
@pytest.mark.parametrize("user", ["loop", "trainer"])
def test_packed_rows_that_only_flash_attention_could_part_are_refused(user):
    from accelerate import Accelerator

    encoder = transformers.BertForMaskedLM(transformers.BertConfig(**BERT))
    model, records, batch = packed_for_flash_attention(encoder)
    warnings.simplefilter("ignore", GaudiWarning)
    if user == "loop":
        work = functools.partial(Accelerator().prepare(model), **BatchEncoding(batch).to("hpu"))
    else:
        args = transformers.TrainingArguments(**tiny.FLAGS)
        work = transformers.Trainer(model, args, lambda _: batch, records).train
    with pytest.raises(GaudiError, match="only FlashAttention parts them in BertForMaskedLM"):
        work()


@pytest.mark.hpu
@pytest.mark.parametrize("user", ["loop", "trainer", "subclass"])
def test_a_fused_optimizer_that_the_program_builds_stays_on_the_card(user):
    from accelerate import Accelerator

    class Own(transformers.Trainer):
        def create_optimizer(self, *_):
            self.optimizer = optimizer
            return optimizer

    patched()
    model = tiny.model()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        if user == "loop":
            model, prepared = Accelerator().prepare(model, optimizer)
            model(torch.ones(1, 2, dtype=int, device="hpu")).logits.sum().backward()
            prepared.step()
        else:
            options = {"optimizers": (optimizer, None)} if user == "trainer" else {}
            tiny.stock_trainer(model, Own, options, max_steps=1).train()
    (notice,) = tiny.our_warnings(heard)
    assert "replaced: AdamW(fused=True)" in notice
    assert {state["step"].device.type for state in optimizer.state.values()} == {"cpu"}


@pytest.mark.hpu
def test_weights_that_the_sdk_cant_run_are_refused_before_the_model_loads():
    patched()
    for config, name in (
        (transformers.BitsAndBytesConfig(load_in_8bit=True), "load_in_8bit"),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "bnb_4bit_quant_type"),
        (transformers.FineGrainedFP8Config(), "quantization_config is a FineGrainedFP8Config"),
    ):
        with pytest.raises(GaudiError, match=name):
            transformers.LlamaForCausalLM.from_pretrained("nowhere", quantization_config=config)


@pytest.mark.parametrize(
    ("given", "instead"),
    [
        *((name, None) for name in ("adamw_torch_fused", "adamw_apex_fused", "adamw_bnb_8bit")),
        *((name, None) for name in ("adamw_8bit", "paged_adamw_32bit", "adamw_torch_4bit")),
        ("rmsprop_bnb_8bit", "rmsprop"),
        ("paged_lion_8bit", "lion_32bit"),
        ("lion_32bit", "lion_32bit"),
        ("paged_ademamix_32bit", "ademamix"),
        ("galore_adamw_8bit_layerwise", "galore_adamw_layerwise"),
        *((name, name) for name in ("adamw_torch", "sgd", "adafactor", "adamw_anyprecision")),
    ],
)
def test_an_optimizer_keeps_its_kind(given, instead, monkeypatch):
    monkeypatch.setattr(gpu_settings, "_replaced", {})
    assert gpu_settings.optimizer_for(given, "adamw_torch_npu_fused") == instead
    assert bool(gpu_settings._replaced) == (given != instead)


def assert_runs_as_stock(*words):
    assert "Gaudi plan" not in run(written(WITH_A_TRAINER), *STEPS, *words)
    assert seen()["classes"] == ["Own", "Trainer", "object"]
    assert not list(Path("out").rglob("gaudi*"))


@pytest.mark.without_sdk
def test_without_the_sdk_a_program_stays_stock():
    assert_runs_as_stock()
    run(script(WITH_A_LOOP))
    assert seen()["plan"] == ""


@pytest.mark.simulated(env={"GAUDI_SIMULATOR_CARDS": "0"})
def test_without_a_card_a_program_stays_stock():
    assert_runs_as_stock()


@pytest.mark.hpu
def test_a_program_that_asks_for_the_cpu_stays_stock():
    assert_runs_as_stock("--use_cpu")


@pytest.mark.without_sdk
def test_our_flags_act_without_a_gaudi_too():
    with pytest.warns(GaudiWarning, match="--use_lazy_mode"):
        run("--use_lazy_mode", written(WITH_A_TRAINER), *STEPS)
    assert "GaudiTrainerMixin" in seen()["classes"]


@pytest.mark.hpu
def test_our_own_classes_take_the_flags_and_are_otherwise_as_before():
    from accelerate import Accelerator

    patched(use_lazy_mode=True)
    args = tiny.arguments(use_lazy_mode=False)
    assert (args.gaudi_plan.mode, args.adam_epsilon) == ("lazy", 1e-6)
    assert type(Accelerator()) is Accelerator
    assert type(transformers.Trainer(tiny.model(), args)) is transformers.Trainer
    assert type(GaudiTrainer(tiny.model(), args)) is GaudiTrainer


@pytest.mark.hpu
def test_copies_and_pickles_of_a_programs_objects_work():
    patched(use_lazy_mode=True)
    args = transformers.Seq2SeqTrainingArguments(**tiny.FLAGS)
    stock_fields = dataclasses.fields(transformers.Seq2SeqTrainingArguments)
    assert list(args.to_dict()) == [field.name for field in stock_fields if field.init]
    stored = pickle.loads(pickle.dumps(args))
    assert type(stored) is transformers.Seq2SeqTrainingArguments
    for other in (dataclasses.replace(args, seed=1), copy.deepcopy(args), stored):
        trainer = transformers.Seq2SeqTrainer(tiny.model("t5"), other)
        assert (trainer.gaudi_plan.mode, trainer.gaudi_plan.fused_adam) == ("lazy", True)
    assert trainer.gaudi_traits.generates
    assert type(trainer.accelerator).__mro__[1:] == (object,)
    assert type(pickle.loads(pickle.dumps(trainer))) is type(trainer)
    assert isinstance(type(trainer)(tiny.model("t5"), args), GaudiTrainerMixin)


@pytest.mark.hpu
@pytest.mark.parametrize(
    "first_use",
    [
        "torch.zeros(1).to('hpu')",
        "torch.hpu.is_available()",
        "assert torch.accelerator.device_count() > 0",
        "import habana_frameworks.torch.core",
    ],
)
def test_the_sdk_loads_at_its_first_use_in_the_mode_and_with_the_seed(first_use):
    run("--use_lazy_mode", script(f"import torch\ntorch.manual_seed(5)\n{first_use}"))
    from habana_frameworks.torch.utils.internal import is_lazy

    drawn = torch.rand(3, device="hpu", requires_grad=True)
    drawn.sum().backward()
    torch.manual_seed(5)
    assert is_lazy()
    assert torch.equal(drawn, torch.rand(3, device="hpu"))


@pytest.mark.hpu
def test_a_flag_that_nothing_uses_is_named():
    with pytest.warns(GaudiWarning, match="--shape_buckets had no effect"):
        run("--shape_buckets", 2, script("import transformers as t; t.TrainingArguments('out')"))
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        run("--shape_buckets=2", written(WITH_A_LOOP))
    assert tiny.our_warnings(heard) == [
        "A hand-written loop has no use for --shape_buckets. Drop that."
    ]
    alone = "import accelerate, torch; accelerate.Accelerator().prepare_model(torch.nn.ReLU())"
    assert "no use for" in run("--shape_buckets=2", "--gaudi_strict", script(alone), status=2)


@pytest.mark.hpu
def test_a_program_sees_none_of_our_fields_and_keeps_its_own_of_the_same_names():
    @dataclasses.dataclass
    class Settings(transformers.TrainingArguments):
        attn_implementation: str = "auto"
        pure_bf16: bool = True
        context_parallel_size: int = 4

    before = Settings(**tiny.FLAGS, use_cpu=True)
    patched(shape_buckets=2)
    args = Settings(**tiny.FLAGS)
    for field in dataclasses.fields(GaudiArgumentsMixin):
        assert hasattr(args, field.name) == hasattr(before, field.name), field.name
        assert hasattr(type(args), field.name) == hasattr(Settings, field.name), field.name
    args.shape_buckets = "its own"
    options = tiny.causal_options()
    trainer = transformers.Trainer(tiny.model("llama"), args, **options)
    trainer.train()
    assert len({batch["input_ids"].shape[1] for batch in trainer.get_train_dataloader()}) <= 2
    assert (trainer.gaudi_plan.mixed_precision, args.bf16) == ("no", False)
    assert trainer.model.config._attn_implementation == "gaudi_fused_sdpa"
    for one in (args, copy.copy(args)):
        assert (one.attn_implementation, one.context_parallel_size) == ("auto", 4)
        assert (one.shape_buckets, one.to_dict()["pure_bf16"]) == ("its own", True)


@pytest.mark.hpu
@pytest.mark.parametrize(
    ("given", "mode"), [({"torch_compile": False}, "eager"), ({"use_lazy_mode": True}, "lazy")]
)
@pytest.mark.parametrize("user", ["loop", "trainer"])
def test_our_mode_wins_over_the_programs(given, mode, user):
    from accelerate import Accelerator

    patched(**given)
    if user == "loop":
        planned = Accelerator(dynamo_backend="inductor")
    else:
        planned = transformers.TrainingArguments("out", torch_compile_backend="inductor")
    assert planned.gaudi_plan.mode == mode


@pytest.mark.hpu
def test_a_programs_registry_of_subclasses_gets_none_of_ours():
    known = {}

    class Base(transformers.Trainer):
        def __init_subclass__(cls, key):
            known[key] = cls

    class Own(Base, key="own"):
        pass

    patched()
    assert isinstance(tiny.stock_trainer(trainer_class=Own), GaudiTrainerMixin)
    assert known == {"own": Own}


@pytest.mark.hpu
def test_a_loop_loads_the_states_that_it_would_alone_and_fails_if_there_is_none():
    from accelerate import Accelerator
    from accelerate.utils import ProjectConfiguration

    patched()
    accelerator = Accelerator(project_config=ProjectConfiguration("out", None, True))
    with pytest.warns(GaudiWarning), pytest.raises(FileNotFoundError):
        accelerator.load_state()
    loaded, state = [], {"settings": argparse.Namespace(size=3)}
    own = types.SimpleNamespace(state_dict=lambda: state, load_state_dict=loaded.append)
    accelerator.register_for_checkpointing(own)
    accelerator.save_state()
    accelerator.load_state()
    assert loaded == [state]
