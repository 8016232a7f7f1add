"""An empty output folder starts a run, one with the same fingerprint resumes, any other refuses."""

import glob
import hashlib
import itertools
import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from optimum_gaudi_ext.cli.utils import write_atomically
from optimum_gaudi_ext.planning.messages import GaudiError, report
from optimum_gaudi_ext.planning.secrets import without_secrets

RUN_FILE = ".gaudi-run.json"
_REHEARSAL = " in a rehearsal"
_CHECKPOINT = re.compile(r"checkpoint-\d+")
_LEFTOVER = re.compile(r"\..*|runs|hpu_profile|events\.out\.tfevents\..*")
# These change no weight. The data counts by its tokens, not by its name.
_FREE_FLAGS = re.compile(
    r"(logging|log|save|eval|hub|push_to_hub|profiling|ddp|per_device_eval|trackio)_.*|.*_column"
    r"|dataloader_(?!drop_last).*|data|preview|output_dir|overwrite_output_dir|push_to_hub"
    r"|resume_from_checkpoint|report_to|run_name|project|disable_tqdm|gaudi_strict|local_rank"
    r"|throughput_warmup_steps|adjust_throughput|include_num_input_tokens_seen|encoding"
    r"|merge|sample_length"
)
_TOO_LOW = (
    " The held-out rows may now include some that it was trained on, so their loss is too low."
)
_OLD_TOKENS = (
    " That run was begun by release 0.1.0, which gave some chats and end tokens wrong tokens. If "
    "your data is the same, those have been fixed since, and it is best to start anew."
)


def default_folder(parent: str, model: str, given: dict[str, Any]) -> str:
    """The one in which this very command was interrupted, or else the first that is free."""
    name, now = Path(model).resolve().name, _fingerprint(given)
    for folder in sorted(Path(parent).glob(f"{glob.escape(name)}*")):
        run = _read_run(folder)
        same = (run.get("flags"), run.get("names")) == (now["flags"], now["names"])
        same = same and now["from"] in (None, run.get("from"))
        resumes = same and not (run["finished"] or _is_rehearsal(run))
        is_ours = re.fullmatch(r"(-\d+)?", folder.name.removeprefix(name))
        if resumes and is_ours and not given.get("overwrite_output_dir"):
            return str(folder)
    numbered = (f"{parent}/{name}{f'-{n}' * (n > 1)}" for n in itertools.count(1))
    return next(folder for folder in numbered if not os.path.lexists(folder))


def likely_checkpoints(flags: Any) -> list[Path]:
    """Of the run that these flags go on with, as far as that is known before the devices are."""
    if flags.resume_from_checkpoint:
        return [Path(flags.resume_from_checkpoint)]
    return [] if flags.overwrite_output_dir else _checkpoints(flags.output_dir)[::-1]


class OutputFolder:
    """Refuses at once what it can. Nothing is written or removed before `begin`."""

    def __init__(self, arguments: Any, given: dict[str, Any], is_rehearsal: bool) -> None:
        self._arguments, self._holds_out = arguments, not given.get("eval_data")
        self._path = folder = Path(str(arguments.output_dir)).absolute()
        devices = f"{arguments.world_size} x {arguments.device.type}{_REHEARSAL * is_rehearsal}"
        self._run = {**_fingerprint(given), "devices": devices}
        existing = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
        if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
            raise self._refusal(f"can't be made: {existing} is no folder that can be written to.")
        # What `train()` takes: True for the newest intact checkpoint here, or the one asked for.
        self.resume: str | bool = arguments.resume_from_checkpoint or False
        before, checkpoints = _read_run(folder), _checkpoints(folder)
        if existing == folder:
            self._start_or_resume(before, checkpoints)
            self._refuse_a_mix(bool(given.get("lora_rank") and not given.get("merge")))
        if self.resume and "save_total_limit" not in given:
            # Our default must not delete what the run was asked to keep. If that is unknown, all.
            if not (before or checkpoints):
                before = _read_run(self.checkpoints_to_resume[0].resolve().parent)
            if before or checkpoints:
                arguments.save_total_limit = before.get("save_total_limit")

    @property
    def checkpoints_to_resume(self) -> list[Path]:
        """The likeliest first."""
        if isinstance(self.resume, str):
            return [Path(self.resume)]
        return _checkpoints(self._path)[::-1] if self.resume else []

    def _start_or_resume(self, before: dict[str, Any], checkpoints: list[Path]) -> None:
        folder, asked = self._path, self.checkpoints_to_resume
        weights = [*folder.glob("*.safetensors"), *folder.glob("*model*.bin")]
        others = [path for path in folder.iterdir() if not _LEFTOVER.fullmatch(path.name)]
        is_taken = before["finished"] and weights if before else others
        holds_work = is_taken or weights or checkpoints
        if holds_work and _is_rehearsal(self._run) and not _is_rehearsal(before):
            raise self._refusal("holds work that is no rehearsal. Name another, or none.")
        is_here = any(folder.samefile(p.parent) for one in asked for p in (one, one.resolve()))
        if is_here or self._arguments.overwrite_output_dir:
            return
        if is_taken or (holds_work and self._run["from"] not in (None, before.get("from"))):
            raise self._refusal(
                "is not empty. Name another, or pass --overwrite_output_dir, or "
                "--resume_from_checkpoint with one of its checkpoints."
            )
        if checkpoints:
            if {_identity(checkpoints[-1]), checkpoints[-1].name} & {*before.get("abandoned", ())}:
                raise GaudiError(
                    f"{checkpoints[-1]} is not from the run that was last started there. Pass "
                    "--resume_from_checkpoint with the one to go on from."
                )
            self.resume, self._run["from"] = True, before.get("from")
            self.check_same_run()

    def _refuse_a_mix(self, saves_adapter: bool) -> None:
        """`from_pretrained` would put an adapter and whole weights together."""
        kinds = (("adapter_config", "LoRA adapter"), ("config", "whole model"))
        other, what = kinds[saves_adapter]
        if (self._path / f"{other}.json").exists():
            raise self._refusal(f"holds a {what}, which this run would mix with. Name another.")

    def _refusal(self, cause: str) -> GaudiError:
        return GaudiError(f"--output_dir {self._path} {cause}")

    def check_same_run(self, data_digest: str | None = None) -> None:
        self._run["data"] = data_digest
        before = _read_run(Path(self.resume).parent if isinstance(self.resume, str) else self._path)
        if not (self.resume and before and (changes := _changes(before, self._run))):
            return
        other_rows = bool(data_digest and before.get("data") != data_digest)
        why = _OLD_TOKENS * (other_rows and "save_total_limit" not in before)
        if self.resume is True:
            raise self._refusal(
                f"holds an unfinished run that was made with {changes}.{why} Start it as before to "
                "resume it, or name another folder. --overwrite_output_dir starts anew, and "
                f"--resume_from_checkpoint {self.checkpoints_to_resume[0]} goes on regardless."
            )
        why += _TOO_LOW * (other_rows and self._holds_out)
        report([f"{self.resume} was made with {changes}.{why}"], self._arguments.gaudi_strict)

    def begin(self) -> None:
        """A later start must not take an earlier run's checkpoints for this one's."""
        from optimum_gaudi_ext.checkpoints import disk  # --preview imports no torch.

        for checkpoint in [] if self._arguments.local_process_index else _checkpoints(self._path):
            if not self.resume:
                with suppress(FileNotFoundError):  # Another server may share the disk.
                    disk.delete(checkpoint)
            elif self.resume is not True and not checkpoint.samefile(self.resume):
                self._run.setdefault("abandoned", []).append(_identity(checkpoint))
        self.write_run_file(finished=False)

    def write_run_file(self, finished: bool) -> None:
        if not self._arguments.local_process_index:
            self._path.mkdir(parents=True, exist_ok=True)
            now = {"save_total_limit": self._arguments.save_total_limit, "finished": finished}
            write_atomically(self._path / RUN_FILE, json.dumps(self._run | now, indent=2).encode())


def _fingerprint(given: dict[str, Any]) -> dict[str, Any]:
    """As far as the flags tell it. The devices and the data's digest follow."""
    flags = {name: value for name, value in given.items() if not _FREE_FLAGS.fullmatch(name)}
    checkpoint = given.get("resume_from_checkpoint")
    origin = str(Path(checkpoint).resolve()) if checkpoint else None
    return {"flags": _storable(flags), "names": _storable(given.get("data")), "from": origin}


def _storable(value: Any) -> Any:
    def hidden(flags: dict[str, Any]) -> dict[str, Any]:
        """A flag such as --lr_scheduler_kwargs holds JSON, whose keys may name a secret."""
        for name, text in flags.items():
            with suppress(ValueError, TypeError):
                if (safe := without_secrets(settings := json.loads(text))) is not settings:
                    flags[name] = json.dumps(safe)
        return flags

    return without_secrets(json.loads(json.dumps(value, default=str), object_hook=hidden))


def _changes(before: dict[str, Any], now: dict[str, Any]) -> str:
    old, new = before["flags"], now["flags"]
    changes = [
        f"--{name} {old.get(name, 'unset')} (now {new.get(name, 'unset')})"
        for name in sorted({*old, *new})
        if old.get(name) != new.get(name)
    ]
    # Another kind of device is the machine's doing, and another number of them the command's.
    if len({re.sub(r" x \w+", "", run["devices"]) for run in (before, now)}) > 1:
        changes.append(f"{before['devices']} (now {now['devices']})")
    if not changes and now["data"] not in (None, before.get("data")):
        changes.append("other data, or another tokenizer")
    return ", ".join(changes)


def _read_run(folder: Path) -> dict[str, Any]:
    """Empty if it is missing or damaged. Release 0.1.0's is brought to today's form."""
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        run = json.loads((folder / RUN_FILE).read_bytes())
        return {
            **run,
            "flags": _storable({**run["flags"]}),
            "names": _storable(run.get("names")),
            "devices": run["devices"] + _REHEARSAL * bool(run.get("purpose")),
            "abandoned": [entry.partition(" ")[0] for entry in run.get("abandoned", ())],
            "finished": run["finished"],
        }
    return {}


def _is_rehearsal(run: dict[str, Any]) -> bool:
    return _REHEARSAL in run.get("devices", "")


def _identity(checkpoint: Path) -> str:
    """It changes when the checkpoint is saved again, since the log holds run times."""
    with suppress(OSError):
        return hashlib.sha256((checkpoint / "trainer_state.json").read_bytes()).hexdigest()
    return ""


def _checkpoints(folder: Path | str) -> list[Path]:
    found = (path for path in Path(folder).glob("checkpoint-*") if _CHECKPOINT.fullmatch(path.name))
    return sorted(found, key=lambda path: int(path.name.partition("-")[2]))
