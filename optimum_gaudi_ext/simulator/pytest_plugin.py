"""The `simulated_gaudi` fixture. Name this module in `pytest_plugins`, or after `pytest -p`.

Loading an SDK can't be undone, so a test that uses the fixture runs in a pytest process of its
own, whose reports are passed on. The other tests never see the simulator.
"""

import importlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from optimum_gaudi_ext.simulator import events
from optimum_gaudi_ext.simulator.build import SimulatorError, native_library
from optimum_gaudi_ext.simulator.counts import Counts, read_counts
from optimum_gaudi_ext.simulator.switch import environment

if TYPE_CHECKING:
    import torch

# Set in a test's own process: the folder that holds its request and gets its reports.
_FOLDER_VARIABLE = "GAUDI_SIMULATOR_TEST"
# Options that act on the whole session, which stays the first process's business.
_SESSION_OPTIONS: dict[str, Any] = {
    **dict.fromkeys(("lf", "failedfirst", "stepwise", "stepwise_skip", "usepdb", "trace"), False),
    **dict.fromkeys(("cacheclear", "distload"), False),
    **dict.fromkeys(("xmlpath", "numprocesses", "log_file")),
    "dist": "no",
    "tx": [],
}


class SimulatedGaudi:
    """The SDK is not loaded yet: Gaudi training arguments load it, or else `load()`."""

    def load(self, lazy: bool = False) -> "torch.device":
        """Load the SDK in lazy or eager mode, and return its device."""
        import torch

        if events.mode() is None:
            os.environ["PT_HPU_LAZY_MODE"] = str(int(lazy))
            importlib.import_module("habana_frameworks.torch")
        if (events.mode() == "lazy") != lazy:
            raise SimulatorError(f"This test has already loaded the SDK in {events.mode()} mode.")
        return torch.device("hpu", 0)

    def counts(self) -> Counts:
        """What the device has done in this test so far."""
        return read_counts()


@pytest.fixture
def simulated_gaudi() -> SimulatedGaudi:
    """A simulated Gaudi. The test runs in a process of its own."""
    if _FOLDER_VARIABLE not in os.environ:
        raise SimulatorError("Name simulated_gaudi among the arguments of the test or a fixture.")
    return SimulatedGaudi()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item: pytest.Item, nextitem: pytest.Item | None) -> bool | None:
    if _FOLDER_VARIABLE in os.environ or "simulated_gaudi" not in getattr(item, "fixturenames", ()):
        return None
    item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
    reports = _run_apart(item)
    # The fixtures that earlier tests set up here, and that the next one does not share.
    call = pytest.CallInfo.from_call(
        lambda: item.session._setupstate.teardown_exact(nextitem), "teardown"
    )
    if call.excinfo:
        reports.append(pytest.TestReport.from_item_and_call(item, call))
    for report in reports:
        item.ihook.pytest_runtest_logreport(report=report)
    item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
    return True


def _run_apart(item: pytest.Item) -> list[pytest.TestReport]:
    try:
        native_library()
    except SimulatorError as error:
        return [_failure(item, str(error))]
    config = item.config
    with tempfile.TemporaryDirectory(prefix="gaudi-test-") as name:
        folder = Path(name)
        (folder / "request").write_text(json.dumps([item.nodeid, str(item.path)]))
        (folder / "reports").touch()
        # As `gaudi-ext run` starts a program, so that the test's own arguments decide the mode.
        command = [sys.executable, "-m", "optimum_gaudi_ext", "run", "--unpatched"]
        variables = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_XDIST_")}
        result = subprocess.run(
            [*command, "-m", "pytest", *map(str, config.invocation_params.args), "-p", __name__],
            cwd=config.invocation_params.dir,
            env={**environment(variables), _FOLDER_VARIABLE: name},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            check=False,
        )
        lines = (folder / "reports").read_text().splitlines()
    reports = [
        config.hook.pytest_report_from_serializable(config=config, data=json.loads(line))
        for line in lines
    ]
    for report in reports:
        report.location = item.location
        if report.skipped and isinstance(report.longrepr, list):  # JSON has no tuples.
            report.longrepr = tuple(report.longrepr)
    if not reports or reports[-1].when != "teardown":
        output = result.stdout.decode(errors="replace")[-9000:]
        message = f"The test's process ended early, with status {result.returncode}:\n{output}"
        reports.append(_failure(item, message))
    return reports


def _failure(item: pytest.Item, message: str) -> pytest.TestReport:
    return pytest.TestReport(item.nodeid, item.location, {}, "failed", message, "call")


@pytest.hookimpl(hookwrapper=True)
def pytest_cmdline_main(config: pytest.Config) -> Any:
    if folder := os.environ.get(_FOLDER_VARIABLE):
        config.pluginmanager.register(_OneTest(config, Path(folder)))
    yield


class _OneTest:
    """The plugin of a test's own process, which has the first one's command line."""

    def __init__(self, config: pytest.Config, folder: Path) -> None:
        self._config, self._reports = config, folder / "reports"
        self._nodeid, file = json.loads((folder / "request").read_text())
        config.args = [file]
        vars(config.option).update(_SESSION_OPTIONS, basetemp=folder / "tmp", pyargs=False)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        items[:] = [item for item in items if item.nodeid == self._nodeid]

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        data = self._config.hook.pytest_report_to_serializable(config=self._config, report=report)
        with self._reports.open("a") as file:
            print(json.dumps(data, default=str), file=file)
