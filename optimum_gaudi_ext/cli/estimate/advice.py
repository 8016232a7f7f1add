"""The first changes that make a job fit. Each that is offered has been traced."""

import importlib.util
import json
from collections.abc import Iterator

from transformers import TrainingArguments

from optimum_gaudi_ext.cli.estimate.engines import MARGIN
from optimum_gaudi_ext.cli.estimate.estimator import Estimate, Estimator
from optimum_gaudi_ext.cli.estimate.weights import NF4_BYTES

_MORE_CARDS = (2, 4, 8, 16, 32, 64, 128, 256)
_IS_RENAMED = hasattr(TrainingArguments, "activation_checkpointing")
_RECOMPUTE = "--activation_checkpointing" if _IS_RENAMED else "--gradient_checkpointing"
_EAGER = ["--use_lazy_mode", "False"]
_EACH_BATCH = json.dumps({"gradient_accumulation_kwargs": {"sync_each_batch": True}})
_ROOM = 0.85  # Of a card, beyond which weights and their state leave none for a step.


def advise(estimator: Estimator, given: Estimate) -> list[Estimate]:
    """One way on these cards. If that changes what is trained, one on more cards too."""
    tried = (_relieve(estimator, given, *layout) for layout in _on_these_cards(given))
    found = [here] if (here := next(filter(None, tried), None)) else []
    if not (here and here.job.lora == given.job.lora) and not given.engine.in_4bit:
        layouts = (_sharded(given, cards) for cards in _MORE_CARDS if cards > given.engine.cards)
        roomy = (layout for layout in layouts if layout[2] < _ROOM * given.card.usable)
        if (layout := next(roomy, None)) and (more := _relieve(estimator, given, *layout, True)):
            found.append(more)
    return found


Layout = tuple[int, list[str], float]  # Cards, flags, and about what each card holds all the time.


def _on_these_cards(given: Estimate) -> Iterator[Layout]:
    engine, weights, cards = given.engine, given.weights, given.engine.cards
    yield cards, [], _held(given)
    can_shard = cards > 1 and not (engine.shards_weights or engine.in_4bit or engine.zero)
    if can_shard:
        yield _sharded(given, cards)
    if not importlib.util.find_spec("peft"):  # It could not be traced.
        return
    lora = [] if given.job.lora else ["--lora_rank", "16"]
    frozen = weights.total * (4 if given.job.dtype == "fp32" else 2)
    if lora:
        yield cards, lora, frozen / (cards if engine.shards_weights else 1)
    if lora and can_shard:
        yield cards, lora + _sharded(given, cards)[1], frozen / cards
    if not (engine.shards_weights or engine.in_4bit):
        flags = [*lora, "--load_in_4bit", *_EAGER * given.is_lazy]
        yield cards, flags, weights.total * NF4_BYTES


def _sharded(given: Estimate, cards: int) -> Layout:
    if given.engine.shards_weights or given.engine.zero:  # FSDP can't be added to these.
        return cards, [], _held(given.on(cards))
    return cards, ["--fsdp", "full_shard", *_EAGER * given.is_lazy], _held(given.on(1)) / cards


def _held(estimate: Estimate) -> float:
    return estimate.memory.weights + estimate.memory.gradients + estimate.memory.optimizer


def _relieve(
    estimator: Estimator,
    given: Estimate,
    cards: int,
    flags: list[str],
    held: float,
    may_add_cards: bool = False,
) -> Estimate | None:
    """Adds recomputation, and then takes fewer rows at a time, as far as that is needed.

    A trace takes seconds, so those that can't fit even at best are left out.
    """
    if held > _ROOM * given.card.usable:
        return None
    found, room = given, given.card.usable - held
    is_new = bool(flags) or cards != given.engine.cards
    per_row = (1 + MARGIN) * given.step.activations / given.rows
    if is_new and per_row * given.rows < room:
        found = estimator.estimate(cards, flags)
        is_new = False
    if not found.fits and given.may_add_recomputation:
        flags, is_new = [*flags, _RECOMPUTE], True
        inputs = given.weights.layers * given.length * given.weights.hidden_size * 2
        per_row = per_row / given.weights.layers + (1 + MARGIN) * inputs / given.engine.splits
    most = given.rows - (not is_new)
    while most and not found.fits:
        sizes = (n for n in range(most, 0, -1) if given.rows % n == 0 and n * per_row < room)
        rows = next(sizes, 1)
        found = estimator.estimate(cards, [*flags, *_fewer_rows(given, rows, "--fsdp" in flags)])
        most, per_row = rows - 1, (found.needed - held) / rows
    more = (found.on(count) for count in _MORE_CARDS if count > cards and may_add_cards)
    return next((one for one in (found, *more) if one.fits), None)


def _fewer_rows(given: Estimate, rows: int, adds_fsdp: bool) -> list[str]:
    """With as many rows in a step as before."""
    steps, named = given.accumulation * given.rows // rows, given.job.training
    flags = [f"--per_device_train_batch_size={rows}", f"--gradient_accumulation_steps={steps}"]
    flags = flags if rows < given.rows else []
    if "per_device_eval_batch_size" in named:
        flags.append(f"--per_device_eval_batch_size={rows}")
    flags = [word for flag in flags for word in flag.split("=")]
    holds_whole = (adds_fsdp or given.engine.fsdp is not None) and steps > 1
    if holds_whole and not given.job.lora and "accelerator_config" not in named:
        flags += ["--accelerator_config", _EACH_BATCH]  # Or each card would keep whole gradients.
    return flags
