import pytest

from optimum_gaudi_ext.cli.sweep import plot, runner


@pytest.fixture
def _with_plot():
    """Drawing takes longer than most of these sweeps, so a test asks for it."""


@pytest.fixture(autouse=True)
def _quick(request, monkeypatch):
    monkeypatch.setattr(runner, "SECONDS_FOR_SIGNAL", 0)
    if "_with_plot" not in request.fixturenames:
        monkeypatch.setattr(plot, "plot_as_png", lambda _: b"")
