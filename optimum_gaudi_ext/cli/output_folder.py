"""Whether `gaudi-ext train` starts, resumes or refuses, by what its output folder holds."""

import itertools
import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from optimum_gaudi_ext.planning.messages import GaudiError, report
from optimum_gaudi_ext.planning.secrets import without_secrets

RUN_FILE = ".gaudi-run.json"
_CHECKPOINT = re.compile(r"checkpoint-\d+")
_LEFTOVER = re.compile(r"\..*|runs|hpu_profile|events\.out\.tfevents\..*")
# These change no weight. The data counts by its tokens, not by its name.
_FREE_FLAGS = re.compile(
    r"(logging|log|save|eval|hub|push_to_hub|profiling|ddp|per_device_eval|trackio)_.*|.*_column"
    r"|dataloader_(?!drop_last).*|data|preview|output_dir|overwrite_output_dir|push_to_hub"
    r"|resume_from_checkpoint|report_to|run_name|project|disable_tqdm|gaudi_strict|local_rank"
    r"|throughput_warmup_steps|adjust_throughput|include_num_input_tokens_seen|encoding"
)
_TOO_LOW = (
    " The held-out rows may now include some that it was trained on, so their loss is too low."
)
_MENDED = (
    " That run was begun by release 0.1.0, which gave some chats and end tokens wrong tokens. If "
    "your data is the same, those have been mended since, and it is best to start anew."
)


def default_folder(model: str, given: dict[str, Any], purpose: str | None) -> str:
    """The first that is free, or in which this very command was interrupted."""

    origin = _origin(given.get("resume_from_checkpoint"))

    def is_ours(folder: Path) -> bool:
        run = _read_run(folder)
        same = run.get("flags") == _decisive(given) and run.get("names") == _names(given)
        same = same and run.get("purpose") == purpose and origin in (None, run.get("from"))
        return same and not run.get("finished") and bool(_checkpoints(folder))

    name = Path(model).resolve().name
    folders = [f"outputs/{name}"]
    for number in itertools.count(2):
        if not os.path.lexists(folders[-1]):
            break
        folders.append(f"outputs/{name}-{number}")
    anew = given.get("overwrite_output_dir")
    return next((one for one in folders if not anew and is_ours(Path(one))), folders[-1])


class OutputFolder:
    """Refuses at once what it can. Nothing is written or removed before `begin`."""

    def __init__(self, arguments: Any, given: dict[str, Any], purpose: str | None) -> None:
        self._arguments = arguments
        self._path = folder = Path(str(arguments.output_dir)).absolute()
        asked = Path(name) if (name := arguments.resume_from_checkpoint) else None
        self._run = {
            "flags": _decisive(given),
            "devices": f"{arguments.world_size} x {arguments.device.type}",
            "names": _names(given),
            "purpose": purpose,
            "from": _origin(name),
        }
        self._holds_out = not given.get("eval_data")
        existing = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
        if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
            raise GaudiError(
                f"--output_dir {folder}: {existing} is no folder that can be written to."
            )
        # What `train()` takes: True for the newest whole checkpoint here, or the one asked for.
        self.resume: str | bool = arguments.resume_from_checkpoint or False
        if existing == folder:
            self._start_or_resume(asked, given, purpose)
        if self.resume and "save_total_limit" not in given:
            self._keep_as_many_as_before()

    @property
    def checkpoints_to_resume(self) -> list[Path]:
        """The likeliest first."""
        if isinstance(self.resume, str):
            return [Path(self.resume)]
        return _checkpoints(self._path)[::-1] if self.resume else []

    def _start_or_resume(
        self, asked: Path | None, given: dict[str, Any], purpose: str | None
    ) -> None:
        folder = self._path
        last_run = _read_run(folder)
        holds_work = self._holds_a_result() or bool(_weights(folder) or _checkpoints(folder))
        if purpose and holds_work and last_run.get("purpose") != purpose:
            raise GaudiError(
                f"--output_dir {folder} holds work that is no {purpose}. Name another, or none."
            )
        # Work of another origin. The same command again finds its own, and goes on with that.
        foreign = asked and holds_work and last_run.get("from") != self._run["from"]
        is_here = asked and any(folder.samefile(one.parent) for one in (asked, asked.resolve()))
        if is_here or self._arguments.overwrite_output_dir:
            self._refuse_a_mix(lora=bool(given.get("lora_rank")))
        elif self._holds_a_result() or foreign:
            raise GaudiError(
                f"--output_dir {folder} is not empty. Name another, or pass "
                "--overwrite_output_dir, or --resume_from_checkpoint with one of its checkpoints."
            )
        elif checkpoints := _checkpoints(folder):
            if _stamp(checkpoints[-1]) in last_run.get("abandoned", ()):
                raise GaudiError(
                    f"{checkpoints[-1]} is not from the run that was last started there. Pass "
                    "--resume_from_checkpoint with the one to go on from."
                )
            self.resume, self._run["from"] = True, last_run.get("from")
            self.check_same_run()

    def _keep_as_many_as_before(self) -> None:
        """Our default must not delete what the run was asked to keep. If that is unknown, all."""
        run = _read_run(self._path)
        if not run and not _checkpoints(self._path):
            run = _read_run(self.checkpoints_to_resume[0].resolve().parent)
        if run or _checkpoints(self._path):
            self._arguments.save_total_limit = run.get("save_total_limit")

    def check_same_run(self, data_digest: str | None = None) -> None:
        if data_digest:
            self._run["data"] = data_digest
        source = Path(self.resume).parent if isinstance(self.resume, str) else self._path
        before = _read_run(source)
        if not self.resume or not (changes := _changes(before, self._run)):
            return
        other_rows = bool(data_digest and before.get("data") != data_digest)
        why = _MENDED * (other_rows and "save_total_limit" not in before)
        if self.resume is not True:
            why += _TOO_LOW * (other_rows and self._holds_out)
            report([f"{self.resume} was made with {changes}.{why}"], self._arguments.gaudi_strict)
            return
        raise GaudiError(
            f"--output_dir {self._path} holds an unfinished run that was made with {changes}.{why} "
            "Start it as before to resume it, or name another folder. --overwrite_output_dir "
            f"starts anew, and --resume_from_checkpoint {_checkpoints(self._path)[-1]} goes on "
            "regardless."
        )

    def begin(self) -> None:
        """A later start must not take an earlier run's checkpoints for this one's."""
        from optimum_gaudi_ext.training.checkpoints import disk  # --preview imports no torch.

        if self._arguments.local_process_index:
            return
        if not self.resume:
            for checkpoint in _checkpoints(self._path):
                with suppress(FileNotFoundError):  # Another server may share the disk.
                    disk.delete(checkpoint)
        elif self.resume is not True:
            others = (one for one in _checkpoints(self._path) if not one.samefile(self.resume))
            self._run["abandoned"] = list(map(_stamp, others))
        self._write(finished=False)

    def finish(self) -> None:
        if not self._arguments.local_process_index:
            self._write(finished=True)

    def _write(self, finished: bool) -> None:
        self._path.mkdir(parents=True, exist_ok=True)
        draft = self._path / f"{RUN_FILE}.{self._arguments.process_index}"
        run = {**self._run, "save_total_limit": self._arguments.save_total_limit}
        draft.write_text(json.dumps({**run, "finished": finished}, indent=2))
        draft.replace(self._path / RUN_FILE)

    def _holds_a_result(self) -> bool:
        """A saved model, or anything that this command can't vouch for."""
        if run := _read_run(self._path):
            return bool(run.get("finished") and _weights(self._path))
        return not all(_LEFTOVER.fullmatch(path.name) for path in self._path.iterdir())

    def _refuse_a_mix(self, lora: bool) -> None:
        """`from_pretrained` would put the old and the new together."""
        other, what = ("config", "whole model") if lora else ("adapter_config", "LoRA adapter")
        if (self._path / f"{other}.json").exists():
            raise GaudiError(
                f"--output_dir {self._path} holds a {what}, which this run would not replace but "
                "be mixed with. Name another folder."
            )


def _decisive(given: dict[str, Any]) -> Any:
    flags = {name: value for name, value in given.items() if not _FREE_FLAGS.fullmatch(name)}
    return _storable(flags)


def _names(given: dict[str, Any]) -> Any:
    return _storable(given.get("data"))


def _storable(value: Any) -> Any:
    return without_secrets(
        json.loads(json.dumps(value, default=str), object_hook=_with_json_hidden)
    )


def _with_json_hidden(flags: dict[str, Any]) -> dict[str, Any]:
    """A flag such as --lr_scheduler_kwargs holds JSON, whose keys may name a secret."""
    for name, text in flags.items():
        with suppress(ValueError, TypeError):
            if (hidden := without_secrets(settings := json.loads(text))) is not settings:
                flags[name] = json.dumps(hidden)
    return flags


def _changes(before: dict[str, Any], now: dict[str, Any]) -> str:
    if not before:
        return ""
    old, new = before["flags"], now["flags"]
    changes = [
        f"--{name} {old.get(name, 'unset')} (now {new.get(name, 'unset')})"
        for name in sorted({*old, *new})
        if old.get(name) != new.get(name)
    ]
    if before.get("devices") != now["devices"]:
        changes.append(f"{before.get('devices')} (now {now['devices']})")
    if before.get("purpose") != now["purpose"]:
        purposes = [run.get("purpose") or "training" for run in (before, now)]
        changes.append("the purpose of {} (now {})".format(*purposes))
    if not changes and "data" in now and before.get("data") != now["data"]:
        changes.append("other data, or another tokenizer")
    return ", ".join(changes)


def _read_run(folder: Path) -> dict[str, Any]:
    try:
        run = json.loads((folder / RUN_FILE).read_bytes())
    except (OSError, ValueError):
        return {}
    if not (isinstance(run, dict) and isinstance(run.get("flags"), dict)):
        return {}
    return {
        **run,
        **_storable({key: run.get(key) for key in ("flags", "names")}),
    }  # 0.1.0 hid none.


def _origin(checkpoint: str | None) -> str | None:
    return str(Path(checkpoint).resolve()) if checkpoint else None


def _weights(folder: Path) -> list[Path]:
    return [*folder.glob("*.safetensors"), *folder.glob("*model*.bin")]


def _stamp(checkpoint: Path) -> str:
    return f"{checkpoint.name} {checkpoint.stat().st_mtime_ns}"


def _checkpoints(folder: Path) -> list[Path]:
    found = (path for path in folder.glob("checkpoint-*") if _CHECKPOINT.fullmatch(path.name))
    return sorted(found, key=lambda path: int(path.name.partition("-")[2]))
