"""From a job's data to its rows, in the same way for `train`, `--preview` and `estimate`."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from tqdm.auto import tqdm

from optimum_gaudi_ext.cli.data import length as lengths
from optimum_gaudi_ext.cli.data.reading import Data
from optimum_gaudi_ext.cli.data.rows import pack, pack_and_hold_out
from optimum_gaudi_ext.cli.data.sequences import Sequences, TokenizationOptions, Tokens
from optimum_gaudi_ext.cli.data.token_preview import preview_tokens
from optimum_gaudi_ext.cli.job import Job
from optimum_gaudi_ext.cli.language_model import LanguageModel
from optimum_gaudi_ext.cli.row_store import Corpus
from optimum_gaudi_ext.cli.template_flag import set_template
from optimum_gaudi_ext.planning.messages import GaudiError, report


class Tokenization:
    def __init__(
        self,
        job: Job,
        model: LanguageModel,
        recipe: TokenizationOptions | None = None,
        strict: bool = False,
        quiet: bool = False,
    ) -> None:
        self._job, self._positions, self._quiet = job, model.positions, quiet
        self.tokenizer = model.tokenizer()
        if job.chat_template is not None:
            report(set_template(self.tokenizer, job.chat_template, job.data.encoding), strict)
        recipe = recipe or TokenizationOptions()
        self._recipe = replace(recipe, stops=model.stops(), is_adapter=bool(job.lora))
        self._data = {"Data": job.data} | (
            {"Evaluation data": job.eval_data} if job.eval_data else {}
        )

    def length(self) -> int:
        """Without --max_length, this reads the data."""
        most = lengths.longest_allowed(self._positions)
        if self._job.length or any(data.is_a_pipe for data in self._data.values()):
            return self._job.length or most
        sources = [self._sequences(copy.deepcopy(data), most) for data in self._data.values()]
        return lengths.length_for(sources, most, lambda one: self._shown(one, "Measuring the data"))

    def preview(self) -> str:
        length = self.length()
        parts = [
            preview_tokens(title, data, self._sequences(data, length), self.tokenizer)
            for title, data in self._data.items()
        ]
        cap = lengths.longest_allowed(self._positions)
        why = "" if self._job.length else f", from the data (at most {cap} without the flag)"
        return "\n\n".join([f"--max_length is {length}{why}.", *parts])

    def corpus(self) -> Corpus:
        """Each rank makes the same."""
        job, length = self._job, self.length()
        sources = [self._sequences(data, length) for data in self._data.values()]
        streams = [self._shown(source, "Reading the data") for source in sources]
        if job.eval_data:
            held_out, rows = pack(streams[1], length), pack(streams[0], length)
        else:
            rows, held_out = pack_and_hold_out(streams[0], length, self._recipe.first_release)
        if not (len(rows) and len(held_out)):
            data = job.eval_data if job.eval_data and len(rows) else job.data
            problem = (
                "is too short both to train on and to hold out. Add text, or lower --max_length."
                if len(held_out) and not job.eval_data
                else "leaves nothing to learn."
            )
            raise GaudiError(" ".join([f"{data.name} {problem}", *data.stats.remarks()]))
        summary = "\n".join(data.summary(title) for title, data in self._data.items())
        template = sources[0].template.to_save or self.tokenizer.chat_template
        return Corpus(rows, held_out, length, sorted(sources[0].endings), template, summary)

    def _sequences(self, data: Data, length: int) -> Sequences:
        return Sequences(data, self.tokenizer, length, self._recipe)

    def _shown(self, source: Sequences, title: str) -> Iterator[Tokens]:
        shown: dict[str, Any] = {"unit": " tokens", "unit_scale": True, "delay": 2, "leave": False}
        with tqdm(desc=title, disable=self._quiet or None, **shown) as progress:
            for sequence in source:
                progress.update(len(sequence))
                yield sequence
