"""Our warnings and errors, as a command prints them."""

import sys
import warnings
from collections.abc import Sequence

from optimum_gaudi_ext.planning.messages import GaudiError, GaudiWarning
from optimum_gaudi_ext.planning.secrets import hide


def show_error(error: GaudiError, argv: Sequence[str]) -> int:
    """Returns the exit status."""
    print(f"gaudi-ext: error: {hide(str(error), argv)}", file=sys.stderr)
    return 2


def shorten_our_warnings(argv: Sequence[str]) -> None:
    standard = warnings.formatwarning

    def shortened(
        message: Warning | str,
        category: type[Warning],
        filename: str,
        lineno: int,
        line: str | None = None,
    ) -> str:
        if issubclass(category, GaudiWarning):
            return f"gaudi-ext: warning: {hide(str(message), argv)}\n"
        return standard(message, category, filename, lineno, line)

    warnings.formatwarning = shortened  # The documented hook for this.
