"""The sequence-parallel and data-parallel groups of `--context_parallel_size`."""

from dataclasses import dataclass
from datetime import timedelta

import torch.distributed as dist

from optimum_gaudi_ext.planning.messages import GaudiError


@dataclass(frozen=True)
class Groups:
    """This rank's groups. With a size of 1 there is no sequence group."""

    world: dist.ProcessGroup
    context_parallel_size: int
    sequence: dist.ProcessGroup | None
    data: dist.ProcessGroup


_groups: Groups | None = None


def group_layout(
    world_size: int, size: int, ranks_per_server: int | None = None
) -> tuple[list[list[int]], list[list[int]]]:
    """The ranks of each sequence group, which are neighbours, and of each data group."""
    if world_size % size:
        raise GaudiError(
            f"--context_parallel_size {size} does not divide the number of processes, "
            f"{world_size}. Start a multiple of {size} processes, or lower the size."
        )
    if ranks_per_server and ranks_per_server % size:
        raise GaudiError(
            f"--context_parallel_size {size} does not divide the {ranks_per_server} processes of "
            "one server, so each layer's exchanges would cross the network. Choose one that does."
        )
    ranks = list(range(world_size))
    sequence = [ranks[first : first + size] for first in range(0, world_size, size)]
    return sequence, [ranks[first::size] for first in range(size)]


def current_groups() -> Groups | None:
    """The groups made for the process group that is alive now, if any."""
    return _groups if _groups and _groups.world is dist.group.WORLD else None


def ensure_groups(
    size: int, world_size: int, ranks_per_server: int | None, timeout: timedelta
) -> None:
    """Make the groups, once. Every rank must call this."""
    global _groups
    sequence_ranks, data_ranks = group_layout(world_size, size, ranks_per_server)
    if world_size == 1 or not dist.is_initialized() or (world := dist.group.WORLD) is None:
        return
    if made := current_groups():
        if made.context_parallel_size != size:
            raise GaudiError(
                f"--context_parallel_size {size} was asked for, but this process has made its "
                f"groups for size {made.context_parallel_size}. Use one size per process."
            )
    elif size == 1:
        _groups = Groups(world, size, None, world)
    else:
        sequence, data = _own_group(sequence_ranks, timeout), _own_group(data_ranks, timeout)
        _groups = Groups(world, size, sequence, data)


def _own_group(layout: list[list[int]], timeout: timedelta) -> dist.ProcessGroup:
    # Each rank must take part in making each group, its own or not.
    groups: list[dist.ProcessGroup] = [dist.new_group(ranks, timeout=timeout) for ranks in layout]
    return next(g for g, ranks in zip(groups, layout, strict=True) if dist.get_rank() in ranks)
