"""What became of the data, for the user to read."""

from collections import Counter
from dataclasses import dataclass, field

_MOST_NOTES = 10


@dataclass
class Tally:
    records: int = 0
    columns: dict[str, None] = field(default_factory=dict)
    longest: int = 0  # In tokens, of the records that did not fit.
    _notes: dict[str, None] = field(default_factory=dict)
    _counts: Counter[str] = field(default_factory=Counter)
    _first: dict[str, str] = field(default_factory=dict)

    def note(self, text: str) -> None:
        self._notes[text] = None

    def count(self, fate: str, where: str) -> None:
        self._counts[fate] += 1
        self._first.setdefault(fate, where)

    def remarks(self) -> list[str]:
        lines = [f"Note: {note}" for note in self._notes]
        if len(lines) > _MOST_NOTES:
            lines[_MOST_NOTES:] = [f"And {len(lines) - _MOST_NOTES} more notes."]
        lines += [
            f"{counted(count, 'record')} {fate} (first: {self._first[fate]})."
            for fate, count in self._counts.items()
        ]
        if self.longest:
            lines.append(f"To keep them whole, --max_length must be {self.longest} or more.")
        return lines


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
