"""A small `gaudi-ext train` job, for the tests of that command."""

import re
from pathlib import Path

import pytest

from optimum_gaudi_ext import GaudiTrainer
from optimum_gaudi_ext.cli.main import main
from tests.support import tiny

TEXT = ("the quick brown fox jumps over the lazy dog. " * 60)[: 160 * 15]


def small_job():
    Path("data.txt").write_text(TEXT)
    model = tiny.save_language_model("tiny")
    flags = f"train --model {model} --max_length 16 --learning_rate 1e-2 --max_steps 10"
    return [*flags.split(), "--data", "data.txt"]


def losses(output):
    return [float(loss) for loss in re.findall(r"Held-out loss \w+: ([\d.]+)", output)]


def interrupt(job, after_step):
    def training_step(self, *positional, **keywords):
        if self.state.global_step == after_step:
            raise KeyboardInterrupt
        return usual(self, *positional, **keywords)

    usual = GaudiTrainer.training_step
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(GaudiTrainer, "training_step", training_step)
        assert main(job) == 130
