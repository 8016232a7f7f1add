import contextlib
import functools
import gc
import importlib.util
import os
import tempfile
from pathlib import Path

import pytest

os.environ.setdefault("OMP_NUM_THREADS", "1")  # Tests run side by side.
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL's trainers report each use.
# For each process that we start: a heap that grows in huge pages, and keeps what is freed.
os.environ.setdefault(
    "GLIBC_TUNABLES",
    f"glibc.malloc.hugetlb=1:glibc.malloc.top_pad={64 << 20}:"
    f"glibc.malloc.mmap_threshold={32 << 20}:glibc.malloc.trim_threshold={256 << 20}",
)

import tests.support.site.sitecustomize  # noqa: F401
from tests.support import shortcuts
from tests.support.processes import ForkServer
from tests.support.stack import with_room

HOST_MARKERS = ("simulated", "hpu", "without_sdk")
SDK_INSTALLED = importlib.util.find_spec("habana_frameworks") is not None
shortcuts.remember_metadata()


def pytest_configure():
    """Temporary files go to memory where there is room: syncing takes a fifth of a save."""
    with contextlib.suppress(OSError):
        memory = os.statvfs("/dev/shm")
        if memory.f_bavail * memory.f_frsize > 16 << 30 and not memory.f_flag & os.ST_NOEXEC:
            os.environ.setdefault("PYTEST_DEBUG_TEMPROOT", "/dev/shm")


def pytest_collection_finish():
    shortcuts.stop_freezing_imports()
    gc.freeze()  # Accelerate collects at each training, which would walk all that is imported.


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    gc.collect()
    gc.freeze()  # The same, for what earlier tests have imported or cached.


def pytest_generate_tests(metafunc):
    if metafunc.definition.get_closest_marker("hpu"):
        no_card = pytest.mark.skipif(not SDK_INSTALLED, reason="needs Intel's SDK and a card")
        card = pytest.param("card", marks=[pytest.mark.gaudi, no_card])
        metafunc.parametrize("host", ["simulator", card], indirect=True)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if not all(marker.kwargs.get("reason") for marker in item.iter_markers("long")):
            raise pytest.UsageError(f"Say what makes {item.nodeid} slow, as long(reason=...).")


@pytest.fixture(autouse=True)
def host(request):
    """Where a marked test runs."""
    simulated = request.node.get_closest_marker("simulated")
    return getattr(request, "param", "simulator" if simulated else "cpu")


@pytest.fixture
def tmp_path(tmp_path):
    """pytest gives a removed folder's name again, and libraries keep caches by path."""
    return Path(tempfile.mkdtemp(dir=tmp_path))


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
    function, fixtures = pyfuncitem.obj, pyfuncitem.funcargs
    if marker is None:
        with_room(function, **{name: fixtures[name] for name in pyfuncitem._fixtureinfo.argnames})
    else:
        fixtures["_servers"](fixtures["host"]).run(pyfuncitem.function, fixtures, **marker.kwargs)
    return True


@pytest.fixture
def fork_server(host, _servers):
    """For a fixture that runs a job of its own first."""
    return _servers(host)


@pytest.fixture(scope="session", autouse=True)
def _servers(request, tmp_path_factory):
    """Gives a host's fork server."""
    own = tmp_path_factory.getbasetemp()
    folder = own.parent if hasattr(request.config, "workerinput") else own
    with contextlib.ExitStack() as stack:
        yield functools.cache(
            lambda host: stack.enter_context(contextlib.closing(ForkServer(host, folder)))
        )
