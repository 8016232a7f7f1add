"""Registers the `hccl` backend, and reads a launcher's rank variables."""

import os

import torch.distributed as dist

from habana_frameworks.torch.distributed._group import HcclGroup

__all__ = ["initialize_distributed_hpu"]

_FROM_OPEN_MPI = {
    "WORLD_SIZE": "OMPI_COMM_WORLD_SIZE",
    "RANK": "OMPI_COMM_WORLD_RANK",
    "LOCAL_RANK": "OMPI_COMM_WORLD_LOCAL_RANK",
}

dist.Backend.register_backend("hccl", HcclGroup, devices=["hpu"])


def initialize_distributed_hpu(
    world_size: int | None = None, rank: int | None = None, local_rank: int | None = None
) -> tuple[int, int, int]:
    """Settle this process's rank variables and card. It makes no process group."""
    given = (world_size, rank, local_rank)
    if None not in given:
        os.environ.update(zip(_FROM_OPEN_MPI, map(str, given), strict=True))
    elif not all(name in os.environ for name in _FROM_OPEN_MPI):
        if all(name in os.environ for name in _FROM_OPEN_MPI.values()):
            os.environ.update({name: os.environ[mpi] for name, mpi in _FROM_OPEN_MPI.items()})
        os.environ.setdefault("MASTER_ADDR", "localhost")
        os.environ.setdefault("MASTER_PORT", "12345")

    world_size = int(os.environ.get("WORLD_SIZE", 1))
    rank, local_rank = (int(os.environ.get(name, -1)) for name in ("RANK", "LOCAL_RANK"))
    if world_size > 1 and local_rank >= 0:
        visible = os.environ.get("HABANA_VISIBLE_MODULES")
        module = str(local_rank) if visible is None else visible.split(",")[local_rank]
        os.environ.setdefault("HLS_MODULE_ID", module)
    return world_size, rank, local_rank
