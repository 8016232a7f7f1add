"""Lets the processes of a job agree on the host, so that no card is read or waited for."""

import contextlib
from collections.abc import Iterator
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from optimum_gaudi_ext.planning.messages import GaudiError

_T = TypeVar("_T")
# How long a rank that failed waits for the others, which may be stuck in an exchange with it.
_PATIENCE = timedelta(seconds=20)
_side_group: tuple[Any, Any] = (None, None)  # The world that it was made for, and the group.


class CpuGroup:
    """Every rank must make one, and call the same methods in the same order."""

    def __init__(self, timeout: timedelta | None = None, *, alone: bool = False) -> None:
        several = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
        several = several and not alone
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if several else (0, 1)
        if several:
            _make_side_group(timeout)

    @property
    def _group(self) -> Any:
        """Not an attribute, since an accelerator can be pickled."""
        return _side_group[1] if self.size > 1 else None

    def gather(self, value: _T) -> list[_T]:
        values = [value] * self.size
        if self._group:
            dist.all_gather_object(values, value, self._group)
        return values

    def any(self, flag: bool, patience: timedelta = timedelta(0)) -> bool:
        """A patience of 0 is the group's own timeout."""
        if not self._group:
            return flag
        vote = torch.tensor([int(flag)], device="cpu")
        votes = [vote.clone() for _ in range(self.size)]
        dist.all_gather(votes, vote, self._group, async_op=True).wait(patience)
        return any(votes)

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Leave the block with the other ranks. If it fails on one of them, it fails on all."""
        try:
            yield
        except Exception as error:
            if not isinstance(error, _FailedElsewhere) and not hasattr(error, "_ranks_told"):
                error._ranks_told = True  # type: ignore[attr-defined]  # Blocks can nest.
                with contextlib.suppress(RuntimeError):
                    self.any(True, _PATIENCE)
                    self.gather(str(error) or repr(error))
            raise
        if self.any(False):
            rank, cause = next((r, cause) for r, cause in enumerate(self.gather("")) if cause)
            raise _FailedElsewhere(f"On rank {rank}: {cause}")


class _FailedElsewhere(GaudiError):
    pass


def _make_side_group(timeout: timedelta | None) -> None:
    global _side_group
    if _side_group[0] is not dist.group.WORLD:
        try:
            _side_group = (dist.group.WORLD, dist.new_group(backend="gloo", timeout=timeout))
        except RuntimeError as error:
            raise GaudiError(
                f"The processes can't reach each other over gloo ({error}). Set "
                "GLOO_SOCKET_IFNAME to the network interface that connects the machines."
            ) from error
