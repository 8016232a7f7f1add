"""Turning the simulator on, and never being mistaken for a card."""

import importlib.util
import json
from pathlib import Path

import pytest

from optimum_gaudi_ext import simulator
from tests.support.processes import ROOT, gaudi_ext, python, script

pytestmark = pytest.mark.compat
IS_LOADED = "import sys, torch; print(hasattr(torch, 'hpu'))"


def test_it_is_off_unless_asked_for():
    spec = importlib.util.find_spec("habana_frameworks")
    assert spec is None or "optimum_gaudi_ext" not in spec.origin


@pytest.mark.parametrize(
    ("env", "loaded"),
    [
        ({}, True),
        ({"PT_HPU_AUTOLOAD": "0"}, False),
        ({"PT_HPU_LAZY_MODE": "1"}, False),
        ({"PT_HPU_LAZY_MODE": "1", "PT_HPU_AUTOLOAD": "1"}, True),
    ],
)
def test_importing_torch_autoloads_it_and_it_says_so(env, loaded):
    result = python("-c", IS_LOADED, simulated=True, env=env)
    assert result.stdout == f"{loaded}\n"
    assert ("SIMULATED GAUDI" in result.stderr) == loaded


def test_it_shadows_an_installed_sdk():
    package, metadata = Path("real/habana_frameworks"), Path("real/habana_torch_plugin-9.dist-info")
    for folder in (package, metadata):
        folder.mkdir(parents=True)
    (package / "__init__.py").write_text("raise SystemExit('took a card')")
    (metadata / "METADATA").write_text("Name: habana-torch-plugin\nVersion: 9\n")
    (metadata / "entry_points.txt").write_text("[torch.backends]\nhpu = habana_frameworks:load\n")
    env = {"PYTHONPATH": f"{ROOT}:{Path('real').absolute()}", "PT_HPU_AUTOLOAD": "1"}
    assert "took a card" in python(script(IS_LOADED), env=env, status=1).stderr
    assert gaudi_ext("rehearse", "script.py", env=env).stdout == "True\n"


def test_turning_it_on_after_torch_is_refused():
    importlib.import_module("torch")
    with pytest.raises(simulator.SimulatorError, match="before torch"):
        simulator.activate()


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"PATH": "", "CXX": ""}, "needs a C++20 compiler"),
        ({"CXX": "false"}, "false could not build"),
        ({"GAUDI_SIMULATOR_CARDS": "many"}, "whole number"),
    ],
)
def test_what_stops_it_is_one_message(env, message):
    env = {**env, "GAUDI_SIMULATOR_CACHE": "empty"}
    error = gaudi_ext("rehearse", "train", env=env, status=2).stderr
    assert message in error
    assert "Traceback" not in error
    assert not list(Path("empty").glob("*.so"))


STOCK_TRAINING = """
    import json
    import torch
    from transformers import AutoModelForCausalLM, Trainer, TrainingArguments
    from tests.support import tiny

    runs = []
    for kind in ("gpt2", "llama"):
        tiny.model(kind).save_pretrained(kind)
        trainer = tiny.stock_trainer(AutoModelForCausalLM.from_pretrained(kind))
        runs.append(tiny.outcome(trainer)["losses"].tolist())
    print(json.dumps([str(trainer.model.device), runs]))
"""


def test_stock_transformers_trains_on_it_with_the_cpus_losses():
    def run(**options):
        return json.loads(python(script(STOCK_TRAINING), **options).stdout.splitlines()[-1])

    env = {"PT_HPU_AUTOLOAD": "1", "USE_HUB_KERNELS": "0"}
    _, expected = run(env=env)
    for mode in "01":
        assert run(simulated=True, env={**env, "PT_HPU_LAZY_MODE": mode}) == ["hpu:0", expected]
