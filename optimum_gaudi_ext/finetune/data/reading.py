"""One stream of records from any sources."""

import io
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from optimum_gaudi_ext.finetune.data.columns import ROLES, Choice, Columns
from optimum_gaudi_ext.finetune.data.files import decoding
from optimum_gaudi_ext.finetune.data.files.archives import unpacked
from optimum_gaudi_ext.finetune.data.files.arrow_file import hub_records
from optimum_gaudi_ext.finetune.data.files.bounds import check_columns
from optimum_gaudi_ext.finetune.data.files.csv_file import CSV
from optimum_gaudi_ext.finetune.data.files.csv_header import HEADER_WITHIN, header_separators
from optimum_gaudi_ext.finetune.data.files.file_format import DataFile, Located
from optimum_gaudi_ext.finetune.data.files.json_file import JSON
from optimum_gaudi_ext.finetune.data.files.registry import format_of
from optimum_gaudi_ext.finetune.data.records import weights
from optimum_gaudi_ext.finetune.data.records.kinds import Chat, Record, Text
from optimum_gaudi_ext.finetune.data.records.making import make_record
from optimum_gaudi_ext.finetune.data.records.messages import REASONING, is_learnt
from optimum_gaudi_ext.finetune.data.records.standard import PAIR, TEXT
from optimum_gaudi_ext.finetune.data.sources import Source, find_sources, what_is_read
from optimum_gaudi_ext.finetune.data.stats import DataStats, counted
from optimum_gaudi_ext.finetune.job import Job
from optimum_gaudi_ext.planning.messages import GaudiError

_OPENS_LIKE_JSON = re.compile(r'\s*(\[\s*)?\{\s*"')
_LOOK_AHEAD = 65_536  # Characters.
_ROLES = ("system", "user", "assistant", "tool")
_FIELDS = {"role", "content", "name", "weight", "tool_calls", "tool_call_id", *REASONING}


class Data:
    """The records that `names` hold, or with no names the Python manual. Read them once."""

    def __init__(
        self,
        names: Sequence[str] | None,
        columns: Columns,
        without: "Data | None" = None,
        encoding: str | None = None,
    ) -> None:
        self.stats, self.columns, self.encoding = DataStats(), columns, encoding
        self.name = ", ".join(names or ["the Python manual"])
        self.sources: list[Source] | None = None
        if names is not None:
            taken = without.sources if without else None
            self.sources = find_sources(names, self.stats.note, taken or ())

    def __iter__(self) -> Iterator[Record]:
        if self.sources is None:
            self.stats.columns["plain text"] = None
            records: Iterator[Record] = (Text("the manual", [topic]) for topic in python_manual())
        else:
            records = itertools.chain.from_iterable(map(self._records, self.sources))
        for record in records:
            self.stats.records += 1
            yield record
        if not self.stats.records:
            raise GaudiError(" ".join([f"{self.name} holds no text.", *self.stats.remarks()]))

    def summary(self, title: str) -> str:
        """Of what has been read."""
        files = len(self.sources or ())
        place = f"{files:,} files" if files > 1 else self.name
        count, columns = counted(self.stats.records, "record"), "; ".join(self.stats.columns)
        return "\n  ".join([f"{title}: {count} in {place}, from {columns}.", *self.stats.remarks()])

    @property
    def has_text_files(self) -> bool:
        files = (source for source in self.sources or () if isinstance(source, Path))
        return any(not (kind and kind.is_binary) for kind in map(format_of, files))

    @property
    def is_a_pipe(self) -> bool:
        """Then not even a copy of this object can read it again."""
        return any(isinstance(one, Path) and not one.is_file() for one in self.sources or ())

    def _records(self, source: Source) -> Iterator[Record]:
        before = self.stats.records
        if not isinstance(source, Path):
            yield from self._made(hub_records(source, self.columns))
        elif kind := format_of(source):
            text = iter(()) if kind.is_binary else self._text_of(source)
            yield from self._made(kind.read(DataFile(source, text, self.columns, self.stats.note)))
        else:
            yield from self._by_its_opening(source)
        if self.stats.records == before and len(self.sources or ()) > 1:
            self.stats.note(f"{source} holds no text.")

    def _text_of(self, path: Path) -> Iterator[str]:
        return decoding.decoded(path, unpacked(path), self.encoding, what_is_read())

    def _by_its_opening(self, path: Path) -> Iterator[Record]:
        """A file whose name tells no format is plain text, unless it opens like another."""
        parts = self._text_of(path)
        opening = _opening(path, parts)
        top = io.StringIO(opening.lstrip("\n")[:_LOOK_AHEAD], newline="\n")
        separators = header_separators(list(itertools.islice(top, HEADER_WITHIN)), self.columns)
        file = DataFile(path, itertools.chain([opening], parts), self.columns, self.stats.note)
        # Spreadsheets save tables with tabs as .txt. With a comma, it may be a line of prose.
        if "\t" in separators[:2]:  # The first may be a title.
            yield from self._made(CSV.read(file))
        elif _OPENS_LIKE_JSON.match(opening):  # So that a broken one is not learnt as prose.
            yield from self._made(JSON.read(file))
        elif self.columns.named:
            raise GaudiError(
                f"{path} is read as plain text, which has no columns. If it is a table, name it "
                ".csv; if not, drop the column flags."
            )
        elif opening.strip():
            if any(separators[:1]) or "\t" in separators:
                self.stats.note(f"{path} is read as plain text. If it is a table, name it .csv.")
            self.stats.columns["plain text"] = None
            yield Text(str(path), file.text)

    def _made(self, located: Iterator[Located]) -> Iterator[Record]:
        names = None
        for where, values in located:
            if not isinstance(values, dict):
                raise GaudiError(
                    f'{where}: a record is an object such as {{"text": "..."}}, not '
                    f"{repr(values)[:40]}."
                )
            if names != (names := tuple(values)):  # The records of JSON need not all have the same.
                choice = self._choice(where, names)
            if not (record := make_record(where, values, choice)):
                self.stats.count("skipped, as empty, marked off or with no reply to learn", where)
                continue
            if isinstance(record, Chat):
                self._note_oddities(record)
            else:
                for name in choice.of_chat.values():
                    self.stats.leave_out(name)
            yield record

    def _note_oddities(self, chat: Chat) -> None:
        if any(message["role"] not in _ROLES for message in chat.messages):
            self.stats.count(f"with a role other than {', '.join(_ROLES)}", chat.where)
        if is_learnt(chat.messages[0]):
            self.stats.count("with a first reply that has no prompt, and is not learnt", chat.where)
        if any(message.keys() - _FIELDS for message in chat.messages):
            outcome = "with a field in a message that is only passed on to the chat template"
            self.stats.count(outcome, chat.where)

    def _choice(self, where: str, names: tuple[str, ...]) -> Choice:
        """Notes which columns are used, and which are not."""
        check_columns(where, len(names))
        choice = self.columns.choose(where, names)
        of_chat = {} if choice.layout in (TEXT, PAIR) else choice.of_chat
        shown = choice.needed | of_chat | choice.optional
        used = " and ".join(f"{name!r} ({role})" for role, name in shown.items())
        self.stats.columns[f"the column{'s' * (len(shown) > 1)} {used}"] = None
        marks = [name for role, name in choice.of_other_tasks.items() if role in weights.NAMES]
        read = {
            *shown.values(),
            *choice.of_chat.values(),
            *(() if choice.layout is TEXT else marks),
        }
        for name in names:
            if name and name not in read:
                self.stats.leave_out(name)
        for unused in self.columns.fit(names)[1:]:
            role, (name, *_) = unused.popitem()
            if role in ROLES:
                self.stats.note(f"--{role}_column would choose the column {name!r} instead.")
        return choice


@dataclass(frozen=True)
class JobData:
    training: Data
    evaluation: Data | None


def open_data(job: Job) -> JobData:
    """Finds the files, and reads none of them."""
    columns = Columns(**{role: getattr(job, f"{role}_column") for role in ROLES})
    evaluation = Data(job.eval_data, columns, None, job.encoding) if job.eval_data else None
    training = Data(job.data, columns, evaluation, job.encoding)
    if job.encoding and not any(one and one.has_text_files for one in (training, evaluation)):
        training.stats.note("--encoding has no effect on this data, which is in no file of text.")
    return JobData(training, evaluation)


def _opening(path: Path, parts: Iterator[str]) -> str:
    """Enough to tell the format by."""
    opening = ""
    for part in parts:
        opening += part
        if len(opening) >= _LOOK_AHEAD and part.strip("[{ \t\n"):
            break
        if len(opening) > decoding.MAX_RECORD:
            raise GaudiError(
                f"{path} holds no text in its first {decoding.MAX_RECORD:,} characters."
            )
    return opening


def python_manual() -> list[str]:
    """The topics of `help()`. They repeat each other, which would leak into the held-out text."""
    from pydoc_data.topics import topics

    seen: set[str] = set()
    documents = []
    for _, topic in sorted(topics.items()):
        paragraphs = dict.fromkeys(part.strip("\n") for part in topic.split("\n\n"))
        documents.append("\n\n".join(new for new in paragraphs if new not in seen))
        seen.update(paragraphs)
    return [document for document in documents if document.strip()]
