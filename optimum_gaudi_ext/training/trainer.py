"""`GaudiTrainerMixin`: every override of a Trainer method, each defined once.

It alone touches the Trainer's private names, and hands the work to parts that know no trainer.
Its own members start with two underscores, so that no subclass's can collide with them.
"""

import copy
import functools
import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch.utils.data import DataLoader, IterableDataset
from transformers.trainer import Trainer
from transformers.trainer_pt_utils import LabelSmoother
from transformers.trainer_seq2seq import Seq2SeqTrainer
from transformers.trainer_utils import HPSearchBackend, PredictionOutput, TrainOutput

from optimum_gaudi_ext.checkpoints import loading, settings
from optimum_gaudi_ext.checkpoints.hub import private_files_left_out
from optimum_gaudi_ext.checkpoints.manager import CheckpointManager
from optimum_gaudi_ext.checkpoints.progress import LossSums, SavedLossSums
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
from optimum_gaudi_ext.modeling.generation import static_cache_settings
from optimum_gaudi_ext.modeling.generation_config import any_generation_config_saved
from optimum_gaudi_ext.modeling.introspection import (
    has_stock_forward,
    is_encoder_decoder,
    stock_model,
)
from optimum_gaudi_ext.modeling.loss_form import LossForm, loss_form
from optimum_gaudi_ext.modeling.own_code import runs_own_code
from optimum_gaudi_ext.modeling.packing import may_be_packed
from optimum_gaudi_ext.modeling.versions import require_trainer_support
from optimum_gaudi_ext.parallel.cpu_group import CpuGroup
from optimum_gaudi_ext.planning.config import GaudiConfig
from optimum_gaudi_ext.planning.messages import report
from optimum_gaudi_ext.planning.speed import SpeedFlags
from optimum_gaudi_ext.runtime import moves
from optimum_gaudi_ext.runtime.attributes import swapped
from optimum_gaudi_ext.training import optimizer, search
from optimum_gaudi_ext.training.arguments import (
    GaudiSeq2SeqTrainingArguments,
    GaudiTrainingArguments,
)
from optimum_gaudi_ext.training.batches.buckets import NO_EFFECT, ShapeBuckets
from optimum_gaudi_ext.training.batches.packed import PackedBatches
from optimum_gaudi_ext.training.constructor import bind_arguments, load_models_on_the_cpu
from optimum_gaudi_ext.training.distributed import engines
from optimum_gaudi_ext.training.distributed.balance import Loss, RankBalance, Scaling
from optimum_gaudi_ext.training.distributed.epoch_ends import EpochEnds
from optimum_gaudi_ext.training.flags.isolation import engine_variables_held
from optimum_gaudi_ext.training.flags.planner import TrainerPlanner, accelerator_args
from optimum_gaudi_ext.training.guard.guard import Guard, NotFiniteError
from optimum_gaudi_ext.training.loss.host_labels import originals_kept
from optimum_gaudi_ext.training.loss.labels import (
    EvaluationLosses,
    for_counting,
    zero_if_unlabelled,
)
from optimum_gaudi_ext.training.loss.share import LossShare
from optimum_gaudi_ext.training.loss.smoothing import Smoother
from optimum_gaudi_ext.training.metrics.collector import Metrics
from optimum_gaudi_ext.training.step.evaluation_results import joined_at_the_end
from optimum_gaudi_ext.training.step.neftune import Neftune
from optimum_gaudi_ext.training.step.runner import StepRunner
from optimum_gaudi_ext.training.traits import TrainerTraits, has_declared_loss, overridden_names

if TYPE_CHECKING:
    _Trainer = Trainer
else:
    _Trainer = object


class GaudiTrainerMixin(_Trainer):
    """List this first, before a Transformers trainer class."""

    gaudi_traits: ClassVar[TrainerTraits] = TrainerTraits()
    args: GaudiTrainingArguments
    model: Any

    # Setting up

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
        self.args = given["args"]
        if isinstance(given.get("model"), str):
            load_models_on_the_cpu(self.args)
        own_optimizer = (
            given.get("optimizers", (None, None))[0] is not None
            or given.get("optimizer_cls_and_kwargs") is not None
            or type(self).get_optimizer_cls_and_kwargs is not Trainer.get_optimizer_cls_and_kwargs
        )
        self.__planner = TrainerPlanner(self.args, config, own_optimizer)
        self.gaudi_config = self.__planner.config
        self.gaudi_plan = self.__planner.plan(self.args, self.gaudi_config)
        if compiling.is_on(self.gaudi_plan):
            compiling.configure(self.args.shape_buckets or 0, self.args.cache_size_limit)
        self.__evaluated: dict[Any, Any] = {}  # Within an evaluation, a model's compiled form.
        self.__will_train = given.get("train_dataset") is not None
        self.__optimizing = optimizer.FusedOptimizer()
        self.__checkpoints = CheckpointManager(self.args, self.__planner.report)
        self.__guard = Guard(self.args, self.__checkpoints)
        self.__epoch_ends = EpochEnds()
        self.__share, self.__neftune = LossShare(), Neftune()
        self.__form, self.__evaluation_losses = LossForm(), EvaluationLosses()
        is_sharded = bool(self.args.deepspeed or self.args.fsdp)
        self.__packed = PackedBatches(self.__planner.report, is_sharded)
        self.__loading: str | None = None  # The checkpoint whose weights were loaded last.
        self.__ddp_is_new = self.__summary_is_next = False
        for name in self.gaudi_traits.extra_models:  # A subclass may have set them already.
            self.__prepare_extra(getattr(self, name, None))

        with engine_variables_held(self.args):
            super().__init__(*call.positional, **call.keywords)
        self.__restore_ties()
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

    def __revise_chunked_loss(self) -> None:
        if self.model is None or self.gaudi_plan.device != "hpu":
            return
        why = chunked_loss.obstacle(self.model)
        if self.__flags.use_hpu_graphs_for_training:
            why = "an HPU graph returns the logits"
        if self.args.label_smoothing_factor or not self.__loss(self.model).reads_no_logits:
            why = "the trainer makes its loss of the logits, or has a way of its own"
        self.gaudi_plan = standing.with_obstacle(self.gaudi_plan, chunked_loss.NAME, why)

    def __compile_failures_caught(self) -> ExitStack:
        return compiling.catch_failures() if compiling.is_on(self.gaudi_plan) else ExitStack()

    def __follow_the_run(self) -> None:
        """All ranks come here between two steps."""
        if self.gaudi_plan.device != "hpu":
            return
        if compiling.is_on(self.gaudi_plan):
            compiling.agree(CpuGroup())
        plan, notices = compiling.after_step(self.gaudi_plan)
        self.__steps.failed_to_compile |= plan.mode != self.gaudi_plan.mode
        self.gaudi_plan = standing.as_it_ran(plan)
        self.__planner.report(notices)

    def __setattr__(self, name: str, value: Any) -> None:
        """TRL builds, moves and even runs its reference model before its constructor returns."""
        if name in self.gaudi_traits.extra_models and hasattr(self, "gaudi_plan"):
            self.__prepare_extra(value)
        super().__setattr__(name, value)

    def __prepare_extra(self, models: Any) -> None:
        for other in twins.models_in([models]):
            self.__planner.prepare(other, self.args, self.gaudi_plan)
            if getattr(self, "model", None) is not None and twins.is_twin(other, self.model):
                twins.cast_like(other, self.model, self.gaudi_plan, may_narrow=True)

    def __match_twins(self) -> None:
        """A model that is built like ours must give the logits that ours would, declared or not."""
        if self.model is None or self.gaudi_plan.trained_weights == "as loaded":
            return
        names = self.gaudi_traits.extra_models
        declared = set(twins.models_in(getattr(self, name, None) for name in names))
        for other in dict.fromkeys(twins.models_in(vars(self).values())):
            if twins.is_twin(other, self.model):
                self.__planner.prepare(other, self.args, self.gaudi_plan)
                twins.cast_like(other, self.model, self.gaudi_plan, other in declared)
                twins.use_autocast(other, self.accelerator)

    def _build_accelerator_args(self, **kwargs: Any) -> dict[str, Any]:
        built = super()._build_accelerator_args(**kwargs)
        return accelerator_args(built, self.args, self.gaudi_plan, self.model)

    def create_accelerator_and_postprocess(self) -> None:
        # The first hook that sees the model: TRL and PEFT have made it, and it has not moved yet.
        super().create_accelerator_and_postprocess()
        if not self.is_deepspeed_enabled:  # Transformers 5.3 has it divide the loss a second time.
            self.accelerator.gradient_accumulation_steps = 1
        if compiling.is_on(self.gaudi_plan):
            compiling.choose_regions(self.accelerator)
        load_models_on_the_cpu(self.args)  # For a reference model, which is loaded after this.
        self.__ranks = RankBalance(self.args, self.accelerator, self.get_tp_size() > 1)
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
        args, self.__form = self.args, loss_form(model)
        self.gaudi_plan = self.__planner.prepare(model, args, self.gaudi_plan)
        self.__flags = self.__speed_flags(SpeedFlags.of(args), model)
        if self.gaudi_plan.uses_fp8:
            fp8.convert_linear_layers(model)
        self.__ties = weights.TiedWeights(model)
        if self.gaudi_plan.mode == "lazy":
            moves.note_places(model)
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
        return StepRunner(self.args, self.gaudi_plan, self.__flags, self.gaudi_config)

    @functools.cached_property
    def __metrics(self) -> Metrics:
        return Metrics(self.args, self.__flags, self.gaudi_traits.fills_batches)

    def __restore_ties(self) -> None:
        if self.gaudi_plan.mode == "lazy":
            self.__ties.restore()
            if self.optimizer is not None:  # The user's own is older than the move.
                moves.follow_moves(self.optimizer)

    @property
    def __generates(self) -> bool:
        return self.gaudi_traits.generates and getattr(self.args, "predict_with_generate", False)

    # A run

    def train(
        self,
        resume_from_checkpoint: Any = None,
        trial: Any = None,
        *positional: Any,
        **keywords: Any,
    ) -> TrainOutput:
        require_a_real_trial(self.args)
        self.__start_run(resumes=bool(resume_from_checkpoint))
        handler, sums = self.callback_handler, self.__loss_sums
        others = twins.models_in(vars(self).values())
        self.__checkpoints.register(SavedLossSums(sums, self.__set_loss_sums), self.__guard)
        try:
            with (
                self.__guard.termination.held_back(),
                self.__output_folder_claimed(trial),
                self.__metrics.training(),
                self.__compile_failures_caught(),
                self.__checkpoints.run(resume_from_checkpoint, handler, *others) as checkpoint,
                self.__guard.running(handler, sums, bool(self.accelerator.scaler)),
                self.__epoch_ends_agreed(),
                self.__neftune.running(self.neftune_noise_alpha, handler),
                swapped(self, "neftune_noise_alpha", None),
            ):
                output = super().train(checkpoint, trial, *positional, **keywords)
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

    def __start_run(self, resumes: bool) -> None:
        """Scripts edit the arguments, the config and the model after making the trainer."""
        args, model, is_first = self.args, self.model, not self.__steps.has_stepped
        only_evaluated = is_first and self.is_deepspeed_enabled and self.deepspeed is not None
        loads = resumes or args.load_best_model_at_end
        engines.check_before_training(self.accelerator, model, loads, only_evaluated)
        self.gaudi_plan = self.__planner.plan(args, self.gaudi_config, self.gaudi_plan)
        self.__planner.report_unused_flags(args)
        self.__ranks.adapt_to(self.__loss(model))
        self.__will_train = True
        if model is not None:  # A search drops it after each trial.
            self.__cast_weights(model)
            self.__match_twins()
            if self.__flags.use_hpu_graphs_for_training:  # Recomputation may be on by now.
                self.__flags = self.__speed_flags(self.__flags, model)
        self.__steps.start(self.__flags, self.gaudi_config, self.model_init is not None)
        self.__revise_chunked_loss()
        standing.forget_calls()
        # Accelerate prepares a model once: after `evaluate()` it would skip DDP and compiling.
        wraps = args.world_size > 1 or self.gaudi_plan.mode == "compile"
        if is_first and wraps and not self.__is_sharded:
            vars(model).pop("_is_accelerate_prepared", None)
            self.model_wrapped = self.accelerator.unwrap_model(model, keep_fp32_wrapper=False)

    @property
    def __is_sharded(self) -> bool:
        return bool(self.is_deepspeed_enabled or self.is_fsdp_enabled)

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        values = super().set_initial_training_values(args, dataloader)
        if not self.__guard.is_on:
            return values
        self.__epoch_ends.start(self.__checkpoints.folder.group, dataloader)
        rows = self.get_total_train_batch_size(args) // args.gradient_accumulation_steps
        rows = self._train_batch_size if self.accelerator.split_batches else rows
        return self.__checkpoints.resume.plan_steps(values, dataloader, rows, self.__run_settings())

    def __run_settings(self) -> dict[str, Any]:
        return settings.describe(self.args, self.train_dataset, self.accelerator.mixed_precision)

    def get_total_train_batch_size(self, args: Any) -> int:
        return super().get_total_train_batch_size(args) // self.args.context_parallel_size

    def _init_training_state(self, *positional: Any, **keywords: Any) -> tuple[int, int]:
        """The parent works the place out from the step, which is wrong for streams and edges."""
        by_step = super()._init_training_state(*positional, **keywords)
        if not self.__guard.is_on:
            return by_step
        self.state.train_batch_size = self._train_batch_size
        self.__guard.start(self.state)
        sources = (self.data_collator, self.train_dataset, self.eval_dataset)
        callbacks, load_rng_state = self.callback_handler.callbacks, super()._load_rng_state
        return self.__checkpoints.start(self.state, by_step, callbacks, sources, load_rng_state)

    def _run_epoch(self, *positional: Any, **keywords: Any) -> None:
        """A callback that saves in `on_step_end` does so before that step's log and evaluation."""
        if due := self.__guard.due:
            self.__guard.due = None
            vars(self.control).update(due)
            names = ("model", "trial", "epoch", "ignore_keys_for_eval", "start_time")
            with self.__checkpoints.progress.generators_restored(self.control):
                self._maybe_log_save_evaluate(self._tr_loss, None, *map(keywords.get, names))
        super()._run_epoch(*positional, **keywords)  # type: ignore[no-untyped-call]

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

    def _finalize_training(self, *positional: Any, **keywords: Any) -> Any:
        self.__guard.before_end(self.model)
        self.__summary_is_next = True
        with self.__checkpoints.finishing(self.state), self.__own_writes("on_train_end"):
            return super()._finalize_training(*positional, **keywords)  # type: ignore[no-untyped-call]

    # Batches

    def get_train_dataloader(self) -> DataLoader[Any]:
        make = super().get_train_dataloader
        return self.__loader(
            lambda: self.__ranks.rows.for_training(make()), self.train_dataset, True
        )

    def get_eval_dataloader(self, eval_dataset: Any = None) -> DataLoader[Any]:
        source: Any = self.eval_dataset
        if eval_dataset is not None:
            source = source[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset
        make = functools.partial(super().get_eval_dataloader, eval_dataset)
        return self.__loader(lambda: self.__ranks.rows.for_evaluation(make()), source, False)

    def get_test_dataloader(self, test_dataset: Any) -> DataLoader[Any]:
        make = functools.partial(super().get_test_dataloader, test_dataset)
        return self.__loader(lambda: self.__ranks.rows.for_evaluation(make()), test_dataset, False)

    def __loader(
        self, make: Callable[[], DataLoader[Any]], source: Any, training: bool
    ) -> DataLoader[Any]:
        args, generates = self.args, self.__generates and not training
        self.__ranks.adapt_to(loss := self.__loss(self.model))
        # generate() continues a decoder's input, so there it must stay as it is.
        pads = args.shape_buckets and source is not None and not self.gaudi_traits.applies_buckets
        if not pads or (generates and not is_encoder_decoder(self.model)):
            return make()
        size = self._train_batch_size if training else args.eval_batch_size
        stock_loss = loss.is_stock and not loss.has_function and self.label_names == ["labels"]
        # Accelerate cuts the last batch's results to the rows that the data has left.
        cut = not (generates or args.batch_eval_metrics or args.eval_use_gather_object)
        cut = cut and args.world_size == 1 and not isinstance(source, IterableDataset)
        rows = size if stock_loss and (training or cut) else None
        collator = self.__buckets.collator(
            self.data_collator, self.model, args.shape_buckets, self.processing_class, rows
        )
        # Only for this call: saving and TRL look at the user's own collator.
        with swapped(self, "data_collator", collator):
            loader = make()
        strategy = args.train_sampling_strategy
        if not self.__buckets.fit(
            collator,
            loader,
            source=source,
            batch_size=1 if strategy == "group_by_length" else size,  # Its rows are alike.
            shuffled=training and strategy == "random",
            checked_model=self.model if loss.is_stock and not self.__is_sharded else None,
        ):
            self.__planner.report(
                [f"--shape_buckets has no effect: it {NO_EFFECT}. Drop the flag."]
            )
        return loader

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: Any
    ) -> Any:
        batches = self.__epoch_ends.watched(self.__checkpoints.progress.batches(epoch_iterator))
        batches = self.__ranks.rows.real_batches(batches, num_batches, self._train_batch_size)
        with originals_kept() if self.gaudi_plan.device == "hpu" else nullcontext():
            taken = list(batches)
        self.__ranks.step_is_even = self.__epoch_ends.is_even(len(taken))
        with self.__count_taken():
            samples, count = super().get_batch_samples(iter(taken), num_batches, device)
        self.__steps.masks.loaded(samples)
        return samples, count

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Any:
        stock = functools.partial(super()._get_num_items_in_batch, device=device)
        if self.__loss(self.model).ignores_count:
            return None
        is_known, shifts = self.__form != LossForm(), self.__form.shifts

        def of_predicted(batches: list[Any]) -> Any:
            return stock([for_counting(one, shifts) for one in batches] if is_known else batches)

        count = functools.partial(self.__ranks.count_labels, count=of_predicted)
        if not self.__ranks.step_is_even:
            return count(batch_samples)
        return self.__steps.count_labels(batch_samples, count)

    # A training step

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        step, updates = super().training_step, self.accelerator.sync_gradients
        accumulation = getattr(self, "current_gradient_accumulation_steps", 1)
        ranks, fast_ddp = self.__ranks, self.__flags.distribution_strategy == "fast_ddp"
        if not self.__is_sharded:  # A callback may have unfrozen some.
            weights.widen_trainable(self.model, self.gaudi_plan, [self.optimizer])
        if self.__has_router_loss:
            routers.keep_gradient(self.model, self.gaudi_plan.uses_fp8)
        if self.__flags.use_regional_compilation:
            walks.start_training(self.model)  # The step tells only the compiled copy.
        masks, looks = self.__steps.masks, compiling.is_on(self.gaudi_plan)
        takes_count, place = self.model_accepts_loss_kwargs, self.__steps.micro_batch
        with (
            swapped(masks, "looks", self.__padding_is_unseen) if looks else nullcontext(),
            self.__records_kept_apart(model, inputs) as inputs,
            self.__count_taken(),
            self.__steps.training(
                self.model, model, inputs, self.state.global_step, updates
            ) as batch,
        ):
            kind, whole = self.__loss(model), copy.copy(batch)  # A step may pop the labels.
            share = ranks.rows.batch_share(accumulation, updates)
            with (
                ranks.one_all_reduce(model, fast_ddp, updates),
                ranks.scaling(
                    kind, batch, num_items_in_batch, accumulation, updates, place
                ) as scaling,
                self.__loss_shared(kind, batch, takes_count, share),
                self.__mean_loss_divided(scaling),
                self.__steps.loss_alone(kind.reads_no_logits),
                self.__neftune.measuring(model),
                walks.QuickTrain(model),
                ranks.sequences.sliced(model, batch) as local,
            ):
                if self.__ddp_is_new:
                    self.__ddp_is_new = False
                    loading.warm_up_ddp(model, lambda: step(model, copy.copy(local), scaling.count))
                loss = scaling.result(step(model, local, scaling.count))
            loss = zero_if_unlabelled(loss, whole, self.__form.shifts)
            self.__metrics.count(inputs, self.model, self.processing_class, self.state)
        return loss

    def __records_kept_apart(self, wrapped: Any, batch: Any) -> Any:
        # Each way to split rows has its own way to part records.
        if self.__ranks.splits_rows or not may_be_packed(batch):
            return nullcontext(batch)
        return self.__packed.kept_apart(batch, self.model, wrapped, self.__has_router_loss)

    @property
    def __has_router_loss(self) -> bool:
        """TRL's trainers turn it on, and weight it, themselves."""
        is_on: bool | None = getattr(self, "aux_loss_enabled", None)
        return routers.is_balanced(self.model) if is_on is None else is_on

    @property
    def __padding_is_unseen(self) -> bool:
        """Whether nothing but a decoder's loss over the real tokens comes of a step."""
        loss = self.__loss(self.model)
        return (
            not self.__flags.flash_attention_causal_mask
            and loss.reads_no_logits
            and not (loss.is_split or self.__has_router_loss)
            and has_stock_forward(self.model)
            and self.__form.shifts
            and not runs_own_code(self.model)
        )

    @property
    def __step_is_cut(self) -> bool:
        return bool(self.args.gradient_accumulation_steps * self.args.world_size > 1)

    def __count_taken(self) -> Any:
        """The stock loss then counts labels for any model. `LossShare` applies the count."""
        if not self.model_accepts_loss_kwargs and self.__step_is_cut:
            loss = self.__loss(self.model)
            uses_count = loss.is_stock or (loss.scales_for_ranks and has_declared_loss(self))
            if uses_count and loss.is_rescaled:
                return swapped(self, "model_accepts_loss_kwargs", True)
        return nullcontext()

    def __loss_shared(self, loss: Loss, batch: Any, takes_count: bool, share: float) -> Any:
        is_needed = self.__step_is_cut or isinstance(self.label_smoother, Smoother)
        return self.__sharing(loss, batch, takes_count, share) if is_needed else nullcontext()

    @contextmanager
    def __sharing(self, loss: Loss, batch: Any, takes_count: bool, share: float) -> Iterator[None]:
        """A loss that is divided by all ranks' labels is multiplied by their number afterwards."""
        args = self.args
        ranks = args.world_size if args.average_tokens_across_devices else 1
        own = getattr(self, "router_aux_loss_coef", None)
        coefficients = routers.coefficients(self.model) if own is None else {"aux_loss": own}
        with ExitStack() as stack:
            stack.enter_context(self.__share.micro_batch(batch, coefficients, share / ranks))
            if self.__step_is_cut and not loss.is_split and loss.declared_sum is not False:
                stack.enter_context(
                    self.__share.taken_by(
                        loss.wrapped,
                        shifts=self.__form.shifts,
                        takes_count=takes_count,
                        rescales=loss.is_rescaled,
                    )
                )
            yield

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
            is_stock=getattr(self.compute_loss, "__func__", None) is Trainer.compute_loss,
            scales_for_ranks=self.gaudi_traits.scales_loss_for_ranks,
            takes_count=bool(self.model_accepts_loss_kwargs),
            has_function=self.compute_loss_func is not None,
            declared_sum=getattr(self, "loss_is_scaled_for_ga", None),
            is_mean_of_labels=self.__form.is_mean_of_labels,
            is_split=self.__ranks.splits_rows,
        )

    def __mean_loss_divided(self, scaling: Scaling) -> ExitStack:
        """The stock step divides a mean loss by the accumulation steps, whoever computed it."""
        stack = ExitStack()
        if scaling.divisor is not None:
            name = "current_gradient_accumulation_steps"
            stack.enter_context(swapped(self, name, scaling.divisor))
            stack.enter_context(swapped(self, "loss_is_scaled_for_ga", False))
        return stack

    def create_optimizer(self, *positional: Any, **keywords: Any) -> torch.optim.Optimizer:
        self.__restore_ties()
        if self.optimizer is not None:
            return super().create_optimizer(*positional, **keywords)
        given = self.optimizer_cls_and_kwargs
        fused = given is None and self.gaudi_plan.fused_adam
        chosen = self.__optimizing.class_and_keywords(self.args) if fused else given
        # Only for this call: a later trial of a search has other values.
        with swapped(self, "optimizer_cls_and_kwargs", chosen):
            made = super().create_optimizer(*positional, **keywords)
        resume = self.__checkpoints.resume
        self.__optimizing.regroup(made, self.model, resume.parameter_groups())
        if fused:
            optimizer.match_torch_adamw(made)
        elif resume.checkpoint and type(made) is torch.optim.AdamW and not self.is_fsdp_enabled:
            optimizer.accept_the_sdks_state(made)
        return made

    def _clip_grad_norm(self, model: torch.nn.Module) -> Any:
        norm = None
        if self.gaudi_plan.fused_clip_norm:
            norm = self.__optimizing.clip(model.parameters(), self.args.max_grad_norm)
        return super()._clip_grad_norm(model) if norm is None else norm  # type: ignore[no-untyped-call]

    def _get_grad_norm(self, model: Any, grad_norm: Any = None) -> Any:
        return self.__guard.note_norm(super()._get_grad_norm(model, grad_norm))  # type: ignore[no-untyped-call]

    def _get_learning_rate(self) -> float:
        return self.__guard.note_rate(super()._get_learning_rate())

    # After a step

    def _maybe_log_save_evaluate(
        self, tr_loss: Any, grad_norm: Any, model: Any, trial: Any, *rest: Any, **keywords: Any
    ) -> None:
        guard, stock = self.__guard, super()._maybe_log_save_evaluate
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

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """Keys added here, unlike in a callback, reach the history and the returned metrics."""
        if start_time:
            self.__guard.note_log(logs)
        is_summary, self.__summary_is_next = self.__summary_is_next, False
        if is_summary and "train_loss" in logs and self.__checkpoints.resume.checkpoint:
            steps = self.state.global_step - self.__checkpoints.progress.first_step
            logs["train_loss"] = self._total_loss_scalar / max(steps, 1)  # Over the whole run.
        self.__metrics.add_to(logs, self.state, is_summary)
        super().log(logs, start_time)

    def floating_point_ops(self, inputs: Any) -> int:
        stock = super().floating_point_ops
        if not hasattr(inputs, "keys"):
            return 0
        if self.__guard.is_on and getattr(stock, "__func__", None) is Trainer.floating_point_ops:
            return self.__metrics.flops(stock, inputs, self.model)
        return stock(inputs)

    def __loss_sums(self) -> LossSums:
        return LossSums(self._tr_loss, self._total_loss_scalar, self._globalstep_last_logged)

    def __set_loss_sums(self, sums: LossSums) -> None:
        self._tr_loss, self._total_loss_scalar, self._globalstep_last_logged = sums

    # Evaluation

    def _evaluate(self, *positional: Any, **keywords: Any) -> dict[str, float]:
        """Every rank comes here, whatever a subclass makes of `evaluate`."""
        self.__guard.check_log()
        overridden = "evaluate" in set.union(*overridden_names(self, GaudiTrainerMixin))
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
            self.__match_twins()
        self.__checkpoints.before_evaluation(dataloader, prefix, self.state)
        self.__ranks.adapt_to(self.__loss(self.model))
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
            with (
                self.__loss_shared(loss, batch, loss.takes_count, 1.0),
                self.__steps.loss_alone(loss_only and loss.reads_no_logits),
            ):
                return stock(model, batch, loss_only, *positional, **keywords)

        with ExitStack() as stack:
            if not generates:
                inputs = stack.enter_context(self.__records_kept_apart(model, inputs))
            if generates and self.gaudi_plan.trained_weights == "fp32":
                # generate() calls the encoder itself, whose frozen weights may have 16 bits.
                stack.enter_context(self.accelerator.autocast())
            batch = stack.enter_context(
                self.__steps.evaluating(self.model, model, inputs, generates)
            )
            whole = copy.copy(batch)  # A step may pop the labels.
            results = self.__ranks.evaluate(step, loss, batch, prediction_loss_only, generates)
            self.__evaluation_losses.note(results[0], whole, self.__form.shifts)
            return results

    # Saving

    @contextmanager
    def __output_folder_claimed(self, trial: Any) -> Iterator[None]:
        if self.__checkpoints.is_claimed:
            yield
            return
        if trial is not None and self.hp_name and self.hp_search_backend == HPSearchBackend.OPTUNA:
            self.hp_space(trial)  # The folder may be named after its values.
        folder, outermost = Path(self._get_output_dir(trial)), self._save_checkpoint

        def save(model: Any, trial: Any, *positional: Any, **keywords: Any) -> None:
            with self.__open_save(trial):  # Before a subclass's part of it.
                outermost(model, trial, *positional, **keywords)

        with (
            self.__checkpoints.claimed(folder, *overridden_names(self, GaudiTrainerMixin)),
            swapped(self, "_save_checkpoint", save),
        ):
            yield

    @contextmanager
    def __open_save(self, trial: Any) -> Iterator[None]:
        with self.__checkpoints.one_save() as until_its_end:
            until_its_end.enter_context(self.__output_folder_claimed(trial))
            callbacks, push = self.callback_handler.callbacks, self._push_from_checkpoint
            until_its_end.enter_context(self.__checkpoints.save(self.state, callbacks, push))
            yield

    def __own_writes(self, event: str, overridden: bool = False) -> Any:
        callbacks = self.callback_handler.callbacks
        return self.__checkpoints.own_writes(self.state, callbacks, event, overridden)

    def _save_checkpoint(self, model: torch.nn.Module, trial: Any) -> None:
        self.__guard.before_save(model, self.control, self.__overflowed())
        outermost = self.save_model

        def save_model(*positional: Any, **keywords: Any) -> None:
            """The parent rotates before a save is whole, and stores the limit with the model."""
            outermost(*positional, **keywords)
            self.args.save_total_limit = None

        with (
            self.__open_save(trial),
            self.__checkpoints.writing(self.state, self.control, self.__run_settings()),
            swapped(self.args, "save_total_limit", self.args.save_total_limit),
            swapped(self, "save_model", save_model),
        ):
            super()._save_checkpoint(model, trial)

    def _get_output_dir(self, trial: Any) -> str:
        return self.__checkpoints.staging_folder or super()._get_output_dir(trial)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        args, target = self.args, Path(str(output_dir or self.args.output_dir))
        in_place = not args.should_save or engines.saves_zero_shards(self.deepspeed)
        with ExitStack() as stack:
            folder = stack.enter_context(self.__checkpoints.saving_model(target, in_place))
            # FSDP 1 lies within the compiled wrapper, where the other engines lie around it.
            is_fsdp1 = self.is_fsdp_enabled and not self.accelerator.is_fsdp2
            is_within = is_fsdp1 and "_orig_mod" in dict(self.model.named_children())
            stack.enter_context(self.__uncompiled(even_if_sharded=is_within))
            stack.enter_context(any_generation_config_saved(stock_model(self.model)))
            if args.should_save and not self.__planner.config_left_on_hub:
                self.gaudi_config.save_pretrained(str(folder))
            # Transformers 5.27 writes weights on rank 0 alone, even with --save_on_each_node.
            if self.__checkpoints.saves_for_its_node and (inner := stock_model(self.model)):
                stack.enter_context(swapped(inner, "should_save_on_this_rank", bool))
            super().save_model(str(folder), _internal_call=True)
        if args.push_to_hub and not (_internal_call or self.__checkpoints.is_writing):
            self.push_to_hub(commit_message="Model save", revision=args.hub_revision)

    def __uncompiled(self, even_if_sharded: bool = False) -> Any:
        """The parent saves a compiled model's weights under names that `from_pretrained` drops."""
        stays = self.__is_sharded and not even_if_sharded
        plain = self.model if stays else getattr(self.model, "_orig_mod", self.model)
        return swapped(self, "model", plain)

    def push_to_hub(self, *positional: Any, **keywords: Any) -> Any:
        with private_files_left_out():
            return super().push_to_hub(*positional, **keywords)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if not self.__checkpoints.is_writing:  # We push it once it is whole.
            with private_files_left_out():
                super()._push_from_checkpoint(checkpoint_folder)

    # Loading

    @contextmanager
    def __loading_from(self, checkpoint: str | None) -> Iterator[None]:
        self.__loading = checkpoint
        with self.__uncompiled(), loading.compiled_names_accepted(self.model):
            yield

    def _load_from_checkpoint(self, resume_from_checkpoint: str, *model: Any, **named: Any) -> None:
        with self.__loading_from(resume_from_checkpoint):
            super()._load_from_checkpoint(resume_from_checkpoint, *model, **named)
        self.__ddp_is_new = self.args.world_size > 2 and self.__flags.distribution_strategy == "ddp"

    def _load_best_model(self) -> None:
        with self.__loading_from(self.state.best_model_checkpoint):
            super()._load_best_model()

    def _issue_warnings_after_load(self, load_result: Any) -> None:
        missing, unexpected = load_result
        renamed = missing and unexpected and self.__loading
        if not (renamed and loading.load_renamed_weights(self.model, renamed, missing)):
            super()._issue_warnings_after_load(load_result)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        optimizers = [self.optimizer] if self.accelerator.is_fsdp2 else []
        with loading.stateless_optimizers_loadable(optimizers):
            super()._load_optimizer_and_scheduler(checkpoint)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if not self.__checkpoints.resume.record:  # This is too late for data that draws numbers.
            super()._load_rng_state(checkpoint)

    # Searching

    def _hp_search_setup(self, trial: Any) -> None:
        if self.hp_search_backend != HPSearchBackend.OPTUNA or trial is None:
            return super()._hp_search_setup(trial)
        self.__restore_ties()  # The parent makes a new accelerator, which reads them anew.
        space: Any = self.hp_space
        values = search.apply_sampled(space(trial), self.args)
        with swapped(self, "hp_space", lambda _: values):
            super()._hp_search_setup(trial)
        # `optim` may be new.
        self.gaudi_plan = self.__planner.plan(self.args, self.gaudi_config, self.gaudi_plan)
        return None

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
