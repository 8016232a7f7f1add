"""Lets ranks whose data runs out at different steps go on together."""

from typing import Any

from transformers.trainer_utils import has_length

from optimum_gaudi_ext.checkpoints.progress import CONTROL_FLAGS
from optimum_gaudi_ext.parallel.cpu_group import CpuGroup


class EpochEnds:
    """After a step, one rank may end its epoch while another begins the next step.

    Each says which, once. Unless all end it, none waits for another there, and what the first
    rank's end of an epoch asks for is done after the next step.
    """

    def __init__(self) -> None:
        self._group: CpuGroup | None = None  # Only where the ranks' loaders may differ in length.
        self._has_to_vote = self.only_some_ended_it = False
        self._postponed: tuple[str, ...] = ()
        self._is_even: bool | None = True

    def start(self, group: CpuGroup, loader: Any) -> None:
        lengths = group.gather(len(loader) if has_length(loader) else None)
        may_differ = len(lengths) > 1 and (None in lengths or len(set(lengths)) > 1)
        self._group = group if may_differ else None
        self._has_to_vote, self.only_some_ended_it, self._postponed = may_differ, False, ()

    def begin_step(self) -> None:
        self._is_even = None

    def vote(self, ends_epoch: bool) -> None:
        if self._has_to_vote and self._group:
            self._has_to_vote = False
            self.only_some_ended_it = len(set(self._group.gather(ends_epoch))) > 1

    def is_even(self, micro_batches: int) -> bool:
        """Whether every rank has as many in this step. A stream's last step may be short."""
        if self._is_even is None:
            group = self._group if micro_batches else None
            self._is_even = not group or len(set(group.gather(micro_batches))) == 1
        return self._is_even

    def postpone(self, control: Any) -> None:
        """Takes the log, evaluation and save that are due out of `control`."""
        self._postponed += tuple(name for name in CONTROL_FLAGS if getattr(control, name))
        vars(control).update(dict.fromkeys(CONTROL_FLAGS, False))

    def after_step(self, control: Any) -> None:
        if self.only_some_ended_it and self._group:
            vars(control).update(dict.fromkeys(self._group.gather(self._postponed)[0], True))
        self._has_to_vote, self.only_some_ended_it = self._group is not None, False
        self._postponed = ()
