"""Refuses a model or a setting that `--context_parallel_size` would train wrongly."""

from collections.abc import Mapping
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from transformers.trainer import Trainer

from optimum_gaudi_ext.planning.messages import GaudiError
from optimum_gaudi_ext.training.context_parallel import sliced
from optimum_gaudi_ext.training.models import can_fuse_attention, on_trial, stock_model

_ATTENTION_LAYERS = {"full_attention", "sliding_attention"}
_LENGTH_DEPENDENT_ROPE = {"dynamic", "longrope"}


def refuse(what: str) -> NoReturn:
    raise GaudiError(f"--context_parallel_size can't be used with {what}. Drop the flag.")


def check_model(model: torch.nn.Module, size: int) -> Any:
    """Return the Transformers model inside."""
    inner, name = stock_model(model), type(model).__name__
    if inner is None or inner.config.is_encoder_decoder or not inner.can_generate():
        refuse(f"{name}, which is not a Transformers decoder")
    config = inner.config.get_text_config()
    other_layers = set(getattr(config, "layer_types", None) or ()) - _ATTENTION_LAYERS
    if other_layers:
        refuse(f"{name}'s recurrent or other layers ({', '.join(sorted(other_layers))})")
    if not can_fuse_attention(inner, insisted=True):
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


def check_trainer(trainer: Any) -> None:
    args = trainer.args
    settings = {
        "a custom loss, which would see one slice": (
            trainer.compute_loss_func or type(trainer).compute_loss is not Trainer.compute_loss
        ),
        "--label_smoothing_factor": args.label_smoothing_factor,
        "--average_tokens_across_devices False": not args.average_tokens_across_devices,
        "--attn_implementation eager": args.attn_implementation == "eager",
        "--neftune_noise_alpha, whose scale depends on the length": args.neftune_noise_alpha,
        "--predict_with_generate": getattr(args, "predict_with_generate", False),
        "--use_cache": args.use_cache,
        "a model whose loss takes no num_items_in_batch": not trainer.model_accepts_loss_kwargs,
    }
    for name, given in settings.items():
        if given:
            refuse(name)


def check_batch(batch: Any) -> None:
    tokens = batch.get("input_ids") if isinstance(batch, Mapping) else None
    if tokens is None or tokens.dim() != 2:
        refuse("batches that have no input_ids")
    for key, value in batch.items():
        if torch.is_tensor(value) and value.dim() > 1 and value.shape[1:] != tokens.shape[1:]:
            refuse(f"a batch's {key}, which is not shaped like its input_ids")


def check_by_trial(trainer: Any, model: torch.nn.Module, group: Any) -> None:
    """No list of names is complete, so compare a short batch, sliced and whole."""
    device, length = trainer.args.device, 4 * group.size()
    tokens = (torch.arange(2 * length).view(2, length) * 7 % 13 + 1).to(device)
    mask = (torch.arange(length) >= torch.tensor([[0], [2]])).long().to(device)
    batch = {"input_ids": tokens, "attention_mask": mask, "labels": tokens, "num_items_in_batch": 1}
    with on_trial(model):
        whole = model(**batch)
        with sliced(batch, group) as local:
            part = model(**local)

    expected = whole.logits.float().chunk(group.size(), dim=1)[group.rank()]
    loss = part.loss.float().clone()
    dist.all_reduce(loss, group=group)
    errors = [(part.logits - expected).norm() / expected.norm(), (loss / whole.loss - 1).abs()]
    error = torch.stack(errors).max().nan_to_num(1.0)
    dist.all_reduce(error, dist.ReduceOp.MAX)  # All ranks must agree, or some would hang.
    if error.item() > trainer._trial_tolerance():
        name = type(stock_model(trainer.model)).__name__
        refuse(f"{name}: in a trial, its results on slices differed from those on whole sequences")
