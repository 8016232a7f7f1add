"""The words of each finding: what happens, and what to do about it."""

from optimum_gaudi_ext.cli.rehearse.recorder import CUDA_DEVICE

_DEVICE = 'Use the device "hpu", or the `device` of the arguments or of GaudiAccelerator.'
NOT_ON_DEVICE = f"{_DEVICE} Drop --use_cpu and --use_habana False."
UNCUT_GRAPH = (
    "Call habana_frameworks.torch.core.mark_step() after backward() and after the optimizer's "
    "step(), or use GaudiAccelerator or GaudiTrainer, which do."
)
NEW_GRAPHS = (
    "Pad batches to a few lengths: --shape_buckets 4 with a Gaudi trainer, or pad_to_multiple_of "
    "in the collator. Keep every other shape, and the order of operators, the same in each step."
)
PADDING = (
    "Pad to a few lengths (--shape_buckets 4) instead of the greatest, batch rows of like length "
    "(--group_by_length), lower max_length, or pack short rows."
)

_READS = {
    "_local_scalar_dense": "A value is read (.item(), float() or `if tensor`)",
    "copy_": "A tensor is copied to the CPU (.cpu() or .tolist())",
    "print": "A tensor is read for printing",
    "synchronize": "synchronize() is called",
}
_STAY_ON_DEVICE = (
    "Keep it on the device (total += loss.detach(); torch.where instead of `if`), and read it "
    "only when you log, every 10 steps or more."
)
# By the start of the library function's name.
_LIBRARY_FIXES = {
    "transformers.trainer.": "Use GaudiTrainer, without --logging_nan_inf_filter.",
    "transformers.masking_utils.": (
        "Pass an attention_mask, and train through GaudiTrainer or GaudiAccelerator with their "
        "fused attention, whose masks are built without reading."
    ),
    "transformers.m": "The model's own code does this. No flag removes it; another model may not.",
    "transformers.integrations.moe": "The model runs its experts one by one. No flag removes it.",
    "trl.": "TRL's metrics do this. No flag removes it; larger batches make it matter less.",
}
_MASK_FIX = (
    "Keep the shape: multiply by the mask or use torch.where, divide by mask.sum() for a mean, "
    "and give a loss ignore_index."
)
_SHAPE_FIXES = {
    "repeat_interleave": "Pass output_size.",
    "bincount": "Count with scatter_add_ into a tensor of fixed size.",
    "unique": "Count with scatter_add_ into a tensor of fixed size, or do it in the collator.",
}

_AUTOCAST = 'Use torch.autocast("hpu", dtype=torch.bfloat16), or --bf16. It needs no GradScaler.'
_CUDA_FIXES = {
    "is_available": f"It is false on a Gaudi, so the CPU may be chosen. {_DEVICE}",
    "empty_cache": "Drop it: the HPU has no such cache.",
    "synchronize": "Use torch.hpu.synchronize(), and only where you measure time.",
    "manual_seed": "Drop it: torch.manual_seed() seeds the HPU too.",
    "manual_seed_all": "Drop it: torch.manual_seed() seeds the HPU too.",
    "set_device": 'Drop it: every rank\'s card is "hpu".',
    "amp": _AUTOCAST,
}


def _library_fix(inside: str) -> str | None:
    return next((fix for start, fix in _LIBRARY_FIXES.items() if inside.startswith(start)), None)


def for_host_read(operator: str, often: str, inside: str) -> tuple[str, str]:
    what = _READS.get(operator, f"The answer of torch.{operator} is read")
    fix = "Wait only where you measure time." if operator == "synchronize" else _STAY_ON_DEVICE
    return f"{what} {often}, and the host waits for the card.", _library_fix(inside) or fix


def for_dynamic_shape(operator: str, often: str, inside: str) -> tuple[str, str]:
    what = "Indexing by a boolean mask" if "index" in operator else operator.lstrip("_")
    fix = next((fix for name, fix in _SHAPE_FIXES.items() if name in operator), _MASK_FIX)
    message = (
        f"{what} gives a shape that depends on the data, {often}. The host waits for it, and "
        "each new size is compiled."
    )
    return message, _library_fix(inside) or fix


def for_cuda(call: str) -> tuple[str, str]:
    if call == CUDA_DEVICE:
        return f"This asks for {call}, which a Gaudi host lacks.", _DEVICE
    if not call.startswith("torch.cuda."):
        return f"{call} turns itself off on a Gaudi, so this runs in fp32.", _AUTOCAST
    fix = _CUDA_FIXES.get(call.removeprefix("torch.cuda."))
    return (
        f"{call} is used, and a Gaudi host has no CUDA.",
        fix or "Use its counterpart in torch.hpu or torch.accelerator, or drop it.",
    )
