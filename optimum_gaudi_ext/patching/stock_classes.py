"""Where a stock class hands an object over to ours.

It is the stock constructor that does so, since a subclass may call it by name and not by `super()`.
"""

import functools
import importlib
import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from packaging.version import Version

from optimum_gaudi_ext.patching import flags, gpu_settings, own_classes
from optimum_gaudi_ext.runtime import sdk

_in_a_trainer = ContextVar("in_a_trainer", default=False)


def patch_arguments(module: Any) -> None:
    _hand_over(module.TrainingArguments, "__post_init__", "arguments")


def patch_trainer(module: Any) -> None:
    _hand_over(module.Trainer, "__init__", "trainers", "optimum_gaudi_ext:GaudiTrainer")
    stock = module.Trainer.create_accelerator_and_postprocess

    @functools.wraps(stock)
    def create_accelerator(self: Any) -> None:
        """A trainer's own accelerator stays stock."""
        before = _in_a_trainer.set(True)
        try:
            stock(self)
        finally:
            _in_a_trainer.reset(before)

    module.Trainer.create_accelerator_and_postprocess = create_accelerator


def patch_seq2seq_trainer(module: Any) -> None:
    ours = "optimum_gaudi_ext:GaudiSeq2SeqTrainer"
    _hand_over(module.Seq2SeqTrainer, "__init__", "trainers", ours)


def patch_trl_trainer(module: Any) -> None:
    """In an older TRL, they are handed over where they call the Trainer's constructor."""
    if _has("trl", "1.20"):
        wanted = module.__name__.rpartition(".")[2].replace("_", "")
        name = next(name for name in vars(module) if name.lower() == wanted)
        ours = f"optimum_gaudi_ext.trl:Gaudi{name}"
        _hand_over(getattr(module, name), "__init__", "trainers", ours)


def patch_sentence_transformers(module: Any) -> None:
    if flags.are_handed_down() and sdk.is_installed() and _has(module.__name__, "6.3"):
        # Now, since it also keeps `encode()` from making a model that can't train.
        ours = importlib.import_module("optimum_gaudi_ext.sentence_transformers").__name__
        stock = module.SentenceTransformerTrainer
        _hand_over(stock, "__init__", "trainers", f"{ours}:SentenceTransformerGaudiTrainer")


def patch_accelerator(module: Any) -> None:
    _hand_over(module.Accelerator, "__init__", "accelerators", unless=_in_a_trainer.get)
    stock = module.Accelerator.prepare_optimizer

    @functools.wraps(stock)
    def prepare_optimizer(self: Any, optimizer: Any, *rest: Any, **named: Any) -> Any:
        if self.device.type == "hpu" and is_wanted() and not own_classes.are_named:
            gpu_settings.replace_in_optimizer(optimizer)
        return stock(self, optimizer, *rest, **named)

    module.Accelerator.prepare_optimizer = prepare_optimizer


def _hand_over(
    cls: type, name: str, part: str, *more: str, unless: Callable[[], bool] = bool
) -> None:
    """`take_over` of that file of this folder does the method's work, or returns False."""
    stock = getattr(cls, name)

    @functools.wraps(stock)
    def method(self: Any, *positional: Any, **keywords: Any) -> None:
        if not unless() and is_wanted():
            take_over = importlib.import_module(f"{__package__}.{part}").take_over
            if take_over(self, stock, positional, keywords, *more):
                return
        stock(self, *positional, **keywords)

    setattr(cls, name, method)


def is_wanted() -> bool:
    """With Transformers 4, a program has optimum-habana's classes, or ours, or none."""
    if not (flags.are_handed_down() and (sdk.is_installed() or flags.given())):
        return False
    return "transformers" not in sys.modules or _has("transformers", "5")


def _has(package: str, release: str) -> bool:
    return Version(sys.modules[package].__version__).release >= Version(release).release
