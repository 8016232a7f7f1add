"""Runs test code in other processes."""

import contextlib
import functools
import inspect
import itertools
import os
import pickle
import socket
import subprocess
import sys
import textwrap
from multiprocessing.connection import Connection
from pathlib import Path

import pytest
from filelock import FileLock

from optimum_gaudi_ext import simulator

ROOT = Path(__file__).parents[2]
NO_EXTRAS = {"TESTS_HIDE_EXTRAS": "1"}  # As in a base install, which starts sooner.
_OF_ENGINES = ("checkpoints", "integrations", "parallel", "runtime")  # Folders of tests.
_SESSION_ENVIRONMENT = dict(os.environ)


def environment(simulated, extra=None):
    variables = {
        name: value
        for name, value in _SESSION_ENVIRONMENT.items()
        if not name.startswith(("PT_HPU_", "ACCELERATE_"))
    }
    folders = [str(ROOT), os.getenv("PYTHONPATH"), str(ROOT / "tests" / "support" / "site")]
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    return {**(simulator.environment(variables) if simulated else variables), **(extra or {})}


def python(*arguments, simulated=False, env=None, status=0):
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=environment(simulated, env),
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert result.returncode == status, f"{result.stdout}\n{result.stderr}"
    return result


def script(source, name="script.py"):
    Path(name).write_text(textwrap.dedent(source))
    return name


def gaudi_ext(*arguments, **options):
    return python("-m", "optimum_gaudi_ext", *arguments, **options)


@functools.cache
def _own_ports():
    """From below the range in which any outgoing connection could take one first.

    Listening on the first of a thousand keeps other workers and runs out of them.
    """
    for first in range(10_000, 32_000, 1000):
        with contextlib.suppress(OSError):
            socket.create_server(("127.0.0.1", first)).detach()  # Open until we end.
            return itertools.cycle(range(first + 1, first + 1000))
    raise OSError("Too many test runs at once.")


def free_port():
    while True:
        port = next(_own_ports())
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


class ForkServer:
    """A process that has imported our classes but not loaded the SDK, forked once per rank.

    That saves each test the seconds that importing torch and Transformers takes. pytest's workers
    share it: the first to need it starts it, on a socket in `folder`.
    """

    def __init__(self, host, folder):
        address, self._process = str(folder / f"{host}.socket"), None
        self._lock, client = FileLock(folder / f"{host}.lock"), socket.socket(socket.AF_UNIX)
        with self._lock:
            if client.connect_ex(address):
                self._start(host, address)
                client.connect(address)
        self._connection, self._setting = Connection(client.detach()), None

    def _start(self, host, address):
        Path(address).unlink(missing_ok=True)
        with socket.create_server(address, family=socket.AF_UNIX) as listener:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "tests.support.fork_server", str(listener.fileno()), host],
                env=environment(simulated=host == "simulator"),
                cwd=ROOT,
                stdin=subprocess.PIPE,
                pass_fds=[listener.fileno()],
            )

    def run(self, function, fixtures, env=None, ranks=1):
        keywords = {name: fixtures[name] for name in inspect.signature(function).parameters}
        keywords, port = pickle.dumps(keywords), free_port()
        self._enter(inspect.getfile(function), env or {}, _names_deepspeed(function, keywords))
        each = [_rank_variables(rank, ranks, port) if ranks > 1 else {} for rank in range(ranks)]
        self._connection.send(((function.__name__, keywords, os.getcwd()), each))
        if failures := self._connection.recv():
            pytest.fail("\n".join(failures), pytrace=False)

    def _enter(self, *setting):
        """Tests that follow one another in a file, and agree in these, share its imports."""
        if setting != self._setting:
            if self._setting:
                self._connection.send(None)
            self._connection.send(setting)
            self._setting = setting

    def close(self):
        self._connection.close()
        if self._process:
            with self._lock:
                self._process.communicate()


def _names_deepspeed(function, keywords):
    file = Path(inspect.getfile(function))
    source = file.read_text() if file.parent.name in _OF_ENGINES else inspect.getsource(function)
    return b"deepspeed" in (source.encode() + keywords).lower()


def _rank_variables(rank, ranks, port):
    return {
        **dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(ranks)),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
    }
