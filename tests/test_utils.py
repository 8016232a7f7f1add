"""The helpers that scripts import from optimum-habana, and a leftover install of it."""

import random
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy
import pytest
import torch
import transformers

from optimum_gaudi_ext import GaudiWarning, utils
from tests.support import tiny


def draws(device):
    return random.random(), numpy.random.rand(), torch.rand(1), torch.rand(1, device=device).cpu()


@pytest.mark.hpu
def test_a_seed_before_the_arguments_leaves_them_the_mode_and_reaches_the_card_once():
    utils.set_seed(7)
    assert tiny.arguments(use_lazy_mode=True).gaudi_plan.mode == "lazy"
    early = draws("hpu")
    tiny.arguments()
    assert draws("hpu")[3] != early[3]
    transformers.set_seed(7)
    assert draws("hpu") == early
    utils.set_seed(7)
    assert draws("hpu") == early


def test_a_seed_with_no_sdk():
    transformers.set_seed(3)
    expected = draws("cpu")
    utils.set_seed(3)
    assert draws("cpu") == expected


def test_only_a_later_optimum_habana_is_named():
    for version in ("1.9.0", "1.21.0.dev0", "1.21.2"):
        utils.check_optimum_habana_min_version(version)
    with pytest.warns(GaudiWarning, match=r"1\.22\.0"):
        utils.check_optimum_habana_min_version("1.22.0")


def test_warn0_warns_in_the_first_process_at_the_callers_line(monkeypatch):
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        utils.warn0("first", FutureWarning)
        utils.warn0("by state", state=SimpleNamespace(is_main_process=False))
        monkeypatch.setenv("RANK", "1")
        utils.warn0("second")
    found = [(str(warning.message), warning.category, warning.filename) for warning in heard]
    assert found == [("first", FutureWarning, __file__)]


@pytest.mark.simulated
def test_on_transformers_5_a_leftover_optimum_habana_is_never_imported():
    Path("site/optimum/habana").mkdir(parents=True)
    Path("site/optimum/habana/__init__.py").write_text("raise SystemExit('It was imported.')")
    sys.path.insert(0, str(Path("site").absolute()))
    utils.adapt_transformers_to_gaudi()
    trainer = tiny.trainer(use_habana=True, use_lazy_mode=True, max_steps=1)
    trainer.train()
    assert trainer.model.device.type == "hpu"
    with pytest.raises(SystemExit, match="It was imported"):
        import optimum.habana  # noqa: F401
