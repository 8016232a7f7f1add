"""Fake tensors, which have a shape and no data, with a count of the bytes that they would hold."""

import weakref
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils.flop_counter import flop_registry

_DEVICE, _READ = torch.ops.prim.device.default, torch.ops.aten._local_scalar_dense.default
# What a read gives, for a branch such as LayerDrop's. A whole number could be a size, so it fails.
_UNKNOWN = {torch.bool: False, torch.float32: 0.0, torch.bfloat16: 0.0}


class _Enough(Exception):
    pass


class Meter(FakeTensorMode):
    """A subclass, since a second mode around this one would make a trace half as fast."""

    def __init__(self) -> None:
        super().__init__(allow_non_fake_inputs=True)
        self.flops = self.gradients = self.others = 0  # The last two are the bytes alive.
        # For each amount of gradients, the most that was alive beside them.
        self.peaks: dict[int, int] = defaultdict(int)
        self._alive: dict[int, Any] = {}
        self.operators = self._depth = 0
        self._most_operators: float | None = None  # Set while only they are counted.

    def place(self, model: torch.nn.Module) -> None:
        """Puts a skeleton on the card. Its weights are not counted, but their gradients are."""
        fakes: dict[torch.Tensor, Any] = {}
        for module in model.modules():
            own = (module.named_parameters, module.named_buffers)
            for name, real in [
                x for named in own for x in named("", False, remove_duplicate=False)
            ]:
                if real not in fakes:
                    fakes[real] = self._fake(real)
                setattr(module, name, fakes[real])
        self.others = 0
        self.peaks.clear()

    @property
    def counts_operators(self) -> bool:
        return self._most_operators is not None

    def count_operators(self, function: Callable[[], object], most: float) -> int:
        """Stops once there are more than `most`. The step that is being traced is left as it is."""
        before, self._most_operators = self.operators, self.operators + most
        caches_casts = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)
        try:
            with torch.no_grad(), suppress(_Enough):
                function()
        finally:
            self._most_operators = None
            torch.set_autocast_cache_enabled(caches_casts)
        return self.operators - before

    def _fake(self, real: torch.Tensor) -> torch.Tensor:
        with self:
            fake = torch.empty(real.shape, dtype=real.dtype, device="hpu")
            if isinstance(real, torch.nn.Parameter):
                fake = torch.nn.Parameter(fake, real.requires_grad)
        if fake.requires_grad:
            fake.register_post_accumulate_grad_hook(self._count_as_gradient)
        return fake

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is _DEVICE:  # Two calls in three.
            return super().dispatch(func, types, args, kwargs or {})
        if func is _READ and getattr(args[0], "constant", 0) is None and args[0].dtype in _UNKNOWN:
            return _UNKNOWN[args[0].dtype]
        self._depth += 1
        try:
            result = super().__torch_dispatch__(func, types, args, kwargs or {})
        finally:
            self._depth -= 1
        if self._depth:  # Deeper calls only work out a shape.
            return result
        self.operators += 1
        if self._most_operators is None:
            for tensor in result if isinstance(result, list | tuple) else [result]:
                self._count(tensor)
            if formula := flop_registry.get(func.overloadpacket):
                self.flops += formula(*args, **(kwargs or {}), out_val=result)
        elif self.operators > self._most_operators:
            raise _Enough
        return result

    def _count(self, tensor: Any) -> None:
        if not (isinstance(tensor, FakeTensor) and tensor.fake_device.type == "hpu"):
            return
        storage = tensor.untyped_storage()
        if id(storage) not in self._alive:
            self._alive[id(storage)] = "others"
            weakref.finalize(storage, self._free, id(storage), storage.nbytes())
            self.others += storage.nbytes()
            self.peaks[self.gradients] = max(self.peaks[self.gradients], self.others)

    def _count_as_gradient(self, weight: Any) -> None:
        storage = weight.grad.untyped_storage()
        if self._alive.get(id(storage)) == "others":
            self._alive[id(storage)] = "gradients"
            self.others -= storage.nbytes()
            self.gradients += storage.nbytes()

    def _free(self, key: int, size: int) -> None:
        vars(self)[self._alive.pop(key)] -= size
