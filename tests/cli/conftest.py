import pytest


@pytest.fixture(autouse=True)
def _no_garbage_collection(monkeypatch):
    """Each run collects, to free a model. With tiny ones, that would take a third of the time."""
    monkeypatch.setattr("gc.collect", lambda *_: 0)
