"""Whether the SDK's fused optimizer and fused clipping are used."""

from optimum_gaudi_ext.planning.config import GaudiConfig
from optimum_gaudi_ext.planning.decision import Decision
from optimum_gaudi_ext.planning.inputs import Options


def decide_fused_adam(options: Options, config: GaudiConfig, device: str) -> Decision[bool]:
    if device != "hpu":
        return Decision(False, "not on the HPU")
    if not config.use_fused_adam:
        return Decision(False, "off in the Gaudi config")
    if options.chosen_optimizer:
        return Decision(False, f"{options.chosen_optimizer} wins")
    if options.fsdp:
        return Decision(False, "the fused kernel can't take FSDP's sharded tensors")
    return Decision(True, "no other optimizer was chosen")


def decide_fused_clip_norm(options: Options, config: GaudiConfig, device: str) -> Decision[bool]:
    if device != "hpu":
        return Decision(False, "not on the HPU")
    if not config.use_fused_clip_norm:
        return Decision(False, "off in the Gaudi config")
    if not options.clips_gradients:
        return Decision(False, "--max_grad_norm turns clipping off")
    if options.deepspeed:
        return Decision(False, "DeepSpeed clips the gradients itself")
    if options.fsdp:
        return Decision(False, "FSDP shards the gradients, and the fused kernel sees one shard")
    if options.mixed_precision == "fp16":
        return Decision(False, "fp16 gradients must be unscaled first")
    return Decision(True, "each process holds whole gradients")
