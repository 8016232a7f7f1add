"""What building the arguments does on each kind of host, and in what order, with no device."""

import os
import sys
import types
from functools import cached_property
from pathlib import Path
from unittest import mock

import pytest
import torch
from transformers import TrainingArguments

from optimum_gaudi_ext import GaudiError, GaudiTrainingArguments, GaudiWarning
from optimum_gaudi_ext.runtime import autocast_lists, host, sdk, switches
from optimum_gaudi_ext.training import arguments
from optimum_gaudi_ext.training.flags import startup
from tests.support.cases import config_file

BF16_VARIABLE = "PT_HPU_AUTOCAST_LOWER_PRECISION_OPS_LIST"


class FakeHost:
    """An installed SDK, and the parent's part of the set-up. Records what happens."""

    def __init__(self):
        self.events, self.cards, self.mode, self.load_error = [], 1, None, None
        self.environment_at_load = None

    def import_sdk(self, name):
        if self.load_error:
            raise self.load_error
        self.environment_at_load = dict(os.environ)
        self.mode = "lazy" if os.environ["PT_HPU_LAZY_MODE"] == "1" else "eager"
        self.events.append(f"load {self.mode}")

    def parent_setup(self, args):
        self.events.append("partial state")
        device = torch.device("hpu:0" if self.cards and self.mode and not args.use_cpu else "cpu")
        args.distributed_state = types.SimpleNamespace(device=device, num_processes=1)
        return device

    def record(self, event, result=None):
        return lambda *_: self.events.append(event) or result


@pytest.fixture
def fake(monkeypatch):
    fake = FakeHost()
    parent_setup = cached_property(fake.parent_setup)
    parent_setup.__set_name__(TrainingArguments, "_setup_devices")
    parent_module = sys.modules[TrainingArguments.__module__]
    for target, name, replacement in [
        (sdk, "importlib", types.SimpleNamespace(import_module=fake.import_sdk)),
        (sdk, "is_installed", lambda: True),
        (sdk, "incomplete_install", lambda: None),
        (sdk, "is_loaded", lambda: fake.mode is not None),
        (sdk, "loaded_mode", lambda: fake.mode),
        (sdk, "card_count", lambda: fake.cards),
        (sdk, "require_working_backward", fake.record("backward check")),
        (autocast_lists, "_at_load", None),
        (startup, "correct_default_lists", lambda: None),
        (startup, "_forget_early_probes", lambda: None),
        (switches, "allow_bf16_attention_reduction", fake.record("sdp")),
        (switches, "set_dynamo_flags", fake.record("dynamo", [])),
        (arguments, "ensure_groups", fake.record("groups")),
        (parent_module, "is_torch_bf16_gpu_available", fake.record("parent probes", True)),
        (TrainingArguments, "_setup_devices", parent_setup),
    ]:
        monkeypatch.setattr(target, name, replacement)
    return fake


def test_the_order_of_the_whole_set_up(fake):
    args = GaudiTrainingArguments(
        "out",
        use_lazy_mode=True,
        bf16=True,
        sdp_on_bf16=True,
        gaudi_config_name=config_file(autocast_bf16_ops=["mm", "linear"]),
    )
    assert args.device.type == args.device.type == "hpu"  # Reading it again repeats nothing.
    assert fake.events == [
        *("load lazy", "backward check", "parent probes"),
        *("sdp", "dynamo", "partial state", "groups"),
    ]
    assert Path(fake.environment_at_load[BF16_VARIABLE]).read_bytes() == b"mm\nlinear\n"


@pytest.mark.parametrize(
    ("flags", "load", "device", "backend"),
    [
        ({}, "load eager", "hpu", None),
        ({"use_lazy_mode": False}, "load eager", "hpu", None),
        ({"torch_compile": True}, "load eager", "hpu", "hpu_backend"),
        ({"torchdynamo": "eager"}, "load eager", "hpu", "eager"),
        ({"use_habana": False}, "load eager", "cpu", None),
        ({"use_cpu": True}, "dynamo", "cpu", None),
        ({"no_cuda": True}, "dynamo", "cpu", None),
    ],
)
def test_each_branch_loads_the_sdk_its_way(fake, flags, load, device, backend):
    args = GaudiTrainingArguments("out", **flags)
    assert (fake.events[0], args.device.type, args.torch_compile_backend) == (load, device, backend)


def test_no_card_is_an_error_only_if_a_gaudi_was_asked_for(fake):
    fake.cards = 0
    with pytest.raises(GaudiError, match="no card"):
        GaudiTrainingArguments("out", use_habana=True)
    assert "partial state" not in fake.events
    assert GaudiTrainingArguments("out").device.type == "cpu"


def test_a_refused_load_passes_the_error_on_and_leaves_no_variable(fake):
    fake.load_error = AssertionError("needs the fork")
    before, name = dict(os.environ), config_file(autocast_bf16_ops=["mm"])
    with pytest.raises(GaudiError, match=r"(?s)needs the fork.*--use_lazy_mode False"):
        GaudiTrainingArguments("out", use_lazy_mode=True, bf16=True, gaudi_config_name=name)
    assert os.environ == before


def test_strict_refuses_before_the_sdk_is_loaded(fake):
    with pytest.raises(GaudiError, match="gaudi_strict"):
        GaudiTrainingArguments("out", torch_compile=True, use_lazy_mode=True, gaudi_strict=True)
    assert fake.events == []


def test_a_loaded_sdk_is_not_loaded_again(fake):
    GaudiTrainingArguments("out")
    with pytest.warns(GaudiWarning, match="already loaded in eager"):
        assert GaudiTrainingArguments("out", use_lazy_mode=True).gaudi_plan.mode == "eager"
    assert [event for event in fake.events if "load" in event] == ["load eager"]


def test_another_accelerator_stays_as_stock_picks_it(fake, monkeypatch):
    monkeypatch.setattr(sdk, "is_installed", lambda: False)
    monkeypatch.setattr(host, "_other_accelerator", lambda: "cuda")
    with pytest.warns(GaudiWarning, match="runs on cuda"):
        assert not GaudiTrainingArguments("out", use_habana=True).use_cpu


@pytest.mark.parametrize("failure", [None, RuntimeError("no accelerator")])
def test_only_a_failed_trial_refuses_a_torch_that_names_no_hpu(failure):
    with (
        mock.patch("torch.ones", return_value=torch.ones(1, requires_grad=True)),
        mock.patch("torch.autograd.backward", side_effect=failure) as backward,
    ):
        if failure:
            with pytest.raises(GaudiError, match="gaudi-ext run"):
                sdk.require_working_backward()
        else:
            sdk.require_working_backward()
    backward.assert_called_once()
