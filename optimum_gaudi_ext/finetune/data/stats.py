"""What became of the data, for the user to read."""

from collections import Counter
from dataclasses import dataclass, field

_MOST_NOTES, _MOST_COLUMNS = 10, 20


@dataclass
class DataStats:
    records: int = 0
    columns: dict[str, None] = field(default_factory=dict)
    longest: int = 0  # In tokens, of the records that did not fit.
    _unused: dict[str, None] = field(default_factory=dict)
    _notes: dict[str, None] = field(default_factory=dict)
    _counts: Counter[str] = field(default_factory=Counter)
    _first: dict[str, str] = field(default_factory=dict)

    def note(self, text: str) -> None:
        self._notes[text] = None

    def leave_out(self, column: str) -> None:
        if len(self._unused) < _MOST_COLUMNS:  # Each record of JSON can bring new ones.
            self._unused[column] = None

    def count(self, outcome: str, where: str) -> None:
        self._counts[outcome] += 1
        self._first.setdefault(outcome, where)

    def remarks(self) -> list[str]:
        lines = [f"Note: {note}" for note in self._notes]
        if len(lines) > _MOST_NOTES:
            lines[_MOST_NOTES:] = [f"And {len(lines) - _MOST_NOTES} more notes."]
        if self._unused:
            lines.append(f"Columns not used: {', '.join(repr(c[:40]) for c in self._unused)}.")
        lines += [
            f"{counted(count, 'record')} {outcome} (first: {self._first[outcome]})."
            for outcome, count in self._counts.items()
        ]
        if self.longest:
            lines.append(f"To keep them whole, --max_length must be {self.longest} or more.")
        return lines


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
