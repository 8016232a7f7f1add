"""`hyperparameter_search()`, against the stock Trainer on the CPU."""

import optuna
import pytest
import torch
from optuna.trial import TrialState
from transformers import Trainer, TrainingArguments

from optimum_gaudi_ext import GaudiError, GaudiTrainer, GaudiWarning
from tests.support import tiny

EVALUATED = {"eval_strategy": "steps", "eval_steps": 2, "adam_epsilon": 1e-6}


class PruneTheSecond(optuna.pruners.BasePruner):
    def prune(self, study, trial):
        return trial.number == 1


def searcher(trainer_class=GaudiTrainer, **flags):
    flags = {**tiny.FLAGS, **EVALUATED, **flags}
    args = tiny.arguments(**flags) if trainer_class is GaudiTrainer else TrainingArguments(**flags)
    data = {"train_dataset": tiny.records(), "eval_dataset": tiny.records(8)}
    made = trainer_class(model_init=lambda: tiny.model(), args=args, **data)
    return made if trainer_class is GaudiTrainer else tiny.counting_right(made)


def search(trainer, space, trials=3):
    storage = optuna.storages.InMemoryStorage()
    best = trainer.hyperparameter_search(
        space,
        n_trials=trials,
        backend="optuna",
        storage=storage,
        study_name="test",
        sampler=optuna.samplers.RandomSampler(0),
        pruner=PruneTheSecond(),
    )
    return best, best and optuna.load_study(study_name="test", storage=storage).trials


def rate_and_batch(trial):
    return {
        "learning_rate": trial.suggest_float("rate", 1e-3, 3e-2, log=True),
        "per_device_train_batch_size": trial.suggest_categorical("batch", [2, 4, 8]),
    }


def plain_loss(trainer_class=Trainer, **flags):
    trainer = searcher(trainer_class, use_cpu=trainer_class is Trainer, **flags)
    trainer.train()
    return trainer.evaluate()["eval_loss"]


@pytest.mark.hpu
@pytest.mark.parametrize(
    "flags",
    [
        {"use_lazy_mode": False},
        {"use_lazy_mode": True, "use_hpu_graphs_for_inference": True, "save_strategy": "steps"},
    ],
)
def test_each_trial_on_the_hpu_equals_a_plain_run_with_its_values(flags):
    trainer = searcher(use_habana=True, **flags)
    assert trainer.args.device.type == "hpu"
    best, trials = search(trainer, rate_and_batch)
    assert [trial.state.name for trial in trials] == ["COMPLETE", "PRUNED", "COMPLETE"]
    expected = {
        str(trial.number): plain_loss(GaudiTrainer, **flags, **rate_and_batch(trial))
        for trial in trials[::2]
    }
    assert [trial.value for trial in trials[::2]] == pytest.approx([*expected.values()], abs=1e-6)
    assert best.run_id == min(expected, key=expected.get)


@pytest.mark.simulated(env={"PT_HPU_WEIGHT_SHARING": "0"})
def test_a_searched_optimizer_replaces_the_fused_one_and_ties_hold():
    trainer = searcher(use_habana=True, use_lazy_mode=True, learning_rate=0.3)
    assert trainer.gaudi_plan.fused_adam
    best, _ = search(trainer, lambda trial: {"optim": "sgd"}, trials=1)
    assert best.objective == pytest.approx(plain_loss(optim="sgd", learning_rate=0.3), abs=1e-5)


@pytest.mark.simulated
def test_a_trial_that_turns_nan_fails_and_the_search_goes_on():
    trainer = searcher(use_habana=True, use_lazy_mode=True)
    with pytest.warns(GaudiWarning, match="not finite"):
        best, trials = search(trainer, lambda t: {"learning_rate": 1e-2 if t.number else 1e30})
    assert [trial.state.name for trial in trials] == ["FAIL", "PRUNED", "COMPLETE"]
    assert best.objective == pytest.approx(plain_loss(GaudiTrainer, use_lazy_mode=True), abs=1e-6)


def test_without_a_gaudi_it_equals_the_stock_search():
    ours, stock = (search(searcher(kind), rate_and_batch)[1] for kind in (GaudiTrainer, Trainer))
    assert [t.intermediate_values for t in ours] == [t.intermediate_values for t in stock]


@pytest.mark.parametrize("name", ["warmup_ratio", "warmup_steps"])
def test_a_warm_up_share_is_not_lost(name):
    best, _ = search(searcher(), lambda trial: {name: 0.5}, trials=1)
    assert best.objective == pytest.approx(plain_loss(warmup_steps=2), abs=1e-6)


@pytest.mark.parametrize("name", ["use_lazy_mode", "bf16", "group_by_length"])
def test_a_flag_that_would_have_no_effect_is_refused(name):
    with pytest.raises(GaudiError, match=f"{name} .*gaudi-ext sweep"):
        search(searcher(), lambda trial: {name: True})


@pytest.mark.hpu(ranks=2)
def test_pruning_stops_every_rank():
    trainer = searcher(use_habana=True, use_lazy_mode=True, per_device_train_batch_size=2)
    best, trials = search(trainer, lambda t: {"learning_rate": t.suggest_float("rate", 0, 0.01)})
    assert (best is None) == (torch.distributed.get_rank() == 1)
    if best:
        assert [trial.state for trial in trials].count(TrialState.PRUNED) == 1
        assert len(trials[2].intermediate_values) == 2
