"""One process of `gaudi-ext rehearse --cards N`. It leaves its record in a folder."""

import pickle
import sys
from pathlib import Path

from optimum_gaudi_ext.cli.rehearse.job import run_job
from optimum_gaudi_ext.cli.rehearse.record import Record
from optimum_gaudi_ext.planning.messages import GaudiError
from optimum_gaudi_ext.planning.secrets import hide
from optimum_gaudi_ext.runtime.files import write_atomically


def main(folder: str, most_steps: str, job: str, *flags: str) -> None:
    record = Record()
    try:
        run_job(job, list(flags), int(most_steps) or None, record, folder)
    except GaudiError as error:
        print(f"gaudi-ext: error: {hide(str(error), flags)}", file=sys.stderr)
        record.status = 2
    if isinstance(record.status, str):  # The script's own message.
        record.status = hide(record.status, flags)
    # A rank is ended as soon as another fails.
    write_atomically(Path(folder, f"{record.rank}.record"), pickle.dumps(record))
    sys.exit(record.status)


if __name__ == "__main__":
    main(*sys.argv[1:])
