"""What `run` adds to our own classes, whether a program names them or is given them."""

import functools
import inspect
import sys
from typing import Any

from optimum_gaudi_ext.patching import flags, gpu_settings
from optimum_gaudi_ext.patching.adoption import is_adopted
from optimum_gaudi_ext.planning.messages import report, speaks_for_its_machine

are_named = False  # Whether the program has built one of them by its name.
_printed_plan = False


def patch_arguments(module: Any) -> None:
    ours = module.GaudiArgumentsMixin.__post_init__

    @functools.wraps(ours)
    def set_up(self: Any) -> None:
        _note(self)
        vars(self).update(flags.taken())
        ours(self)

    module.GaudiArgumentsMixin.__post_init__ = set_up


def patch_trainer(module: Any) -> None:
    ours = module.GaudiTrainerMixin.__init__

    @functools.wraps(ours)
    def build(self: Any, *positional: Any, **keywords: Any) -> None:
        ours(self, *positional, **keywords)
        if self.optimizer is not None and is_adopted(self) and self.gaudi_plan.device == "hpu":
            gpu_settings.replace_in_optimizer(self.optimizer)  # Now, to be in the one notice.
        _tell(self, self.args.gaudi_strict)

    module.GaudiTrainerMixin.__init__ = build


def patch_accelerator(module: Any) -> None:
    ours, prepare = module.GaudiAccelerator.__init__, module.GaudiAccelerator.prepare
    names = {name: name for name in inspect.signature(ours).parameters}
    names["gaudi_config_name"] = "gaudi_config"

    @functools.wraps(ours)
    def build(self: Any, *positional: Any, **keywords: Any) -> None:
        _note(self)
        keywords |= {names[name]: value for name, value in flags.taken().items() if name in names}
        ours(self, *positional, **keywords)

    @functools.wraps(prepare)
    def prepare_and_tell(self: Any, *objects: Any, **keywords: Any) -> Any:
        """Not when it is built: programs with a trainer build one just to learn their rank."""
        had_models, prepared = bool(self._models), prepare(self, *objects, **keywords)
        if self._models and not had_models:
            given = flags.given()
            strict = given.pop("gaudi_strict", False)
            if others := ", ".join(f"--{name}" for name in given if name not in names):
                report([f"A hand-written loop has no use for {others}. Drop that."], strict)
            _tell(self, strict)
        return prepared

    module.GaudiAccelerator.__init__, module.GaudiAccelerator.prepare = build, prepare_and_tell


def _note(built: object) -> None:
    global are_named
    are_named |= not is_adopted(built)


def _tell(planned: Any, strict: bool) -> None:
    """A program that doesn't know of the plan can't print it."""
    global _printed_plan
    gpu_settings.give_notice(strict)
    if is_adopted(planned) and not _printed_plan and speaks_for_its_machine():
        _printed_plan = True
        print(planned.gaudi_plan, file=sys.stderr)
