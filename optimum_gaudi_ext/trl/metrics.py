"""TRL's training metrics, kept on the card until a log reads them all at once."""

from collections.abc import Mapping
from typing import Any

import torch

Ratio = tuple[torch.Tensor, Any]  # A sum, and how many values it has.


def mean(values: torch.Tensor, mask: torch.Tensor | None = None) -> Ratio:
    values = values.detach().float()
    return (values.sum(), values.numel()) if mask is None else ((values * mask).sum(), mask.sum())


class DeferredMetrics:
    """A base class for a trainer, before TRL's."""

    accelerator: Any
    model: Any
    _metrics: Any
    _total_train_tokens: int
    _tp_size: int
    __pending: tuple[tuple[str, list[str], torch.Tensor], ...] = ()

    def _defer(self, inputs: Mapping[str, Any], outputs: Any, ratios: dict[str, Ratio]) -> None:
        mask, device = inputs.get("attention_mask"), outputs.log_probs.device
        tokens = inputs["input_ids"].numel() if mask is None else mask.sum()
        ratios = {**ratios, "num_tokens": (torch.as_tensor(tokens), 1)}
        if outputs.aux_loss is not None and getattr(self, "aux_loss_enabled", False):
            ratios["aux_loss"] = mean(outputs.aux_loss)
        numbers = [torch.as_tensor(x).to(device, torch.float32) for x in sum(ratios.values(), ())]
        sums = self.accelerator.gather(torch.stack(numbers)[None]).sum(0)
        self.__pending += (("train" if self.model.training else "eval", list(ratios), sums),)

    def _as_logged(self, means: dict[str, float | None]) -> dict[str, float]:
        """None is the mean of no values."""
        return {name: value or 0.0 for name, value in means.items()}

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        pending, self.__pending = self.__pending, ()
        numbers = iter(torch.cat([sums for *_, sums in pending]).tolist() if pending else ())
        for mode, names, _ in pending:
            ratios = {name: (next(numbers), next(numbers)) for name in names}
            tokens = int(ratios.pop("num_tokens")[0]) // self._tp_size
            self._total_train_tokens += tokens if mode == "train" else 0
            means = {name: total / n if n else None for name, (total, n) in ratios.items()}
            for name, value in self._as_logged(means).items():
                self._metrics[mode][name].append(value)
            self._metrics[mode]["num_tokens"] = [self._total_train_tokens]
        super().log(logs, start_time)  # type: ignore[misc]
