"""The other end of `processes.ForkServer`."""

import ast
import atexit
import contextlib
import faulthandler
import gc
import importlib
import os
import pickle
import signal
import sys
import tempfile
import traceback
import types
import warnings
from pathlib import Path

from _pytest.assertion.rewrite import rewrite_asserts

from optimum_gaudi_ext import GaudiTrainer, GaudiWarning  # noqa: F401  # isort: skip
import tests.support.tiny  # noqa: F401

SECONDS_PER_TEST = 300
OF_ENGINES = ("checkpoints", "integrations", "parallel", "runtime")  # Folders of tests.


def run_test(file, name, keywords, folder):
    source = Path(file).read_bytes()
    tree = ast.parse(source)
    own = "".join(ast.unparse(node) for node in tree.body if getattr(node, "name", None) == name)
    said = source if Path(file).parent.name in OF_ENGINES else own.encode() + keywords
    if b"deepspeed" not in said.lower():  # As in a base install. Accelerate would import it.
        sys.modules["deepspeed"] = None
    rewrite_asserts(tree, source, file)
    module = sys.modules["forked_test"] = types.ModuleType("forked_test")
    module.__file__ = file
    exec(compile(tree, file, "exec"), vars(module))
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
        faulthandler.dump_traceback_later(SECONDS_PER_TEST, exit=True)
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


if __name__ == "__main__":
    with contextlib.suppress(ImportError):  # Each rank's first save would build this table.
        from transformers.conversion_mapping import get_checkpoint_conversion_mapping

        get_checkpoint_conversion_mapping("llama")
    # Each test would import the first, and each first compilation the others.
    for name in ("pytest", "networkx", "torch._inductor.compile_fx"):
        importlib.import_module(name)
    gc.freeze()  # Or each child's collector would touch, and so copy, every page.
    while sys.stdin.buffer.peek(1):
        pickle.dump(run_ranks(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
        sys.stdout.buffer.flush()
