"""Sets up a Python process that a program under `run` or `rehearse` has started."""

import os
import sys
from types import TracebackType

from optimum_gaudi_ext import patching
from optimum_gaudi_ext.cli import REHEARSAL_VARIABLE, messages
from optimum_gaudi_ext.patching import launchers
from optimum_gaudi_ext.planning.messages import GaudiError


def start() -> None:
    try:
        launchers.refuse_a_second_launch()
    except GaudiError as error:
        os._exit(messages.show_error(error, sys.argv))  # `site` would print it, and go on.
    patching.install()
    messages.shorten_our_warnings(sys.argv)
    standard = sys.excepthook

    def show(kind: type[BaseException], error: BaseException, at: TracebackType | None) -> None:
        if isinstance(error, GaudiError):
            sys.exit(messages.show_error(error, sys.argv))
        standard(kind, error, at)

    sys.excepthook = show
    if REHEARSAL_VARIABLE in os.environ:
        from optimum_gaudi_ext.cli.rehearse import children

        children.record_this_process()
