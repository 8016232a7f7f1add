"""Runs a job from start to end: `fine_tune(Job(...))`."""

# First, so that nothing below imports torch in a way that loads the SDK too soon.
from optimum_gaudi_ext.training.trainer import GaudiTrainer  # isort: skip

import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers import TrainerCallback
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from optimum_gaudi_ext.checkpoints import shards
from optimum_gaudi_ext.finetune.arguments import (
    frozen_dtype,
    refuses_bf16,
    requested,
    training_arguments,
)
from optimum_gaudi_ext.finetune.checks import check_flags, check_launch, check_lora
from optimum_gaudi_ext.finetune.data.reading import JobData, open_data
from optimum_gaudi_ext.finetune.job import Dtype, Job, Result
from optimum_gaudi_ext.finetune.model.loading import DTYPES
from optimum_gaudi_ext.finetune.output import result, row_store
from optimum_gaudi_ext.finetune.output.folder import (
    OutputFolder,
    default_folder,
    has_outlived_its_origin,
    likely_checkpoints,
)
from optimum_gaudi_ext.finetune.output.inputs import require_inputs_spared
from optimum_gaudi_ext.finetune.output.provenance import read_provenance
from optimum_gaudi_ext.finetune.output.publishing import upload_merged
from optimum_gaudi_ext.finetune.preparation import Preparation, Say
from optimum_gaudi_ext.planning.messages import GaudiError, report
from optimum_gaudi_ext.training.arguments import GaudiTrainingArguments

_ALWAYS_EVALUATES = "--eval_on_start False has no effect: a job measures the loss it starts from."
_OTHER_CLASS = (
    "It names its layers as {0} does, which servers load. In Python too, put it on a {0}: on "
    "AutoModelForCausalLM's class it has no effect."
)
_OLD_SPLIT = (
    "This run was begun by release 0.1.0, so it goes on with the split of 0.1.0: the end of "
    "--data is held out, and never trained on. To hold out a sample of all the data, start anew."
)


def fine_tune(job: Job, say: Say = lambda _: None, rehearsal_dir: str | None = None) -> Result:
    """Trains, or goes on with the folder's unfinished run, and saves. All ranks call this.

    `say` is told how it goes, on the first rank. A rehearsal names the temporary folder that stands
    in for `outputs`. A mistake in the job raises `GaudiError`, as a rule before any work.
    """
    data = open_data(job)
    arguments, dtype = _arguments(job, rehearsal_dir or "outputs")
    check_flags(arguments)
    if job.training.get("eval_on_start") is False:
        report([_ALWAYS_EVALUATES], arguments.gaudi_strict)
    if job.lora:
        check_lora(arguments, job.lora)
    check_launch(arguments)
    folder = OutputFolder(job, arguments, is_rehearsal=bool(rehearsal_dir))
    require_inputs_spared(Path(str(arguments.output_dir)), job, data)
    with folder.claimed():
        speaker = say if arguments.process_index == 0 else lambda _: None
        return _Run(replace(job, dtype=dtype), data, arguments, folder, speaker).result()


def _arguments(job: Job, parent: str) -> tuple[GaudiTrainingArguments, Dtype | None]:
    """With the mode and the dtype of the run that the job goes on with, if there is one."""
    # Ranks pick the folder before they meet in the arguments, so before any of them makes it.
    if job.training.get("output_dir") is None:
        job = job.with_training(output_dir=default_folder(parent, job))
    if has_outlived_its_origin(requested(job)):
        job = job.with_training(resume_from_checkpoint=None)
    if job.merge and "hub_strategy" not in job.training:
        job = job.with_training(hub_strategy="end")
    before = read_provenance(likely_checkpoints(requested(job)))
    dtype = job.dtype or (None if refuses_bf16(job) else before.dtype)
    return training_arguments(job, before.history, dtype), dtype


class _Run:
    """Of a job that holds its output folder."""

    def __init__(
        self,
        job: Job,
        data: JobData,
        arguments: GaudiTrainingArguments,
        folder: OutputFolder,
        say: Say,
    ) -> None:
        self._job, self._arguments, self._folder, self._say = job, arguments, folder, say
        self._output, resumed = Path(str(arguments.output_dir)), folder.checkpoints_to_resume
        if len(resumed) == 1:  # Of several, only the trainer knows which is intact.
            shards.require_loadable(resumed[0], arguments)
        self._inputs = row_store.inputs_digest(job, data)
        stored = row_store.load(self._inputs, resumed[0].parent) if resumed else None
        self._has_own_rows = bool(stored) and folder.resume is True
        self._prepared = Preparation(job, data, arguments, say, resumed, stored)
        folder.check_same_run(self._prepared.corpus.rows.digest)
        if self._prepared.provenance.first_release and not job.eval_data:
            report([_OLD_SPLIT])

    def result(self) -> Result:
        trained, repository = self._train(self._prepared.trainer())
        # The trainer is gone. What follows loads whole models, in one process.
        unset_hf_deepspeed_config()
        if self._job.merge and self._arguments.should_save:
            self._merge(repository)
        # No other server may call the run finished before the merged model is saved.
        if self._arguments.should_save or not self._job.merge:
            self._folder.finish()
        self._say(f"Saved the {trained.saved} and its tokenizer in {self._arguments.output_dir}")
        if (
            trained.saved == "LoRA adapter"
            and (whole := self._prepared.base.published()) is not None
        ):
            self._say(_OTHER_CLASS.format(type(whole).__name__))
        return replace(trained, samples=self._samples())

    def _train(self, trainer: GaudiTrainer) -> tuple[Result, str]:
        """And saves what was trained. Also returns the name of its repository on the Hub."""
        # Inside train(), since DeepSpeed can't train once it has been started for evaluation.
        self._arguments.eval_on_start = True
        trainer.add_callback(start := _Start(self._begin, self._say))
        trainer.train(resume_from_checkpoint=self._folder.resume or None)
        after, steps = trainer.evaluate()["eval_loss"], trainer.state.global_step
        if not math.isfinite(after):
            raise GaudiError(
                f"The held-out loss is {after}, so no model is saved. Lower --learning_rate."
            )
        result.save(trainer, self._job, self._prepared.saving)
        optimizer = type(getattr(trainer.optimizer, "optimizer", trainer.optimizer)).__name__
        self._say(f"Held-out loss after: {after:.4f} ({steps} steps of {optimizer})")
        trained = Result(self._output, self._job.saves, steps, start.losses[0], after)
        return trained, str(trainer.hub_model_id)

    def _begin(self, step: int) -> None:
        arguments = self._arguments
        self._folder.begin()  # Only now has this run the folder to itself.
        if self._inputs and not (arguments.local_process_index or self._has_own_rows):
            corpus = self._prepared.corpus
            row_store.save(corpus, self._inputs, self._output, arguments.process_index)
        if self._folder.resume:
            self._say(f"Resuming after step {step}.")

    def _merge(self, repository: str) -> None:
        arguments, prepared = self._arguments, self._prepared
        dtype = DTYPES[frozen_dtype(self._job, arguments)]
        result.merge(prepared.base, dtype, self._output, prepared.saving, arguments.process_index)
        if arguments.push_to_hub and arguments.process_index == 0:
            upload_merged(self._output, repository, arguments)

    def _samples(self) -> tuple[str, ...]:
        prepared, most, lines = self._prepared, self._job.sample_length, []
        if most and self._arguments.process_index == 0:
            held_out = prepared.corpus.held_out
            for line in result.samples(
                prepared.base, self._output, prepared.tokenizer, held_out, most
            ):
                self._say(line)  # At once, as the next may take half a minute.
                lines.append(line)
        return tuple(lines)


class _Start(TrainerCallback):
    def __init__(self, begin: Callable[[int], None], say: Say) -> None:
        self._begin, self._say = begin, say
        self.losses: list[float] = []

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._begin(state.global_step)

    def on_evaluate(self, *_: Any, metrics: Any = None, **__: Any) -> None:
        if not self.losses:
            self._say(f"Held-out loss before: {metrics['eval_loss']:.4f}")
        self.losses.append(metrics["eval_loss"])
