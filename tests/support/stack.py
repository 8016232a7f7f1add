"""Room for Python's frames.

Python keeps them in blocks of 16 KiB, and gives a block back to the system when its first frame
returns. Code that keeps crossing such an edge, as dynamo does, spends a tenth of its time on that.
"""


def with_room(function, /, *positional, **keywords):
    """This frame gets a block of 1 MiB, and leaves half of it to those that it calls."""
    return function(*positional, **keywords)


with_room.__code__ = with_room.__code__.replace(co_stacksize=2**16)
