"""The work of `gaudi-ext train`."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm
from transformers import TrainerCallback, set_seed
from transformers.integrations.deepspeed import (
    is_deepspeed_zero3_enabled,
    unset_hf_deepspeed_config,
)
from transformers.loss.loss_utils import ForCausalLMLoss

from optimum_gaudi_ext.finetune.arguments import fit_batches, frozen_dtype, loading_dtype
from optimum_gaudi_ext.finetune.checks import (
    as_flag_errors,
    check_checkpoint_fits,
    check_loader,
    check_skeleton,
)
from optimum_gaudi_ext.finetune.data.rows import Collator
from optimum_gaudi_ext.finetune.data.stats import counted
from optimum_gaudi_ext.finetune.job import Job
from optimum_gaudi_ext.finetune.model.adapter_files import AdapterFiles
from optimum_gaudi_ext.finetune.model.loading import DTYPES, LanguageModel, stop_at
from optimum_gaudi_ext.finetune.model.lora import lora_config, overruled_flags, with_adapter
from optimum_gaudi_ext.finetune.model.saving import Saving
from optimum_gaudi_ext.finetune.output import result, row_store
from optimum_gaudi_ext.finetune.output.folder import OutputFolder
from optimum_gaudi_ext.finetune.output.provenance import Provenance
from optimum_gaudi_ext.finetune.output.publishing import log_no_paths, name_base, upload_merged
from optimum_gaudi_ext.finetune.output.row_store import Corpus
from optimum_gaudi_ext.finetune.tokenization import Tokenization
from optimum_gaudi_ext.finetune.trainer import FullBatchTrainer
from optimum_gaudi_ext.integrations.trial_reports import in_a_sweep
from optimum_gaudi_ext.modeling import compiling
from optimum_gaudi_ext.modeling.introspection import is_recurrent
from optimum_gaudi_ext.modeling.loss_form import measured_loss_form
from optimum_gaudi_ext.modeling.packing import (
    keep_records_apart,
    obstacle_to_packing,
    short_windows,
)
from optimum_gaudi_ext.modeling.usage import usage_of
from optimum_gaudi_ext.modeling.versions import require_trainer_support
from optimum_gaudi_ext.planning.messages import GaudiError, report
from optimum_gaudi_ext.training.arguments import GaudiTrainingArguments
from optimum_gaudi_ext.training.trainer import GaudiTrainer

_BUCKETS = 4
_ONE_LENGTH = (
    "All are padded to {:,} tokens, so that the model compiles once. --shape_buckets 4 pads less, "
    "and compiles for each of four lengths."
)
_BY_BLOCKS = (
    "Each kind of block is compiled once, since a graph holds every turn of a recurrent layer's "
    "loop. --use_regional_compilation False compiles the whole model."
)
_OLD_SPLIT = (
    "This run was begun by release 0.1.0, so it goes on with the split of 0.1.0: the end of "
    "--data is held out, and never trained on. To hold out a sample of all the data, start anew."
)


class Run:
    """Making one checks the job and reads its data. No weight is loaded before `trainer()`."""

    def __init__(
        self,
        job: Job,
        arguments: GaudiTrainingArguments,
        say: Callable[[object], None] = print,
        provenance: Provenance | None = None,
        stored: Corpus | None = None,
        checkpoints: Sequence[Path] = (),
    ) -> None:
        require_trainer_support()
        self._job, self._arguments, self._say = job, arguments, say
        self._provenance = provenance = provenance or Provenance()
        self.base = LanguageModel(job.model, job.length, provenance.revision_of(job.model))
        self.base.trains_towers = provenance.trains_all_layers
        set_seed(arguments.seed)  # A template may draw random numbers.
        tokenization = Tokenization(
            job,
            self.base,
            provenance.recipe,
            strict=arguments.gaudi_strict,
            quiet=arguments.process_index > 0,
        )
        self._adapter_files = AdapterFiles(self.base)
        self._lora_config = self._check_model(checkpoints)
        self.corpus = corpus = stored or tokenization.corpus()
        self.tokenizer = tokenization.tokenizer
        self.tokenizer.chat_template = corpus.template
        self.dtype = frozen_dtype(job, arguments)
        fit_batches(job, arguments, corpus.length)
        check_loader(arguments, corpus.rows)
        # Each shape would be compiled. A run keeps its shapes, even if it goes on in eager mode.
        compiles = compiling.is_on(arguments.gaudi_plan)
        self._one_shape = compiles if provenance.one_shape is None else provenance.one_shape
        provenance.record(
            one_shape=self._one_shape,
            held_out=corpus.held_out.digest,
            rows=corpus.rows.digest,
            length=corpus.length,
            dtype=self.dtype,
            trains_all_layers=provenance.trains_all_layers,
            revisions={job.model: self.base.revision} if self.base.revision else {},
        )

    def _check_model(self, checkpoints: Sequence[Path]) -> Any:
        """Returns LoRA's config. An adapter's weights mean something only with its own."""
        job, arguments, files = self._job, self._arguments, self._adapter_files
        skeleton, config = self.base.skeleton(), None
        found = files.first_config(checkpoints) if job.lora else None
        if found:
            config = found[1]
        elif job.lora:
            config = lora_config(skeleton, job.lora, self._provenance.trains_all_layers)
        skeleton = with_adapter(skeleton, config)
        check_skeleton(skeleton, self.base, job, arguments)
        if asked := arguments.resume_from_checkpoint:
            check_checkpoint_fits(Path(asked), skeleton, files.trained_name)
        if found:
            report(overruled_flags(job, skeleton, found[0]), arguments.gaudi_strict)
        return config

    def trainer(self) -> GaudiTrainer:
        job, arguments, say, corpus = self._job, self._arguments, self._say, self.corpus
        say(corpus.summary)
        set_seed(arguments.seed)  # For the weights that are new: LoRA's.
        in_4bit_on = arguments.device if job.lora and job.lora.in_4bit else None
        model = self.base.load(DTYPES[loading_dtype(job, arguments)], in_4bit_on)
        if job.lora:
            self._provenance.set_base(model, job.model, arguments.ddp_timeout_delta)
        if new := stop_at(corpus.endings, model, self.tokenizer):
            say(f"Replies end with {', '.join(new)}, so the saved model will stop there.")
        self.saving = Saving(self.base, model, self.tokenizer)
        self.saving.try_out(model, arguments, job.lora)
        rows, held_out = corpus.rows, corpus.held_out
        shared = any(part.sequences > len(part) for part in (rows, held_out))
        obstacle = self._obstacle(model) if shared else None
        length: int | None = corpus.length
        if obstacle:
            rows, held_out, length = rows.unpacked(), held_out.unpacked(), None
            say(f"Records are not packed, as {obstacle}. Each has a row of its own.")
            if "shape_buckets" not in job.given and self._one_shape:
                length = max(rows.longest, held_out.longest)
                say(_ONE_LENGTH.format(length))
            elif "shape_buckets" not in job.given:
                arguments.shape_buckets = _BUCKETS
        if compiling.is_on(arguments.gaudi_plan):
            self._fit_compiling(model, length)
        packed, sliced = shared and not obstacle, arguments.context_parallel_size > 1
        # BART's decoder takes labels that are shifted already. Label smoothing shifts them itself.
        form = measured_loss_form(model) if self._can_run else None
        copies = form and not (form.shifts or arguments.label_smoothing_factor)
        if job.lora:
            name_base(model, public=arguments.push_to_hub)
            if usage_of(self.base.skeleton()).has_own_backward:
                model.enable_input_require_grads()
            model = with_adapter(model, self._lora_config)
            self._adapter_files.bind(model)
        else:
            self.saving.bind(model)
        if packed and not sliced:  # Context parallelism makes the whole row's mask itself.
            keep_records_apart(model)
        collator = Collator(length, positions=packed, mask=not (packed and sliced))

        # Or --dataloader_drop_last could leave nothing to evaluate.
        most = max(len(held_out) // arguments.world_size, 1)
        arguments.per_device_eval_batch_size = min(arguments.per_device_eval_batch_size, most)
        with as_flag_errors():
            trainer = (FullBatchTrainer if self._one_shape and not sliced else GaudiTrainer)(
                model=model,
                args=arguments,
                data_collator=collator,
                train_dataset=rows,
                eval_dataset=held_out,
                processing_class=self.saving.tokenizer(beside_config=not job.lora),
                callbacks=[self._provenance],
                compute_loss_func=_next_token_loss if copies else None,
            )
        self._provenance.follow(trainer)
        if arguments.push_to_hub:
            log_no_paths(trainer)
        say(trainer.gaudi_plan)
        say(
            f"Training {job.model} on {arguments.device}: {rows.tokens:,} tokens in "
            f"{counted(len(rows), 'row')} of up to {corpus.length}, "
            f"{arguments.per_device_train_batch_size} to a batch, and {held_out.tokens:,} more "
            "held out."
        )
        return trainer

    def _fit_compiling(self, model: Any, length: int | None) -> None:
        arguments = self._arguments
        if length and arguments.compile_dynamic is None:  # Evaluation may have fewer rows.
            arguments.compile_dynamic = False
        # FSDP 2 compiles by blocks anyway, and Accelerate can't do so under FSDP 1.
        is_open = "use_regional_compilation" not in self._job.given and not arguments.fsdp
        if is_open and is_recurrent(model):
            arguments.use_regional_compilation = True
            self._say(_BY_BLOCKS)

    def _obstacle(self, model: Any) -> str | None:
        if self._arguments.flash_attention_causal_mask:
            return "--flash_attention_causal_mask allows no other mask"
        if not self._provenance.packs_windows and short_windows(model, self.corpus.length):
            return "this run was begun by a release that did not pack models with a window"
        return obstacle_to_packing(model, self.corpus.length, self._can_run)

    @property
    def _can_run(self) -> bool:
        """Not if the model's weights are sharded as they load."""
        return not (is_deepspeed_zero3_enabled() or self._arguments.fsdp)


def _next_token_loss(outputs: Any, labels: Any, num_items_in_batch: Any = None) -> Any:
    logits = outputs.logits.contiguous()
    return ForCausalLMLoss(logits, labels, logits.shape[-1], num_items_in_batch)


def fine_tune(job: Job, arguments: GaudiTrainingArguments, folder: OutputFolder) -> None:
    def say(text: object) -> None:
        if arguments.process_index == 0:
            with tqdm.external_write_mode():  # Not into the middle of a progress bar.
                print(text, flush=True)

    class Start(TrainerCallback):
        said = False

        def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            folder.begin()  # Only now has this run the folder to itself.
            if inputs and not args.local_process_index and not (stored and folder.resume is True):
                row_store.save(run.corpus, inputs, output, args.process_index)
            if folder.resume:
                say(f"Resuming after step {state.global_step}.")

        def on_evaluate(self, *_: Any, metrics: Any = None, **__: Any) -> None:
            if not self.said:
                say(f"Held-out loss before: {metrics['eval_loss']:.4f}")
            self.said = True

    output, resumed = Path(str(arguments.output_dir)), folder.checkpoints_to_resume
    provenance, inputs = Provenance(resumed), row_store.inputs_digest(job)
    stored = row_store.load(inputs, resumed[0].parent) if resumed else None
    run = Run(job, arguments, say, provenance, stored, resumed)
    folder.check_same_run(run.corpus.rows.digest)
    if provenance.first_release and not job.eval_data:
        report([_OLD_SPLIT])

    trainer = run.trainer()
    # Inside train(), since DeepSpeed can't train once it has been started for evaluation.
    arguments.eval_on_start = True
    trainer.add_callback(Start())
    trainer.train(resume_from_checkpoint=folder.resume or None)
    after = trainer.evaluate()["eval_loss"]
    if not math.isfinite(after):
        raise GaudiError(
            f"The held-out loss is {after}, so no model is saved. Lower --learning_rate."
        )
    result.save(trainer, job, run.saving)
    optimizer = type(getattr(trainer.optimizer, "optimizer", trainer.optimizer)).__name__
    say(f"Held-out loss after: {after:.4f} ({trainer.state.global_step} steps of {optimizer})")

    repository, merges = trainer.hub_model_id, bool(job.lora and job.lora.merge)
    del trainer  # What follows loads whole models, in one process.
    unset_hf_deepspeed_config()
    if merges and arguments.should_save:
        result.merge(run.base, DTYPES[run.dtype], output, run.saving, arguments.process_index)
        if arguments.push_to_hub and arguments.process_index == 0:
            upload_merged(output, str(repository), arguments)
    if arguments.should_save or not merges:  # No other server may call it finished before that.
        folder.write_run_file(finished=True)
        if not arguments.local_process_index:
            row_store.delete(output)
    saved = "merged model" if merges else "LoRA adapter" if job.lora else "model"
    say(f"Saved the {saved} and its tokenizer in {arguments.output_dir}")
    is_wanted = "sample_length" in job.given or not in_a_sweep()
    if job.sample_length and is_wanted and arguments.process_index == 0:
        held_out = run.corpus.held_out
        for line in result.samples(run.base, output, run.tokenizer, held_out, job.sample_length):
            say(line)
