"""Checkpoints whose files belong each to one rank, and can't be split for another number."""

from pathlib import Path
from typing import Any

from optimum_gaudi_ext.checkpoints import record, stock_layout
from optimum_gaudi_ext.integrations.zero_shards import OPTIMIZER_FILES
from optimum_gaudi_ext.planning.messages import GaudiError

_RIGID = {
    "pytorch_model_fsdp_rank*.bin": "FSDP's LOCAL_STATE_DICT",
    "global_step*/offloaded_tensors": "DeepSpeed's NVMe offload",
    "global_step*/expp_rank_*": "DeepSpeed's expert parallelism",
    "global_step*/*mp_rank_01_*": "DeepSpeed's model parallelism",
}


def require_loadable(checkpoint: Path, args: Any) -> None:
    """FSDP splits its full and its sharded state anew, and `zero_shards.py` DeepSpeed's."""
    ranks = record.world_size(checkpoint) or stock_layout.world_size(checkpoint)
    config = getattr(args.deepspeed_plugin, "deepspeed_config", {})
    if ranks in (0, args.world_size) or config.get("checkpoint", {}).get("load_universal"):
        return
    causes = [
        f"it was saved with {by}" for name, by in _RIGID.items() if any(checkpoint.glob(name))
    ]
    if config and 0 < len(list(checkpoint.glob(OPTIMIZER_FILES))) < ranks:
        causes.append("this disk has only some ranks' files")
    if causes:
        raise GaudiError(
            f"{checkpoint} is sharded for {ranks} cards, and can't be split for {args.world_size}, "
            f"as {causes[0]}. It is left as it is: run the same command on {ranks} cards."
        )
