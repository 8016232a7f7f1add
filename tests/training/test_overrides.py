"""A subclass that is right on the stock Trainer is right on ours, wherever it stands."""

import copy
import itertools
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import transformers
from accelerate import Accelerator, skip_first_batches
from safetensors.torch import load_file
from transformers import Trainer, TrainingArguments

from optimum_gaudi_ext import (
    GaudiError,
    GaudiTrainer,
    GaudiTrainerMixin,
    GaudiTrainingArguments,
    GaudiWarning,
)
from tests.support import jobs, runs, tiny
from tests.support.overrides import (
    METHODS,
    Shortening,
    WithoutSuper,
    WithSuper,
    reversed_loader,
    subclass,
)

KINDS = {"with super": WithSuper, "without": WithoutSuper}
FLAGS = {
    **tiny.SGD,
    **runs.EVERY_STEP,
    "max_steps": 3,
    "weight_decay": 0.1,
    "eval_strategy": "steps",
}
FLAGS |= {"gradient_accumulation_steps": 2, "load_best_model_at_end": True}


def model():
    network = tiny.model("llama")
    del network.model.layers[1:]
    network.config.num_hidden_layers = 1
    return network


def in_front(own):
    return type("InFront", (own, GaudiTrainer), {})


def behind(own):
    return type("Behind", (GaudiTrainerMixin, own), {})


def everything(make, trainer_class, resumes=True, records=32, **flags):
    """What a run gives, which is broken off after its first step."""
    runs.on_first_rank(shutil.rmtree, "out", True)
    flags, options = FLAGS | flags, {"train_dataset": tiny.records(records)}
    if make is tiny.trainer:
        tiny.arguments(**flags)
    if resumes:
        stop = runs.At(
            1, lambda control, **_: setattr(control, "should_training_stop", True), "on_step_end"
        )
        first = {**options, "callbacks": [stop]}
        make(model(), trainer_class, first, **{**flags, "load_best_model_at_end": False}).train()
    trainer = make(model(), trainer_class, options, **flags)
    trainer.train(resume_from_checkpoint=resumes or None)
    trainer.save_model("final")
    runs.on_first_rank(int)
    logs = [{k: v for k, v in log.items() if k != "train_loss"} for log in runs.logged(trainer)]
    return {
        "logs": [{name: float(value) for name, value in log.items()} for log in logs],
        "flops": trainer.state.total_flos,
        "last": load_file("out/checkpoint-3/model.safetensors"),
        "final": load_file("final/model.safetensors"),
        "evaluated": trainer.evaluate()["eval_loss"],
        "predicted": trainer.predict(tiny.records(6)).predictions,
        **{name: getattr(trainer, name, 0) for name in ("skipped", "seen", "saves")},
    }


def assert_like_stock(own, places=(in_front, behind), **flags):
    shared = {k: v for k, v in flags.items() if k not in ("use_lazy_mode", "torch_compile")}
    found = [everything(tiny.trainer, place(own), **flags) for place in places]
    expected = everything(tiny.stock_trainer, own, **shared, use_cpu=True)
    for one in found:
        tiny.assert_same(one, expected, 2e-5)
    return expected


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("plain"))
        return everything(tiny.stock_trainer, Trainer, use_cpu=True)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", [name for name in METHODS if hasattr(Trainer, name)])
def test_each_override_gives_stocks_result(name, kind, plain):
    expected = assert_like_stock(subclass(KINDS[kind], [name], Trainer))
    with pytest.raises(AssertionError):  # Or we could ignore the override, and pass.
        tiny.assert_same(expected, plain, 2e-5)


ALL_BUT_THE_LOSS = [name for name in METHODS if name != "compute_loss" and hasattr(Trainer, name)]
OF_STEPS = ("get_batch_samples", "create_optimizer", "training_step", "prediction_step")


@pytest.mark.hpu
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("lazy", [True, False])
def test_all_at_once_on_the_card(kind, lazy):
    assert_like_stock(subclass(KINDS[kind], ALL_BUT_THE_LOSS, Trainer), use_lazy_mode=lazy)


@pytest.mark.hpu
@pytest.mark.parametrize(("kind", "place"), [("with super", behind), ("without", in_front)])
def test_compiled(kind, place):
    own = subclass(KINDS[kind], OF_STEPS, Trainer)
    assert_like_stock(own, [place], resumes=False, torch_compile=True)


@pytest.mark.without_sdk(ranks=2)
@pytest.mark.parametrize(
    ("names", "records"),
    [(OF_STEPS[::2] + OF_STEPS[3:], 32), (["training_step"], 21), (["training_step"], 13)],
)
def test_own_steps_on_two_ranks(names, records):
    """The last batch of 21 or 13 records would leave a rank idle. That of 13 follows the resume."""
    own = subclass(WithoutSuper, names, Trainer)
    sizes = {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 2, "use_cpu": True}
    found = [
        everything(tiny.trainer, place(own), True, records, **sizes) for place in (in_front, behind)
    ]
    expected = everything(tiny.stock_trainer, own, True, records, **sizes)
    for one in found:
        tiny.assert_same(one["last"], expected["last"], 2e-5)


class DividesAlways(Trainer):
    """Right for a model that makes no use of the count."""

    def training_step(self, model, inputs, num_items_in_batch=None):
        loss = self.compute_loss(model.train(), inputs, num_items_in_batch=num_items_in_batch)
        self.accelerator.backward(loss := loss / self.args.gradient_accumulation_steps)
        return loss.detach()


class DividesWithoutACount(DividesAlways):
    def __init__(self, *positional, **keywords):
        super().__init__(*positional, **keywords)
        self.model_accepts_loss_kwargs = False

    def training_step(self, model, inputs, num_items_in_batch=None):
        assert num_items_in_batch is None
        return super().training_step(model, inputs)


@pytest.mark.parametrize("own", [DividesAlways, DividesWithoutACount])
@pytest.mark.parametrize("place", [in_front, behind])
def test_an_own_step_gets_none_of_our_scaling(own, place):
    def outcome(make, trainer_class):
        network, options = jobs.model_and_options("classes", 16)
        flags = {**tiny.SGD, "gradient_accumulation_steps": 2, "max_steps": 2}
        return tiny.outcome(make(network, trainer_class, options, **flags))

    tiny.assert_same(outcome(tiny.trainer, place(own)), outcome(tiny.stock_trainer, own))


class TakesItsOwn(Trainer):
    def get_batch_samples(self, epoch_iterator, num_batches, device):
        batches = list(itertools.islice(epoch_iterator, num_batches))
        return batches, self._get_num_items_in_batch(batches, device)


class ReadsAhead(Trainer):
    ahead = ()

    def get_batch_samples(self, epoch_iterator, num_batches, device):
        batches = [
            *self.ahead,
            *itertools.islice(epoch_iterator, num_batches + 1 - len(self.ahead)),
        ]
        self.ahead = batches[num_batches:]
        return super().get_batch_samples(iter(batches), num_batches, device)


class Curriculum(Trainer):
    def _run_epoch(self, *, train_dataloader, **rest):
        super()._run_epoch(train_dataloader=reversed_loader(self, self.train_dataset), **rest)


class AssignsItsSkip(Trainer):
    def __init__(self, *positional, **keywords):
        super().__init__(*positional, **keywords)
        self.get_resumed_dataloader = lambda *given: Shortening(skip_first_batches(*given))


class TrainsByKeywords(Trainer):
    def train(self, **keywords):
        self.skipped = int(keywords.get("resume_from_checkpoint") is True)
        return super().train(**keywords)


class ExportsAtTheEnd(Trainer):
    def save_model(self, output_dir=None, _internal_call=False):
        super().save_model(output_dir, _internal_call)
        if not _internal_call:
            self.saves = int(Path(f"{output_dir}-average/weights").read_text())
            shutil.rmtree(f"{output_dir}-average")

    def _save(self, output_dir=None, state_dict=None):
        super()._save(output_dir, state_dict)
        if Path(output_dir).name == "final":
            Path(f"{output_dir}-average").mkdir()
            Path(f"{output_dir}-average/weights").write_text("7")


class CountsItself(Trainer):
    def _get_num_items_in_batch(self, batches, place):
        counts = [batch["labels"][:, 1:].ne(-100).sum() for batch in batches]
        return self.accelerator.gather(sum(counts)).sum() if counts else None


class ClipsItself(Trainer):
    def _clip_grad_norm(self, model):
        return torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1, norm_type=1)


class MakesItsAccelerator(Trainer):
    def create_accelerator_and_postprocess(self):
        self.accelerator = Accelerator()
        self.gather_function = self.accelerator.gather_for_metrics
        self.is_deepspeed_enabled = self.is_fsdp_enabled = False


@pytest.mark.parametrize(
    "own", [Curriculum, AssignsItsSkip, TrainsByKeywords, ExportsAtTheEnd, MakesItsAccelerator]
)
def test_so_do_overrides_that_the_docs_do_not_name(own):
    assert_like_stock(own)


@pytest.mark.hpu
def test_own_clipping_is_not_replaced_by_the_kernel():
    assert_like_stock(ClipsItself, resumes=False, max_grad_norm=1.0)


@pytest.mark.without_sdk(ranks=2)
@pytest.mark.parametrize("place", [in_front, behind])
def test_an_own_count_on_two_ranks(place):
    flags = {**tiny.SGD, "use_cpu": True, "max_steps": 1}
    found = jobs.results(tiny.trainer(model(), place(CountsItself), **flags))
    stock = CountsItself(
        model(),
        TrainingArguments(**tiny.FLAGS | flags),
        train_dataset=tiny.records(),
        eval_dataset=tiny.records(8),
    )
    tiny.assert_same(found, jobs.results(stock), 2e-5)


class InTwoStages(Trainer):
    def train(self):
        for self.args.output_dir in ("first", "second"):
            super().train()


@pytest.mark.parametrize("place", [in_front, behind])
def test_each_stage_saves_in_its_own_folder_by_the_arguments_of_that_moment(place):
    trainer = tiny.trainer(
        model(), place(InTwoStages), max_steps=2, save_total_limit=1, **runs.EVERY_STEP
    )
    trainer.args = copy.copy(trainer.args)
    trainer.args.save_total_limit = None
    trainer.train()
    assert runs.steps_in("first") == runs.steps_in("second") == [1, 2]


class SavesItself(Trainer):
    def _maybe_log_save_evaluate(self, *_, **__):
        self.save_model("own")
        self.callback_handler.on_save(self.args, self.state, self.control)


def test_neither_an_own_save_nor_a_model_that_trained_before_is_blamed_on_upstream():
    network = model()
    assert tiny.trainer(network, behind(SavesItself), max_steps=1).train().global_step == 1
    assert tiny.trainer(network, max_steps=1, use_cpu=True, bf16=True).train().global_step == 1


class WatchesTheSkip(Trainer):
    def get_resumed_dataloader(self, dataloader, num_batches):
        return super().get_resumed_dataloader(dataloader, num_batches)


@pytest.mark.parametrize("place", [in_front, behind])
@pytest.mark.parametrize("own", [TakesItsOwn, WatchesTheSkip])
def test_a_resume_stays_exact_even_for_random_data(own, place):
    def make():
        options = {"train_dataset": runs.Noisy(16)}
        return tiny.trainer(tiny.model(dropout=0.1), place(own), options, **runs.EVERY_STEP)

    runs.assert_exact_from_each_checkpoint(make, steps=[2])


@pytest.mark.parametrize("place", [in_front, behind])
def test_one_that_reads_ahead_skips_no_record(place):
    assert_like_stock(ReadsAhead, [place])


class OwnLoop(Trainer):
    def _run_epoch(self, model, train_dataloader, trial, steps_trained_in_current_epoch, **_):
        for batch in itertools.islice(train_dataloader, steps_trained_in_current_epoch, 3):
            self.callback_handler.on_step_begin(self.args, self.state, self.control)
            model(**batch).loss.backward()
            self.callback_handler.on_pre_optimizer_step(self.args, self.state, self.control)
            self.optimizer.step()
            model.zero_grad()
            self.state.global_step += 1
            self._save_checkpoint(model, trial)


@pytest.mark.parametrize("place", [in_front, behind])
def test_an_own_loop_is_told_what_it_lacks_and_resumes_by_its_step(place):
    with pytest.warns(GaudiWarning, match="own code does not call"):
        tiny.trainer(None, place(OwnLoop), **tiny.SGD).train()
    expected = load_file("out/checkpoint-3/model.safetensors")
    runs.forget_after(1)
    with pytest.warns(GaudiWarning, match="own code does not call"):
        tiny.trainer(None, place(OwnLoop), **tiny.SGD).train(resume_from_checkpoint=True)
    assert runs.steps_in() == [1, 2, 3]
    tiny.assert_same(load_file("out/checkpoint-3/model.safetensors"), expected)


@pytest.mark.hpu
@pytest.mark.parametrize("flags", [{}, {"bf16_full_eval": True}])
def test_a_head_that_is_untied_after_the_trainer_is_built_stays_so(flags):
    def outcome(trainer):
        head = trainer.model.lm_head
        head.weight = torch.nn.Parameter(head.weight.detach().clone())
        return tiny.outcome(trainer)

    found = outcome(tiny.trainer(use_lazy_mode=True, **tiny.SGD, **flags))
    assert not torch.equal(
        *(found["weights"][f"{n}.weight"] for n in ("lm_head", "transformer.wte"))
    )
    tiny.assert_same(found, outcome(tiny.stock_trainer(use_cpu=True, **tiny.SGD)), 1e-5)


@pytest.mark.hpu
def test_the_plan_tells_of_an_own_optimizer_and_step():
    own = subclass(WithoutSuper, OF_STEPS, Trainer)
    trainer = tiny.trainer(model(), in_front(own), max_steps=1)
    assert trainer.gaudi_plan.fused_adam
    trainer.train()
    assert not trainer.gaudi_plan.fused_adam
    assert ("chunked_loss", False) in [row[:2] for row in trainer.gaudi_plan.replacements]


@pytest.mark.parametrize("place", [in_front, behind])
def test_an_own_loader_gets_the_shape_buckets(place):
    own, lengths = subclass(WithoutSuper, ["get_train_dataloader"], Trainer), set()
    trainer = tiny.trainer(None, place(own), tiny.causal_options(), shape_buckets=1)
    trainer.model.transformer.wte.register_forward_pre_hook(
        lambda _, ids: lengths.add(ids[0].shape)
    )
    trainer.train()
    assert len(lengths) == 1


@pytest.mark.without_sdk(ranks=2)
def test_context_parallelism_refuses_an_own_step_before_any_update():
    own = subclass(WithoutSuper, ["training_step"], Trainer)
    trainer = tiny.trainer(model(), in_front(own), context_parallel_size=2, use_cpu=True)
    with pytest.raises(GaudiError, match="does not call the stock one"):
        trainer.train()
    assert trainer.state.global_step == 0


def test_arguments_keep_the_defaults_that_another_base_gave():
    @dataclass
    class Theirs(TrainingArguments):
        learning_rate: float = 0.5
        alpha: int = 3

    @dataclass
    class Both(GaudiTrainingArguments, Theirs):
        pass

    (parsed,) = transformers.HfArgumentParser(Both).parse_args_into_dataclasses(["--output_dir=o"])
    assert (parsed.learning_rate, parsed.alpha, Both("o", learning_rate=1).learning_rate) == (
        0.5,
        3,
        1,
    )
