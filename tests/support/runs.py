"""Runs that are broken off and resumed, to be compared with an unbroken one."""

import itertools
import os
import random
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import torch
import transformers

from tests.support import tiny

EVERY_STEP = {"save_strategy": "steps", "save_steps": 1}
_FILE_EVENTS = ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.link", "os.symlink")


def model(dropout=0.1):
    """One layer, since a save takes its time by the tensor."""
    return tiny.model(dropout=dropout, n_layer=1)


class Noisy(torch.utils.data.Dataset):
    """Draws from each global generator, and from one of its own."""

    def __init__(self, count=14):
        self.records, self.own = tiny.records(count), np.random.default_rng(5)

    def __len__(self):
        return len(self.records)

    def __getitem__(self, index):
        draws = [random.randrange(60), np.random.randint(60), self.own.integers(60)]
        ids = self.records[index]["input_ids"].clone()
        ids[:4] = torch.tensor([*draws, torch.randint(60, ())])
        return {**self.records[index], "input_ids": ids}


class Stream(torch.utils.data.IterableDataset):
    """Another order in each epoch, or one that it draws as it goes."""

    def __init__(self, draws=False, count=14):
        self.draws, self.count, self.epoch = draws, count, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        left = tiny.records(self.count)
        while left:
            yield left.pop(int(torch.randint(99, ()) if self.draws else self.epoch) % len(left))


class At(transformers.TrainerCallback):
    def __init__(self, step, act, event="on_step_begin"):
        def call(args, state, control, **keywords):
            if state.global_step + (event != "on_step_end") == step:
                act(control=control, **keywords)

        setattr(self, event, call)


class SavingOnlyAt(transformers.TrainerCallback):
    def __init__(self, steps):
        self.steps = steps

    def on_step_end(self, args, state, control, **_):
        control.should_save &= state.global_step in self.steps


def logged(trainer):
    names = ("step", "epoch", "loss", "eval_loss", "train_loss", "learning_rate", "grad_norm")
    return [{key: log[key] for key in names if key in log} for log in trainer.state.log_history]


def ending(trainer, **options):
    output = trainer.train(**options)
    return {"loss": output.training_loss, "logs": logged(trainer)}, tiny.whole_weights(trainer)


def assert_same_ending(found, expected):
    assert found[0] == expected[0]
    tiny.assert_same(found[1], expected[1])


def on_first_rank(act, *arguments):
    several = torch.distributed.is_initialized()
    if several:
        torch.distributed.barrier()
    if not several or torch.distributed.get_rank() == 0:
        act(*arguments)
    if several:
        torch.distributed.barrier()


def steps_in(folder="out"):
    return sorted(int(path.name.split("-")[1]) for path in Path(folder).glob("checkpoint-*"))


def forget_after(step, folder="out"):
    for later in steps_in(folder):
        if later > step:
            shutil.rmtree(f"{folder}/checkpoint-{later}")


def assert_exact_from_each_checkpoint(make, steps=None):
    """Each resumed run rewrites the later checkpoints, so most resume from a resumed run's."""
    expected = ending(make())
    for step in steps or steps_in():
        on_first_rank(forget_after, step)
        trainer = make()
        random.seed(step), np.random.seed(step), torch.rand(step)
        found = ending(trainer, resume_from_checkpoint=True)
        assert found[0] == expected[0], f"from step {step}"
        tiny.assert_same(found[1], expected[1])


def is_file_operation(event, arguments, within):
    """Of an audit event."""
    if event not in _FILE_EVENTS or isinstance(arguments[0], int):
        return False
    by_descriptor = event in ("os.remove", "os.rmdir") and arguments[1] not in (None, -1)
    return by_descriptor or any(within in str(argument) for argument in arguments)


def kill_at_file_operation(number, within):
    """From now on, count what Python does to files under `within`, and die before one of them."""
    seen = itertools.count(1)

    def hook(event, arguments):
        if is_file_operation(event, arguments, within) and next(seen) == number:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)


def in_child(act):
    """Returns the exit code, which is negative for a signal."""
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    try:
        act()
    except SystemExit as stop:
        os._exit(stop.code)
    except BaseException:
        sys.excepthook(*sys.exc_info())
        os._exit(1)
    os._exit(0)


def flip_a_bit(file):
    content = bytearray(Path(file).read_bytes())
    content[len(content) // 2] ^= 1
    Path(file).write_bytes(content)
