"""From `train`'s flags to the memory that they need on a card."""

import copy
import json
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from accelerate.utils.deepspeed import HfDeepSpeedConfig

from optimum_gaudi_ext.cli.estimate.cards import Card
from optimum_gaudi_ext.cli.estimate.engines import Engine, Memory, memory_of
from optimum_gaudi_ext.cli.estimate.recurrences import ShortRows
from optimum_gaudi_ext.cli.estimate.trace import Step, TraceArguments, trace
from optimum_gaudi_ext.cli.estimate.weights import Weights
from optimum_gaudi_ext.cli.flags import parse
from optimum_gaudi_ext.finetune.arguments import (
    fit_batches,
    loading_dtype,
    refuses_bf16,
    requested,
    training_arguments,
)
from optimum_gaudi_ext.finetune.checks import (
    check_4bit,
    check_flags,
    check_skeleton,
)
from optimum_gaudi_ext.finetune.data.reading import open_data
from optimum_gaudi_ext.finetune.data.tokens.length import longest_allowed
from optimum_gaudi_ext.finetune.errors import as_flag_errors
from optimum_gaudi_ext.finetune.job import Dtype, Job, Lora
from optimum_gaudi_ext.finetune.mode import choose_mode, mode_flags
from optimum_gaudi_ext.finetune.model.loading import DTYPES, LanguageModel
from optimum_gaudi_ext.finetune.model.lora import lora_config, with_adapter
from optimum_gaudi_ext.finetune.tokenization import Tokenization
from optimum_gaudi_ext.modeling.packing import keep_records_apart, obstacle_to_packing
from optimum_gaudi_ext.planning.inputs import Host, Mode
from optimum_gaudi_ext.planning.messages import GaudiError
from optimum_gaudi_ext.planning.plan import make_plan
from optimum_gaudi_ext.planning.speed import GRAPH_FLAGS, Run, SpeedFlags, effective_flags
from optimum_gaudi_ext.runtime.host import read_host
from optimum_gaudi_ext.training.arguments import GaudiTrainingArguments
from optimum_gaudi_ext.training.flags.options import read_options, recomputes

# The trace is one plain step in one process, and leaves nothing behind.
_FOR_THE_TRACE = {
    **dict.fromkeys(("deepspeed", "fsdp", "fsdp_config", "ddp_backend", "resume_from_checkpoint")),
    **dict.fromkeys(
        ("use_lazy_mode", "torch_compile_backend", "torch_compile_mode", "torchdynamo")
    ),
    **dict.fromkeys(("torch_compile", "fp8", "push_to_hub", "load_best_model_at_end"), False),
    **dict.fromkeys(("eval_on_start", "use_hpu_graphs", "dataloader_persistent_workers"), False),
    **{
        name: value
        for name, value in vars(SpeedFlags()).items()
        if not name.startswith(("attn_", "flash_attention_", "skip_"))
    },
    "context_parallel_size": 1,
    "gradient_accumulation_steps": 1,
    "dataloader_num_workers": 0,
    "dataloader_prefetch_factor": None,
    "eval_strategy": "no",
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
}


@dataclass(frozen=True)
class Estimate:
    job: Job
    card: Card
    engine: Engine
    changes: tuple[str, ...]  # The flags that were added to the user's.
    length: int
    rows: int
    accumulation: int
    may_add_recomputation: bool
    mode: Mode
    weights: Weights
    step: Step
    memory: Memory
    notes: tuple[str, ...]

    @property
    def is_lazy(self) -> bool:
        return self.mode == "lazy"

    @property
    def needed(self) -> float:
        return self.memory.peak + self.memory.margin

    @property
    def fits(self) -> bool:
        return self.needed <= self.card.usable

    def on(self, cards: int) -> "Estimate":
        engine = replace(self.engine, cards=cards)
        return replace(self, engine=engine, memory=memory_of(self.step, self.weights, engine))


class Estimator:
    def __init__(self, words: Sequence[str], card: Card) -> None:
        self._words, self._card = list(words), card
        self._short_rows: ShortRows = {}
        self._adapters: dict[Lora, Any] = {}
        flags = parse(self._words)
        job, request, host = flags.job, requested(flags.job), read_host()
        if flags.preview or request.use_cpu or request.no_cuda or request.use_habana is False:
            raise GaudiError(
                "estimate is of training on a card. Drop --preview and the CPU's flags."
            )
        data = open_data(job)
        # Loading the SDK sets it too.
        self._variable = None if host.loaded_mode == "eager" else host.lazy_mode_variable
        self._model = LanguageModel(job.model, job.max_length)
        self._length, self._notes = job.max_length or longest_allowed(self._model.positions), []
        if job.data and not job.max_length:
            self._length = Tokenization(job, data, self._model).length()
        elif not job.max_length:
            self._notes.append(
                "The rows are the longest that train would choose for plain text. Pass --data or "
                "--max_length for those of your data."
            )
        if self._model.is_quantized:
            self._notes.append("This model is stored quantized, and is counted as if it were not.")

    def estimate(self, cards: int, changes: Sequence[str] = ()) -> Estimate:
        job = parse([*self._words, *changes]).job
        flags = requested(job)
        engine = _read_engine(flags, job.load_in_4bit, cards)
        length, split = job.max_length or self._length, flags.context_parallel_size
        if min(flags.gradient_accumulation_steps, split) < 1 or cards % split:
            raise GaudiError(
                "--gradient_accumulation_steps and --context_parallel_size must be 1 or more, and "
                "--cards a multiple of the second."
            )
        variable = None if "--use_lazy_mode" in changes else self._variable
        mode, speed = _planned(job, Host(True, cards=cards, lazy_mode_variable=variable))
        if engine.in_4bit:
            check_4bit(mode, engine.shards_weights)

        with tempfile.TemporaryDirectory(prefix="gaudi-estimate-") as folder:
            arguments = _for_the_trace(job, engine, speed, folder)
            fit_batches(job, arguments, length)
            skeleton = self._model.skeleton(DTYPES[loading_dtype(job, arguments)])
            unpacked = obstacle_to_packing(skeleton, length, can_run=False)
            row = dict.fromkeys(
                ("input_ids", "labels", "attention_mask", "position_ids"),
                torch.ones(-(-length // split), dtype=torch.long),
            )
            if job.lora and job.lora not in self._adapters:  # It runs the model, for seconds.
                self._adapters[job.lora] = lora_config(skeleton, job.lora)
            skeleton = with_adapter(skeleton, job.lora and self._adapters[job.lora])
            check_skeleton(skeleton, self._model, job, arguments)
            if unpacked or flags.flash_attention_causal_mask:
                del row["position_ids"]
            else:
                keep_records_apart(skeleton)
            step = trace(
                skeleton,
                arguments.in_mode(mode),
                row,
                self._short_rows,
                speed.use_hpu_graphs_for_inference,
            )
        weights = Weights.of(skeleton)
        return Estimate(
            job,
            self._card,
            engine,
            tuple(changes),
            length,
            arguments.per_device_train_batch_size,
            flags.gradient_accumulation_steps,
            skeleton.supports_gradient_checkpointing and not recomputes(arguments),
            mode,
            weights,
            step,
            memory_of(step, weights, engine),
            (*self._notes, *_notes(flags, mode, speed, self._variable)),
        )


def _planned(job: Job, host: Host) -> tuple[Mode, SpeedFlags]:
    """The mode that `train` would run in, and the flags that would take effect in it."""
    flags = requested(job)
    chosen = mode_flags(choose_mode(flags, job.training, host))
    options = read_options(requested(job.with_training(**chosen)))
    plan = make_plan(options, None, host)
    run = Run(splits_sequences=flags.context_parallel_size > 1, recomputes=recomputes(flags))
    return plan.mode, effective_flags(SpeedFlags.of(flags), plan, options, run)[0]


def _for_the_trace(job: Job, engine: Engine, speed: SpeedFlags, folder: str) -> Any:
    flags, changes = requested(job), {**_FOR_THE_TRACE, "output_dir": folder}
    dtype: Dtype | None = job.dtype or ("fp32" if refuses_bf16(job) else None)
    if engine.zero is not None or engine.fsdp is not None:
        changes["pure_bf16"] = dtype != "fp32" or flags.bf16
        job = replace(job, dtype=None)
    if (engine.fsdp or {}).get("activation_checkpointing") in (True, "true", "True"):
        names = ("gradient_checkpointing", "activation_checkpointing")
        changes |= {name: True for name in names if hasattr(flags, name)}
    if speed.use_hpu_graphs_for_training:
        changes["skip_replacements"] = [*(flags.skip_replacements or ()), "chunked_loss"]
    arguments = training_arguments(job.with_training(**changes), None, dtype, TraceArguments)
    check_flags(arguments)
    return arguments


def _read_engine(flags: GaudiTrainingArguments, in_4bit: bool, cards: int) -> Engine:
    with as_flag_errors("--deepspeed: "):
        zero: Any = flags.deepspeed and HfDeepSpeedConfig(flags.deepspeed).config
    with as_flag_errors("--fsdp_config: "):
        fsdp = {k.removeprefix("fsdp_"): v for k, v in _settings(flags.fsdp_config).items()}
    with as_flag_errors("--accelerator_config: "):
        accumulation = _settings(flags.accelerator_config).get("gradient_accumulation_kwargs") or {}
    if flags.deepspeed and flags.fsdp:
        raise GaudiError("--deepspeed and --fsdp exclude each other. Drop one of the two.")
    if cards == 1 and flags.fsdp:
        raise GaudiError("--fsdp shards among several cards. Say how many, with --cards.")
    legacy = str(flags.fsdp).lower()
    fsdp |= {"cpu_offload": True} if "offload" in legacy else {}
    fsdp |= {"reshard_after_forward": False} if "shard_grad_op" in legacy else {}
    return Engine(
        cards,
        zero=zero.get("zero_optimization", {}) if flags.deepspeed else None,
        fsdp=fsdp if flags.fsdp and "no_shard" not in legacy else None,
        accumulates=flags.gradient_accumulation_steps > 1,
        syncs_each_batch=bool(accumulation.get("sync_each_batch")),
        in_4bit=in_4bit,
        splits=flags.context_parallel_size,
    )


def _settings(value: Any) -> dict[str, Any]:
    """JSON, or the name of a file of it."""
    if isinstance(value, str) and not value.lstrip().startswith("{"):
        with open(value, "rb") as file:
            return dict(json.load(file))
    return dict(json.loads(value) if isinstance(value, str) else copy.copy(value) or {})


def _notes(
    flags: GaudiTrainingArguments, mode: Mode, speed: SpeedFlags, variable: str | None
) -> list[str]:
    graphs = any(getattr(speed, name) for name in GRAPH_FLAGS)
    notes = {
        "PT_HPU_LAZY_MODE=1 is set here. Unset it to compile, or for FSDP or 4 bits.": (
            variable == "1"
        ),
        "The graph compiler may keep or fuse other tensors than this trace does.": mode != "eager",
        "HPU graphs hold tensors of their own, which are not counted.": graphs,
        "--fp8 is counted as bf16.": flags.fp8,
        "Each card is taken to hold its part of a row, and no more of the mask.": (
            flags.context_parallel_size > 1
        ),
    }
    return [note for note, applies in notes.items() if applies]
