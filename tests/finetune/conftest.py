from tests.cli.conftest import _no_garbage_collection  # noqa: F401
