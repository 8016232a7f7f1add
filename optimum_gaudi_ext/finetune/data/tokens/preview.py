"""`--preview --model`: the records as the model will get them."""

import bisect
import itertools
import json
from collections import Counter
from collections.abc import Iterator
from typing import Any

from optimum_gaudi_ext.finetune.data.reading import Data
from optimum_gaudi_ext.finetune.data.stats import counted
from optimum_gaudi_ext.finetune.data.tokens.sequences import UNLEARNT, Sequences, Tokens, apart

_RECORDS, _SEQUENCES, _CHARACTERS = 3, 4, 1000
_SHARES = {"median": 0.5, "90% within": 0.9, "99% within": 0.99}


def preview_tokens(title: str, data: Data, source: Sequences, tokenizer: Any) -> str:
    lines, tokens, learnt = [], 0, 0
    for number, (record, joined) in enumerate(source.by_record(), start=1):
        first, count = [], 0
        for count, sequence in enumerate(itertools.chain.from_iterable(map(apart, joined)), 1):
            tokens += len(sequence)
            learnt += int((sequence & UNLEARNT == 0).sum())
            if number <= _RECORDS and count <= _SEQUENCES:
                first.append(sequence)
        if number <= _RECORDS:
            lines.append(f"\nRecord {number} ({record.where}){'' if count else ': skipped'}")
            for sequence in first:
                lines += [f"  A sequence of {counted(len(sequence), 'token')}"]
                lines += _runs(sequence, tokenizer)
            lines += [f"  and {count - len(first):,} more"] * (count > len(first))
    spread = f"  Tokens in a record: {_spread(source.lengths)}."
    total = f"  {learnt:,} of {counted(tokens, 'token')} are learnt."
    return "\n".join([data.summary(title), spread, total, *lines])


def shown(tokens: Tokens, tokenizer: Any) -> str:
    """Quoted, so that spaces and control characters show. A long text loses its middle."""
    text = tokenizer.decode((tokens % UNLEARNT).tolist(), clean_up_tokenization_spaces=False)
    half = _CHARACTERS // 2
    parts = [text] if len(text) <= _CHARACTERS else [text[:half], text[-half:]]
    return " ... ".join(json.dumps(part, ensure_ascii=False) for part in parts)


def _runs(sequence: Tokens, tokenizer: Any) -> Iterator[str]:
    start = 0
    for is_context, run in itertools.groupby(sequence & UNLEARNT):
        end = start + len(list(run))
        label = "context" if is_context else "LEARNT"
        yield f"    {label:7}  {shown(sequence[start:end], tokenizer)}"
        start = end


def _spread(lengths: Counter[int]) -> str:
    values = sorted(lengths)
    so_far = list(itertools.accumulate(lengths[value] for value in values))
    places = {
        name: bisect.bisect_left(so_far, share * so_far[-1]) for name, share in _SHARES.items()
    }
    places = {"shortest": 0, **places, "longest": -1}
    return ", ".join(f"{name} {values[place]:,}" for name, place in places.items())
