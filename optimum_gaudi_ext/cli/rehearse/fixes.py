"""The words of each finding: what happens, and what to do about it."""

from optimum_gaudi_ext.cli.rehearse.record import CUDA_DEVICE

_DEVICE = 'Use the device "hpu", or the `device` of the arguments or of GaudiAccelerator.'
NOT_ON_DEVICE = f"{_DEVICE} Drop --use_cpu and --use_habana False."
UNCUT_GRAPH = (
    "Call habana_frameworks.torch.core.mark_step() after backward() and after the optimizer's "
    "step(), or use GaudiAccelerator or GaudiTrainer, which do."
)
BUCKETS = "Pass --shape_buckets 4, which pads batches to a few lengths."
OWN_PADDING = (
    "The model's input changes its shape{}. Pad it to a few shapes in the collator, as "
    "pad_to_multiple_of does."
)
DYNAMIC_SHAPES = "Each dynamic_shape finding is a cause of this."
SAME_OPERATORS = (
    "The model's input keeps its shape, so padding won't help. Keep every other shape, and the "
    "order of operators, the same in each step."
)
UNEVEN_ROWS = "Put rows of like length into one batch, or pack short rows."
FIXED_LENGTH = "Every batch is padded to one length. Lower it, pad to a few lengths, or pack rows."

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
_NEEDS_A_REPLACEMENT = "Train through GaudiTrainer or GaudiAccelerator, whose {} removes this."
# By the start of the library function's name.
_LIBRARY_FIXES = {
    "transformers.trainer.": "Use GaudiTrainer, without --logging_nan_inf_filter.",
    "transformers.masking_utils.": _NEEDS_A_REPLACEMENT.format("static_masks"),
    "transformers.m": "The model's own code does this. No flag removes it; another model may not.",
    "transformers.integrations.moe": _NEEDS_A_REPLACEMENT.format("static_experts"),
    "trl.": "TRL's metrics do this. Our trainers for SFT, DPO and KTO don't; with any other, "
    "larger batches make it matter less.",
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


def for_cpu_operator(operator: str, inside: str | None) -> tuple[str, str]:
    message = (
        f"A card would hand {operator} to the CPU, with a wait and two copies: the operator table "
        "of SDK 1.19 lacks it."
    )
    if operator.startswith("_fused_adam"):
        return message, "Use GaudiTrainer, which has the SDK's fused AdamW, or --optim adamw_torch."
    if inside and inside.startswith("transformers."):
        return message, "The model's own code does this. A later SDK may have the operator."
    return message, "Build it from other operators, or do it in the collator."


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
