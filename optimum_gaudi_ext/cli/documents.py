"""Reads the text that `gaudi-ext train` learns from."""

import codecs
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path

from optimum_gaudi_ext.planning.messages import GaudiError

_JSON_LINES = (".jsonl", ".ndjson", ".json")
_OTHER_FORMATS = (".csv", ".tsv", ".parquet", ".arrow", ".xlsx", ".pdf", ".docx", ".gz", ".zip")
_ENCODINGS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_documents(name: str | None) -> list[str]:
    """A text file is one document, and each JSON Lines record is one."""
    if name is None:
        return python_manual()
    path = Path(name).expanduser()
    if path.suffix.lower() in _OTHER_FORMATS:
        raise GaudiError(f'{path}: --data takes plain text, or JSON Lines with a "text" key.')
    text = _read_text(path)
    documents = list(_records(path, text)) if _is_json_lines(path, text) else [text]
    if not any(document.strip() for document in documents):
        raise GaudiError(f"{path} holds no text.")
    return [document for document in documents if document.strip()]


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


def _read_text(path: Path) -> str:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise GaudiError(f"--data {path} can't be read: {error.strerror}.") from error
    encoding = next((name for mark, name in _ENCODINGS if content.startswith(mark)), "utf-8")
    try:
        text = content.decode(encoding).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise GaudiError(
            f"{path}, line {line}: this is not {encoding.upper()} text. Save the file as UTF-8."
        ) from error
    if "\0" in text:
        raise GaudiError(f"{path} holds NUL bytes, so it is not UTF-8 text. Save it as UTF-8.")
    return io.StringIO(text, newline=None).read()  # Any system's line ends become "\n".


def _is_json_lines(path: Path, text: str) -> bool:
    # By its opening too, so that a broken file is reported, not learnt from as prose.
    return path.suffix.lower() in _JSON_LINES or re.match(r'\s*(\[\s*)?\{\s*"', text) is not None


def _records(path: Path, text: str) -> Iterator[str]:
    for number, line in enumerate(text.split("\n"), start=1):
        if not line.strip():
            continue
        where = f"{path}, line {number}"
        try:
            record = json.loads(line)
        except (json.JSONDecodeError, RecursionError) as error:
            raise GaudiError(
                f"{where}: not valid JSON ({getattr(error, 'msg', error)}). JSON Lines has one "
                'whole record a line, such as {"text": "..."}.'
            ) from error
        if not isinstance(record, dict) or not isinstance(record.get("text"), str):
            found = "no object" if not isinstance(record, dict) else f"the keys {list(record)}"
            if isinstance(record, dict) and "text" in record:
                found = f"{json.dumps(record['text'])[:40]} there"
            raise GaudiError(f'{where}: a record needs a string under "text"; this has {found}.')
        try:
            record["text"].encode()
        except UnicodeEncodeError as error:
            raise GaudiError(f"{where}: the text holds half of a surrogate pair.") from error
        yield record["text"]
