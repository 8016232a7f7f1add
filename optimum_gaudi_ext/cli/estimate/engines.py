"""What each card holds of a traced step under DDP, ZeRO and FSDP, and with 4-bit weights.

The trace is of one process that holds everything. These are each engine's rules for sharing it.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from optimum_gaudi_ext.cli.estimate.trace import Step
from optimum_gaudi_ext.cli.estimate.weights import NF4_BYTES, Weights

MARGIN = 5 / 6  # Of the activations at their largest.
_LEAST_MARGIN = 0.1  # Of the peak.


@dataclass(frozen=True)
class Engine:
    cards: int = 1
    zero: Mapping[str, Any] | None = None  # The `zero_optimization` of a DeepSpeed config.
    fsdp: Mapping[str, Any] | None = None  # The --fsdp_config.
    accumulates: bool = False
    syncs_each_batch: bool = False
    in_4bit: bool = False
    splits: int = 1  # The cards that share each row.

    @property
    def shards_weights(self) -> bool:
        return self.fsdp is not None or (self.zero or {}).get("stage") == 3


@dataclass(frozen=True)
class Memory:
    """The bytes on one card."""

    step: Step
    weights: float
    optimizer: float
    growing: float  # Gradients that come to be in the backward pass.
    standing: float = 0  # Gradients that are there all the time, and buffers for them.
    gathered: float = 0  # Whole weights of the layers that are at work.
    in_flight: float = 0  # Gradients on their way to other cards.
    update: float = 0

    @property
    def gradients(self) -> float:
        return self.growing + self.standing

    @property
    def peak(self) -> float:
        passes = max(share * self.growing + rest for share, rest in self.step.passes.items())
        return (self.weights + self.optimizer + self.standing) + max(
            passes + self.gathered + self.in_flight,
            self.growing + self.update,
            self.step.evaluation + self.gathered,
        )

    @property
    def margin(self) -> float:
        """For what a card holds beyond the trace. docs/estimate.md has the evidence."""
        return max(MARGIN * self.step.activations, _LEAST_MARGIN * self.peak)


def memory_of(step: Step, weights: Weights, engine: Engine) -> Memory:
    memory = Memory(step, weights.size, step.optimizer, step.gradients, update=step.update)
    width = step.gradients / weights.trained  # Under an engine, that of all arithmetic.
    if engine.zero is not None:
        memory = _zero(memory, weights, engine.zero, engine.cards, width)
    elif engine.fsdp is not None:
        memory = _fsdp(memory, weights, engine, width)
    elif engine.cards > 1:  # DDP's buckets hold a second copy.
        memory = replace(memory, standing=step.gradients)
    if engine.accumulates:
        memory = replace(memory, growing=0, standing=memory.gradients)
    if engine.in_4bit:
        frozen = (weights.size - step.gradients) / (weights.total - weights.trained)
        saved = weights.linear * (frozen - NF4_BYTES)
        whole = weights.largest_linear * frozen
        memory = replace(memory, weights=memory.weights - saved, gathered=whole)
    return memory


def _fsdp(whole: Memory, weights: Weights, engine: Engine, width: float) -> Memory:
    """It keeps the shards that train in fp32, and gathers them in the width of the arithmetic."""
    config, widening = engine.fsdp or {}, 4 / width
    share = 0 if config.get("cpu_offload") else 1 / engine.cards
    reshards = str(config.get("reshard_after_forward")).lower() not in ("false", "shard_grad_op")
    # The layer at work, the next one with its buffer, and the head, which stays whole.
    at_work = 3 * weights.layer + weights.ends if reshards else weights.total + weights.layer
    largest = max(weights.layer, weights.ends) * weights.trained / weights.total
    gradients = whole.growing * widening * share
    if engine.accumulates and not engine.syncs_each_batch:  # Whole, until the last batch.
        gradients = max(gradients, whole.growing)
    return replace(
        whole,
        weights=(whole.weights + whole.growing * (widening - 1)) * share,
        optimizer=whole.optimizer * widening * share,
        growing=gradients,
        gathered=at_work * width,
        in_flight=2 * largest * width,
        update=whole.update * widening * share,
    )


def _zero(whole: Memory, weights: Weights, zero: Any, cards: int, width: float) -> Memory:
    def size(name: str, default: float, auto: float = 1) -> float:
        value = zero.get(name, default)
        return auto * weights.hidden_size**2 if value == "auto" else float(value)

    def on_card(name: str) -> bool:
        return (zero.get(name) or {}).get("device") in (None, "none")

    stage = zero.get("stage", 0)
    share = on_card("offload_optimizer") / (cards if stage else 1)
    mine = weights.trained * share
    bucket = size("reduce_bucket_size", 5e8) * width
    memory = replace(
        whole,
        optimizer=4 * mine + whole.optimizer * 4 / width * share,  # With the weights in fp32.
        growing=whole.growing * (share if stage >= 2 else 1),
        in_flight=bucket * (2 if zero.get("overlap_comm") else 1) * (stage > 0),
        update=(4 + width) * mine,
    )
    if stage < 3:
        return memory
    live = size("stage3_max_live_parameters", 1e9) + size("stage3_prefetch_bucket_size", 5e7, 0.9)
    gathered = min(weights.total, live + max(weights.layer, weights.ends)) * width
    return replace(
        memory,
        weights=whole.weights * on_card("offload_param") / cards,
        growing=0,
        standing=memory.growing + bucket,
        gathered=gathered,
        in_flight=min(weights.trained * width, bucket),
        update=(4 + width) * min(mine, size("sub_group_size", 1e9)),  # Nothing is gathered.
    )
