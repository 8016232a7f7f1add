"""Loads a DeepSpeed checkpoint on another number of ranks, which DeepSpeed itself refuses.

ZeRO keeps its fp32 weights, and each of the optimizer's moments, in flat tensors of which each rank
saves a part. Each new rank cuts its own part out of the old files, and DeepSpeed loads that.
"""

import functools
import math
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from optimum_gaudi_ext.planning.messages import GaudiError
from optimum_gaudi_ext.runtime.attributes import swapped

OPTIMIZER_FILES = "global_step*/*zero_pp_rank_*_mp_rank_00_optim_states.pt"
_Shapes = Sequence[Mapping[str, Sequence[int]]]  # By flat tensor: its weights, in their order.


class _Piece(NamedTuple):
    """Of one weight, in one rank's part of a flat tensor."""

    flat: int
    offset: int  # In that part.
    start: int  # In the weight.
    end: int


_Layout = dict[str, _Piece]


@contextmanager
def split_anew(engine: Any, checkpoint: str) -> Iterator[str]:
    """Yields the folder to name to `engine.load_checkpoint`."""
    files = sorted(Path(checkpoint).glob(OPTIMIZER_FILES), key=lambda f: (len(f.name), f.name))
    if len(files) in (0, torch.distributed.get_world_size()) or engine.load_universal_checkpoint():
        yield checkpoint
        return
    old, rank = _OldRanks(files, engine), torch.distributed.get_rank()
    ranks = range(torch.distributed.get_world_size())
    of_all = [files[0].name.replace("pp_rank_0", f"pp_rank_{one}") for one in ranks]
    states = {
        of_all[rank]: old.optimizer_states(),
        _model_file(rank, old.is_zero3): old.model_states(),
    }
    reader = SimpleNamespace(load=lambda path, **_: states[Path(path).name])
    # DeepSpeed looks for all ranks' files by name, and has its checkpoint engine read its own.
    with tempfile.TemporaryDirectory() as names, swapped(engine, "checkpoint_engine", reader):
        Path(names, tag := files[0].parent.name).mkdir()
        Path(names, "latest").write_text(tag)
        for name in (*of_all, *states):
            Path(names, tag, name).touch()
        yield names


def _model_file(rank: int, is_zero3: bool) -> str:
    return f"zero_pp_rank_{rank}_" * is_zero3 + "mp_rank_00_model_states.pt"


def _read(file: Path) -> Any:
    """Mapped, so that only what this rank needs is read. DeepSpeed pickles its own classes."""
    return torch.serialization.load(file, map_location="cpu", weights_only=False, mmap=True)


class _OldRanks:
    def __init__(self, files: list[Path], engine: Any) -> None:
        self._folder, self._engine = files[0].parent, engine
        self._rank, self._ranks = torch.distributed.get_rank(), torch.distributed.get_world_size()
        self._saved = [_read(file)["optimizer_state_dict"] for file in files]
        self.is_zero3: bool = engine.zero_optimization_partition_weights()
        self._weights, self._inner = (
            ("fp32_flat_groups", "optimizer_state_dict")
            if self.is_zero3
            else ("single_partition_of_fp32_groups", "base_optimizer_state")
        )
        self._require(self._weights in self._saved[0], "it is of another ZeRO stage")
        self._require(isinstance(self._saved[0][self._inner], dict), "it is an elastic_checkpoint")

    @functools.cached_property
    def _models(self) -> list[Any]:
        ranks = range(len(self._saved) if self.is_zero3 else 1)
        return [_read(self._folder / _model_file(rank, self.is_zero3)) for rank in ranks]

    def model_states(self) -> dict[str, Any]:
        states = {**self._models[0], "dp_world_size": self._ranks}
        if self.is_zero3 and (frozen := states.get("frozen_param_fragments")):
            shapes = states["frozen_param_shapes"]
            states["frozen_param_fragments"] = {n: self._frozen(n, shapes[n]) for n in frozen}
        return states

    def _frozen(self, name: str, shape: Sequence[int]) -> torch.Tensor:
        old, shapes = len(self._saved), [{name: shape}]
        return _cut(
            _of_zero3(shapes, self._rank, self._ranks),
            [_of_zero3(shapes, rank, old) for rank in range(old)],
            [math.ceil(math.prod(shape) / self._ranks)],
            lambda rank, _: self._models[rank]["frozen_param_fragments"][name],
        )[0]

    def optimizer_states(self) -> dict[str, Any]:
        saved, optimizer = self._saved, self._engine.optimizer
        before, now = self._models[0]["param_shapes"], self._engine._get_zero_param_shapes()
        self._require(_sizes(before) == _sizes(now), "it trained other weights")
        live = optimizer.state_dict()
        if self.is_zero3:
            sizes = [flat.numel() for flat in live[self._weights]]
            new = _of_zero3(now, self._rank, self._ranks)
            old = [_of_zero3(before, rank, len(saved)) for rank in range(len(saved))]
        else:  # These are saved without their padding, so only the first rank's tell the size.
            sizes = [group["params"][0].numel() for group in optimizer.optimizer.param_groups]
            new = _of_groups(now, self._rank, sizes)
            old_sizes = [flat.numel() for flat in saved[0][self._weights]]
            old = [_of_groups(before, rank, old_sizes) for rank in range(len(saved))]
        held = sum(piece.end - piece.start for layout in old for piece in layout.values())
        self._require(held == sum(_sizes(now).values()), "some ranks' files are missing")

        cut = functools.partial(_cut, new, old, sizes)
        inner = saved[0][self._inner]
        state: dict[int, Any] = {flat: {} for flat in range(len(sizes)) if inner["state"]}
        for key, value in inner["state"].get(0, {}).items():
            if getattr(value, "ndim", 0):
                is_flat = value.shape == saved[0][self._weights][0].shape
                self._require(is_flat, f"its optimizer's {key} has no value for each weight")
                parts = cut(functools.partial(self._moment, key))
            else:  # The step, which each flat tensor counts on its own.
                parts = [value.clone() if torch.is_tensor(value) else value for _ in sizes]
            for flat, part in enumerate(parts):
                state[flat][key] = part
        pairs = zip(inner["param_groups"], live[self._inner]["param_groups"], strict=True)
        groups = [{**was, "params": group["params"]} for was, group in pairs]
        own = {self._weights: cut(lambda rank, flat: saved[rank][self._weights][flat])}
        own[self._inner] = {"state": state, "param_groups": groups}  # type: ignore[assignment]
        return {"optimizer_state_dict": saved[0] | own}

    def _moment(self, key: str, rank: int, flat: int) -> Any:
        return self._saved[rank][self._inner]["state"][flat][key]

    def _require(self, condition: bool, otherwise: str) -> None:
        if not condition:
            raise GaudiError(
                f"{self._folder.parent} can't be split for {self._ranks} cards, as {otherwise}. "
                "Resume it on as many cards as it had, with its DeepSpeed config."
            )


def _sizes(shapes: _Shapes) -> dict[str, int]:
    return {name: math.prod(shape) for flat in shapes for name, shape in flat.items()}


def _of_groups(shapes: _Shapes, rank: int, sizes: Sequence[int]) -> _Layout:
    """Below ZeRO-3, a group's weights are joined, and then cut into parts of the given size."""
    layout = {}
    for flat, (weights, size) in enumerate(zip(shapes, sizes, strict=True)):
        offset = -rank * size
        for name, count in _sizes([weights]).items():
            if (start := max(-offset, 0)) < (end := min(size - offset, count)):
                layout[name] = _Piece(flat, offset + start, start, end)
            offset += count
    return layout


def _of_zero3(shapes: _Shapes, rank: int, ranks: int) -> _Layout:
    """Each weight is padded and cut into equal parts, and a rank's parts are joined."""
    layout = {}
    for flat, weights in enumerate(shapes):
        offset = 0
        for name, count in _sizes([weights]).items():
            size = math.ceil(count / ranks)
            if (start := rank * size) < count:
                layout[name] = _Piece(flat, offset, start, min(start + size, count))
            offset += size
    return layout


def _cut(
    new: _Layout, old: list[_Layout], sizes: list[int], part: Callable[[int, int], torch.Tensor]
) -> list[torch.Tensor]:
    """This rank's parts. `part` gives an old rank's part of a flat tensor."""
    parts = [part(0, 0).detach().new_zeros(size) for size in sizes]
    for rank, layout in enumerate(old):
        for name in new.keys() & layout.keys():
            to, of = new[name], layout[name]
            start = max(to.start, of.start)
            if (count := min(to.end, of.end) - start) > 0:
                values = part(rank, of.flat).detach().narrow(0, of.offset + start - of.start, count)
                parts[to.flat].narrow(0, to.offset + start - to.start, count).copy_(values)
    return parts
