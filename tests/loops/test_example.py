"""examples/custom_loop.py."""

import os
import runpy
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.support import runs, tiny
from tests.support.processes import ROOT, gaudi_ext

pytestmark = pytest.mark.compat
EXAMPLE = ROOT / "examples" / "custom_loop.py"
# An epoch has 7 batches, so it ends within a group, and with step 4.
CONFIG = "{model: tiny, max_length: 32, max_steps: 9, eval_steps: 2, learning_rate: 1e-2}"


@pytest.fixture(autouse=True)
def _files():
    tiny.byte_tokenizer().save_pretrained("tiny")
    tiny.model(dropout=0.1, vocabulary=257).save_pretrained("tiny")
    paragraphs = (f"the number {n} is {'so ' * (n % 4)}fine" for n in range(31))
    Path("text.txt").write_text("\n\n".join(paragraphs))
    Path("config.yaml").write_text(CONFIG)


class Trial:
    def __init__(self, stop_at=None):
        self.losses, self.stop_at = {}, stop_at

    def report(self, loss, step):
        self.losses[step] = loss

    def should_prune(self):
        return max(self.losses) == self.stop_at


def train(flags, folder, trial):
    example = runpy.run_path(str(EXAMPLE))
    words = f"--config config.yaml --data text.txt --output_dir {folder} {flags}".split()
    return example["train"](*example["parse"](words), trial)


def check(flags):
    import optuna
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    whole, broken = Trial(), Trial()
    best = train(flags, "whole", whole)
    for broken.stop_at in (4, 6):  # Resumes within an epoch, and at its edge.
        with pytest.raises(optuna.TrialPruned):
            train(flags, "out", broken)
    broken.stop_at = None
    assert train(flags, "out", broken) == best
    runs.on_first_rank(lambda: None)
    for file in ("best/model.safetensors", "checkpoints/checkpoint_4/model.safetensors"):
        tiny.assert_same(load_file(f"out/{file}"), load_file(f"whole/{file}"))
    if os.getenv("RANK", "0") == "0":
        assert broken.losses == whole.losses
        assert best == min(whole.losses.values()) < whole.losses[2] - 0.3
        assert len(os.listdir("whole/runs")) == 1
        curve = EventAccumulator("whole/runs").Reload().Scalars("eval_loss")
        assert {point.step: point.value for point in curve} == pytest.approx(whole.losses)
        assert tiny.AutoModelForCausalLM.from_pretrained("out/best").dtype == torch.float32


@pytest.mark.without_sdk
def test_on_the_cpu():
    check("")


@pytest.mark.hpu
def test_in_lazy_mode():
    check("--use_habana --use_lazy_mode --bf16")


@pytest.mark.hpu(ranks=2)
def test_on_two_processes():
    check("--use_habana --batch_size 2")


@pytest.mark.long(reason="it downloads and trains the example's real model")
def test_with_its_real_model():
    result = gaudi_ext("rehearse", EXAMPLE, "--use_habana", "--use_lazy_mode", "--max_steps", "6")
    assert "Best validation loss: " in result.stdout
