"""Mixed precision, and the operator lists that the SDK's autocast reads at load."""

from optimum_gaudi_ext.planning.config import GaudiConfig
from optimum_gaudi_ext.planning.decision import Decision
from optimum_gaudi_ext.planning.inputs import Host, OpLists, Options
from optimum_gaudi_ext.planning.messages import GaudiError
from optimum_gaudi_ext.planning.mode import LOAD_ORDER_FIXES

BF16_OPS_VARIABLE = "PT_HPU_AUTOCAST_LOWER_PRECISION_OPS_LIST"
FP32_OPS_VARIABLE = "PT_HPU_AUTOCAST_FP32_OPS_LIST"

# SDK 1.19's. It gives no way to ask, and a file replaces the whole list.
SDK_BF16_OPS = (
    *("addmm", "addbmm", "baddbmm", "bmm", "dot", "linear", "matmul", "mm", "mv"),
    *("conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"),
    *("batch_norm", "group_norm", "instance_norm", "layer_norm"),
    *("dropout", "feature_dropout", "leaky_relu", "mean", "mul"),
    *("softmax", "log_softmax", "scaled_dot_product_attention"),
)
# Where autocast departs from the SDK's default lists, for CUDA's rules.
UNCAST_OPS = ("mul", "mean", "embedding", "dropout", "feature_dropout", "topk")
FP32_OPS = (
    *("softmax", "log_softmax", "layer_norm", "group_norm"),
    # The card hands these to the CPU, which has them in no 16-bit type.
    *("linalg_solve_triangular", "triangular_solve", "linalg_solve", "linalg_inv", "inverse"),
    *("linalg_cholesky", "cholesky_solve", "linalg_qr", "linalg_svd", "linalg_eigh"),
    *("linalg_det", "linalg_slogdet", "logdet", "linalg_pinv"),
)


def decide_precision(options: Options, config: GaudiConfig, device: str) -> Decision[str]:
    """The value is one of Accelerate's names: "no", "bf16", "fp16" or "fp8"."""
    if options.fp8 and device != "hpu":
        raise GaudiError(
            f"--fp8 needs a Gaudi 2 or later, but this run is on {device}. Drop --fp8, or use "
            "--bf16 instead."
        )
    if options.fp8:
        return Decision("fp8", "--fp8")
    if options.mixed_precision != "no":
        return Decision(options.mixed_precision, f"{options.mixed_precision} was asked for")
    if options.deepspeed:
        return Decision("no", "the DeepSpeed config decides")
    if device == "hpu" and config.use_torch_autocast:
        return Decision("bf16", "use_torch_autocast in the Gaudi config")
    return Decision("no", "no lower precision was asked for")


def decide_weights(options: Options, precision: str, device: str) -> Decision[str]:
    """The dtype of the weights that train: "fp32", "bf16" or "as loaded"."""
    if options.pure_bf16 and precision == "fp16":
        raise GaudiError("--pure_bf16 and --fp16 exclude each other. Drop one of the two.")
    notice = None
    if options.deepspeed or options.fsdp:
        if options.pure_bf16:
            notice = "--pure_bf16 has no effect: DeepSpeed and FSDP keep weights in fp32. Drop it."
        if options.deepspeed or precision != "no":
            return Decision("as loaded", "the engine casts them", notice)
    elif options.pure_bf16:
        return Decision("bf16", "--pure_bf16")
    if device == "hpu":
        return Decision("fp32", "16 bits would lose most updates", notice)
    return Decision("as loaded", "not on the HPU", notice)


def decide_autocast_ops(
    options: Options, config: GaudiConfig, host: Host, device: str
) -> Decision[OpLists]:
    if device != "hpu":
        return Decision(OpLists(), "not on the HPU")
    if options.deepspeed:
        return Decision(OpLists(), "DeepSpeed handles precision")
    if not (options.mixed_precision in ("bf16", "fp8") or options.fp8 or config.use_torch_autocast):
        return Decision(OpLists(), "bf16 autocast is off")
    if options.cpu_amp:
        return Decision(
            OpLists(),
            "--half_precision_backend cpu_amp",
            "--half_precision_backend cpu_amp declares no operator lists, and autocast follows the "
            "device, so it runs on the HPU with the SDK's lists. Drop the flag to use those of "
            "the Gaudi config.",
        )

    wanted = _wanted_lists(config, host.user_ops)
    if host.loaded_mode and _effective(wanted, host) != _effective(host.declared_ops, host):
        if wanted != OpLists():
            raise GaudiError(
                "The Gaudi config's autocast lists come too late: the SDK reads them once, at "
                "load, and it is already loaded with other lists. Name the config with "
                "--gaudi_config_name in the process's first training arguments, with --bf16 or "
                f"use_torch_autocast on. {LOAD_ORDER_FIXES}"
            )
        return Decision(
            host.declared_ops,
            "fixed when the SDK loaded",
            "The autocast lists of an earlier Gaudi config stay in force, as the SDK reads them "
            "once. Use a new process, without that config, to get the SDK's own lists.",
        )
    if wanted == OpLists():
        return Decision(wanted, "the Gaudi config lists no operators")
    return Decision(wanted, "listed in the Gaudi config", _overridden(config, host.user_ops))


def _wanted_lists(config: GaudiConfig, user_ops: OpLists) -> OpLists:
    bf16 = None if config.autocast_bf16_ops is None else tuple(config.autocast_bf16_ops)
    fp32 = None if config.autocast_fp32_ops is None else tuple(config.autocast_fp32_ops)
    if fp32:  # The SDK lets its bf16 list win, so these must leave it.
        default = tuple(op for op in SDK_BF16_OPS if op not in (*UNCAST_OPS, *FP32_OPS))
        bf16 = tuple(op for op in _first(bf16, user_ops.bf16, default) or () if op not in fp32)
    return OpLists(bf16, fp32)


def _effective(declared: OpLists, host: Host) -> tuple[set[str], set[str] | None]:
    bf16 = _first(declared.bf16, host.user_ops.bf16, SDK_BF16_OPS)
    fp32 = _first(declared.fp32, host.user_ops.fp32)
    return set(bf16 or ()), None if fp32 is None else set(fp32)


def _first(*lists: tuple[str, ...] | None) -> tuple[str, ...] | None:
    return next((ops for ops in lists if ops is not None), None)


def _overridden(config: GaudiConfig, user_ops: OpLists) -> str | None:
    variables = [
        variable
        for variable, exported, configured in (
            (BF16_OPS_VARIABLE, user_ops.bf16, config.autocast_bf16_ops),
            (FP32_OPS_VARIABLE, user_ops.fp32, config.autocast_fp32_ops),
        )
        if exported is not None and configured is not None and set(exported) != set(configured)
    ]
    if not variables:
        return None
    return (
        f"The Gaudi config's autocast lists replace those named by {' and '.join(variables)}. "
        "Keep each list in one place."
    )
