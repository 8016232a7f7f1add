"""From a job and its arguments to a trainer: the checks, the rows, and then the model."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers import set_seed
from transformers.integrations.deepspeed import (
    is_deepspeed_zero3_enabled,
)
from transformers.loss.loss_utils import ForCausalLMLoss

from optimum_gaudi_ext.finetune.arguments import fit_batches, frozen_dtype, loading_dtype
from optimum_gaudi_ext.finetune.checks import (
    check_checkpoint_fits,
    check_loader,
    check_skeleton,
)
from optimum_gaudi_ext.finetune.data.reading import JobData
from optimum_gaudi_ext.finetune.data.rows import Collator, Corpus, Rows
from optimum_gaudi_ext.finetune.data.stats import counted
from optimum_gaudi_ext.finetune.errors import as_flag_errors
from optimum_gaudi_ext.finetune.job import Job
from optimum_gaudi_ext.finetune.model.adapter_files import AdapterFiles
from optimum_gaudi_ext.finetune.model.loading import DTYPES, LanguageModel, stop_at
from optimum_gaudi_ext.finetune.model.lora import lora_config, overruled_flags, with_adapter
from optimum_gaudi_ext.finetune.model.saving import Saving
from optimum_gaudi_ext.finetune.model.stored_weights import weights_digest
from optimum_gaudi_ext.finetune.output.provenance import read_provenance
from optimum_gaudi_ext.finetune.output.publishing import name_base
from optimum_gaudi_ext.finetune.tokenization import Tokenization
from optimum_gaudi_ext.finetune.trainer import FullBatchTrainer, JobTrainer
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
from optimum_gaudi_ext.parallel.cpu_group import CpuGroup
from optimum_gaudi_ext.planning.messages import GaudiError, report
from optimum_gaudi_ext.training.arguments import GaudiTrainingArguments

_BUCKETS = 4
_ONE_LENGTH = (
    "All are padded to {:,} tokens, so that the model compiles once. --shape_buckets 4 pads less, "
    "and compiles for each of four lengths."
)
_BY_BLOCKS = (
    "Each kind of block is compiled once, since a graph holds every turn of a recurrent layer's "
    "loop. --use_regional_compilation False compiles the whole model."
)
Say = Callable[[str], object]


class Preparation:
    """Making one checks the job and reads its data. No weight is loaded before `trainer()`."""

    def __init__(
        self,
        job: Job,
        data: JobData,
        arguments: GaudiTrainingArguments,
        say: Say,
        checkpoints: Sequence[Path] = (),
        stored: Corpus | None = None,
    ) -> None:
        """A resumed run has `checkpoints`, the likeliest first, and may have `stored` its rows."""
        require_trainer_support()
        self._job, self._arguments, self._say, self._checkpoints = job, arguments, say, checkpoints
        self.provenance = before = read_provenance(checkpoints)
        self.base = LanguageModel(job.model, job.max_length, before.revisions.get(job.model))
        self.base.trains_towers = before.trains_all_layers
        set_seed(arguments.seed)  # A template may draw random numbers.
        tokenization = Tokenization(
            job,
            data,
            self.base,
            before.recipe,
            strict=arguments.gaudi_strict,
            quiet=arguments.process_index > 0,
        )
        self._adapter_files = AdapterFiles(self.base)
        self._lora_config = self._check_model()
        self.corpus = corpus = stored or tokenization.corpus()
        self.tokenizer = tokenization.tokenizer
        self.tokenizer.chat_template = corpus.template
        fit_batches(job, arguments, corpus.length)
        check_loader(arguments, corpus.rows)
        # Each shape would be compiled. A run keeps its shapes, even if it goes on in eager mode.
        compiles = compiling.is_on(arguments.gaudi_plan)
        self.provenance = replace(
            before,
            one_shape=compiles if before.one_shape is None else before.one_shape,
            held_out=corpus.held_out.digest,
            rows=corpus.rows.digest,
            length=corpus.length,
            dtype=frozen_dtype(job, arguments),
            revisions={job.model: self.base.revision} if self.base.revision else {},
        )

    def _check_model(self) -> Any:
        """Returns LoRA's config. An adapter's weights mean something only with its own."""
        job, arguments, files = self._job, self._arguments, self._adapter_files
        skeleton, config = self.base.skeleton(), None
        found = files.first_config(self._checkpoints) if job.lora else None
        if found:
            config = found[1]
        elif job.lora:
            config = lora_config(skeleton, job.lora, self.provenance.trains_all_layers)
        skeleton = with_adapter(skeleton, config)
        check_skeleton(skeleton, self.base, job, arguments)
        if asked := arguments.resume_from_checkpoint:
            check_checkpoint_fits(Path(asked), skeleton, files.trained_name)
        if found:
            report(overruled_flags(job, skeleton, found[0]), arguments.gaudi_strict)
        return config

    def trainer(self) -> JobTrainer:
        job, arguments, say = self._job, self._arguments, self._say
        say(self.corpus.summary)
        model = self._loaded_model()
        rows, held_out, length = self._rows_for(model)
        if compiling.is_on(arguments.gaudi_plan):
            self._fit_compiling(model, length)
        packed = any(part.sequences > len(part) for part in (rows, held_out))
        sliced = arguments.context_parallel_size > 1
        # BART's decoder takes labels that are shifted already. Label smoothing shifts them itself.
        form = measured_loss_form(model) if self._can_run else None
        copies = form and not (form.shifts or arguments.label_smoothing_factor)
        model = self._trainable(model)
        if packed and not sliced:  # Context parallelism makes the whole row's mask itself.
            keep_records_apart(model)

        # Or --dataloader_drop_last could leave nothing to evaluate.
        most = max(len(held_out) // arguments.world_size, 1)
        arguments.per_device_eval_batch_size = min(arguments.per_device_eval_batch_size, most)
        with as_flag_errors():
            trainer = (
                FullBatchTrainer if self.provenance.one_shape and not sliced else JobTrainer
            )(
                self.provenance,
                model=model,
                args=arguments,
                data_collator=Collator(length, positions=packed, mask=not (packed and sliced)),
                train_dataset=rows,
                eval_dataset=held_out,
                processing_class=self.saving.tokenizer(beside_config=not job.lora),
                compute_loss_func=_next_token_loss if copies else None,
            )
        say(str(trainer.gaudi_plan))
        say(
            f"Training {job.model} on {arguments.device}: {rows.tokens:,} tokens in "
            f"{counted(len(rows), 'row')} of up to {self.corpus.length}, "
            f"{arguments.per_device_train_batch_size} to a batch, and {held_out.tokens:,} more "
            "held out."
        )
        return trainer

    def _loaded_model(self) -> Any:
        job, arguments = self._job, self._arguments
        set_seed(arguments.seed)  # For the weights that are new: LoRA's.
        in_4bit_on = arguments.device if job.load_in_4bit else None
        model = self.base.load(DTYPES[loading_dtype(job, arguments)], in_4bit_on)
        base = self._same_base(model) if job.lora else None
        self.provenance = replace(self.provenance, base=base)
        if new := stop_at(self.corpus.endings, model, self.tokenizer):
            self._say(f"Replies end with {', '.join(new)}, so the saved model will stop there.")
        self.saving = Saving(self.base, model, self.tokenizer)
        self.saving.try_out(model, arguments, job.lora)
        return model

    def _same_base(self, model: Any) -> str:
        """The digest of the weights under an adapter, which its checkpoints don't hold."""
        # Under FSDP, the other ranks may not have loaded any.
        digest: str = CpuGroup(self._arguments.ddp_timeout_delta).gather(weights_digest(model))[0]
        if self.provenance.base not in (None, digest):
            raise GaudiError(
                f"The adapter in {self._checkpoints[0]} was trained on other weights than --model "
                f"{self._job.model} has now. Name the model that it began with, or start anew: "
                "with another --output_dir or --overwrite_output_dir, and without "
                "--resume_from_checkpoint."
            )
        return digest

    def _rows_for(self, model: Any) -> tuple[Rows, Rows, int | None]:
        """Those to train on, those held out, and the length of each batch if they have but one."""
        rows, held_out = self.corpus.rows, self.corpus.held_out
        shared = any(part.sequences > len(part) for part in (rows, held_out))
        if not (shared and (obstacle := self._obstacle(model))):
            return rows, held_out, self.corpus.length
        rows, held_out, length = rows.unpacked(), held_out.unpacked(), None
        self._say(f"Records are not packed, as {obstacle}. Each has a row of its own.")
        if "shape_buckets" not in self._job.training:
            if self.provenance.one_shape:
                length = max(rows.longest, held_out.longest)
                self._say(_ONE_LENGTH.format(length))
            else:
                self._arguments.shape_buckets = _BUCKETS
        return rows, held_out, length

    def _trainable(self, model: Any) -> Any:
        if not self._job.lora:
            self.saving.bind(model)
            return model
        name_base(model, public=self._arguments.push_to_hub)
        if usage_of(self.base.skeleton()).has_own_backward:
            model.enable_input_require_grads()
        model = with_adapter(model, self._lora_config)
        self._adapter_files.bind(model)
        return model

    def _fit_compiling(self, model: Any, length: int | None) -> None:
        arguments = self._arguments
        if length and arguments.compile_dynamic is None:  # Evaluation may have fewer rows.
            arguments.compile_dynamic = False
        # FSDP 2 compiles by blocks anyway, and Accelerate can't do so under FSDP 1.
        is_open = "use_regional_compilation" not in self._job.training and not arguments.fsdp
        if is_open and is_recurrent(model):
            arguments.use_regional_compilation = True
            self._say(_BY_BLOCKS)

    def _obstacle(self, model: Any) -> str | None:
        if self._arguments.flash_attention_causal_mask:
            return "--flash_attention_causal_mask allows no other mask"
        if not self.provenance.packs_windows and short_windows(model, self.corpus.length):
            return "this run was begun by a release that did not pack models with a window"
        return obstacle_to_packing(model, self.corpus.length, self._can_run)

    @property
    def _can_run(self) -> bool:
        """Not if the model's weights are sharded as they load."""
        return not (is_deepspeed_zero3_enabled() or self._arguments.fsdp)


def _next_token_loss(outputs: Any, labels: Any, num_items_in_batch: Any = None) -> Any:
    logits = outputs.logits.contiguous()
    return ForCausalLMLoss(logits, labels, logits.shape[-1], num_items_in_batch)
