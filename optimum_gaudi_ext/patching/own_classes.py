"""What `run` adds to our own classes, whether a program names them or is given them."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

from optimum_gaudi_ext.patching import flags, gpu_settings
from optimum_gaudi_ext.patching.adoption import is_adopted
from optimum_gaudi_ext.planning.messages import report, speaks_for_its_machine
from optimum_gaudi_ext.runtime import environment
from optimum_gaudi_ext.runtime.attributes import swapped

_BACKEND_VARIABLE = "ACCELERATE_DYNAMO_BACKEND"
are_named = False  # Whether the program has built one of them by its name.
_printed_plan = False


def patch_arguments(module: Any) -> None:
    ours = module.GaudiArgumentsMixin.__post_init__

    @functools.wraps(ours)
    def set_up(self: Any) -> None:
        _note(self)
        apply_flags(self)
        ours(self)

    module.GaudiArgumentsMixin.__post_init__ = set_up


def apply_flags(arguments: Any) -> None:
    if flags.forbid_compiling():
        environment.write({_BACKEND_VARIABLE: None})
        arguments.torch_compile = False
        arguments.torch_compile_backend = arguments.torch_compile_mode = None
    for name, value in flags.given().items():
        setattr(arguments, name, value)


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
    ours = module.GaudiAccelerator.__init__
    names = {name: name for name in inspect.signature(ours).parameters}
    names["gaudi_config_name"] = "gaudi_config"

    @functools.wraps(ours)
    def build(self: Any, *positional: Any, **keywords: Any) -> None:
        _note(self)
        if flags.forbid_compiling():
            environment.write({_BACKEND_VARIABLE: None})
            keywords |= {"torch_compile": False, "dynamo_backend": None, "dynamo_plugin": None}
        keywords |= {names[name]: value for name, value in flags.given().items() if name in names}
        ours(self, *positional, **keywords)

    def telling(prepare: Callable[..., Any]) -> Callable[..., Any]:
        """Not when it is built: programs with a trainer build one just to learn their rank."""

        @functools.wraps(prepare)
        def prepare_and_tell(self: Any, *positional: Any, **keywords: Any) -> Any:
            is_outermost, had_models = "_gaudi_prepares" not in vars(self), bool(self._models)
            with swapped(self, "_gaudi_prepares", True):
                prepared = prepare(self, *positional, **keywords)
            if is_outermost and self._models and not had_models:
                given = flags.given()
                strict = given.pop("gaudi_strict", False)
                if others := ", ".join(f"--{name}" for name in given if name not in names):
                    report([f"A hand-written loop has no use for {others}. Drop that."], strict)
                _tell(self, strict)
            return prepared

        return prepare_and_tell

    module.GaudiAccelerator.__init__ = build
    for name in ("prepare", "prepare_model"):
        setattr(module.GaudiAccelerator, name, telling(getattr(module.GaudiAccelerator, name)))


def _note(built: object) -> None:
    global are_named
    if not is_adopted(built):
        are_named = True
        flags.note_read()  # They may be for optimum-habana's trainer.


def _tell(planned: Any, strict: bool) -> None:
    """A program that doesn't know of the plan can't print it."""
    global _printed_plan
    flags.note_read()
    gpu_settings.give_notice(strict)
    if is_adopted(planned) and not _printed_plan and speaks_for_its_machine():
        _printed_plan = True
        print(planned.gaudi_plan, file=sys.stderr)
