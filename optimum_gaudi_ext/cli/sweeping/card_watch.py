"""Tells a broken card from a bad trial, by running the trial again on a card that has worked."""

from collections import defaultdict

from optimum_gaudi_ext.cli.sweeping.trial import RunningTrial

CRASHES_IN_A_ROW = 3


class CardWatch:
    def __init__(self) -> None:
        self.held: dict[RunningTrial, int] = {}  # Crashed on that slot, and not yet recorded.
        self._crashes: dict[int, set[int]] = defaultdict(set)  # The trials' numbers, by slot.
        self._worked: set[int] = set()

    def is_retired(self, slot: int) -> bool:
        return len(self._crashes[slot]) >= CRASHES_IN_A_ROW

    def holds_back(self, trial: RunningTrial, slot: int) -> bool:
        """Whether the trial that has just ended there is to get a second run."""
        if not trial.crashed_before_reporting():
            self._worked.add(slot)
            self._crashes[slot].clear()
            return False
        if trial.is_second_run:
            self.release(trial)
            return False
        self._crashes[slot].add(trial.number)
        self.held[trial] = slot
        return True

    def take_for(self, slot: int) -> RunningTrial | None:
        for trial, crashed_on in self.held.items():
            if slot in self._worked and slot != crashed_on:
                del self.held[trial]
                return trial
        return None

    def release(self, trial: RunningTrial) -> None:
        """Its crash no longer counts against a card."""
        self.held.pop(trial, None)
        for numbers in self._crashes.values():
            numbers.discard(trial.number)
