"""An empty output folder starts a run, one of the same fingerprint resumes, any other refuses."""

import glob
import hashlib
import itertools
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from optimum_gaudi_ext.checkpoints import disk, earlier_runs
from optimum_gaudi_ext.checkpoints.earlier_runs import Start
from optimum_gaudi_ext.checkpoints.folder import Folder
from optimum_gaudi_ext.finetune.job import RUN_FILE, Job
from optimum_gaudi_ext.finetune.output import row_store, run_file
from optimum_gaudi_ext.finetune.output.provenance import read_provenance
from optimum_gaudi_ext.finetune.output.run_file import Run
from optimum_gaudi_ext.parallel.cpu_group import CpuGroup
from optimum_gaudi_ext.planning.messages import GaudiError, report
from optimum_gaudi_ext.training.arguments import GaudiTrainingArguments

_CHECKPOINT = re.compile(r"checkpoint-\d+")
_LEFTOVER = re.compile(r"\..*|runs|hpu_profile|events\.out\.tfevents\..*")
_TOO_LOW = (
    " The held-out rows may now include some that it was trained on, so their loss is too low."
)
_OLD_TOKENS = (
    " That run was begun by release 0.1.0, which gave some chats and end tokens wrong tokens. If "
    "your data is the same, those have been fixed since, and it is best to start anew."
)
_LOST_TOKENS = (
    " That run was begun by release 0.2.0, and its .gaudi-rows is gone or no longer fits. If your "
    'data is the same, its chats spell a special token, have marks such as "train": false, or are '
    "long, and 0.2.0 gave those wrong tokens. It is best to start anew."
)


def default_folder(parent: str, job: Job) -> str:
    """The last one in which this very command was interrupted, or else the first that is free."""
    name, now = Path(job.model).resolve().name, run_file.fingerprint(job)
    folders = Path(parent).glob(f"{glob.escape(name)}*")
    for folder in sorted(folders, key=lambda folder: (len(folder.name), folder), reverse=True):
        run = run_file.read(folder)
        same = (run.get("flags"), run.get("names")) == (now["flags"], now["names"])
        same = same and now["from"] in (None, run.get("from"))
        resumes = same and not (run["finished"] or run_file.is_rehearsal(run))
        is_ours = re.fullmatch(r"(-\d+)?", folder.name.removeprefix(name))
        if resumes and is_ours and not job.training.get("overwrite_output_dir"):
            return str(folder)
    numbered = (f"{parent}/{name}{f'-{n}' * (n > 1)}" for n in itertools.count(1))
    return next(folder for folder in numbered if not os.path.lexists(folder))


def has_outlived_its_origin(request: GaudiTrainingArguments) -> bool:
    """Whether the folder's unfinished run came from the named checkpoint, which is gone by now."""
    named, run = request.resume_from_checkpoint, run_file.read(Path(str(request.output_dir)))
    if not (named and run) or request.overwrite_output_dir or os.path.exists(named):
        return False
    return not run["finished"] and run.get("from") == str(Path(named).resolve())


def likely_checkpoints(request: GaudiTrainingArguments) -> list[Path]:
    """Of the run that this goes on with, as far as that is known before the devices are."""
    if request.resume_from_checkpoint:
        return [Path(request.resume_from_checkpoint)]
    if request.overwrite_output_dir:
        return []
    run = run_file.read(folder := Path(str(request.output_dir)))
    origin = [Path(run["from"])] if run.get("from") else []
    return _own_checkpoints(folder, _last_start(folder, run)) or origin


class OutputFolder:
    """Refuses at once what it can. Nothing is removed before `begin`."""

    def __init__(self, job: Job, arguments: GaudiTrainingArguments, is_rehearsal: bool) -> None:
        self._job, self._arguments = job, arguments
        self._path = folder = Path(str(arguments.output_dir)).absolute()
        devices = f"{arguments.world_size} x {arguments.device.type}"
        devices += run_file.REHEARSAL * is_rehearsal
        self._run = {**run_file.fingerprint(job), "devices": devices}
        places = (folder, *folder.parents)
        self._made = list(itertools.takewhile(lambda path: not os.path.lexists(path), places))
        existing = places[len(self._made)]
        if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
            raise self._refusal(f"can't be made: {existing} is no folder that can be written to.")
        # What `train()` takes: True for the newest intact checkpoint here, or where to start.
        self.resume: str | bool = arguments.resume_from_checkpoint or False
        self.checkpoints_to_resume = [Path(self.resume)] if isinstance(self.resume, str) else []
        self._before: Run = {}  # The run that this one goes on from.
        self._continued: Start | None = None  # If that is the folder's last, and was not named.
        self._has_begun = self._owns_disk = False

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Makes this the folder's last run from now on, unless it is refused before `begin`."""
        group = CpuGroup(self._arguments.ddp_timeout_delta)
        with ExitStack() as stack:
            folder = Folder(self._path, group)
            self._owns_disk = folder.owns_disk
            with group.together():
                if folder.owns_disk:  # If it can't be locked, the trainer says so.
                    stack.enter_context(disk.locked(self._path, lends=True))
                    stack.callback(self._remove_if_unused)
            with group.together():
                self._decide()
            stack.enter_context(folder.restored_if_refused(lambda: self._has_begun, RUN_FILE))
            origin = next(iter(self.checkpoints_to_resume), None)
            start = self._continued if self.resume is True else None
            folder.note_start(start or folder.new_start(origin))
            with group.together(), disk.write_errors_explained(self._path):
                if folder.owns_disk and not self._continued:
                    self._write({"data": self._before.get("data"), "finished": False})
            yield

    def _remove_if_unused(self) -> None:
        with suppress(OSError):
            for folder in self._made:
                folder.rmdir()

    def _decide(self) -> None:
        job, before, checkpoints = self._job, run_file.read(self._path), checkpoints_in(self._path)
        self._start_or_resume(before, checkpoints)
        self._refuse_a_mix(job.saves == "LoRA adapter")
        if self.resume and not self._continued:
            self._before = _run_of(self.checkpoints_to_resume[0])
        if self.resume and "save_total_limit" not in job.training:
            # Our default must not delete what the run was asked to keep. If that is unknown, all.
            before = before if before or checkpoints else self._before
            if before or checkpoints:
                self._arguments.save_total_limit = before.get("save_total_limit")

    def _start_or_resume(self, before: Run, checkpoints: list[Path]) -> None:
        folder, asked = self._path, self.checkpoints_to_resume
        weights = [*folder.glob("*.safetensors"), *folder.glob("*model*.bin")]
        others = [path for path in folder.iterdir() if not _LEFTOVER.fullmatch(path.name)]
        is_taken = before["finished"] and weights if before else others
        holds_work = is_taken or weights or checkpoints
        if holds_work and run_file.is_rehearsal(self._run) and not run_file.is_rehearsal(before):
            raise self._refusal("holds work that is no rehearsal. Name another, or none.")
        is_here = any(folder.samefile(p.parent) for one in asked for p in (one, one.resolve()))
        if is_here or self._arguments.overwrite_output_dir:
            self._run["overwrites"] = not asked
            return
        if is_taken or (holds_work and self._run["from"] not in (None, before.get("from"))):
            raise self._refusal(
                "is not empty. Name another, or pass --overwrite_output_dir, or "
                "--resume_from_checkpoint with one of its checkpoints."
            )
        is_unfinished = before and not (before["finished"] or asked)
        if holds_work or (is_unfinished and not run_file.changes(before, self._run)):
            self._go_on_with(before, checkpoints)

    def _go_on_with(self, before: Run, checkpoints: list[Path]) -> None:
        """From its newest checkpoint, or else from where it started."""
        start, origin = _last_start(self._path, before), before.get("from")
        self._run |= {"from": origin, "overwrites": before.get("overwrites", False)}
        if own := _own_checkpoints(self._path, start):
            self.resume, self.checkpoints_to_resume = True, own
        elif origin and not self.resume:
            if origin in start.origin:
                start.checked_origin()
            if not os.path.isdir(origin):
                raise self._refusal(
                    f"holds a run that came from {origin}, which is gone, and that has no "
                    "checkpoint of its own. --overwrite_output_dir starts anew."
                )
            self.resume, self.checkpoints_to_resume = origin, [Path(origin)]
        elif self.resume:  # It names its origin again, and is warned again.
            return
        elif checkpoints and not self._run["overwrites"]:
            raise GaudiError(
                f"{checkpoints[-1]} is not from the run that was last started there. Pass "
                "--resume_from_checkpoint with the one to go on from, or --overwrite_output_dir."
            )
        # With no checkpoint, nothing rests on the data that it had.
        self._before, self._continued = before if self.resume else {**before, "data": None}, start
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
        self._run["data"], before = data_digest, self._before
        if not (before and (changes := run_file.changes(before, self._run))):
            return
        other_rows = run_file.has_other_data(before, self._run)
        why = self._what_a_release_changed() if other_rows else ""
        if self._continued:
            named = [f"--resume_from_checkpoint {one}" for one in self.checkpoints_to_resume[:1]]
            raise self._refusal(
                f"holds an unfinished run that was made with {changes}.{why} Start it as before to "
                "resume it, or name another folder. --overwrite_output_dir starts anew"
                + "".join(f", and {flag} goes on regardless" for flag in named)
                + "."
            )
        why += _TOO_LOW * (other_rows and not self._job.eval_data)
        report([f"{self.resume} was made with {changes}.{why}"], self._arguments.gaudi_strict)

    def _what_a_release_changed(self) -> str:
        if "save_total_limit" not in self._before:
            return _OLD_TOKENS
        return _LOST_TOKENS * read_provenance(self.checkpoints_to_resume).second_release

    def begin(self) -> None:
        """Nothing can refuse the run any more, so what it was asked to overwrite may go."""
        self._has_begun = True
        if self._run.pop("overwrites", False) and self._owns_disk and not self.resume:
            for checkpoint in checkpoints_in(self._path):
                disk.delete(checkpoint)
            earlier_runs.write(self._path, earlier_runs.Start())
        if self._owns_disk:
            self._write({"finished": False})

    def finish(self) -> None:
        if not self._arguments.local_process_index:
            self._write({"finished": True})
            row_store.delete(self._path)

    def _write(self, facts: Run) -> None:
        limit = self._arguments.save_total_limit
        run_file.write(self._path, self._run | {"save_total_limit": limit} | facts)


def _run_of(checkpoint: Path) -> Run:
    """A later run in its folder may have had other rows."""
    run = run_file.read(checkpoint.resolve().parent)
    return run and {**run, "data": read_provenance([checkpoint]).rows}


def _last_start(folder: Path, run: Run) -> Start:
    """Earlier releases noted in the run file all checkpoints but the one that a run came from."""
    checkpoints, noted = checkpoints_in(folder), {*run.get("abandoned", ())}
    start = earlier_runs.last_start(folder, checkpoints)
    abandoned = [one for one in checkpoints if noted and {one.name, _state_digest(one)} & noted]
    if checkpoints[-1:] != abandoned[-1:]:  # It has saved since, and its checkpoints tell the rest.
        return start
    return replace(start, earlier=start.earlier | earlier_runs.note(abandoned))


def _state_digest(checkpoint: Path) -> str:
    with suppress(OSError):
        return hashlib.sha256((checkpoint / "trainer_state.json").read_bytes()).hexdigest()
    return ""


def _own_checkpoints(folder: Path, start: Start) -> list[Path]:
    """The newest first."""
    return [one for one in checkpoints_in(folder)[::-1] if one.name not in start.earlier]


def checkpoints_in(folder: Path) -> list[Path]:
    """The oldest first."""
    found = (path for path in folder.glob("checkpoint-*") if _CHECKPOINT.fullmatch(path.name))
    return sorted(filter(Path.is_dir, found), key=lambda path: int(path.name.partition("-")[2]))
