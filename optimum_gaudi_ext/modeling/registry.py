"""Every replacement, in the order in which they are applied."""

from optimum_gaudi_ext.modeling import (
    attention,
    chunked_loss,
    experts,
    fused_experts,
    generation,
    masks,
    missing_operators,
    real_rotary,
    rms_norm,
    rotary,
    rotary_angles,
    shared_casts,
    speech,
    unsupported,
)

REPLACEMENTS = (
    unsupported.NO_HUB_KERNELS,
    masks.STATIC_MASKS,
    rotary_angles.FP32_ROTARY_ANGLES,
    real_rotary.REAL_ROTARY,
    experts.STATIC_EXPERTS,
    unsupported.EAGER_EXPERTS,
    missing_operators.MISSING_OPERATORS,
    speech.STATIC_SPEC_AUGMENT,
    chunked_loss.CHUNKED_LOSS,
    generation.STATIC_GENERATION,
    attention.FUSED_SDPA,
    rms_norm.FUSED_RMS_NORM,
    rotary.FUSED_ROTARY,
    fused_experts.FUSED_EXPERTS,
    speech.FUSED_CTC,
    shared_casts.SHARED_CASTS,
)
