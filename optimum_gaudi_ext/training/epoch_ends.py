"""Lets ranks whose data runs out at different steps go on together."""

import contextlib
from collections.abc import Iterator
from typing import Any

from transformers.trainer_utils import has_length

from optimum_gaudi_ext.training.attributes import swapped
from optimum_gaudi_ext.training.resuming import ResumingMixin

DUE = ("should_log", "should_evaluate", "should_save")


class EpochEndsMixin(ResumingMixin):
    """After a step, one rank may end its epoch while another begins the next step.

    Each says which, once. Unless all end it, none waits for another there, and what the first
    rank's end of an epoch asks for is done after the next step.
    """

    _may_be_uneven = _has_to_say = _are_apart = False
    _put_off: tuple[str, ...] = ()

    @contextlib.contextmanager
    def _epoch_ends_agreed(self) -> Iterator[None]:
        tell_callbacks = self.callback_handler.on_epoch_end

        def on_epoch_end(*positional: Any, **keywords: Any) -> Any:
            self._say(ends=True)
            if not self._are_apart:
                with self._own_writes("on_epoch_end"):
                    return tell_callbacks(*positional, **keywords)
            control = tell_callbacks(*positional, **keywords)
            self._put_off += tuple(name for name in DUE if getattr(control, name))
            vars(control).update(dict.fromkeys(DUE, False))
            return control

        with swapped(self.callback_handler, "on_epoch_end", on_epoch_end):
            yield

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        if self._folder:
            lengths = self._folder.hosts.gather(len(dataloader) if has_length(dataloader) else None)
            self._may_be_uneven = len(lengths) > 1 and (None in lengths or len(set(lengths)) > 1)
            self._has_to_say, self._are_apart, self._put_off = self._may_be_uneven, False, ()
        return super().set_initial_training_values(args, dataloader)

    def _say(self, ends: bool) -> None:
        if self._has_to_say and self._folder:
            self._has_to_say = False
            self._are_apart = len(set(self._folder.hosts.gather(ends))) > 1

    def _fed(self, stock_iterator: Iterator[Any]) -> Iterator[Any]:
        for batch in super()._fed(stock_iterator):
            self._say(ends=False)
            yield batch

    def _meet_after_a_step(self) -> None:
        if self._are_apart and self._folder:
            vars(self.control).update(
                dict.fromkeys(self._folder.hosts.gather(self._put_off)[0], True)
            )
        self._has_to_say, self._are_apart, self._put_off = self._may_be_uneven, False, ()
