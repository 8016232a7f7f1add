"""From options to a final plan: plan, load the SDK as planned, then plan again with its cards."""

import random

import numpy
import torch
from transformers.trainer_utils import set_seed
from transformers.utils import import_utils

from optimum_gaudi_ext.integrations import optimum_habana
from optimum_gaudi_ext.planning.config import GaudiConfig
from optimum_gaudi_ext.planning.inputs import Options
from optimum_gaudi_ext.planning.messages import refuse_if_strict, report
from optimum_gaudi_ext.planning.plan import Plan, make_plan, named_config
from optimum_gaudi_ext.runtime import sdk
from optimum_gaudi_ext.runtime.autocast_ops import correct_default_lists
from optimum_gaudi_ext.runtime.host import read_host, with_devices

_seeds_for_the_card: list[int] = []  # The last one that was set before the SDK loaded.


def make_and_apply_plan(
    options: Options, strict: bool, notices: list[str], config: GaudiConfig | None = None
) -> tuple[Plan, GaudiConfig | None]:
    """Return the plan and its config, having reported `notices` and the plan's own."""
    host = read_host()
    config, config_notices = (config, []) if config else named_config(options, host)
    notices = [*notices, *config_notices]
    plan = make_plan(options, config, host)
    if host.cards is None and plan.sdk_mode:
        refuse_if_strict([*notices, *plan.notices], strict)  # While nothing is fixed yet.
        load_sdk(plan)
        plan = make_plan(options, config, with_devices(host))
    report([*notices, *plan.notices], strict)
    load_sdk(plan)
    if plan.device == "hpu":
        sdk.require_working_backward()
        if not optimum_habana.is_available():  # Its own models are written for the SDK's lists.
            correct_default_lists()
        _forget_early_probes()
        if _seeds_for_the_card:
            torch.get_device_module("hpu").manual_seed_all(_seeds_for_the_card.pop())
    return plan, config


def seed_without_loading(seed: int) -> None:
    """The stock `set_seed` looks for the HPU, which loads the SDK before the flags are read."""
    _seeds_for_the_card.clear()
    if sdk.is_loaded() or not sdk.is_installed():
        set_seed(seed)
        return
    random.seed(seed)
    numpy.random.seed(seed)
    torch.manual_seed(seed)
    _seeds_for_the_card.append(seed)


def load_sdk(plan: Plan) -> None:
    """Declare the autocast lists, set the mode and load the SDK. Safe to repeat."""
    if plan.sdk_mode:
        sdk.load(plan.sdk_mode, plan.autocast_ops, plan.max_ops_per_graph)


def _forget_early_probes() -> None:
    """With PT_HPU_LAZY_MODE=0, Transformers remembers "no HPU" if asked before the SDK loaded."""
    if not import_utils.is_torch_hpu_available():
        for probe in ("is_torch_hpu_available", "is_torch_bf16_gpu_available", "is_habana_gaudi1"):
            getattr(getattr(import_utils, probe), "cache_clear", lambda: None)()
