"""The SDK's autocast lists, read once at load."""

import os
import warnings
from enum import IntEnum
from pathlib import Path

DEFAULT_LOWER = """
    addbmm addmm baddbmm batch_norm bmm conv1d conv2d conv3d conv_transpose1d conv_transpose2d
    conv_transpose3d dot dropout feature_dropout group_norm instance_norm layer_norm leaky_relu
    linear log_softmax matmul mean mm mul mv scaled_dot_product_attention softmax
"""
DEFAULT_FP32 = """
    acos addcdiv asin atan2 bilinear binary_cross_entropy binary_cross_entropy_with_logits cdist
    cosh cosine_embedding_loss cosine_similarity cross_entropy_loss dist div divide embedding
    embedding_bag erfinv exp expm1 hinge_embedding_loss huber_loss kl_div l1_loss log log10 log1p
    log2 logsumexp margin_ranking_loss mse_loss multi_margin_loss multilabel_margin_loss nll_loss
    pdist poisson_nll_loss pow reciprocal renorm rsqrt sinh smooth_l1_loss soft_margin_loss
    softplus tan topk triplet_margin_loss true_divide truediv
"""
WIDEST = ("add", "addcdiv", "addcmul", "cat", "div", "exp", "mul", "pow", "stack", "sub")
NORMS = ("batch_norm", "group_norm", "instance_norm", "layer_norm")


class Policy(IntEnum):
    LOWER = 0
    LOWER_FIRST_ARGUMENT = 1
    FLOAT32 = 2
    WIDEST = 3


def read_policies() -> dict[str, int]:
    """Give each listed operator its policy. Lower precision beats fp32, which beats widest."""
    policies = dict.fromkeys(WIDEST, Policy.WIDEST)
    for name in _read_list("PT_HPU_AUTOCAST_FP32_OPS_LIST", DEFAULT_FP32):
        policies[name] = Policy.FLOAT32
    for name in _read_list("PT_HPU_AUTOCAST_LOWER_PRECISION_OPS_LIST", DEFAULT_LOWER):
        policies[name] = Policy.LOWER_FIRST_ARGUMENT if name in NORMS else Policy.LOWER
    return {name: int(policy) for name, policy in policies.items()}


def _read_list(variable: str, default: str) -> list[str]:
    if variable in os.environ:
        try:
            # Untrimmed, as in the SDK: a stray space or carriage return disables the entry.
            return Path(os.environ[variable]).read_bytes().decode(errors="replace").split("\n")
        except OSError as error:
            warnings.warn(f"{variable} is unreadable, so the default stays: {error}", stacklevel=1)
    return default.split()
