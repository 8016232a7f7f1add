"""Keeps an unfinished run's tokens in its folder, so that a restart has the very same rows.

A template or a tokenizer may read the clock, draw random numbers or change with a library.
"""

import itertools
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
import xxhash

from optimum_gaudi_ext.finetune.data.reading import JobData
from optimum_gaudi_ext.finetune.data.rows import Corpus, Rows
from optimum_gaudi_ext.finetune.data.tokens.sequences import Tokens
from optimum_gaudi_ext.finetune.job import Job
from optimum_gaudi_ext.finetune.output import unsealed_rows
from optimum_gaudi_ext.planning.messages import GaudiError

_FILE = ".gaudi-rows"
_MARK = b"gaudi-rows 2\n"
_DIGEST_BYTES = 16
_OF_TOKENIZERS = (".json", ".jinja", ".model", ".txt")


def inputs_digest(job: Job, opened: JobData) -> str | None:
    """Of the flags and the files that decide the rows. A pipe has none."""
    data = [one for one in (opened.training, opened.evaluation) if one]
    if any(one.is_a_pipe for one in data):
        return None
    flags: list[Any] = [job.model, job.chat_template, job.max_length, bool(job.lora)]
    flags += [[one.columns.named, one.encoding, list(map(str, one.sources or ()))] for one in data]
    files = [source for one in data for source in one.sources or () if isinstance(source, Path)]
    for name in filter(None, (job.model, job.chat_template)):
        path = Path(os.path.expanduser(name))
        within = sorted(path.iterdir()) if os.path.isdir(path) else []
        files += [path, *(file for file in within if file.suffix in _OF_TOKENIZERS)]
    digest = xxhash.xxh3_128(json.dumps(flags).encode())
    for path in files:
        with suppress(OSError, ValueError), path.open("rb") as file:  # Its reader names a fault.
            digest.update(str(os.fstat(file.fileno()).st_size).encode())
            while block := file.read(2**20):
                digest.update(block)
    return digest.hexdigest()


def save(corpus: Corpus, inputs: str, folder: Path, rank: int) -> None:
    """The mark, a line of JSON, each row after its size, and the digest of all that."""
    parts = (corpus.rows, corpus.held_out)
    rest = {name: value for name, value in vars(corpus).items() if not isinstance(value, Rows)}
    # Not under the keys of release 0.2.0, so that no damage makes this pass for one of its files.
    head = {"made_from": inputs, "counts": list(map(len, parts)), "facts": rest}
    rows = (part.tokens_of(index) for part in parts for index in range(len(part)))
    sized = (row.nbytes.to_bytes(4, "little") + row.tobytes() for row in rows)
    temporary, digest = folder / f"{_FILE}-{rank}", xxhash.xxh3_128()
    try:
        temporary.touch(mode=0o600)  # It is the user's data.
        with temporary.open("wb") as file:
            for piece in itertools.chain([_MARK, json.dumps(head).encode() + b"\n"], sized):
                digest.update(piece)
                file.write(piece)
            file.write(digest.digest())
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(folder / _FILE)
    except OSError as error:
        raise GaudiError(
            f"The tokens can't be kept in {folder}: {error.strerror}. They need 4 bytes each."
        ) from error


def load(inputs: str | None, folder: Path) -> Corpus | None:
    """None if it is missing, damaged, or made from other inputs."""
    with suppress(OSError, ValueError, LookupError, TypeError), (folder / _FILE).open("rb") as file:
        if (line := file.readline()) == _MARK:
            head = json.loads(file.readline())
            if head["made_from"] == inputs and _is_intact(file):
                rows, held_out = (Rows(_rows(file, count)) for count in head["counts"])
                return Corpus(rows, held_out, **head["facts"])
        elif (head := json.loads(line))["inputs"] == inputs:
            rows, held_out = parts = [Rows(_rows(file, count)) for count, _ in head["parts"]]
            if unsealed_rows.is_borne_out(head, parts, folder):
                return Corpus(rows, held_out, **head["rest"])
    return None


def delete(folder: Path) -> None:
    for file in folder.glob(f"{_FILE}*"):
        file.unlink(missing_ok=True)


def _is_intact(file: IO[bytes]) -> bool:
    digest, descriptor = xxhash.xxh3_128(), file.fileno()
    end = os.fstat(descriptor).st_size - _DIGEST_BYTES
    for start in range(0, end, 2**20):
        digest.update(os.pread(descriptor, min(2**20, end - start), start))
    return os.pread(descriptor, _DIGEST_BYTES, end) == digest.digest()


def _rows(file: IO[bytes], count: int) -> Iterator[Tokens]:
    total = os.fstat(file.fileno()).st_size
    for _ in range(count):
        if not 0 < (size := int.from_bytes(file.read(4), "little")) <= total - file.tell():
            raise ValueError("The file has no such row.")
        yield np.frombuffer(file.read(size), np.int32)
