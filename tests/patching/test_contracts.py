"""What the patches of `gaudi-ext run` lean on in other libraries."""

import importlib
import operator
import sys

import pytest
import torch
import trl
from accelerate import PartialState

from optimum_gaudi_ext import GaudiWarning, patching
from optimum_gaudi_ext.cli.flags import Parser
from tests.support import tiny

pytestmark = pytest.mark.compat
NEEDS = [(patch.module, name) for patch in patching.PATCHES for name in patch.needs]


@pytest.mark.without_sdk
def test_each_patch_finds_its_module_and_its_names():
    called = []
    apply = patching._apply
    patching._apply = lambda patch, module: called.append(patch) or apply(patch, module)
    patching.install()
    wanted = {patch for patch in patching.PATCHES if patch.module != "sentence_transformers"}
    for patch in wanted:
        importlib.import_module(patch.module)
    assert set(called) == wanted


@pytest.mark.without_sdk
@pytest.mark.parametrize(("module", "name"), NEEDS)
def test_a_name_that_is_gone_gets_one_message_with_the_release(module, name):
    owner, _, last = name.rpartition(".")
    holder = importlib.import_module(module)
    delattr(operator.attrgetter(owner)(holder) if owner else holder, last)
    with pytest.warns(GaudiWarning) as heard:
        patching.install()
    (message,) = tiny.our_warnings(heard)
    assert f"{sys.modules[module.partition('.')[0]].__version__} has no {name}, so" in message


@pytest.mark.without_sdk
def test_accelerate_keeps_the_device_where_it_can_be_read_without_choosing_one():
    assert "device" not in PartialState._shared_state
    PartialState()
    assert PartialState._shared_state["device"] == torch.device("cpu")


def test_torch_has_a_module_getattr_that_is_asked_for_a_device_it_lacks():
    with pytest.raises(AttributeError, match="no_such_device"):
        vars(torch)["__getattr__"]("no_such_device")


def test_trl_names_its_default_folder_after_the_trainer():
    assert (trl.SFTTrainer._name, trl.DPOTrainer._name) == ("SFT", "DPO")


def test_argparse_lists_its_options_by_each_spelling():
    parser = Parser()
    action = parser.add_argument("--one_name", "--one-name")
    assert parser._option_string_actions["--one-name"] is action
