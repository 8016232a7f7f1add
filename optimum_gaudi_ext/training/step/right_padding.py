"""Which batches need no dense mask, because the kernel's causal mask hides their padding."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from accelerate.data_loader import DataLoaderAdapter
from torch.utils.data import DataLoader
from transformers.trainer_callback import TrainerCallback

from optimum_gaudi_ext.modeling.attention import right_padded
from optimum_gaudi_ext.modeling.host_copies import on_the_host
from optimum_gaudi_ext.modeling.introspection import IGNORED_LABEL, is_encoder_decoder
from optimum_gaudi_ext.planning.messages import GaudiError, report

_PLAIN_BATCH = {"input_ids", "attention_mask", "labels"}
_COUNT = {"num_items_in_batch"}


@dataclasses.dataclass(frozen=True)
class RequireRightPadding:
    """A collator that checks on the host, where it costs nothing."""

    collate: Callable[[Any], Any]
    mask_key: str

    def __call__(self, records: Any) -> Any:
        batch = self.collate(records)
        mask = _mask_of(batch, self.mask_key)
        if mask is not None and _follows_padding(mask, batch.get("labels")):
            raise GaudiError(
                "--flash_attention_causal_mask needs batches that are padded on the right, with "
                "-100 as the padding's label. Pad that way, or drop the flag."
            )
        return batch


class RightPaddedMasks(TrainerCallback):
    """Knows the very tensors that were checked. Any other mask is applied in full."""

    def __init__(self) -> None:
        self._key = "attention_mask"
        self._checks_the_loader = self._met_other_padding = False
        self._known: list[tuple[torch.Tensor, int]] = []

    def on_train_begin(self, args: Any, *_: Any, **given: Any) -> None:
        """The check goes on the loader in use, which may be a subclass's own."""
        if is_encoder_decoder(given["model"]):
            self._key = "decoder_attention_mask"
        loader = given["train_dataloader"]
        if isinstance(loader, DataLoaderAdapter):
            loader = loader.base_dataloader
        self._checks_the_loader = getattr(type(loader), "__iter__", None) is DataLoader.__iter__
        if self._checks_the_loader:
            loader.collate_fn = RequireRightPadding(loader.collate_fn, self._key)
        else:
            notice = (
                "--flash_attention_causal_mask has no effect: the padding can be checked only in "
                f"a plain DataLoader, not in a {type(loader).__name__}. Drop the flag."
            )
            report([notice], args.gaudi_strict)

    def unused_by_own_step(self) -> list[str]:
        notice = (
            "--flash_attention_causal_mask has no effect: this trainer's training_step does not "
            "call the stock one. Drop the flag."
        )
        return [notice] if self._checks_the_loader else []

    def begin_step(self) -> None:
        self._known = []

    def loaded(self, batch: Any) -> None:
        """Call this with each batch, as it came from the loader."""
        if self._checks_the_loader:
            self.add(batch)

    def add(self, batch: Any) -> None:
        if (mask := _mask_of(batch, self._key)) is not None:
            self._known.append((mask, mask._version))

    def _add_if_right_padded(self, batch: Any) -> None:
        """After one batch that is not, none is taken: each form would compile."""
        mask = _mask_of(batch, "attention_mask")
        if mask is None or self._met_other_padding or batch.keys() - _COUNT != _PLAIN_BATCH:
            return
        mask, labels = on_the_host(mask), on_the_host(batch["labels"])
        if mask.is_cpu and labels.is_cpu and labels.shape == mask.shape:
            self._met_other_padding = _follows_padding(mask, labels)
            if not self._met_other_padding:
                self.add(batch)

    def forget(self, batch: Any) -> None:
        mask = _mask_of(batch, self._key)
        self._known = [entry for entry in self._known if entry[0] is not mask]

    @property
    def knows_any(self) -> bool:
        return bool(self._known)

    def has(self, batch: Any) -> bool:
        mask = _mask_of(batch, self._key)
        return any(mask is known and known._version == then for known, then in self._known)

    @contextmanager
    def used_by(self, model: torch.nn.Module, looks: bool) -> Iterator[None]:
        """Decides at each call of `model`, since a subclass's loss may bring a mask of its own."""
        with ExitStack() as hooks, ExitStack() as call:

            def before(_: Any, positional: Any, keywords: Mapping[str, Any]) -> None:
                if looks:
                    self._add_if_right_padded(keywords)
                call.enter_context(right_padded(self.has(keywords)))

            hooks.enter_context(model.register_forward_pre_hook(before, with_kwargs=True))
            hooks.enter_context(model.register_forward_hook(lambda *_: call.close()))
            yield


def _follows_padding(mask: torch.Tensor, labels: Any) -> bool:
    """Whether a real token does, or a label."""
    after_padding = mask[:, :-1] == 0
    wrong = after_padding & (mask[:, 1:] != 0)
    if torch.is_tensor(labels) and labels.shape == mask.shape:
        wrong |= after_padding & (labels[:, 1:] != IGNORED_LABEL)
    return bool(wrong.any())


def _mask_of(batch: Any, key: str) -> torch.Tensor | None:
    mask = batch.get(key) if isinstance(batch, Mapping) else None
    return mask if isinstance(mask, torch.Tensor) and mask.dim() == 2 else None
