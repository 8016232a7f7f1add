"""The work of `gaudi-ext train`."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from tqdm.auto import tqdm
from transformers import TrainerCallback, set_seed
from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled

from optimum_gaudi_ext.cli.data.reading import Data
from optimum_gaudi_ext.cli.data.rows import Collator, Rows, pack, pack_and_hold_out
from optimum_gaudi_ext.cli.data.sequences import Sequences, TokenizationOptions, Tokens
from optimum_gaudi_ext.cli.data.stats import counted
from optimum_gaudi_ext.cli.language_model import (
    load_model,
    load_tokenizer,
    stop_at,
    stop_tokens,
    with_lora,
)
from optimum_gaudi_ext.cli.output_folder import OutputFolder
from optimum_gaudi_ext.cli.packed_attention import keep_records_apart, obstacle_to_packing
from optimum_gaudi_ext.cli.provenance import Provenance
from optimum_gaudi_ext.cli.publishing import log_no_paths, name_base, point_to_base
from optimum_gaudi_ext.cli.train_checks import as_flag_errors, check_trainer
from optimum_gaudi_ext.modeling.versions import require_trainer_support
from optimum_gaudi_ext.planning.messages import GaudiError, report
from optimum_gaudi_ext.training.arguments import GaudiTrainingArguments
from optimum_gaudi_ext.training.trainer import GaudiTrainer

_BUCKETS = 4
_OLD_SPLIT = (
    "This run was not begun by this release, so it goes on with the split of 0.1.0: the end of "
    "--data is held out, and never trained on. To hold out a sample of all the data, start anew."
)


@dataclass(frozen=True)
class Job:
    model: str
    data: Data
    eval_data: Data | None = None
    length: int = 128
    lora_rank: int = 0
    buckets_chosen: bool = False  # Whether the user gave --shape_buckets.


def fine_tune(job: Job, arguments: GaudiTrainingArguments, folder: OutputFolder) -> None:
    def say(text: object) -> None:
        if arguments.process_index == 0:
            with tqdm.external_write_mode():  # Not into the middle of a progress bar.
                print(text, flush=True)

    class Start(TrainerCallback):
        said = False

        def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            folder.begin()  # Only now has this run the folder to itself.
            if folder.resume:
                say(f"Resuming after step {state.global_step}.")

        def on_evaluate(self, *_: Any, metrics: Any = None, **__: Any) -> None:
            if not self.said:
                say(f"Held-out loss before: {metrics['eval_loss']:.4f}")
            self.said = True

    provenance = Provenance(folder.checkpoints_to_resume)
    trainer = make_trainer(job, arguments, say, folder.check_same_run, provenance)
    if provenance.first_release and not job.eval_data:
        report([_OLD_SPLIT])
    # Inside train(), since DeepSpeed can't train once it has been started for evaluation.
    arguments.eval_on_start = True
    trainer.add_callback(Start())
    trainer.train(resume_from_checkpoint=folder.resume or None)
    after = trainer.evaluate()["eval_loss"]
    if not math.isfinite(after):
        raise GaudiError(
            f"The held-out loss is {after}, so no model is saved. Lower --learning_rate."
        )
    trainer.save_model()
    if job.lora_rank and arguments.push_to_hub and arguments.should_save:
        point_to_base(str(arguments.output_dir), job.model)
    folder.write_run_file(finished=True)
    optimizer = type(getattr(trainer.optimizer, "optimizer", trainer.optimizer)).__name__
    say(f"Held-out loss after: {after:.4f} ({trainer.state.global_step} steps of {optimizer})")
    saved = "LoRA adapter" if job.lora_rank else "model"
    say(f"Saved the {saved} and its tokenizer in {arguments.output_dir}")


def make_trainer(
    job: Job,
    arguments: GaudiTrainingArguments,
    say: Callable[[object], None] = print,
    check_data: Callable[[str], None] = lambda digest: None,
    provenance: Provenance | None = None,
) -> GaudiTrainer:
    require_trainer_support()
    tokenizer = load_tokenizer(job.model, job.length)
    provenance = provenance or Provenance()
    stops, is_adapter = stop_tokens(job.model), job.lora_rank > 0
    recipe = TokenizationOptions(provenance.day, stops, is_adapter, provenance.first_release)
    rows, held_out, endings = read_rows(job, tokenizer, recipe, quiet=arguments.process_index > 0)
    check_data(rows.digest)
    provenance.set_held_out(held_out.digest)
    say(job.data.summary("Data"))
    if job.eval_data:
        say(job.eval_data.summary("Evaluation data"))

    set_seed(arguments.seed)  # For the weights that are new: LoRA's.
    model = load_model(job.model)
    if job.lora_rank:
        provenance.set_base(model, job.model, arguments.ddp_timeout_delta)
    if new := stop_at(endings, model, tokenizer):
        say(f"Replies end with {', '.join(new)}, so the saved model will stop there.")
    shared = any(part.sequences > len(part) for part in (rows, held_out))
    obstacle = _obstacle(model, job.length, arguments) if shared else None
    if obstacle:
        rows, held_out = rows.unpacked(), held_out.unpacked()
        arguments.shape_buckets = arguments.shape_buckets if job.buckets_chosen else _BUCKETS
        say(f"Records are not packed, as {obstacle}. Each has a row of its own.")
    packed, sliced = shared and not obstacle, arguments.context_parallel_size > 1
    if job.lora_rank:
        name_base(model, public=arguments.push_to_hub)
        model = with_lora(model, job.lora_rank)
    if packed and not sliced:  # Context parallelism makes the whole row's mask itself.
        keep_records_apart(model)
    collator = Collator(
        length=None if obstacle else job.length,
        positions=packed,
        mask=not (packed and sliced),
    )

    # Or --dataloader_drop_last could leave nothing to evaluate.
    most = max(len(held_out) // arguments.world_size, 1)
    arguments.per_device_eval_batch_size = min(arguments.per_device_eval_batch_size, most)
    with as_flag_errors():
        trainer = GaudiTrainer(
            model=model,
            args=arguments,
            data_collator=collator,
            train_dataset=rows,
            eval_dataset=held_out,
            processing_class=tokenizer,
            callbacks=[provenance],
        )
    if arguments.push_to_hub:
        log_no_paths(trainer)
    check_trainer(trainer)
    say(trainer.gaudi_plan)
    say(
        f"Training {job.model} on {arguments.device}: {rows.tokens:,} tokens in "
        f"{counted(len(rows), 'row')} of up to {job.length}, and {held_out.tokens:,} more held out."
    )
    return trainer


def read_rows(
    job: Job, tokenizer: Any, recipe: TokenizationOptions, quiet: bool = False
) -> tuple[Rows, Rows, set[int]]:
    """The rows to train on, those to evaluate on, and the tokens that replies end with.

    Each rank makes the same, and so does each start.
    """
    endings: set[int] = set()

    def sequences(data: Data) -> Iterator[Tokens]:
        source = Sequences(data, tokenizer, job.length, recipe)
        shown = {"unit": " tokens", "unit_scale": True, "delay": 2, "leave": False}
        with tqdm(desc="Reading the data", disable=quiet or None, **shown) as progress:
            for sequence in source:
                progress.update(len(sequence))
                yield sequence
        if data is job.data:
            endings.update(source.endings)

    if job.eval_data:
        held_out = pack(sequences(job.eval_data), job.length)
        rows = pack(sequences(job.data), job.length)
    else:
        rows, held_out = pack_and_hold_out(sequences(job.data), job.length, recipe.first_release)
    if not (len(rows) and len(held_out)):
        data = job.eval_data if job.eval_data and len(rows) else job.data
        problem = (
            "is too short both to train on and to hold out. Add text, or lower --max_length."
            if len(held_out) and not job.eval_data
            else "leaves nothing to learn."
        )
        raise GaudiError(" ".join([f"{data.name} {problem}", *data.stats.remarks()]))
    return rows, held_out, endings


def _obstacle(model: Any, length: int, arguments: GaudiTrainingArguments) -> str | None:
    if arguments.flash_attention_causal_mask:
        return "--flash_attention_causal_mask allows no other mask"
    # Such a model's weights are not whole on each rank.
    sharded = is_deepspeed_zero3_enabled() or arguments.fsdp
    return obstacle_to_packing(model, length, can_run=not sharded)
