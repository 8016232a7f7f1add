"""The trainer's optimizer and gradient clipping."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from transformers.trainer import Trainer

from optimum_gaudi_ext.parallel.parameters import UNMARKED, split_by_marks
from optimum_gaudi_ext.training.attributes import swapped
from optimum_gaudi_ext.training.checkpoints.foreign import load_safely
from optimum_gaudi_ext.training.fused import (
    FusedClipping,
    accept_the_sdks_state,
    fused_adamw,
    make_like_torchs,
)
from optimum_gaudi_ext.training.model_setup import ModelSetupMixin

_WRAPPER_NAMES = re.compile(r"(_fsdp_wrapped_module|_checkpoint_wrapped_module|_orig_mod)\.")


class OptimizerMixin(ModelSetupMixin):
    _fused_clipping: FusedClipping

    def _own_optimizer(self, given: Mapping[str, Any]) -> bool:
        """Whether the user chose an optimizer in code."""
        return (
            given.get("optimizers", (None, None))[0] is not None
            or given.get("optimizer_cls_and_kwargs") is not None
            or type(self).get_optimizer_cls_and_kwargs is not Trainer.get_optimizer_cls_and_kwargs
        )

    def create_optimizer(self, *positional: Any, **keywords: Any) -> torch.optim.Optimizer:
        self._restore_ties()
        if self.optimizer is not None:
            return super().create_optimizer(*positional, **keywords)
        given = self.optimizer_cls_and_kwargs
        fused = given is None and self.gaudi_plan.fused_adam
        # Only for this call: a later search trial has other values.
        with swapped(self, "optimizer_cls_and_kwargs", fused_adamw(self.args) if fused else given):
            optimizer = super().create_optimizer(*positional, **keywords)
        if self._marks and self.model is not None:
            marks = {
                weight: self._marks.get(_WRAPPER_NAMES.sub("", name), UNMARKED)
                for name, weight in self.model.named_parameters()
            }
            optimizer.param_groups[:] = split_by_marks(optimizer.param_groups, marks)
        # optimum-habana leaves empty groups out, and its scheduler's state counts the groups too.
        filled = [group for group in optimizer.param_groups if group["params"]]
        if len(optimizer.param_groups) > len(filled) == self._groups_in_checkpoint():
            optimizer.param_groups[:] = filled
        if fused:
            make_like_torchs(optimizer)
        elif self._resumed and type(optimizer) is torch.optim.AdamW and not self.is_fsdp_enabled:
            accept_the_sdks_state(optimizer)
        return optimizer

    def _groups_in_checkpoint(self) -> int | None:
        if not (self._resumed and (self._resumed / "scheduler.pt").exists()):
            return None
        return len(load_safely(self._resumed / "scheduler.pt").get("base_lrs", ())) or None

    def _clip_grad_norm(self, model: torch.nn.Module) -> Any:
        if self.gaudi_plan.fused_clip_norm:
            norm = self._fused_clipping.clip(model.parameters(), self.args.max_grad_norm)
            if norm is not None:
                return norm
        return super()._clip_grad_norm(model)  # type: ignore[no-untyped-call]
