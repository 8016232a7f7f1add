"""The other end of `processes.ForkServer`.

Each level does once what all below it would: the server imports torch, a copy of it serves one of
pytest's workers, a copy of that loads a file of tests, and a copy of that is a rank of one test.
"""

import ast
import atexit
import contextlib
import faulthandler
import functools
import gc
import importlib
import os
import pickle
import select
import signal
import socket
import sys
import tempfile
import traceback
import types
import warnings
from multiprocessing.connection import Connection
from pathlib import Path

import pytest  # noqa: F401  Each test would.
from _pytest.assertion.rewrite import rewrite_asserts

from optimum_gaudi_ext import GaudiTrainer, GaudiWarning  # noqa: F401  # isort: skip
import torch
import transformers

from optimum_gaudi_ext.runtime.imports import sdk_held_back
from optimum_gaudi_ext.simulator.build import native_library
from tests.support import shortcuts, tiny
from tests.support.stack import with_room

SECONDS_PER_TEST = 300  # Unless a marker sets TEST_SECONDS.


@functools.cache
def compiled(file):
    """With pytest's asserts."""
    tree = ast.parse(source := Path(file).read_bytes())
    rewrite_asserts(tree, source, file)
    return compile(tree, file, "exec")


@functools.cache
def load(file):
    module = sys.modules["forked_test"] = types.ModuleType("forked_test")
    module.__file__ = file
    exec(compiled(file), vars(module))
    return module


def run_test(file, name, keywords, folder):
    module = load(file)
    os.chdir(folder)
    warnings.simplefilter("error", GaudiWarning)
    getattr(module, name)(**pickle.loads(keywords))


def start_rank(job, environment, log):
    if pid := os.fork():
        return pid
    status = 1
    try:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
        seconds = int(environment.get("TEST_SECONDS", SECONDS_PER_TEST))
        faulthandler.dump_traceback_later(seconds, exit=True)
        os.environ.update(environment)
        run_test(*job)
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        atexit._run_exitfuncs()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)


def run_ranks(job, environments):
    """Return the output of the first rank to fail, in a list. The others are then ended."""
    with contextlib.ExitStack() as stack:
        logs = [stack.enter_context(tempfile.TemporaryFile()) for _ in environments]
        running = {start_rank(job, env, logs[rank]): rank for rank, env in enumerate(environments)}
        failures = []
        while running:
            pid, status = os.wait()
            rank = running.pop(pid, None)
            if rank is not None and status and not failures:
                logs[rank].seek(0)
                output = logs[rank].read().decode(errors="replace")
                failures.append(f"Rank {rank} ended with wait status {status}:\n{output[-9000:]}")
                for other in running:
                    os.kill(other, signal.SIGKILL)
        return failures


def warm_up(simulated):
    """Do once what each rank would do first. None of it loads the SDK or starts autograd."""
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    get_checkpoint_conversion_mapping("llama")  # A first save builds this table.
    for name in ("torch.distributed.algorithms.ddp_comm_hooks", "torch.utils.serialization"):
        importlib.import_module(name)
    if not simulated:
        return
    for name in ("networkx", "torch._inductor.compile_fx"):
        importlib.import_module(name)
    # These only fill dynamo's debug logs, and take a tenth of a compilation even if those are off.
    torch._dynamo.symbolic_convert.get_funcname = lambda *_: None
    torch._dynamo.guards.profile_guard_manager = lambda *_: 0.0
    torch._dynamo.side_effects.get_stack_above_dynamo = traceback.StackSummary
    tokens = torch.ones(2, 4, dtype=torch.long)
    with sdk_held_back():  # Dynamo reads its rules, and the source of each file that it meets.
        model = tiny.model("llama", num_hidden_layers=1)
        torch.compile(model, backend="eager")(input_ids=tokens, use_cache=False)
        torch.compile(lambda x: x + 1, backend="aot_eager")(tokens)
        torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    torch.ops.load_library(native_library())
    torch.ops.gaudi_simulator.register_operators()


def serve_file(connection, file, environment, has_deepspeed):
    os.environ.update(environment)
    with contextlib.suppress(BaseException):  # Each test will meet the error again, and report it.
        if not has_deepspeed:
            sys.modules["deepspeed"] = None  # As in a base install. Accelerate would import it.
        elif environment.get("DS_ACCELERATOR") == "cpu":  # On a Gaudi, it would load the SDK.
            importlib.import_module("deepspeed")
        load(file)
    shortcuts.skip_finalizers_so_far()
    sys.stdout.flush()
    gc.freeze()  # Or each rank's collector would touch, and so copy, every page.
    with contextlib.suppress(EOFError):
        for job, environments in iter(connection.recv, None):
            connection.send(run_ranks((file, *job), environments))


def serve_worker(connection):
    with contextlib.suppress(EOFError):
        while True:
            file, *setting = connection.recv()
            compiled(file)
            if os.waitpid(in_copy(serve_file, connection, file, *setting), 0)[1]:
                return


def in_copy(act, *arguments):
    if pid := os.fork():
        return pid
    try:
        act(*arguments)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def serve(listener, host):
    shortcuts.remember_metadata()
    shortcuts.stop_freezing_imports()
    if not transformers.__version__.startswith("4."):  # There, we have only the arguments.
        warm_up(host == "simulator")
    gc.freeze()

    def serve_alone(connection):
        listener.close()
        serve_worker(connection)

    copies = []
    while listener in select.select([listener, sys.stdin], [], [])[0]:
        with Connection(listener.accept()[0].detach()) as connection:
            copies.append(in_copy(serve_alone, connection))
    os.waitpid(copies[0], 0)  # That of the worker that started us, and is now leaving.
    os._exit(0)


if __name__ == "__main__":
    with_room(serve, socket.socket(fileno=int(sys.argv[1])), sys.argv[2])
