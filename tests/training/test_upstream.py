"""The contract tests that are made from `upstream.py`, and what a release that breaks it gives."""

import functools
import importlib.util
import inspect
import pkgutil
import re
import sys
import textwrap
import warnings

import peft
import pytest
import transformers
from transformers import Trainer

from optimum_gaudi_ext import GaudiAccelerator, GaudiError, GaudiTrainerMixin, GaudiWarning
from optimum_gaudi_ext.training import upstream
from tests.support import runs, tiny

LISTS = [names for key, names in vars(upstream).items() if key.startswith("OF_")]
OF_CLASSES = [one for names in LISTS for one in names if not one.set_on]
OF_THE_TRAINER = [one for one in upstream.OF_TRAINERS if one.package == "transformers"]
WHOLE_RUN = {**runs.EVERY_STEP, "max_steps": 2}


@functools.cache
def source_of(function):
    return textwrap.dedent(inspect.getsource(function))


def rename(patch, owner, old, new, keeps_the_name=False):
    """In the class's own source, as a release would."""
    for name, member in list(vars(owner).items()):
        if inspect.isfunction(member) and member.__code__.co_filename.endswith(".py"):
            source = source_of(member)
            if (changed := re.sub(rf"\b{old}\b", new, source)) != source:
                exec(changed, vars(sys.modules[owner.__module__]), made := {})
                patch.setattr(owner, *made.popitem(), raising=False)
                if name == old and not keeps_the_name:
                    patch.delattr(owner, old)


def assert_one_message(one, act, library=transformers):
    said = rf"{re.escape(library.__version__)} .*\.{one.name} .*newest release that we tested"
    if not one.is_minor:
        with pytest.raises(GaudiError, match=said):
            act()
        return
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always", GaudiWarning)
        act()
    (message,) = tiny.our_warnings(heard)
    assert re.search(said, message)


@pytest.mark.parametrize("one", OF_CLASSES, ids=str)
def test_the_installed_release_has_it(one):
    assert hasattr(pkgutil.resolve_name(one.owner), one.name), f"this loses {one.lost}"


def test_a_resumed_run_passes_each_moment(monkeypatch):
    moments, usual = set(), upstream.require_set

    def noting(names, by, objects):
        due = [one for one in names if one.by is by and one.set_on]
        moments.update([by, *(one for one in due if objects.get(one.set_on) is not None)])
        return usual(names, by, objects)

    monkeypatch.setattr(upstream, "require_set", noting)
    flags = {**runs.EVERY_STEP, "use_cpu": True, "bf16": True}
    adapted = lambda: peft.get_peft_model(tiny.model("llama"), peft.LoraConfig())  # noqa: E731
    tiny.trainer(adapted(), max_steps=1, **flags).train()
    tiny.trainer(adapted(), max_steps=3, **flags).train(resume_from_checkpoint=True)
    GaudiAccelerator(cpu=True, mixed_precision="bf16")
    assert moments == {*upstream.By, *(one for names in LISTS for one in names if one.set_on)}


def test_each_private_name_that_the_mixin_uses_is_listed():
    source = inspect.getsource(GaudiTrainerMixin)
    used = set(re.findall(r"(?:def |self\.|_Stock\.|most\(\")(_[a-z]\w+)", source))
    assert used >= {"_save", "_tr_loss", "_run_epoch"}
    assert used <= {one.name for one in upstream.OF_TRAINERS}


@pytest.mark.parametrize("one", OF_THE_TRAINER, ids=str)
def test_a_renamed_name_gets_one_message_before_any_update(one, monkeypatch):
    rename(monkeypatch, Trainer, one.name, "renamed")
    updates = []
    options = {"callbacks": [runs.At(1, lambda **_: updates.append(1), "on_optimizer_step")]}
    assert_one_message(one, lambda: tiny.trainer(options=options, max_steps=1).train())
    assert bool(updates) == one.is_minor


@pytest.mark.parametrize(
    "one", [one for one in OF_THE_TRAINER if one.name in upstream.CALLED], ids=str
)
def test_so_does_one_that_is_no_longer_called(one, monkeypatch):
    resumes = one.by is upstream.By.RESUME
    if resumes:
        tiny.trainer(**{**WHOLE_RUN, "max_steps": 1}).train()
    rename(monkeypatch, Trainer, one.name, "successor", keeps_the_name=True)
    assert_one_message(one, lambda: tiny.trainer(**WHOLE_RUN).train(resumes or None))


def test_the_arguments_hook(monkeypatch):
    monkeypatch.delattr(transformers.TrainingArguments, "_setup_devices")
    assert_one_message(upstream.OF_ARGUMENTS[0], tiny.arguments)


@pytest.mark.without_sdk
def test_accelerates_and_pefts():
    import accelerate

    for one in upstream.OF_ACCELERATORS:
        with pytest.MonkeyPatch.context() as patch:
            rename(patch, accelerate.Accelerator, one.name, "renamed")
            assert_one_message(one, GaudiAccelerator, accelerate)
    adapted = peft.get_peft_model(tiny.model("llama"), peft.LoraConfig())
    del peft.PeftModel.active_peft_config
    assert_one_message(upstream.OF_ADAPTERS[1], lambda: tiny.trainer(adapted), peft)


@pytest.mark.simulated
def test_those_that_only_the_card_needs():
    (one,) = (one for one in upstream.OF_THE_CARD if one.name == "_set_gradient_checkpointing")
    del transformers.PreTrainedModel._set_gradient_checkpointing
    assert_one_message(one, tiny.trainer)
    assert_one_message(one, lambda: GaudiAccelerator().prepare(tiny.model()))
    tiny.trainer(use_cpu=True)


@pytest.mark.skipif(not importlib.util.find_spec("trl"), reason="the main environment has TRL")
@pytest.mark.without_sdk
def test_trls():
    import datasets
    import trl

    from optimum_gaudi_ext import trl as ours

    for names in (ours.upstream.SFT, ours.upstream.DPO, ours.upstream.KTO, ours.upstream.GRPO):
        assert upstream.require((*names, *ours.upstream.RLOO)) == []
    pairs = datasets.Dataset.from_list([{"prompt": "a", "chosen": "b", "rejected": "c"}] * 4)
    folder = tiny.save_language_model("tiny")

    def build():
        args = ours.GaudiDPOConfig("out", use_cpu=True, bf16=False, report_to="none")
        return ours.GaudiDPOTrainer(folder, args=args, train_dataset=pairs)

    for one in ours.upstream.DPO[-2:]:
        with pytest.MonkeyPatch.context() as patch:
            patch.delattr(trl.DPOTrainer, one.name)
            assert_one_message(one, build, trl)
