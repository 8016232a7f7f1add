import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from transformers import TrainerCallback

from optimum_gaudi_ext import GaudiError, GaudiWarning
from optimum_gaudi_ext.simulator import read_counts
from optimum_gaudi_ext.training.metrics import throughput
from tests.support import tiny


@pytest.fixture
def timed_trainer(monkeypatch):
    """On a fake clock, the first two forward passes take 50 s, later ones 1 s, and a save 10 s."""
    clock = SimpleNamespace(now=0.0, passes=0)
    monkeypatch.setattr(throughput, "time", SimpleNamespace(perf_counter=lambda: clock.now))

    def forward_pass(*_):
        clock.passes += 1
        clock.now += 50 if clock.passes <= 2 else 1

    class SlowSave(TrainerCallback):
        def on_save(self, *args, **kwargs):
            clock.now += 10

    def make(**flags):
        trainer = tiny.trainer(options={"callbacks": [SlowSave()]}, **flags)
        trainer.model.register_forward_hook(forward_pass)
        return trainer

    return make


@pytest.mark.parametrize(
    ("flags", "seconds"),
    [
        ({}, 4),
        ({"save_strategy": "steps"}, 24),
        ({"save_strategy": "steps", "adjust_throughput": True}, 4),
    ],
)
def test_training_speed_leaves_out_the_warm_up(timed_trainer, flags, seconds):
    trainer = timed_trainer(max_steps=6, save_steps=3, throughput_warmup_steps=2, **flags)
    metrics = trainer.train().metrics
    speeds = [metrics[f"train_{unit}_per_second"] for unit in ("steps", "samples", "tokens")]
    assert speeds == pytest.approx([4 / seconds, 16 / seconds, 16 * 12 / seconds], abs=1e-3)
    timed = ["samples_per_second" in log for log in trainer.state.log_history[:6]]
    assert timed == [False] * 2 + [True] * 4


@pytest.mark.parametrize("method", ["evaluate", "predict"])
def test_evaluation_speed_leaves_out_the_warm_up(timed_trainer, method):
    result = getattr(timed_trainer(throughput_warmup_steps=2), method)(tiny.records(14))
    metrics, prefix = (result, "eval") if method == "evaluate" else (result.metrics, "test")
    assert metrics[f"{prefix}_samples_per_second"] == 6 / 2


def test_a_warm_up_as_long_as_the_run_is_named():
    with pytest.warns(GaudiWarning, match="no step to time"):
        tiny.trainer(throughput_warmup_steps=4).train()


def test_with_no_gaudi_the_log_has_the_stock_keys():
    ours, stock = tiny.trainer(), tiny.stock_trainer()
    assert ours.train().metrics.keys() == stock.train().metrics.keys()
    assert ours.state.log_history[0] == stock.state.log_history[0]


@pytest.mark.simulated
def test_the_log_has_memory_compilations_and_real_tokens():
    flags = {"include_num_input_tokens_seen": "non_padding", "throughput_warmup_steps": 4}
    trainer = tiny.trainer(use_lazy_mode=True, max_steps=12, logging_steps=6, **flags)
    trainer.model.register_buffer("ballast", trainer.model.lm_head.weight.new_empty(2**26))
    throughput._Window.rate = lambda window, amount: amount  # This process is the test's own.
    trainer.args.train_sampling_strategy = "sequential"
    metrics = trainer.train().metrics
    assert metrics["memory_allocated (GB)"] == metrics["max_memory_allocated (GB)"] == 0.25
    assert metrics["graph_compilations"] == read_counts().distinct_graphs > 0
    real_tokens = sum(record["attention_mask"].sum() for record in tiny.records())
    assert metrics["train_tokens_per_second"] == real_tokens


def traced_steps(kind):
    (trace,) = Path("out/hpu_profile", kind).glob("*.pt.trace.json")
    events = json.loads(trace.read_text())["traceEvents"]
    assert any("Input Dims" in event.get("args", {}) for event in events)
    return sorted(event["name"] for event in events if event["name"].startswith("ProfilerStep"))


@pytest.mark.hpu
def test_the_profiling_windows_become_traces():
    flags = {"profiling_warmup_steps": 1, "profiling_steps": 2, "profiling_steps_eval": 1}
    trainer = tiny.trainer(**flags, eval_strategy="steps", eval_steps=2)
    trainer.train()
    trainer.evaluate()
    assert traced_steps("train") == ["ProfilerStep#1", "ProfilerStep#2"]
    assert traced_steps("eval") == ["ProfilerStep#0"]


def test_a_trace_that_cannot_be_exported_does_not_end_the_run(monkeypatch):
    def fail(*_, **__):
        raise TypeError("incompatible function arguments")

    monkeypatch.setattr(torch.profiler.profile, "export_chrome_trace", fail)
    with pytest.warns(GaudiWarning, match="No trace was written .*TypeError"):
        found = tiny.outcome(tiny.trainer(profiling_steps=1))
    tiny.assert_same(found, tiny.on_cpu())


UNEVEN = {"options": tiny.causal_options(), "per_device_train_batch_size": 1, "max_steps": 22}


@pytest.mark.hpu
@pytest.mark.parametrize(
    "flags",
    [{"throughput_warmup_steps": 4}, {"profiling_steps": 1, "profiling_warmup_steps": 9}, UNEVEN],
)
def test_strict_makes_the_warnings_of_a_running_trainer_errors(flags):
    with pytest.raises(GaudiError, match="--gaudi_strict makes this an error"):
        tiny.trainer(**flags, gaudi_strict=True).train()


def test_a_failing_run_closes_its_trace_and_a_short_one_says_that_it_has_none():
    trainer = tiny.trainer(profiling_steps=9)
    trainer.model.register_forward_hook(lambda *_: 1 / (1 - trainer.state.global_step) and None)
    with pytest.raises(ZeroDivisionError):
        trainer.train()
    assert traced_steps("train")
    with pytest.warns(GaudiWarning, match="ended during the profiler's warm-up"):
        tiny.trainer(profiling_steps=1, profiling_warmup_steps=9).train()
