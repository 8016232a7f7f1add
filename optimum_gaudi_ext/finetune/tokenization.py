"""From a job's data to its rows, in the same way for a run, a preview and an estimate."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from tqdm.auto import tqdm

from optimum_gaudi_ext.finetune.data.reading import JobData
from optimum_gaudi_ext.finetune.data.rows import Corpus, pack, pack_and_hold_out
from optimum_gaudi_ext.finetune.data.tokens import length as lengths
from optimum_gaudi_ext.finetune.data.tokens.overlap import TokenOverlap
from optimum_gaudi_ext.finetune.data.tokens.preview import preview_tokens
from optimum_gaudi_ext.finetune.data.tokens.sequences import (
    Records,
    Sequences,
    TokenizationOptions,
)
from optimum_gaudi_ext.finetune.data.tokens.spool import Spool
from optimum_gaudi_ext.finetune.job import Job
from optimum_gaudi_ext.finetune.model.loading import LanguageModel
from optimum_gaudi_ext.finetune.model.template import set_template
from optimum_gaudi_ext.planning.messages import GaudiError, report

_Tokenised = Callable[[Records, int], Sequences]


class Tokenization:
    def __init__(
        self,
        job: Job,
        data: JobData,
        model: LanguageModel,
        recipe: TokenizationOptions | None = None,
        strict: bool = False,
        quiet: bool = False,
    ) -> None:
        self._job, self._positions, self._quiet = job, model.positions, quiet
        self._training, self._evaluation = data.training, data.evaluation
        self.tokenizer = model.tokenizer()
        if job.chat_template is not None:
            report(set_template(self.tokenizer, job.chat_template, job.encoding), strict)
        recipe = recipe or TokenizationOptions()
        self._recipe = replace(recipe, stops=model.stops(), is_adapter=bool(job.lora))
        parts = {"Evaluation data": data.evaluation, "Data": data.training}  # In reading order.
        self._data = {title: part for title, part in parts.items() if part}
        self._records: list[Records] = list(self._data.values())

    def length(self) -> int:
        """Without --max_length, this reads the data."""
        if length := self._job.max_length or self._recipe.length:
            return length
        self._records = [Spool(data) if data.is_a_pipe else data for data in self._data.values()]
        parts = (one if isinstance(one, Spool) else copy.deepcopy(one) for one in self._records)
        with self._progress("Measuring the data") as tokenised:
            return lengths.length_for(parts, self._positions, tokenised)

    def preview(self) -> str:
        length = self.length()
        with self._progress("Reading the data") as tokenised:
            sources = self._sources(length, tokenised)
            parts = [
                preview_tokens(title, data, source, self.tokenizer)
                for (title, data), source in zip(self._data.items(), sources, strict=True)
            ]
        why = "" if self._job.max_length else ", from the data"
        return "\n\n".join([f"--max_length is {length}{why}.", *parts[::-1]])

    def corpus(self) -> Corpus:
        """Each rank makes the same."""
        job, length = self._job, self.length()
        with self._progress("Reading the data") as tokenised:
            *evaluated, trained = self._sources(length, tokenised)
            if evaluated:
                held_out, rows = pack(evaluated[0], length), pack(trained, length)
            else:
                rows, held_out = pack_and_hold_out(trained, length)
        longest = self._training.stats.longest  # Only a resumed run can have cut a record unasked.
        if longest and not job.max_length and rows.digest != self._recipe.rows:
            raise GaudiError(
                f"{self._training.name} has records of up to {longest:,} tokens, and the "
                f"resumed run had rows of {length:,}. Pass --max_length {longest} to "
                f"keep their replies whole, or --max_length {length} to cut them."
            )
        if not (len(rows) and len(held_out)):
            data = self._evaluation if self._evaluation and len(rows) else self._training
            problem = (
                "is too short both to train on and to hold out. Add text, or lower --max_length."
                if len(held_out) and not job.eval_data
                else "leaves nothing to learn."
            )
            raise GaudiError(" ".join([f"{data.name} {problem}", *data.stats.remarks()]))
        summary = "\n".join(data.summary(title) for title, data in reversed(self._data.items()))
        template = trained.template.to_save or self.tokenizer.chat_template
        return Corpus(rows, held_out, length, sorted(trained.endings), template, summary)

    def _sources(self, length: int, tokenised: _Tokenised) -> list[Sequences]:
        sources = [tokenised(records, length) for records in self._records]
        if self._job.eval_data:
            overlap = TokenOverlap(self._training.stats, length)
            sources[0].watchers.append(overlap.evaluate_on)
            sources[1].watchers.append(overlap.train_on)
        return sources

    @contextmanager
    def _progress(self, title: str) -> Iterator[_Tokenised]:
        def tokenised(records: Records, length: int) -> Sequences:
            source = Sequences(records, self.tokenizer, length, self._recipe)
            source.watchers.append(lambda _, tokens: progress.update(len(tokens)))
            return source

        shown: dict[str, Any] = {"unit": " tokens", "unit_scale": True, "delay": 2, "leave": False}
        with tqdm(desc=title, disable=self._quiet or None, **shown) as progress:
            yield tokenised
