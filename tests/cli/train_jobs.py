"""A small `gaudi-ext train` job, for the tests of that command."""

import contextlib
import io
import re
from pathlib import Path

import pytest

from optimum_gaudi_ext import GaudiTrainer, simulator
from optimum_gaudi_ext.cli.main import main
from optimum_gaudi_ext.simulator import events
from tests.support import tiny

TEXT = ("the quick brown fox jumps over the lazy dog. " * 60)[: 160 * 15]


def small_job():
    Path("data.txt").write_text(TEXT)
    model = tiny.save_language_model("tiny")
    flags = f"train --model {model} --max_length 16 --learning_rate 1e-2 --max_steps 10"
    return [*flags.split(), "--data", "data.txt"]


def losses(output):
    return [float(loss) for loss in re.findall(r"Held-out loss \w+: ([\d.]+)", output)]


def interrupt(job, after_step, run=main):
    def training_step(self, *positional, **keywords):
        if self.state.global_step == after_step:
            raise KeyboardInterrupt
        return usual(self, *positional, **keywords)

    usual = GaudiTrainer.training_step
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(GaudiTrainer, "training_step", training_step)
        assert run(job) == 130


def rehearse_here(*words):
    """`gaudi-ext rehearse` within a test that is marked `simulated`, to save the imports.

    Returns the exit status and what was printed. A process can rehearse only once.
    """

    def listen_although_torch_has_loaded(recorder):
        listen(recorder)
        events.torch_has_loaded()

    listen, printed = events.listen, io.StringIO()
    with (
        pytest.MonkeyPatch.context() as patch,
        contextlib.redirect_stdout(printed),
        contextlib.redirect_stderr(printed),
    ):
        patch.setattr(simulator, "activate", lambda: None)
        patch.setattr(events, "listen", listen_although_torch_has_loaded)
        try:
            status = main(["rehearse", *map(str, words)])
        except SystemExit as stop:
            status = stop.code
    print(printed.getvalue())  # For a test that fails.
    return status, printed.getvalue()
