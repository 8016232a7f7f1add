"""Runs the job in this process, under the recorder."""

import os
import signal
import sys
import traceback

from optimum_gaudi_ext.cli import run
from optimum_gaudi_ext.cli.rehearse.findings import find
from optimum_gaudi_ext.cli.rehearse.record import Record
from optimum_gaudi_ext.cli.rehearse.recorder import EnoughSteps, Recorder
from optimum_gaudi_ext.cli.rehearse.sources import counts_on_autoload
from optimum_gaudi_ext.planning.messages import GaudiError
from optimum_gaudi_ext.runtime import environment
from optimum_gaudi_ext.simulator import events


def run_job(
    job: str, flags: list[str], most_steps: int | None, record: Record, scratch: str
) -> None:
    """Fill in `record`, however the job ends. Only a GaudiError or an interrupt gets out."""
    recorder = Recorder(record, most_steps, job)
    events.listen(recorder)
    record.rank = int(os.environ.get("RANK", 0))
    folder = os.getcwd()
    try:
        _start(job, flags, scratch)
        record.ending = "finished"
    except EnoughSteps:
        record.ending = "stopped"
    except SystemExit as stop:
        record.ending, record.status = "failed" if stop.code else "finished", stop.code
    except KeyboardInterrupt:
        if job != "train":  # In a user's script, the place is of interest.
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
        causes = [one.cause for one in record.compiler.recompilations]
        if "shape" in causes or any(finding.kind == "new_graphs" for finding in find(record)):
            recorder.try_buckets()
        os.chdir(folder)  # The report's paths are relative to it.


def _start(job: str, flags: list[str], scratch: str) -> None:
    if job == "train":
        from optimum_gaudi_ext.cli import train

        train.main(flags, rehearsal_dir=scratch)
        return
    if "PT_HPU_AUTOLOAD" not in os.environ and counts_on_autoload(job, flags):
        print(
            f"{job} builds no Gaudi arguments, so `import torch` loads the SDK. On a card, start "
            "it with PT_HPU_AUTOLOAD=1 too.",
            file=sys.stderr,
        )
        environment.write({"PT_HPU_AUTOLOAD": "1"})
    run.run_script(job, flags)
