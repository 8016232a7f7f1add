"""`.gaudi-run.json`: the description of the run that started last in a folder."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from optimum_gaudi_ext.finetune.job import RUN_FILE, Job, without_defaults
from optimum_gaudi_ext.planning.secrets import without_secrets
from optimum_gaudi_ext.runtime import sealed
from optimum_gaudi_ext.runtime.files import write_atomically

REHEARSAL = " in a rehearsal"
# These change no weight. The data counts by its tokens, not by its name.
_FREE_FLAGS = re.compile(
    r"(logging|log|save|eval|hub|push_to_hub|profiling|ddp|per_device_eval|trackio)_.*|.*_column"
    r"|dataloader_(?!drop_last).*|data|output_dir|overwrite_output_dir|push_to_hub"
    r"|resume_from_checkpoint|report_to|run_name|project|disable_tqdm|gaudi_strict|local_rank"
    r"|throughput_warmup_steps|adjust_throughput|include_num_input_tokens_seen|encoding"
    r"|merge|sample_length"
)

Run = dict[str, Any]


def fingerprint(job: Job) -> Run:
    """As far as the flags tell it. The devices and the data's digest follow."""
    given = job.flags
    flags = {name: value for name, value in given.items() if not _FREE_FLAGS.fullmatch(name)}
    checkpoint = given.get("resume_from_checkpoint")
    origin = str(Path(checkpoint).resolve()) if checkpoint else None
    return {"flags": _storable(flags), "names": _storable(given.get("data")), "from": origin}


def _storable(value: Any) -> Any:
    return without_secrets(json.loads(json.dumps(value, default=str)))


def changes(before: Run, now: Run) -> str:
    old, new = before["flags"], now["flags"]
    found = [
        f"--{name} {old.get(name, 'unset')} (now {new.get(name, 'unset')})"
        for name in sorted({*old, *new})
        if old.get(name) != new.get(name)
    ]
    if is_rehearsal(before) != is_rehearsal(now):  # Other devices are the cluster's doing.
        found.append(f"{before['devices']} (now {now['devices']})")
    if not found and has_other_data(before, now):
        found.append("other data, or another tokenizer")
    return ", ".join(found)


def has_other_data(before: Run, now: Run) -> bool:
    """A run has no digest until it has read its data."""
    return len({run.get("data") for run in (before, now)} - {None}) > 1


def is_rehearsal(run: Run) -> bool:
    return REHEARSAL in run.get("devices", "")


def read(folder: Path) -> Run:
    """Empty if it is missing or damaged. Release 0.1.0's is brought to today's form."""
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        run = sealed.loads((folder / RUN_FILE).read_bytes(), may_be_plain=True)
        return {
            **run,
            "flags": _storable(without_defaults(run["flags"])),
            "names": _storable(run.get("names")),
            "devices": run["devices"] + REHEARSAL * bool(run.get("purpose")),
            "abandoned": [entry.partition(" ")[0] for entry in run.get("abandoned", ())],
            "finished": run["finished"],
        }
    return {}


def write(folder: Path, run: Run) -> None:
    write_atomically(folder / RUN_FILE, sealed.dumps(run))
