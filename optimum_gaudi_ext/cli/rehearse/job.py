"""Runs the job in this process, under the recorder."""

import os
import signal
import traceback

from optimum_gaudi_ext.cli import REHEARSAL_VARIABLE, run
from optimum_gaudi_ext.cli.program import Program
from optimum_gaudi_ext.cli.rehearse.record import Record
from optimum_gaudi_ext.cli.rehearse.recorder import EnoughSteps, Recorder
from optimum_gaudi_ext.planning.messages import GaudiError
from optimum_gaudi_ext.runtime import environment
from optimum_gaudi_ext.simulator import events


def run_job(job: Program, most_steps: int | None, record: Record, scratch: str) -> None:
    """Fill in `record`, however the job ends. Only a GaudiError or an interrupt gets out."""
    recorder = Recorder(record, most_steps, job.name if job.is_a_script else None)
    events.listen(recorder)
    record.rank = int(os.environ.get("RANK", 0))
    folder = os.getcwd()
    environment.write({REHEARSAL_VARIABLE: f"{most_steps or 0}:{scratch}"})
    try:
        run.start(job, rehearsal_dir=scratch)
        record.ending = "finished"
    except EnoughSteps:
        record.ending = "stopped"
    except SystemExit as stop:
        record.ending, record.status = "failed" if stop.code else "finished", stop.code
    except KeyboardInterrupt:
        if not job.is_train:  # In a user's script, the place is of interest.
            raise
        record.status = 128 + signal.SIGINT
    except GaudiError:
        record.ending = "failed" if record.steps or record.cuda_calls else "refused"
        raise
    except Exception as error:
        traceback.print_exception(type(error), error, recorder.places.from_job(error))
        record.ending, record.status = "failed", 1
    finally:
        recorder.finish()
        os.chdir(folder)  # The report's paths are relative to it.
