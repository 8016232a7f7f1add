import collections
import importlib.util
import os

import pytest

os.environ.setdefault("OMP_NUM_THREADS", "1")  # Tests run side by side.
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")

import tests.support.site.sitecustomize  # noqa: F401
from tests.support.processes import ForkServer

HOST_MARKERS = ("simulated", "hpu", "without_sdk")
SDK_INSTALLED = importlib.util.find_spec("habana_frameworks") is not None
_servers = {}


def pytest_generate_tests(metafunc):
    if metafunc.definition.get_closest_marker("hpu"):
        no_card = pytest.mark.skipif(not SDK_INSTALLED, reason="needs Intel's SDK and a card")
        card = pytest.param("card", marks=[pytest.mark.gaudi, no_card])
        metafunc.parametrize("host", ["simulator", card], indirect=True)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    seen = collections.Counter()
    for item in items:
        if (marker := item.get_closest_marker("sampled")) and not item.get_closest_marker("gaudi"):
            if seen[item.function] % marker.kwargs["every"]:
                item.add_marker("long")
            seen[item.function] += 1


@pytest.fixture(autouse=True)
def host(request):
    """Where a marked test runs."""
    simulated = request.node.get_closest_marker("simulated")
    return getattr(request, "param", "simulator" if simulated else "cpu")


@pytest.fixture(autouse=True)
def _leaves_no_state(tmp_path, monkeypatch):
    """Each test starts in an empty folder, and with the environment that the session had."""
    before = dict(os.environ)
    monkeypatch.chdir(tmp_path)
    yield
    os.environ.clear()
    os.environ.update(before)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Loading the SDK can't be undone, so a marked test's body runs in processes of its own."""
    marker = next(filter(None, map(pyfuncitem.get_closest_marker, HOST_MARKERS)), None)
    if marker is None:
        return None
    server = _server(pyfuncitem.funcargs["host"])
    server.run(pyfuncitem.function, pyfuncitem.funcargs, **marker.kwargs)
    return True


@pytest.fixture
def fork_server(host):
    """For a fixture that runs a job of its own first."""
    return _server(host)


def _server(where):
    if where not in _servers:
        _servers[where] = ForkServer(simulated=where == "simulator")
    return _servers[where]


def pytest_sessionfinish():
    for server in _servers.values():
        server.close()
