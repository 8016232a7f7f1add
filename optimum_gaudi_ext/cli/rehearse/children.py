"""Records a process that the rehearsed program has started, as `trl` and torchrun do."""

import atexit
import os
import pickle
import sys
from pathlib import Path
from types import TracebackType

from optimum_gaudi_ext.cli import REHEARSAL_VARIABLE
from optimum_gaudi_ext.cli.rehearse.record import Record
from optimum_gaudi_ext.cli.rehearse.recorder import EnoughSteps, Recorder
from optimum_gaudi_ext.runtime.files import write_atomically
from optimum_gaudi_ext.simulator import events


def record_this_process() -> None:
    most_steps, folder = os.environ[REHEARSAL_VARIABLE].split(":", 1)
    record = Record(rank=int(os.environ.get("RANK", 0)), ending="finished")
    recorder, earlier, owner = (
        Recorder(record, int(most_steps) or None, None),
        sys.excepthook,
        os.getpid(),
    )

    def note_ending(
        kind: type[BaseException], error: BaseException, at: TracebackType | None
    ) -> None:
        if isinstance(error, EnoughSteps):
            record.ending = "stopped"
            sys.exit(0)
        record.ending = "failed"
        earlier(kind, error, at)

    def finish() -> None:
        if os.getpid() == owner and (record.steps or record.cuda_calls):
            recorder.finish()
            leave(record, folder)

    events.listen(recorder)
    sys.excepthook = note_ending
    atexit.register(finish)


def leave(record: Record, folder: str) -> None:
    write_atomically(Path(folder, f"{os.getpid()}.record"), pickle.dumps(record))


def gather(folder: str, *own: Record) -> list[Record]:
    """Without those of processes that only started others."""
    records = [*own, *(pickle.loads(file.read_bytes()) for file in Path(folder).glob("*.record"))]
    trained = {record.rank for record in records if record.steps}
    return [record for record in records if record.steps or record.rank not in trained]
