"""`GaudiTrainerMixin`: every override of a Trainer method, each defined once.

It alone touches the Trainer's private names, which `upstream.py` lists, and hands the work to parts
that know no trainer. `overriding.py` explains `@outermost` and `@innermost`. Its own members start
with two underscores, so that no subclass's can collide with them.
"""

import copy
import functools
import inspect
import math
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch.utils.data import DataLoader
from transformers.trainer import Trainer
from transformers.trainer_pt_utils import LabelSmoother
from transformers.trainer_seq2seq import Seq2SeqTrainer
from transformers.trainer_utils import HPSearchBackend, PredictionOutput, TrainOutput

from optimum_gaudi_ext.checkpoints import loading, settings
from optimum_gaudi_ext.checkpoints.hub import private_files_left_out
from optimum_gaudi_ext.checkpoints.manager import CheckpointManager
from optimum_gaudi_ext.checkpoints.place import Place
from optimum_gaudi_ext.checkpoints.progress import Restorable
from optimum_gaudi_ext.checkpoints.record import Logs, ResumeRecord, Setup
from optimum_gaudi_ext.integrations.trial_reports import in_a_sweep, require_a_real_trial
from optimum_gaudi_ext.modeling import (
    chunked_loss,
    compiling,
    fp8,
    routers,
    standing,
    twins,
    walks,
    weights,
)
from optimum_gaudi_ext.modeling.flops import Pass
from optimum_gaudi_ext.modeling.generation import static_cache_settings
from optimum_gaudi_ext.modeling.generation_config import any_generation_config_saved
from optimum_gaudi_ext.modeling.input_hooks import input_hooks_kept
from optimum_gaudi_ext.modeling.introspection import (
    is_encoder_decoder,
    stock_model,
)
from optimum_gaudi_ext.modeling.loss_form import LossForm, loss_form
from optimum_gaudi_ext.modeling.versions import require_trainer_support
from optimum_gaudi_ext.planning.config import GaudiConfig
from optimum_gaudi_ext.planning.messages import report
from optimum_gaudi_ext.planning.speed import SpeedFlags
from optimum_gaudi_ext.runtime import moves
from optimum_gaudi_ext.runtime.attributes import swapped
from optimum_gaudi_ext.training import optimizer, overriding, search, upstream
from optimum_gaudi_ext.training.arguments import (
    GaudiSeq2SeqTrainingArguments,
    GaudiTrainingArguments,
)
from optimum_gaudi_ext.training.batches.buckets import NO_EFFECT, ShapeBuckets, results_are_cut
from optimum_gaudi_ext.training.batches.packed import PackedBatches
from optimum_gaudi_ext.training.constructor import (
    backbone_pass,
    bind_arguments,
    fit_trls_generation,
    fit_trls_settings,
    let_trls_head_compile,
    models_loaded_on_the_cpu,
)
from optimum_gaudi_ext.training.distributed import engines
from optimum_gaudi_ext.training.distributed.balance import RankBalance
from optimum_gaudi_ext.training.distributed.epoch_ends import EpochEnds
from optimum_gaudi_ext.training.flags.isolation import engine_variables_held
from optimum_gaudi_ext.training.flags.planner import TrainerPlanner, accelerator_args
from optimum_gaudi_ext.training.guard.guard import Guard, LossSums, NotFiniteError
from optimum_gaudi_ext.training.loss.host_labels import originals_kept
from optimum_gaudi_ext.training.loss.labels import (
    EvaluationLosses,
    for_counting,
    zero_if_unlabelled,
)
from optimum_gaudi_ext.training.loss.share import LossShare
from optimum_gaudi_ext.training.loss.smoothing import Smoother
from optimum_gaudi_ext.training.loss_facts import Loss
from optimum_gaudi_ext.training.metrics.collector import Metrics
from optimum_gaudi_ext.training.overriding import Innermost, innermost, outermost, viewed
from optimum_gaudi_ext.training.step.evaluation_results import joined_at_the_end
from optimum_gaudi_ext.training.step.neftune import Neftune
from optimum_gaudi_ext.training.step.runner import StepRunner
from optimum_gaudi_ext.training.traits import TrainerTraits, declaring_class, has_declared_loss

if TYPE_CHECKING:
    _Trainer = Trainer
else:
    _Trainer = object

_Call = Callable[..., Any]
_UNKNOWN_FORM = LossForm()
_OF_A_STEP = {"training_step", "_prepare_inputs", "compute_loss", "_compute_loss"}
_Stock: Any = Trainer  # An innermost override calls its functions, with a view of the trainer.

outermost("_get_last_hidden_state")(backbone_pass)  # A method of TRL's, not of the Trainer.


class GaudiTrainerMixin(_Trainer):
    """List this first, before a Transformers trainer class."""

    gaudi_traits: ClassVar[TrainerTraits] = TrainerTraits()
    args: GaudiTrainingArguments
    model: Any
    __args: Any = None

    # Setting up

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        overriding.arrange(cls, upstream.CALLED)

    def __init__(
        self, *positional: Any, gaudi_config: GaudiConfig | None = None, **keywords: Any
    ) -> None:
        require_trainer_support()
        signature = inspect.signature(super().__init__)
        call, config = bind_arguments(
            type(self).__name__,
            self.gaudi_traits.arguments_class,
            signature,
            positional,
            keywords,
            gaudi_config,
        )
        given = call.named
        self.__args = object.__new__(type(given["args"]))  # The parts'. It shares `args`' values.
        self.args = given["args"]
        fit_trls_settings(self.args)
        own_optimizer = (
            given.get("optimizers", (None, None))[0] is not None
            or given.get("optimizer_cls_and_kwargs") is not None
            or type(self).get_optimizer_cls_and_kwargs is not Trainer.get_optimizer_cls_and_kwargs
        )
        self.__planner = TrainerPlanner(self.args, config, own_optimizer)
        theirs = getattr(self, "_gaudi_upstream", ())  # Of our class for another library's trainer.
        self.__planner.report(upstream.require((*upstream.OF_TRAINERS, *theirs)))
        self.gaudi_config = self.__planner.config
        self.gaudi_plan = self.__planner.plan(self.args, self.gaudi_config)
        if compiling.is_on(self.gaudi_plan):
            compiling.configure(self.args.shape_buckets or 0, self.args.cache_size_limit)
            let_trls_head_compile(self.args)
        self.__evaluated: dict[Any, Any] = {}  # Within an evaluation, a model's compiled form.
        self.__will_train = given.get("train_dataset") is not None
        self.__optimizing = optimizer.FusedOptimizer()
        self.__checkpoints = CheckpointManager(self.__args, self.__planner.report)
        self.__guard = Guard(self.__args, self.__checkpoints)
        self.__epoch_ends = EpochEnds()
        self.__share, self.__neftune = LossShare(self.__args), Neftune()
        self.__form, self.__evaluation_losses = _UNKNOWN_FORM, EvaluationLosses()
        is_sharded = bool(self.args.deepspeed or self.args.fsdp)
        self.__packed = PackedBatches(self.__planner.report, is_sharded)
        self.__ddp_is_new = self.__summary_is_next = False
        self.__is_new = False  # Whether this run is the first to prepare the model.
        self.__stock_steps = 0  # How often the Trainer's own `training_step` has run.
        self.__own_count: Any = None  # Of the step's labels, where the Trainer counts none.
        self.__fitted_for: set[bool] = set()  # Whether a loader was, for training or evaluation.
        self.__skipped: tuple[Any, ...] = ()  # The call of the stock skip, and its result.
        for name in self.gaudi_traits.extra_models:  # A subclass may have set them already.
            self.__prepare_extra(getattr(self, name, None))

        with engine_variables_held(self.args), models_loaded_on_the_cpu(self.gaudi_plan):
            super().__init__(*call.positional, **call.keywords)
        upstream.RunCheck(self.__facts, self.__planner.report).at(upstream.By.BUILT, theirs)
        if type(self.label_smoother) is LabelSmoother:
            stock, shifts = self.label_smoother, self.__form.shifts
            self.label_smoother = Smoother(stock, self.__share, self.model, shifts)
        loss = self.__loss(self.model)
        self.__ranks.sequences.check_settings(
            loss.has_function or not loss.is_stock, loss.takes_count
        )
        for callback in (*self.__metrics.callbacks, *self.__steps.callbacks):
            self.add_callback(callback)
        uses_fsdp = bool(self.is_fsdp_enabled or self.is_fsdp_xla_enabled)
        self.__planner.report(engines.set_up(self.args, self.callback_handler, uses_fsdp))
        self.__guard.termination.replace_jit_checkpoints(self.callback_handler)
        self.__revise_chunked_loss()

    def __facts(self) -> upstream.Facts:
        plain = None if self.__is_sharded or self.model_wrapped is not self.model else self.model
        objects = {"trainer": self, "plain model": plain}
        objects["autocast model"] = plain if self.accelerator.native_amp and self.__is_new else None
        called, overridden = overriding.called_names(self), self.__overridden_anywhere()
        return upstream.Facts(called, overridden, objects, self.is_deepspeed_enabled)

    def __overridden(self) -> tuple[set[str], set[str]]:
        return overriding.overridden_names(self, GaudiTrainerMixin, self.gaudi_traits.stock_saving)

    def __overridden_anywhere(self) -> set[str]:
        return set.union(*self.__overridden())

    def __revise_chunked_loss(self) -> None:
        if self.model is None or self.gaudi_plan.device != "hpu":
            return
        why = chunked_loss.obstacle(self.model)
        if self.__flags.use_hpu_graphs_for_training:
            why = "an HPU graph returns the logits"
        is_own = self.__ranks.has_own_step or not self.__loss(self.model).reads_no_logits
        if self.args.label_smoothing_factor or is_own:
            why = "the trainer makes its loss of the logits, or has a way of its own"
        self.gaudi_plan = standing.with_obstacle(self.gaudi_plan, chunked_loss.NAME, why)

    def __compile_failures_caught(self) -> ExitStack:
        return compiling.catch_failures() if compiling.is_on(self.gaudi_plan) else ExitStack()

    def __follow_the_run(self) -> None:
        """All ranks come here between two steps."""
        self.gaudi_plan, notices = self.__steps.as_it_ran(self.gaudi_plan)
        self.__planner.report(notices)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "args" and self.__args is not None:
            self.__args.__dict__ = vars(value)
        # TRL builds, moves and even runs its reference model before its constructor returns.
        elif name in self.gaudi_traits.extra_models and hasattr(self, "gaudi_plan"):
            self.__prepare_extra(value)
        super().__setattr__(name, value)

    def __prepare_extra(self, models: Any) -> None:
        for other in twins.models_in([models]):
            self.__planner.prepare(other, self.args, self.gaudi_plan)
            if getattr(self, "model", None) is not None and twins.is_twin(other, self.model):
                twins.cast_like(other, self.model, self.gaudi_plan, may_narrow=True)

    def __prepare_others(self) -> None:
        """Declared or not. A model that is built like ours must give the logits that ours would."""
        if self.gaudi_plan.device == "hpu":  # All ranks, although a search drops the first's model.
            fit_trls_generation(self)
            for other in twins.others_in(vars(self), self.model):
                self.__planner.prepare(other, self.args, self.gaudi_plan)
        if self.model is None or self.gaudi_plan.trained_weights == "as loaded":
            return
        names = self.gaudi_traits.extra_models
        declared = set(twins.models_in(getattr(self, name, None) for name in names))
        for other in dict.fromkeys(twins.models_in(vars(self).values())):
            if twins.is_twin(other, self.model):
                twins.cast_like(other, self.model, self.gaudi_plan, other in declared)
                twins.use_autocast(other, self.accelerator)

    def _build_accelerator_args(self, **kwargs: Any) -> dict[str, Any]:
        built = super()._build_accelerator_args(**kwargs)
        return accelerator_args(built, self.args, self.gaudi_plan, self.model)

    @outermost("create_accelerator_and_postprocess")
    def __with_accelerator(self, create: _Call) -> None:
        # The first hook that sees the model: TRL and PEFT have made it, and it has not moved yet.
        create()
        if not self.is_deepspeed_enabled:  # Transformers 5.3 has it divide the loss a second time.
            self.accelerator.gradient_accumulation_steps = 1
        if compiling.is_on(self.gaudi_plan):
            self.__planner.report(engines.choose_regions(self.accelerator))
        self.__ranks = RankBalance(self.__args, self.accelerator, self.get_tp_size() > 1)
        self.__buckets = ShapeBuckets(autocast=self.accelerator.mixed_precision != "no")
        if self.model is not None:
            self.__prepare_trained(self.model)

    def call_model_init(self, trial: Any = None) -> torch.nn.Module:
        if compiling.is_on(self.gaudi_plan):
            compiling.forget_earlier_models()
        model = super().call_model_init(trial)
        self.__prepare_trained(model)
        return model

    def __prepare_trained(self, model: torch.nn.Module) -> None:
        self.__planner.report(upstream.for_a_model(model, self.gaudi_plan.device == "hpu"))
        args, self.__form = self.args, loss_form(model)
        self.gaudi_plan = self.__planner.prepare(model, args, self.gaudi_plan)
        self.__flags = self.__speed_flags(SpeedFlags.of(args), model)
        if self.gaudi_plan.uses_fp8:
            fp8.convert_linear_layers(model)
        self.__optimizing.read_marks(model, args.deepspeed_plugin)
        self.__planner.report(engines.prepare(model, self.accelerator, self.__flags))
        self.__ranks.sequences.prepare(model, self.__flags)
        # Before the move, so that the card holds one copy. Evaluation needs no fp32 weights.
        if self.__will_train or args.pure_bf16:
            self.__cast_weights(model)

    def __cast_weights(self, model: torch.nn.Module) -> None:
        engines.cast_weights(model, self.gaudi_plan, self.accelerator)
        twins.cast_alike([model], self.gaudi_plan)

    def __speed_flags(self, asked: SpeedFlags, model: torch.nn.Module) -> SpeedFlags:
        return self.__planner.speed_flags(
            asked, self.args, self.gaudi_plan, model, self.__generates
        )

    @functools.cached_property
    def __steps(self) -> StepRunner:
        """Made at its first use, which may be in the constructor of another library's trainer."""
        return StepRunner(self.__args, self.gaudi_plan, self.__flags, self.gaudi_config)

    @functools.cached_property
    def __metrics(self) -> Metrics:
        return Metrics(self.__args, self.__flags, self.gaudi_traits.fills_batches)

    @outermost("_move_model_to_device")
    def __move(self, move: _Call, model: Any, *rest: Any, **named: Any) -> Any:
        if self.gaudi_plan.mode != "lazy":
            return move(model, *rest, **named)
        ties = weights.TiedWeights(model)
        moves.note_places(model)
        moved = move(model, *rest, **named)
        ties.restore()
        return moved

    @property
    def __generates(self) -> bool:
        return self.gaudi_traits.generates and getattr(self.args, "predict_with_generate", False)

    # A run

    @innermost("train")
    def __run(
        self,
        resume_from_checkpoint: Any = None,
        trial: Any = None,
        *positional: Any,
        **keywords: Any,
    ) -> TrainOutput:
        require_a_real_trial(self.args)
        self.__start_run(resumes=bool(resume_from_checkpoint))
        handler, others = self.callback_handler, twins.models_in(vars(self).values())
        try:
            with (
                self.__guard.termination.held_back(),
                self.__output_folder_claimed(trial),
                self.__metrics.training(),
                self.__compile_failures_caught(),
                self.__checkpoints.run(resume_from_checkpoint, handler, *others) as checkpoint,
                self.__global_batch_kept(),
                engines.zero_shards_split_anew() if self.is_deepspeed_enabled else nullcontext(),
                self.__upstream_watched(resumes=bool(checkpoint)),
                self.__guard.running(handler, self.__loss_sums, bool(self.accelerator.scaler)),
                self.__epoch_ends_agreed(),
                self.__neftune.running(),
                optimizer.one_search_for_lomo(),
            ):
                output: TrainOutput = _Stock.train(self, checkpoint, trial, *positional, **keywords)
        except (NotFiniteError, search.PrunedOnFirstRank) as ending:
            if self.hp_search_backend != HPSearchBackend.OPTUNA:
                raise
            if isinstance(ending, NotFiniteError):
                notice = f"{ending.finding} This trial fails, and the search goes on."
                report([notice], self.args.gaudi_strict)
                self.objective = math.nan  # Which Optuna records as a failure.
            self.callback_handler.on_train_end(self.args, self.state, self.control)
            return TrainOutput(self.state.global_step, math.nan, {})
        return output._replace(training_loss=output.metrics["train_loss"]) if checkpoint else output

    def __global_batch_kept(self) -> ExitStack:
        """Sizes the batches of a resume on other ranks. The flags are as given again afterwards."""
        resume, rows, stack = self.__checkpoints.resume, self.__ranks.rows, ExitStack()

        def cuts_steps() -> bool:
            self.get_train_dataloader()
            return rows.shares_records

        is_stock = not {"get_train_dataloader", "get_batch_samples"} & self.__overridden_anywhere()
        flags = resume.keep_global_batch(self.__setup(), self.__batch_rows(), is_stock, cuts_steps)
        if resume.kept:
            for name, value in flags.items():
                stack.enter_context(swapped(self.args, name, value))
            stack.enter_context(swapped(self, "_train_batch_size", self.args.train_batch_size))
            stack.enter_context(swapped(rows, "step_rows", resume.kept.step_rows))
            stack.enter_context(engines.batches_resized(self.args, self.accelerator))
        return stack

    @contextmanager
    def __upstream_watched(self, resumes: bool) -> Iterator[None]:
        self.add_callback(check := upstream.RunCheck(self.__facts, self.__planner.report, resumes))
        try:
            yield
        finally:
            self.pop_callback(check)
        check.at(upstream.By.END)

    def __start_run(self, resumes: bool) -> None:
        """Scripts edit the arguments, the config and the model after making the trainer."""
        overriding.wrap_assigned(self, upstream.CALLED)
        self.__args.__dict__ = vars(self.args)  # A pickled trainer's have come apart.
        args, model, is_first = self.args, self.model, not self.__steps.has_stepped
        only_evaluated = is_first and self.is_deepspeed_enabled and self.deepspeed is not None
        loads = resumes or args.load_best_model_at_end
        engines.check_before_training(self.accelerator, model, loads, only_evaluated)
        self.gaudi_plan = self.__planner.plan(args, self.gaudi_config, self.gaudi_plan)
        self.__planner.report_unused_flags(args)
        args.logging_nan_inf_filter = False
        self.__ranks.adapt_to(self.__loss(model))
        self.__will_train = True
        if model is not None:  # A search drops it after each trial.
            self.__cast_weights(model)
            if self.__flags.use_hpu_graphs_for_training:  # Recomputation may be on by now.
                self.__flags = self.__speed_flags(self.__flags, model)
        self.__prepare_others()
        self.__steps.start(self.__flags, self.gaudi_config, self.model_init is not None)
        self.__revise_chunked_loss()
        standing.forget_calls()
        # Accelerate prepares a model once: after `evaluate()` it would skip DDP and compiling.
        wraps = args.world_size > 1 or self.gaudi_plan.mode == "compile"
        if is_first and wraps and not self.__is_sharded:
            vars(model).pop("_is_accelerate_prepared", None)
            self.model_wrapped = self.accelerator.unwrap_model(model, keep_fp32_wrapper=False)
        self.__is_new = not hasattr(model, "_is_accelerate_prepared")

    @property
    def __is_sharded(self) -> bool:
        return bool(self.is_deepspeed_enabled or self.is_fsdp_enabled)

    @outermost("set_initial_training_values")
    def __plan_steps(self, count_steps: _Call, args: Any, dataloader: Any) -> Any:
        if not self.__checkpoints.is_running:
            return count_steps(args, dataloader)
        self.__fit_own_loader(dataloader, training=True)
        values = count_steps(args, dataloader)
        self.__measure_utilization()
        self.__epoch_ends.start(self.__checkpoints.folder.group, dataloader)
        resume = self.__checkpoints.resume
        values = resume.plan_steps(values, dataloader, self.__batch_rows(), self.__setup())
        if (
            resume.record
            and resume.record.own_step
            and "training_step" in self.__overridden_anywhere()
        ):
            self.__ranks.note_own_step()  # Its first batch may be the epoch's short one.
        return values

    def __measure_utilization(self) -> None:
        """Only where we know all that a step runs, and on which rows."""
        plan, declared, known = self.gaudi_plan, self.gaudi_traits.passes, declaring_class(self)
        own = set.union(*overriding.overridden_names(self, GaudiTrainerMixin, known.__mro__))
        is_split = self.__ranks.splits_rows and self.args.context_parallel_size == 1
        if is_split or own & _OF_A_STEP or not (declared or self.__loss(self.model).is_stock):
            return
        passes = declared(self) if declared else [Pass(self.model)]
        precision = "bf16" if plan.trained_weights == "bf16" else self.accelerator.mixed_precision
        precision = "fp8" if plan.uses_fp8 else precision
        self.__metrics.measure_utilization(passes, precision, self.__is_sharded)

    def __batch_rows(self) -> int:
        """In one batch of all ranks together."""
        rows: int = self._train_batch_size
        step_rows = self.get_total_train_batch_size(self.args)
        steps = self.args.gradient_accumulation_steps
        return rows if self.accelerator.split_batches else step_rows // steps

    def __setup(self) -> Setup:
        return settings.describe(self.args, self.train_dataset, self.accelerator.mixed_precision)

    def get_total_train_batch_size(self, args: Any) -> int:
        return super().get_total_train_batch_size(args) // self.args.context_parallel_size

    @outermost("_init_training_state")
    def __begin(self, make_state: _Call, *positional: Any, **keywords: Any) -> tuple[int, int]:
        """The Trainer works the place out from the step, which is wrong for streams and edges."""
        by_step: tuple[int, int] = make_state(*positional, **keywords)
        checkpoints, handler = self.__checkpoints, self.callback_handler
        if not checkpoints.is_running:
            return by_step
        self.state.train_batch_size = self._train_batch_size
        self.__guard.start(self.state)
        if self.neftune_noise_alpha is not None:
            self.__neftune.take_over(self.neftune_noise_alpha, self.neftune_hook_handle, handler)
        parts = Restorable(
            handler.callbacks,
            (self.data_collator, self.train_dataset, self.eval_dataset),
            lambda: self._load_rng_state(str(checkpoints.resume.checkpoint)),
            self.__load_logs,
        )
        place = checkpoints.begin(self.state, Place(*by_step), handler, parts)
        return place.epoch, place.batches

    @innermost("_run_epoch")
    def __stock_epoch(self, *positional: Any, **keywords: Any) -> None:
        given = inspect.signature(_Stock._run_epoch).bind(self, *positional, **keywords).arguments
        if progress := self.__checkpoints.progress:
            progress.follow(given["train_dataloader"])  # A subclass may have brought another.
        # A callback that saves in `on_step_end` does so before that step's log and evaluation.
        if progress and (due := self.__guard.due):
            self.__guard.due = None
            vars(self.control).update(due)
            names = ("model", "trial", "epoch", "ignore_keys_for_eval", "start_time")
            with progress.generators_restored(self.control):
                self._maybe_log_save_evaluate(self._tr_loss, None, *(given[n] for n in names))
        _Stock._run_epoch(self, *positional, **keywords)

    @contextmanager
    def __epoch_ends_agreed(self) -> Iterator[None]:
        tell_callbacks = self.callback_handler.on_epoch_end

        def on_epoch_end(*event: Any, **keywords: Any) -> Any:
            self.__epoch_ends.vote(ends_epoch=True)
            if self.__epoch_ends.only_some_ended_it:
                self.__epoch_ends.postpone(control := tell_callbacks(*event, **keywords))
                return control
            with self.__own_writes("on_epoch_end"):
                return tell_callbacks(*event, **keywords)

        with swapped(self.callback_handler, "on_epoch_end", on_epoch_end):
            yield

    @outermost("_finalize_training")
    def __finish(self, finalize: _Call, *positional: Any, **keywords: Any) -> Any:
        if not self.__guard.is_on:
            return finalize(*positional, **keywords)
        self.__guard.before_end(self.model)
        self.__summary_is_next = True
        self.__checkpoints.finish(self.state)
        with self.__own_writes("on_train_end"):
            return finalize(*positional, **keywords)

    @innermost("_finalize_training")
    def __stock_finish(self, *positional: Any, **keywords: Any) -> Any:
        """It is shown no folder, since we have deleted what had to go."""
        seen = {"_get_output_dir": lambda _: os.devnull} if self.__guard.is_on else {}
        return _Stock._finalize_training(viewed(self, **seen), *positional, **keywords)

    # Batches

    def get_train_dataloader(self) -> DataLoader[Any]:
        return self.__fitted(super().get_train_dataloader(), self.train_dataset, training=True)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> DataLoader[Any]:
        loader, source = super().get_eval_dataloader(eval_dataset), eval_dataset
        if source is None or isinstance(source, str):
            source = self.eval_dataset if source is None else self.eval_dataset[source]  # type: ignore[index]
        return self.__fitted(loader, source, training=False)

    def get_test_dataloader(self, test_dataset: Any) -> DataLoader[Any]:
        return self.__fitted(
            super().get_test_dataloader(test_dataset), test_dataset, training=False
        )

    def __fit_own_loader(self, loader: Any, training: bool) -> None:
        """A subclass in front may have made it. What is no `DataLoader` may hold one of ours."""
        if isinstance(loader, DataLoader) or training not in self.__fitted_for:
            self.__fitted(loader, getattr(loader, "dataset", loader), training)

    def __fitted(self, loader: Any, source: Any, training: bool) -> DataLoader[Any]:
        """Shares its records out among the ranks, and pads its batches to the shape buckets."""
        self.__ranks.adapt_to(self.__loss(self.model))
        marks = getattr(loader, "__dict__", {})
        if not marks.get("_is_fitted_for_gaudi"):
            marks["_is_fitted_for_gaudi"] = True
            self.__fitted_for.add(training)
            rows = self.__ranks.rows
            rows.for_training(loader) if training else rows.for_evaluation(loader)
            if self.args.shape_buckets and not self.gaudi_traits.applies_buckets:
                self.__pad(loader, source, training)
        return loader  # type: ignore[no-any-return]

    def __pad(self, loader: Any, source: Any, training: bool) -> None:
        args, generates = self.args, self.__generates and not training
        # generate() continues a decoder's input, so there it must stay as it is.
        if source is None or (generates and not is_encoder_decoder(self.model)):
            return
        loss, strategy = self.__loss(self.model), args.train_sampling_strategy
        cut = not generates and results_are_cut(loader, source, args)
        if not self.__buckets.pad(
            loader,
            self.model,
            args.shape_buckets,
            source=source,
            tokenizer=self.processing_class,
            fills=loss.reads_no_logits and self.label_names == ["labels"] and (training or cut),
            grouped=strategy == "group_by_length",
            shuffled=training and strategy == "random",
            checks=loss.is_stock and not self.__is_sharded,
        ):
            self.__planner.report(
                [f"--shape_buckets has no effect: it {NO_EFFECT}. Drop the flag."]
            )

    @outermost("get_resumed_dataloader")
    def __resumed_loader(self, skip: _Call, dataloader: Any, num_batches: int) -> Any:
        """If a subclass leaves the stock one as it is, we find the place ourselves, exactly."""
        resumed = skip(dataloader, num_batches)
        is_stock, self.__skipped = self.__skipped == (dataloader, num_batches, resumed), ()
        if not is_stock and self.__checkpoints.progress:
            self.__checkpoints.progress.use_own_loader()
        return resumed

    @innermost("get_resumed_dataloader")
    def __stock_resumed_loader(self, dataloader: Any, num_batches: int) -> Any:
        resumed = _Stock.get_resumed_dataloader(self, dataloader, num_batches)
        self.__skipped = (dataloader, num_batches, resumed)
        return resumed

    @outermost("get_batch_samples")
    def __take_batches(
        self, take: _Call, epoch_iterator: Any, num_batches: int, device: Any
    ) -> Any:
        rows, progress, each = self.__ranks.rows, self.__checkpoints.progress, self.__fetched
        for part in (rows, self.__epoch_ends, self.__steps.masks):
            part.begin_step()
        with (
            originals_kept() if self.gaudi_plan.device == "hpu" else nullcontext(),
            input_hooks_kept(self.model),  # GKD generates as it fetches.
        ):
            batches = (
                progress.batches(epoch_iterator, each) if progress else map(each, epoch_iterator)
            )
            samples, count = take(batches, num_batches, device)
        if progress:
            progress.note_taken(len(samples))
        rows.note_taken(samples)
        self.__ranks.step_is_even = self.__epoch_ends.is_even(len(samples))
        self.__own_count = None
        is_needed = not (self.model_accepts_loss_kwargs or self.__ranks.has_own_step)
        if is_needed and self.__loss(self.model).needs_own_count:
            counting = viewed(self, model_accepts_loss_kwargs=True)
            count_own = functools.partial(self.__count_labels, counting, device=device)
            self.__own_count = self.__ranks.count_labels(samples, count_own)
        return samples, count

    def __fetched(self, batch: Any) -> Any:
        self.__epoch_ends.vote(ends_epoch=False)
        batch = self.__ranks.rows.real_batch(batch, self._train_batch_size)
        self.__steps.masks.loaded(batch)
        return batch

    @outermost("_get_num_items_in_batch")
    def __any_count(self, count: _Call, batch_samples: Any, *rest: Any, **named: Any) -> Any:
        return self.__ranks.count_labels(batch_samples, lambda some: count(some, *rest, **named))

    @innermost("_get_num_items_in_batch")
    def __stock_count(self, batch_samples: list[Any], device: torch.device) -> Any:
        return self.__count_labels(self, batch_samples, device)

    def __count_labels(self, view: Any, samples: list[Any], device: torch.device) -> Any:
        is_even, form = self.__epoch_ends.is_even(len(samples)), self.__form
        if not form.is_mean_of_labels and self.__loss(self.model).ignores_count:
            return None

        def count(batches: list[Any]) -> Any:
            if form != _UNKNOWN_FORM:
                batches = [for_counting(one, form.shifts) for one in batches]
            return _Stock._get_num_items_in_batch(view, batches, device)

        return self.__steps.count_labels(samples, count) if is_even else count(samples)

    # A training step

    @outermost("training_step")
    def __micro_batch(self, step: _Call, model: Any, inputs: Any, *rest: Any, **named: Any) -> Any:
        """What any step needs on the card."""
        updates, flags = self.accelerator.sync_gradients, self.__flags
        if not self.__is_sharded:  # A callback may have unfrozen some.
            weights.widen_trainable(self.model, self.gaudi_plan, [self.optimizer])
        if routers.is_balanced(self.model, getattr(self, "aux_loss_enabled", None)):
            routers.keep_gradient(self.model, self.gaudi_plan.uses_fp8)
        if flags.use_regional_compilation:
            walks.start_training(self.model)  # The step tells only the compiled copy.
        before, whole = self.__stock_steps, copy.copy(inputs)  # A step may pop the labels.
        rows = self.__ranks.rows
        with (
            self.__steps.training(self.model, self.state.global_step, updates),
            self.__ranks.one_all_reduce(model, flags.distribution_strategy == "fast_ddp", updates),
            rows.unequal_gathers() if updates and rows.last_batch_is_short else nullcontext(),
            self.__neftune.measuring(model),
            input_hooks_kept(self.model),
        ):
            loss = step(model, inputs, *rest, **named)
            if self.__stock_steps == before:
                self.__note_own_step()
                self.__count_work(whole, updates)
                loss = zero_if_unlabelled(loss, whole, self.__form.shifts)
        if updates:
            self.__own_count = None
        return loss

    def __note_own_step(self) -> None:
        """It may do anything with its loss, so it gets the stock Trainer's batches from now on."""
        if not (self.__stock_steps or self.__steps.has_stepped):
            self.__ranks.note_own_step()
            self.__revise_chunked_loss()
            self.__planner.report(self.__steps.masks.unused_by_own_step())

    @innermost("training_step")
    def __stock_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        """Makes the stock step's loss this micro-batch's share of the whole step's."""
        self.__stock_steps += 1
        ranks, steps, updates = self.__ranks, self.__steps, self.accelerator.sync_gradients
        accumulation = getattr(self, "current_gradient_accumulation_steps", 1)
        kind, count, seen = self.__loss(model), num_items_in_batch, {}
        if brings_count := kind.needs_own_count:
            kind, seen = kind._replace(takes_count=True), {"model_accepts_loss_kwargs": True}
            count = count if self.__own_count is None else self.__own_count
        looks = compiling.is_on(self.gaudi_plan) and not self.__flags.flash_attention_causal_mask
        with (
            self.__packed.kept_apart(inputs, kind) as inputs,
            steps.masked(self.model, model, inputs, looks=looks and kind.sees_no_padding) as batch,
        ):
            whole, share = copy.copy(batch), ranks.rows.batch_share(accumulation, updates)
            with (
                ranks.scaling(
                    kind, batch, count, accumulation, updates, steps.micro_batch
                ) as scaling,
                self.__share.micro_batch(kind, batch, share / ranks.factor, brings_count),
                steps.loss_alone(model, kind.reads_no_logits),
                walks.QuickTrain(model),
                ranks.sequences.sliced(model, batch) as local,
            ):
                if scaling.divisor is not None:  # The stock step divides a mean loss by this.
                    seen |= {"current_gradient_accumulation_steps": scaling.divisor}
                    seen |= {"loss_is_scaled_for_ga": False}
                step = functools.partial(_Stock.training_step, viewed(self, **seen), model)
                if self.__ddp_is_new:
                    self.__ddp_is_new = False
                    loading.warm_up_ddp(model, lambda: step(copy.copy(local), scaling.labels))
                loss = scaling.result(step(local, scaling.labels))
            self.__count_work(inputs, updates)
            if not (scaling.is_labelled and kind.is_stock):  # An own loss may change the labels.
                loss = zero_if_unlabelled(loss, whole, kind.form.shifts)
        steps.cut_graph()  # Before a subclass reads the loss.
        return loss

    def __count_work(self, batch: Any, updates: bool) -> None:
        weight = self.__ranks.rows.last_batch_weight if updates else 1.0
        self.__metrics.count(batch, self.model, self.processing_class, self.state, weight)

    @innermost("compute_loss")
    def __stock_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        seen: dict[str, Any] = {}
        if self.__share.brings_count:
            seen["model_accepts_loss_kwargs"] = True
        if self.__ranks.skips_factor:
            seen["args"] = viewed(self.args, average_tokens_across_devices=False)
        view = viewed(self, **seen)
        return _Stock.compute_loss(view, model, inputs, return_outputs, num_items_in_batch)

    def compute_loss_context_manager(self) -> ExitStack:
        """The stock steps enter this around the forward pass, a subclass's `compute_loss` too."""
        stack = super().compute_loss_context_manager()
        stack.enter_context(self.__steps.forward(self.model))
        return stack

    def __loss(self, wrapped: Any) -> Loss:
        def compute(batch: Any, count: Any) -> Any:
            return self.compute_loss(wrapped, self._prepare_inputs(batch), num_items_in_batch=count)

        return Loss(
            self.model,
            wrapped,
            compute,
            is_stock=getattr(self.compute_loss, "__func__", None) is Innermost.compute_loss,
            scales_for_ranks=self.gaudi_traits.scales_loss_for_ranks,
            takes_count=bool(self.model_accepts_loss_kwargs),
            has_function=self.compute_loss_func is not None,
            declared_sum=getattr(self, "loss_is_scaled_for_ga", None),
            form=self.__form,
            is_split=self.__ranks.splits_rows,
            is_cut=self.args.gradient_accumulation_steps * self.__ranks.size > 1,
            is_declared=self.gaudi_traits.scales_loss_for_ranks and has_declared_loss(self),
            own_router_switch=getattr(self, "aux_loss_enabled", None),
            own_router_weight=getattr(self, "router_aux_loss_coef", None),
        )

    @outermost("create_optimizer")
    def __any_optimizer(self, create: _Call, *positional: Any, **keywords: Any) -> Any:
        if self.gaudi_plan.mode == "lazy" and self.optimizer is not None:
            moves.follow_moves(self.optimizer)  # The user's own may be older than the move.
        made = create(*positional, **keywords)
        is_first = self.gaudi_plan.fused_adam and not self.__steps.has_stepped
        if is_first and not self.__optimizing.is_fused(self.optimizer):
            self.__planner.own_optimizer = True
            self.gaudi_plan = self.__planner.plan(self.args, self.gaudi_config, self.gaudi_plan)
        return made

    @innermost("create_optimizer")
    def __stock_optimizer(self, *positional: Any, **keywords: Any) -> Any:
        if self.optimizer is not None:
            return _Stock.create_optimizer(self, *positional, **keywords)
        given = self.optimizer_cls_and_kwargs
        fused = given is None and self.gaudi_plan.fused_adam
        chosen = self.__optimizing.class_and_keywords(self.args) if fused else given
        view = viewed(self, optimizer_cls_and_kwargs=chosen)
        made = _Stock.create_optimizer(view, *positional, **keywords)
        resume = self.__checkpoints.resume
        self.__optimizing.regroup(made, self.model, resume.parameter_groups())
        if fused:
            optimizer.match_torch_adamw(made)
        elif resume.checkpoint and type(made) is torch.optim.AdamW and not self.is_fsdp_enabled:
            optimizer.accept_the_sdks_state(made)
        return made

    @innermost("_clip_grad_norm")
    def __stock_clip(self, model: Any) -> Any:
        held, norm = walks.parameters_of(model), None
        if self.gaudi_plan.fused_clip_norm:
            norm = self.__optimizing.clip(held, self.args.max_grad_norm)
        if norm is not None:
            return norm
        return _Stock._clip_grad_norm(self, viewed(model, parameters=lambda: iter(held)))

    def _get_grad_norm(self, model: Any, grad_norm: Any = None) -> Any:
        return self.__guard.note_norm(super()._get_grad_norm(model, grad_norm))  # type: ignore[no-untyped-call]

    # After a step

    @outermost("_maybe_log_save_evaluate")
    def __after_step(
        self,
        stock: _Call,
        tr_loss: Any,
        grad_norm: Any,
        model: Any,
        trial: Any,
        *rest: Any,
        **keywords: Any,
    ) -> Any:
        guard = self.__guard
        if not guard.is_on:
            return stock(tr_loss, grad_norm, model, trial, *rest, **keywords)
        if guard.ends_step():
            self.__follow_the_run()
            self.__epoch_ends.after_step(self.control)
        elif self.__epoch_ends.only_some_ended_it:
            return None
        grad_norm, keywords["learning_rate"] = guard.after_step(
            grad_norm, keywords.get("learning_rate"), self.__overflowed(), self.control.should_log
        )
        is_due = self.control.should_log or self.control.should_evaluate or self.control.should_save
        with self.__checkpoints.one_save() if is_due else nullcontext():
            stock(tr_loss, grad_norm, model, trial, *rest, **keywords)
        guard.check_log()
        if guard.should_exit():
            if self.__checkpoints.saved_step != self.state.global_step:
                with self.__checkpoints.one_save():
                    self._save_checkpoint(model, trial)
                    self.callback_handler.on_save(self.args, self.state, self.control)
            guard.exit()
        return None

    def __overflowed(self) -> bool:
        """Under loss scaling that is routine, and its step is skipped."""
        scales = self.accelerator.mixed_precision == "fp16"
        return bool(scales and getattr(self.optimizer, "step_was_skipped", False))

    @outermost("log")
    def __log(self, log: _Call, logs: dict[str, float], *rest: Any, **named: Any) -> Any:
        """Keys added here, unlike in a callback, reach the history and the returned metrics."""
        if any(rest[:1]) or named.get("start_time"):
            self.__guard.note_log(logs)
        is_summary, self.__summary_is_next = self.__summary_is_next, False
        progress = self.__checkpoints.progress
        if (
            is_summary
            and "train_loss" in logs
            and progress
            and self.__checkpoints.resume.checkpoint
        ):
            steps = self.state.global_step - progress.first_step
            logs["train_loss"] = self._total_loss_scalar / max(steps, 1)  # Over the whole run.
        self.__metrics.add_to(logs, self.state, is_summary)
        return log(logs, *rest, **named)

    def floating_point_ops(self, inputs: Any) -> int:
        stock = super().floating_point_ops
        if not hasattr(inputs, "keys"):
            return 0
        if self.__guard.is_on and getattr(stock, "__func__", None) is Trainer.floating_point_ops:
            return self.__metrics.flops(stock, inputs, self.model)
        return stock(inputs)

    def __loss_sums(self) -> LossSums:
        return LossSums(self._tr_loss, self._total_loss_scalar, self._globalstep_last_logged)

    def __load_logs(self, logs: Logs) -> None:
        self._tr_loss = self._tr_loss + logs.unlogged_loss
        self._total_loss_scalar, self._globalstep_last_logged = logs.logged_loss, logs.logged_step
        self.__guard.load_logs(logs)

    # Evaluation

    def _evaluate(self, *positional: Any, **keywords: Any) -> dict[str, float]:
        """Every rank comes here, whatever a subclass makes of `evaluate`."""
        self.__guard.check_log()
        overridden = "evaluate" in self.__overridden_anywhere()
        with self.__own_writes("on_evaluate", overridden):
            return super()._evaluate(*positional, **keywords)

    def evaluate(self, *positional: Any, **keywords: Any) -> dict[str, float]:
        with self.__own_writes("on_evaluate"):
            return super().evaluate(*positional, **{**self.__generation_settings(), **keywords})

    def predict(self, *positional: Any, **keywords: Any) -> PredictionOutput:
        output = super().predict(*positional, **{**self.__generation_settings(), **keywords})
        if output.metrics:
            output.metrics.update(self.__metrics.evaluation_speeds)
        return output

    def __generation_settings(self) -> dict[str, Any]:
        static = self.__generates and self.gaudi_plan.device == "hpu"
        cache = static_cache_settings(self.model) if static else {}
        return {**cache, "eos_token_id": None} if self.__flags.ignore_eos else cache

    def evaluation_loop(self, dataloader: Any, *positional: Any, **keywords: Any) -> Any:
        prefix = keywords.get("metric_key_prefix", "eval")
        if in_a_sweep():
            self.pop_callback(search.ReportToSweep)
            self.add_callback(search.ReportToSweep)
        if not self.is_in_train:
            self.__prepare_others()
        self.__ranks.adapt_to(self.__loss(self.model))
        self.__fit_own_loader(dataloader, training=False)
        self.__checkpoints.before_evaluation(dataloader, prefix, self.state)
        gather = self.__ranks.gather_function(self.gather_function, self.__generates)
        with ExitStack() as stack:
            if self.gaudi_plan.device == "hpu":
                parts = (self.args, self.accelerator, self.callback_handler)
                gather = stack.enter_context(joined_at_the_end(gather, dataloader, *parts))
            self.gather_function = gather
            stack.callback(setattr, self, "gather_function", self.accelerator.gather_for_metrics)
            loop = functools.partial(super().evaluation_loop, dataloader, *positional, **keywords)
            self.__evaluation_losses = losses = EvaluationLosses()
            stack.callback(self.__evaluated.clear)
            stack.enter_context(self.__compile_failures_caught())
            output = self.__metrics.evaluate(loop, prefix)
        if compiling.is_on(self.gaudi_plan):
            self.__follow_the_run()
        if self.args.world_size == 1:  # On several ranks, such a batch's loss is 0.
            losses.mend(output.metrics, f"{prefix}_loss")
        return output

    @outermost("prediction_step")
    def __evaluated_batch(self, step: _Call, model: Any, *rest: Any, **named: Any) -> Any:
        """What any evaluation needs on the card."""
        generates = self.__generates
        with self.__steps.evaluating(self.model, generates), input_hooks_kept(self.model) as stack:
            if generates and self.gaudi_plan.trained_weights == "fp32":
                # generate() calls the encoder itself, whose frozen weights may have 16 bits.
                stack.enter_context(self.accelerator.autocast())
            return step(model, *rest, **named)

    def prediction_step(
        self, model: Any, inputs: Any, prediction_loss_only: bool, *positional: Any, **keywords: Any
    ) -> Any:
        stock, generates = super().prediction_step, self.__generates
        if compiling.is_on(self.gaudi_plan) and not generates:
            if model not in self.__evaluated:
                plugin = self.accelerator.state.dynamo_plugin
                self.__evaluated[model] = compiling.for_evaluation(model, plugin)
            model = self.__evaluated[model]
        loss = self.__loss(model)

        def step(batch: Any, loss_only: bool) -> Any:
            with self.__share.micro_batch(loss, batch, 1 / self.__ranks.factor):
                return stock(model, batch, loss_only, *positional, **keywords)

        with (
            nullcontext(inputs) if generates else self.__packed.kept_apart(inputs, loss) as inputs,
            self.__steps.masked(self.model, model, inputs, adds_mask=not generates) as batch,
        ):
            whole = copy.copy(batch)  # A step may pop the labels.
            results = self.__ranks.evaluate(step, loss, batch, prediction_loss_only)
            self.__evaluation_losses.note(results[0], whole, self.__form.shifts)
        self.__steps.cut_graph()
        return results

    @innermost("prediction_step")
    def __stock_prediction(
        self, model: Any, inputs: Any, prediction_loss_only: bool, *rest: Any, **named: Any
    ) -> Any:
        is_alone = prediction_loss_only and self.__loss(model).reads_no_logits
        with self.__steps.loss_alone(model, is_alone):
            return _Stock.prediction_step(self, model, inputs, prediction_loss_only, *rest, **named)

    # Saving

    @contextmanager
    def __output_folder_claimed(self, trial: Any) -> Iterator[None]:
        if self.__checkpoints.is_claimed:
            yield
            return
        if trial is not None and self.hp_name and self.hp_search_backend == HPSearchBackend.OPTUNA:
            self.hp_space(trial)  # The folder may be named after its values.
        with self.__checkpoints.claimed(Path(self._get_output_dir(trial)), *self.__overridden()):
            yield

    def __own_writes(self, event: str, overridden: bool = False) -> Any:
        callbacks = self.callback_handler.callbacks
        return self.__checkpoints.own_writes(self.state, callbacks, event, overridden)

    @outermost("_save_checkpoint")
    def __whole_save(self, save: _Call, model: Any, trial: Any, *rest: Any, **named: Any) -> Any:
        """What a subclass writes before or after the Trainer's part belongs to the checkpoint."""
        checkpoints, callbacks = self.__checkpoints, self.callback_handler.callbacks
        with checkpoints.one_save() as one:
            one.end.enter_context(self.__output_folder_claimed(trial))
            push = self._push_from_checkpoint
            one.end.enter_context(checkpoints.saving(one, self.state, callbacks, push))
            return save(model, trial, *rest, **named)

    def _save_checkpoint(self, model: Any, trial: Any, *rest: Any, **named: Any) -> None:
        logs = self.__guard.before_save(model, self.control, self.__overflowed())
        record = ResumeRecord(self.__setup(), own_step=self.__ranks.has_own_step or None, logs=logs)
        with self.__checkpoints.writing(self.state, self.control, record):
            super()._save_checkpoint(model, trial, *rest, **named)

    @innermost("_save_checkpoint")
    def __stock_save(self, *positional: Any, **keywords: Any) -> None:
        """It would rotate before the save is whole, and name a staged folder as the best."""
        seen = {}
        if place := self.__checkpoints.writing_to:
            seen["_get_output_dir"] = lambda trial: str(place.parent)
            seen["args"] = viewed(self.args, save_total_limit=None)
            seen["state"] = viewed(self.state, best_global_step=None)
        _Stock._save_checkpoint(viewed(self, **seen), *positional, **keywords)

    @innermost("save_model")
    def __save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        args, target = self.args, Path(str(output_dir or self.args.output_dir))
        engines.forget_secrets(self.deepspeed)
        in_place = not args.should_save or engines.saves_zero_shards(self.deepspeed)
        with ExitStack() as stack:
            folder = stack.enter_context(self.__checkpoints.saving_model(target, in_place))
            stack.enter_context(any_generation_config_saved(stock_model(self.model)))
            if args.should_save and not self.__planner.config_left_on_hub:
                self.gaudi_config.save_pretrained(str(folder))
            # Transformers 5.27 writes weights on rank 0 alone, even with --save_on_each_node.
            if self.__checkpoints.saves_for_its_node and (inner := stock_model(self.model)):
                stack.enter_context(swapped(inner, "should_save_on_this_rank", bool))
            _Stock.save_model(self.__uncompiled(), str(folder), _internal_call=True)
        if args.push_to_hub and not (_internal_call or self.__checkpoints.writing_to):
            self.push_to_hub(commit_message="Model save", revision=args.hub_revision)

    @innermost("_save")
    def __stock_save_files(self, *positional: Any, **keywords: Any) -> None:
        _Stock._save(self.__uncompiled(), *positional, **keywords)

    @innermost("_save_optimizer_and_scheduler")
    def __stock_save_optimizer(self, *positional: Any, **keywords: Any) -> None:
        _Stock._save_optimizer_and_scheduler(self.__uncompiled(), *positional, **keywords)

    def __uncompiled(self) -> Any:
        """The Trainer gives a compiled model's weights names that nothing else loads."""
        return viewed(self, model=engines.uncompiled(self.model, self.accelerator))

    def push_to_hub(self, *positional: Any, **keywords: Any) -> Any:
        with private_files_left_out(self.gaudi_traits.unpublished_files):
            return super().push_to_hub(*positional, **keywords)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if not self.__checkpoints.writing_to:  # We push it once it is whole.
            with private_files_left_out(self.gaudi_traits.unpublished_files):
                super()._push_from_checkpoint(checkpoint_folder)

    # Loading

    def _load_from_checkpoint(self, *positional: Any, **keywords: Any) -> None:
        super()._load_from_checkpoint(*positional, **keywords)
        self.__ddp_is_new = self.args.world_size > 2 and self.__flags.distribution_strategy == "ddp"

    @innermost("_load_from_checkpoint")
    def __stock_load(self, resume_from_checkpoint: str, model: Any = None) -> None:
        with self.__loading(resume_from_checkpoint) as view:
            plain = engines.uncompiled(model, self.accelerator)
            if not loading.load_fsdp1_adapter(plain, resume_from_checkpoint):
                _Stock._load_from_checkpoint(view, resume_from_checkpoint, plain)

    @innermost("_load_best_model")
    def __stock_load_best(self) -> None:
        with self.__loading(best := str(self.state.best_model_checkpoint)) as view:
            if not loading.load_fsdp1_adapter(view.model, best):
                _Stock._load_best_model(view)

    @contextmanager
    def __loading(self, checkpoint: str) -> Iterator[Any]:
        """Yields a view in which weights load under any of the names that they are saved by."""
        view = self.__uncompiled()

        def load_the_rest(result: Any) -> None:
            missing, unexpected = result
            is_renamed = missing and unexpected
            if not (is_renamed and loading.load_renamed_weights(view.model, checkpoint, missing)):
                self._issue_warnings_after_load(result)

        with loading.compiled_names_accepted(view.model):
            yield viewed(view, _issue_warnings_after_load=load_the_rest)

    @innermost("_load_optimizer_and_scheduler")
    def __stock_load_optimizer(self, checkpoint: str | None) -> None:
        optimizers = [self.optimizer] if self.accelerator.is_fsdp2 else []
        view = self.__uncompiled()
        if checkpoint:
            loading.make_fsdp1_state(self.accelerator, view.model, self.optimizer)
        with loading.stateless_optimizers_loadable(optimizers):
            _Stock._load_optimizer_and_scheduler(view, checkpoint)

    @outermost("_load_rng_state")
    def __load_rng_state(self, load: _Call, *positional: Any, **keywords: Any) -> None:
        progress = self.__checkpoints.progress
        if progress is None or progress.loads_rng_state:
            load(*positional, **keywords)

    # Searching

    @innermost("_hp_search_setup")
    def __stock_trial_setup(self, trial: Any) -> None:
        if self.hp_search_backend != HPSearchBackend.OPTUNA or trial is None:
            _Stock._hp_search_setup(self, trial)
            return
        space: Any = self.hp_space
        values = search.apply_sampled(space(trial), self.args)
        _Stock._hp_search_setup(viewed(self, hp_space=lambda _: values), trial)
        # `optim` may be new.
        self.gaudi_plan = self.__planner.plan(self.args, self.gaudi_config, self.gaudi_plan)

    def _report_to_hp_search(self, trial: Any, step: int, metrics: dict[str, float]) -> None:
        report = functools.partial(super()._report_to_hp_search, trial, step, metrics)
        searching = self.hp_search_backend == HPSearchBackend.OPTUNA and trial is not None
        if searching and self.args.world_size > 1:
            search.report_on_all_ranks(report)
        else:
            report()


class GaudiTrainer(GaudiTrainerMixin, Trainer):
    """`transformers.Trainer`, with graph cuts in lazy mode and the SDK's fused kernels.

    Takes the stock arguments and `gaudi_config`, which may also come second. Without one, the
    config is the one that `args.gaudi_config_name` names, or else the defaults.
    """


class GaudiSeq2SeqTrainer(GaudiTrainerMixin, Seq2SeqTrainer):
    """The same, for `transformers.Seq2SeqTrainer`."""

    gaudi_traits = TrainerTraits(
        GaudiSeq2SeqTrainingArguments, generates=True, stock_saving=(Seq2SeqTrainer,)
    )
