"""Turns another library's refusal of a flag into one of our messages."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager

from optimum_gaudi_ext.planning.messages import GaudiError


@contextmanager
def as_flag_errors(about: str = "") -> Iterator[None]:
    """Transformers and torch refuse flags, and the files that they name, with these."""
    try:
        yield
    except GaudiError:
        raise
    except json.JSONDecodeError as error:
        raise GaudiError(f"{_opening(error.doc)!r} is not valid JSON: {error}") from error
    except (ValueError, OSError, ImportError, TypeError, RuntimeError) as error:
        raise GaudiError(f"{about}{error}") from error


def _opening(settings: str) -> str:
    """Enough to know them by. A value may be a secret."""
    return re.split("[:=]", settings)[0][:60]
