"""The other end of `processes.ForkServer`."""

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
from pathlib import Path

import pytest  # noqa: F401  Each test would.
from _pytest.assertion.rewrite import rewrite_asserts

from optimum_gaudi_ext import GaudiTrainer, GaudiWarning  # noqa: F401  # isort: skip
import torch
import transformers

from optimum_gaudi_ext.runtime.imports import sdk_held_back
from tests.support import tiny

SECONDS_PER_TEST = 300  # Unless a marker sets TEST_SECONDS.
OF_ENGINES = ("checkpoints", "integrations", "parallel", "runtime")  # Folders of tests.


@functools.cache
def read(file):
    """Its code with pytest's asserts, and the text that says what each of its functions needs."""
    source = Path(file).read_text()
    tree, lines = ast.parse(source), source.splitlines()
    texts = {}
    for node in tree.body:
        if isinstance(node, ast.FunctionDef):
            first = min(part.lineno for part in (node, *node.decorator_list))
            own = "\n".join(lines[first - 1 : node.end_lineno])
            texts[node.name] = source if Path(file).parent.name in OF_ENGINES else own
    rewrite_asserts(tree, source.encode(), file)
    return compile(tree, file, "exec"), texts


def run_test(file, name, keywords, folder):
    code, texts = read(file)
    if b"deepspeed" not in (texts[name].encode() + keywords).lower():
        sys.modules["deepspeed"] = None  # As in a base install. Accelerate would import it.
    module = sys.modules["forked_test"] = types.ModuleType("forked_test")
    module.__file__ = file
    os.chdir(folder)
    exec(code, vars(module))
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


def warm_up(compiling):
    """Do once what each rank would do first. None of it loads the SDK or starts autograd."""
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    get_checkpoint_conversion_mapping("llama")  # A first save builds this table.
    if compiling:  # Dynamo reads its rules, and the source of each file that it meets.
        for name in ("networkx", "torch._inductor.compile_fx"):
            importlib.import_module(name)
        tokens = torch.ones(2, 4, dtype=torch.long)
        with sdk_held_back():
            torch.compile(tiny.model("llama"), backend="eager")(input_ids=tokens, use_cache=False)
            torch.compile(lambda x: x + 1, backend="aot_eager")(tokens)
            torch.compiler.reset()
        torch._dynamo.utils.counters.clear()


def serve(connection):
    with connection.makefile("rwb") as stream:
        while stream.peek(1):
            job, environments = pickle.load(stream)
            read(job[0])
            gc.freeze()  # Or each rank's collector would touch, and so copy, every page.
            pickle.dump(run_ranks(job, environments), stream)
            stream.flush()


if __name__ == "__main__":
    listener = socket.socket(fileno=int(sys.argv[1]))
    if not transformers.__version__.startswith("4."):  # There, we have only the arguments.
        warm_up(compiling=sys.argv[2] == "simulator")
    # Each of pytest's workers gets a copy, which serves it until it hangs up.
    copies = []
    while listener in select.select([listener, sys.stdin], [], [])[0]:
        with listener.accept()[0] as connection:
            copies.append(os.fork())
            if not copies[-1]:
                listener.close()
                serve(connection)
                os._exit(0)
    os.waitpid(copies[0], 0)  # That of the worker that started us, and is now leaving.
    os._exit(0)
