"""What can be checked of a checkpoint that has no manifest, such as the stock Trainer's."""

import contextlib
import json
import pickle
import warnings
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open

from optimum_gaudi_ext.checkpoints import disk, manifest
from optimum_gaudi_ext.checkpoints.folder import Fault
from optimum_gaudi_ext.planning.messages import GaudiError
from optimum_gaudi_ext.runtime import reading, sdk

_WEIGHTS = ("*.safetensors", "*/*.safetensors", "pytorch_model*", "adapter_model.*", "global_step*")
_TRAINING_STATE = {
    "optimizer.pt": ("optimizer*", "global_step*"),
    "scheduler.pt": ("scheduler.pt", "global_step*"),
    "rng_state.pth": ("rng_state*.pth",),
}
_TORCH_FILES = (
    *("optimizer", "scheduler", "scaler", "rng_state", "random_states", "custom_checkpoint"),
    *("pytorch_model", "adapter_model", "mp_rank", "zero_pp_rank", "bf16_zero_pp_rank"),
)
_UNREADABLE = (OSError, ValueError, RuntimeError, SafetensorError, zipfile.BadZipFile, zlib.error)


def inspect_trainers(checkpoint: Path) -> Fault | None:
    state = checkpoint / "trainer_state.json"  # Written last.
    if not state.is_file() or (checkpoint / manifest.UNFINISHED).exists():
        return Fault(f"{checkpoint} was never finished, and has no {state.name}", unfinished=True)
    if not _has(checkpoint, _WEIGHTS):
        return Fault(f"{checkpoint / 'model.safetensors'} is missing")
    missing = [name for name, signs in _TRAINING_STATE.items() if not _has(checkpoint, signs)]
    if 0 < len(missing) < len(_TRAINING_STATE):  # --save_only_model leaves all of them out.
        return Fault(f"{checkpoint / missing[0]} is missing")
    return _inspect_files(checkpoint)


def inspect_accelerates(checkpoint: Path) -> Fault | None:
    if not _has(checkpoint, ("random_states_*.pkl",)):  # Written last, but for custom objects.
        return Fault(f"{checkpoint} was never finished, and has no random states", unfinished=True)
    return _inspect_files(checkpoint)


def is_left_by_a_kill(checkpoint: Path) -> bool:
    """It is marked, or holds only what a callback wrote before the save began."""
    marked = (checkpoint / manifest.UNFINISHED).exists()
    saved = _has(checkpoint, (*_WEIGHTS, "trainer_state.json")) or manifest.is_ours(checkpoint)
    return marked or not saved


def has_training_state(checkpoint: Path) -> bool:
    return _has(checkpoint, _TRAINING_STATE["optimizer.pt"])


def world_size(checkpoint: Path) -> int:
    """By the files of the ranks' generators. 0 if it has none."""
    return len(list(checkpoint.glob("rng_state*.pth")))


def files_of_an_earlier_save(checkpoint: Path) -> list[str]:
    """Callbacks put files of their own into a checkpoint's folder, and those are not among them."""
    own = (*_TORCH_FILES, "model.safetensors", "model-0", "global_step", "gaudi_resume_")
    mark = manifest.UNFINISHED
    if not (manifest.is_ours(checkpoint) or _has(checkpoint, ("training_args.bin", mark))):
        return []
    known = [name for name in disk.files_in(checkpoint) if name.startswith(own)]
    return [*(manifest.listed_files(checkpoint, with_added=False) or known), mark]


def _has(checkpoint: Path, patterns: tuple[str, ...]) -> bool:
    return any(any(checkpoint.glob(pattern)) for pattern in patterns)


def _inspect_files(checkpoint: Path) -> Fault | None:
    """Torch's files carry checksums of their own. A safetensors file tells only its length."""
    own_files = (*checkpoint.iterdir(), *checkpoint.glob("global_step*/*"))
    for file in sorted(own_files):
        try:
            if file.suffix == ".safetensors":
                safe_open(file, "pt")
            elif file.name.endswith(("trainer_state.json", ".index.json")):
                for shard in set(json.loads(file.read_bytes()).get("weight_map", {}).values()):
                    (checkpoint / shard).stat()
            elif _is_torchs(file):
                with zipfile.ZipFile(file) as archive:
                    if archive.testzip():
                        return Fault(f"{file} was altered: its checksum differs")
        except _UNREADABLE as error:
            return Fault(f"{file} can't be read ({error})")
    return None


def _is_torchs(file: Path) -> bool:
    return file.name.startswith(_TORCH_FILES) and file.suffix in (".pt", ".pth", ".bin", ".pkl")


def require_safe_pickles(checkpoint: Path) -> None:
    """Before anything is loaded. DeepSpeed's own files, in their subfolder, are its to read."""
    for file in sorted(checkpoint.iterdir()):
        if _is_torchs(file):
            load_safely(file, "meta")


def load_safely(file: Path, device: str = "cpu") -> Any:
    try:
        with _plain_data_allowed(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected pickle protocol")
            # Not `torch.load`: in lazy mode that reads every tensor, whatever the device.
            return torch.serialization.load(file, map_location=device, weights_only=True)
    except (pickle.UnpicklingError, RuntimeError) as error:  # The SDK's reader raises the second.
        raise GaudiError(
            f"{file} can't be read with weights_only, and any other way would run code from it. "
            + _why_unsafe(file, error)
        ) from error


def _plain_data_allowed() -> contextlib.AbstractContextManager[None]:
    """NumPy's arrays and numbers too. On leaving, torch forgets all that it was given here."""
    makers = (np.zeros(0).__reduce__()[0], np.float64().__reduce__()[0], np.ndarray, np.dtype)
    kinds = {type(np.dtype(code)) for code in f"?{np.typecodes['AllInteger']}efd"}
    allowed: set[Any] = {*makers, *kinds} - set(torch.serialization.get_safe_globals())
    return torch.serialization.safe_globals(list(allowed))


def _why_unsafe(file: Path, error: Exception) -> str:
    if not zipfile.is_zipfile(file):
        return "It is a bare pickle, which torch.save does not write."
    with zipfile.ZipFile(file) as archive:
        name = next(name for name in archive.namelist() if name.endswith("data.pkl"))
        with archive.open(name) as stream:
            protocol = (pickled := stream.read())[1]
    if isinstance(error, RuntimeError):
        return f"The reader says: {error}"
    if protocol > 3 and sdk.loaded_mode() != "lazy":
        return (
            f"It has pickle protocol {protocol}, as the Gaudi SDK writes in lazy mode, and only "
            "there can that be read safely. Resume with --use_lazy_mode: the next checkpoint "
            "opens anywhere."
        )
    names = ", ".join(reading.unsafe_names(pickled))
    return (
        f"It holds objects that are not plain data ({names}). If you trust the file, allow them "
        "with torch.serialization.add_safe_globals."
    )
