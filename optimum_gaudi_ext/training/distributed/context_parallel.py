"""`--context_parallel_size`: the trainer sees whole batches, and only the model sees slices.

It refuses a model or a setting that it would train wrongly.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from accelerate.utils import recursively_apply

from optimum_gaudi_ext.modeling import introspection, ulysses_attention
from optimum_gaudi_ext.modeling.attention import follows_the_interface
from optimum_gaudi_ext.parallel.groups import current_groups
from optimum_gaudi_ext.parallel.ulysses import join_slices
from optimum_gaudi_ext.planning.messages import GaudiError
from optimum_gaudi_ext.planning.speed import FUSED_ATTENTION, SpeedFlags
from optimum_gaudi_ext.runtime.attributes import swapped

_ATTENTION_LAYERS = {"full_attention", "sliding_attention"}
_LENGTH_DEPENDENT_ROPE = {"dynamic", "longrope"}


class ContextParallel:
    """It does nothing at a size of 1."""

    def __init__(self, args: Any, autocast: bool) -> None:
        self._args, self._size, self._autocast = args, args.context_parallel_size, autocast
        self._is_checked = False
        self.whole_batch: Any = None  # In evaluation, where the stock step counts what it is given.

    def prepare(self, model: torch.nn.Module, flags: SpeedFlags) -> None:
        if self._size > 1:
            self._model = _checked_model(model, self._size)
            ulysses_attention.use_ulysses(self._model, flags.attn_implementation == FUSED_ATTENTION)

    def check_settings(self, has_own_loss: bool, takes_count: bool) -> None:
        args = self._args
        settings = {
            "a custom loss, which would see one slice": has_own_loss,
            "--label_smoothing_factor": args.label_smoothing_factor,
            "--average_tokens_across_devices False": not args.average_tokens_across_devices,
            "--attn_implementation eager": args.attn_implementation == "eager",
            "--neftune_noise_alpha, whose scale depends on the length": args.neftune_noise_alpha,
            "--predict_with_generate": getattr(args, "predict_with_generate", False),
            "--use_cache": args.use_cache,
            "a model whose loss takes no num_items_in_batch": not takes_count,
        }
        for name, given in settings.items():
            if given and self._size > 1:
                refuse(name)

    @contextmanager
    def sliced(self, wrapped: Any, batch: Any) -> Iterator[Any]:
        """Yields this rank's slice. The block must hold the backward pass too."""
        if (group := self._group(wrapped, batch)) is None:
            yield batch
            return
        with ulysses_attention.sliced(batch, group) as local:
            yield local

    def evaluate(
        self, step: Callable[[Any, bool], Any], wrapped: Any, batch: Any, loss_only: bool
    ) -> Any:
        if (group := self._group(wrapped, batch)) is None:
            return step(batch, loss_only)
        with swapped(self, "whole_batch", batch), ulysses_attention.sliced(batch, group) as local:
            loss, logits, labels = step(local, loss_only)
        if logits is not None:
            logits = recursively_apply(join_slices, logits, group, batch["input_ids"].shape[1])
        return loss, logits, None if labels is None else batch["labels"]

    def _group(self, wrapped: Any, batch: Any) -> Any:
        if self._size == 1 or (groups := current_groups()) is None:
            return None
        _check_batch(batch)
        if not self._is_checked:
            self._compare_with_whole_sequences(wrapped, groups.sequence)
            self._is_checked = True
        return groups.sequence

    def _compare_with_whole_sequences(self, wrapped: Any, group: Any) -> None:
        """No list of names is complete, so run a short batch, sliced and whole."""
        device, length = self._args.device, 4 * group.size()
        tokens = (torch.arange(2 * length).view(2, length) * 7 % 13 + 1).to(device)
        mask = (torch.arange(length) >= torch.tensor([[0], [2]])).long().to(device)
        batch: dict[str, Any] = {"input_ids": tokens, "attention_mask": mask, "labels": tokens}
        batch["num_items_in_batch"] = 1
        with introspection.dry_run(wrapped):
            whole = wrapped(**batch)
            with ulysses_attention.sliced(batch, group) as local:
                part = wrapped(**local)

        expected = whole.logits.float().chunk(group.size(), dim=1)[group.rank()]
        loss = part.loss.float().clone()
        dist.all_reduce(loss, group=group)
        errors = [(part.logits - expected).norm() / expected.norm(), (loss / whole.loss - 1).abs()]
        error = torch.stack(errors).max().nan_to_num(1.0)
        dist.all_reduce(error, dist.ReduceOp.MAX)  # All ranks must agree, or some would hang.
        if error.item() > introspection.rounding_tolerance(wrapped, self._autocast):
            name = type(self._model).__name__
            refuse(f"{name}: on a test batch, its results on slices and whole sequences differed")


def refuse(what: str) -> NoReturn:
    raise GaudiError(f"--context_parallel_size can't be used with {what}. Drop the flag.")


def _checked_model(model: torch.nn.Module, size: int) -> Any:
    """Returns the Transformers model inside."""
    inner, name = introspection.stock_model(model), type(model).__name__
    if inner is None or inner.config.is_encoder_decoder or not inner.can_generate():
        refuse(f"{name}, which is not a Transformers decoder")
    config = inner.config.get_text_config()
    other_layers = set(getattr(config, "layer_types", None) or ()) - _ATTENTION_LAYERS
    if other_layers:
        refuse(f"{name}'s recurrent or other layers ({', '.join(sorted(other_layers))})")
    if not any(map(follows_the_interface, introspection.stock_models(inner))):
        refuse(f"{name}, which is recurrent or has attention outside the sdpa interface")
    if config.num_attention_heads % size:
        refuse(f"{name}'s {config.num_attention_heads} heads, which {size} does not divide")
    rope = getattr(config, "rope_parameters", None) or {}
    kinds = {part.get("rope_type") for part in (rope, *rope.values()) if isinstance(part, dict)}
    if kinds := kinds & _LENGTH_DEPENDENT_ROPE:
        refuse(f"{name}'s {kinds.pop()} RoPE, which depends on the length that a rank sees")
    if getattr(config, "output_router_logits", False):
        refuse(f"{name}'s router loss, which needs the whole sequence")
    return inner


def _check_batch(batch: Any) -> None:
    tokens = batch.get("input_ids") if isinstance(batch, Mapping) else None
    if tokens is None or tokens.dim() != 2:
        refuse("batches that have no input_ids")
    for key, value in batch.items():
        if torch.is_tensor(value) and value.dim() > 1 and value.shape[1:] != tokens.shape[1:]:
            refuse(f"a batch's {key}, which is not shaped like its input_ids")
