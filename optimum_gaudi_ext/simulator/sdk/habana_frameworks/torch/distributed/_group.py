"""`hccl` between real processes: gloo, run on the bytes of the hpu tensors."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._compile import _disable_dynamo

from habana_frameworks.torch import _device

_c10d: Any = torch._C._distributed_c10d  # Its stubs lack what a group in Python needs.
_REDUCTIONS = (dist.ReduceOp.SUM, dist.ReduceOp.MIN, dist.ReduceOp.MAX)


def _native(method: Callable[..., Any]) -> Callable[..., Any]:
    """On a card the group is native code, which dynamo never enters."""
    hidden: Callable[..., Any] = _disable_dynamo(method)
    return hidden


def _on_host(value: Any) -> Any:
    if isinstance(value, list):
        return [_on_host(item) for item in value]
    if isinstance(value, torch.Tensor):
        if value.device.type != "hpu":
            raise RuntimeError(f"hccl takes hpu tensors, but got one on {value.device}.")
        return _device.native.host_twin(value)
    if hasattr(value, "reduceOp") and not any(value.reduceOp == known for known in _REDUCTIONS):
        raise RuntimeError("hccl reduces with SUM, MIN and MAX only. For AVG, sum and divide.")
    return value


def _finished(result: Any) -> Any:
    future: torch.futures.Future[Any] = torch.futures.Future()
    future.set_result(result)
    return _c10d._create_work_from_future(future)


def _collective(name: str) -> Callable[..., Any]:
    def run(self: "HcclGroup", *arguments: Any, **keywords: Any) -> Any:
        _device.native.cut_graph()
        getattr(self.gloo, name)(*_on_host([*arguments, *keywords.values()])).wait()
        return _finished(arguments[0] if arguments else [])

    return _native(run)


def _flat(collective: Callable[..., Any]) -> Callable[..., Any]:
    """Gloo is particular about shapes, where only the sizes matter."""
    return _native(
        lambda self, output, source, *options, **keywords: collective(
            self, output.view(-1), source.reshape(-1), *options, **keywords
        )
    )


def _each(collective: Callable[..., Any]) -> Callable[..., Any]:
    def run(self: "HcclGroup", outputs: list[Any], sources: list[Any], *options: Any) -> Any:
        for output, source in zip(outputs, sources, strict=True):
            collective(self, output, source, *options)
        return _finished(outputs)

    return _native(run)


class HcclGroup(_c10d.ProcessGroup):  # type: ignore[misc]
    def __init__(self, store: Any, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)
        self.gloo = dist.ProcessGroupGloo(store, rank, size, timeout)
        self._name = ""

    allgather = _collective("allgather")
    alltoall = _collective("alltoall")
    alltoall_base = _collective("alltoall_base")
    barrier = _collective("barrier")
    broadcast = _collective("broadcast")
    gather = _collective("gather")
    reduce = _collective("reduce")
    reduce_scatter = _collective("reduce_scatter")
    scatter = _collective("scatter")
    send = _collective("send")
    recv = _collective("recv")
    _allgather_base = all_gather_single = _flat(_collective("_allgather_base"))
    _reduce_scatter_base = reduce_scatter_single = _flat(_collective("_reduce_scatter_base"))
    allgather_into_tensor_coalesced = all_gather_single_coalesced = _each(all_gather_single)
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced = _each(reduce_scatter_single)
    all_to_all_single = alltoall_base
    _exact_allreduce = _collective("allreduce")

    @_native
    def allreduce(self, tensors: list[torch.Tensor], opts: Any = None) -> Any:
        # Other dtypes travel as fp32, so integer sums are exact only up to 2**24.
        sent = [t if t.dtype in (torch.float32, torch.bfloat16) else t.float() for t in tensors]
        self._exact_allreduce(sent, opts or dist.AllreduceOptions())
        for tensor, reduced in zip(tensors, sent, strict=True):
            if reduced is not tensor:
                tensor.data.copy_(reduced)
        return _finished(tensors)

    def getBackendName(self) -> str:
        return "hccl"

    def _set_group_name(self, name: str) -> None:
        self._name = name

    @property
    def group_name(self) -> str:
        return self._name

    def getGroupName(self) -> str:
        return self._name

    @property
    def _device_types(self) -> list[torch.device]:
        """Object collectives put their bytes on the first device named here."""
        return [torch.device("hpu")]
