from collections.abc import Iterator
from contextlib import contextmanager

checkpointed = False


@contextmanager
def activation_checkpointing() -> Iterator[None]:
    """Tells layers that they run twice. They know the first pass by its lack of gradients."""
    global checkpointed
    checkpointed = True
    try:
        yield
    finally:
        checkpointed = False
