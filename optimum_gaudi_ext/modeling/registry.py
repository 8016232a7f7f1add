"""Every replacement, in the order in which they are applied."""

from optimum_gaudi_ext.modeling import attention, rms_norm, rotary, rotary_angles, unsupported

REPLACEMENTS = (
    unsupported.NO_HUB_KERNELS,
    unsupported.EAGER_EXPERTS,
    rotary_angles.FP32_ROTARY_ANGLES,
    attention.FUSED_SDPA,
    rms_norm.FUSED_RMS_NORM,
    rotary.FUSED_ROTARY,
)
