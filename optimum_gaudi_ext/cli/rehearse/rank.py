"""One process of `gaudi-ext rehearse --cards N`. It leaves its record in a folder."""

import sys

from optimum_gaudi_ext.cli import messages, program
from optimum_gaudi_ext.cli.flags import Parser
from optimum_gaudi_ext.cli.rehearse import children
from optimum_gaudi_ext.cli.rehearse.job import run_job
from optimum_gaudi_ext.cli.rehearse.record import Record
from optimum_gaudi_ext.planning.messages import GaudiError
from optimum_gaudi_ext.planning.secrets import hide


def main(folder: str, most_steps: str, *words: str) -> None:
    record = Record()
    messages.shorten_our_warnings(words)
    try:
        run_job(program.parse(Parser(), list(words))[1], int(most_steps) or None, record, folder)
    except GaudiError as error:
        record.status = messages.show_error(error, words)
    if isinstance(record.status, str):  # The script's own message.
        record.status = hide(record.status, words)
    children.leave(record, folder)  # A rank is ended as soon as another fails.
    sys.exit(record.status)


if __name__ == "__main__":
    main(*sys.argv[1:])
