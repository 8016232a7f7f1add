"""`GaudiConfig`: the settings of `gaudi_config.json`."""

import copy
import difflib
import json
import os
import reprlib
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from optimum_gaudi_ext.planning import config_file
from optimum_gaudi_ext.planning.messages import GaudiError, report

SWITCHES = ("use_fused_adam", "use_fused_clip_norm", "use_torch_autocast", "use_dynamic_shapes")
OP_LISTS = ("autocast_bf16_ops", "autocast_fp32_ops")
_RENAMED = {
    "use_habana_mixed_precision": "use_torch_autocast",
    "hmp_bf16_ops": "autocast_bf16_ops",
    "hmp_fp32_ops": "autocast_fp32_ops",
}
_RETIRED = ("hmp_opt_level", "hmp_is_verbose", "log_device_mem_alloc")
_VERSION_STAMPS = ("optimum_version", "transformers_version")


class GaudiConfig:
    """Which fused kernels to use on a Gaudi, and which operators autocast runs in which precision.

    Takes the keys of `gaudi_config.json` as keywords. A key that is not given is off.
    """

    use_fused_adam: bool = False
    use_fused_clip_norm: bool = False
    use_torch_autocast: bool = False
    use_dynamic_shapes: bool = False
    autocast_bf16_ops: list[str] | None = None
    autocast_fp32_ops: list[str] | None = None

    def __init__(self, **settings: Any) -> None:
        self._notices: list[str] = []
        report([f"Gaudi config: {notice}" for notice in self._take(settings)])

    @classmethod
    def from_pretrained(
        cls,
        pretrained_model_name_or_path: str | os.PathLike[str],
        *,
        cache_dir: str | os.PathLike[str] | None = None,
        revision: str | None = None,
        token: str | bool | None = None,
        local_files_only: bool = False,
    ) -> "GaudiConfig":
        """Load a JSON file, or the `gaudi_config.json` of a folder or a Hub repository."""
        path = config_file.locate(
            pretrained_model_name_or_path,
            cache_dir=cache_dir,
            revision=revision,
            token=token,
            local_files_only=local_files_only,
        )
        config = cls()
        report(fill_from_file(config, path))
        return config

    def save_pretrained(self, save_directory: str | os.PathLike[str]) -> None:
        """Write `gaudi_config.json` into a folder. A failed write leaves the old file as it was."""
        content = json.dumps(checked_copy(self)[0].to_dict(), indent=2, sort_keys=True) + "\n"
        folder = Path(save_directory)
        folder.mkdir(parents=True, exist_ok=True)
        unfinished = folder / f".{config_file.CONFIG_NAME}.{uuid.uuid4().hex}"
        try:
            unfinished.write_text(content, encoding="utf-8")
            unfinished.replace(folder / config_file.CONFIG_NAME)
        finally:
            unfinished.unlink(missing_ok=True)

    def to_dict(self) -> dict[str, Any]:
        """The settings as plain data, with any unknown keys that were given."""
        settings = {key: getattr(self, key) for key in (*SWITCHES, *OP_LISTS, *vars(self))}
        del settings["_notices"]
        return copy.deepcopy(settings)

    def declare_autocast_bf16_fp32_ops(self) -> None:
        """optimum-habana's trainer calls this. By then the SDK has read its lists."""
        has_lists = self.autocast_bf16_ops is not None or self.autocast_fp32_ops
        if has_lists and "PT_HPU_AUTOCAST_LOWER_PRECISION_OPS_LIST" not in os.environ:
            raise GaudiError(
                "The Gaudi config's autocast lists come too late: the SDK reads them once, at "
                "load. Name the config with --gaudi_config_name, which declares them in time."
            )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, GaudiConfig) and self.to_dict() == other.to_dict()

    def __repr__(self) -> str:
        settings = ", ".join(f"{key}={value!r}" for key, value in self.to_dict().items())
        return f"{type(self).__name__}({settings})"

    def _take(self, settings: Mapping[str, Any]) -> list[str]:
        """Check and store the settings. Returns what the user should hear of them."""
        notices, old_keys = [], []
        for key, value in settings.items():
            successor = _RENAMED.get(key, key)
            if key in _RETIRED:
                old_keys.append(f"{key} has no successor")
            elif successor != key and settings.get(successor) is not None:
                old_keys.append(f"{key} gives way to {successor}")
            elif successor in SWITCHES or successor in OP_LISTS:
                check = _checked_switch if successor in SWITCHES else _checked_ops
                if value is not None or successor not in vars(self):
                    setattr(self, successor, check(key, value))
                if successor != key:
                    old_keys.append(f"{key} is read as {successor}")
            elif key not in _VERSION_STAMPS:
                notices.append(_unknown_key(key))
                if not hasattr(self, key):
                    setattr(self, key, value)  # Kept, so that saving loses nothing.
        if old_keys:
            notices.append(
                f"it has keys of optimum-habana 1.8 or older: {'; '.join(old_keys)}. "
                "Loading it and calling save_pretrained() writes the current ones."
            )
        self._notices = notices + self._notices_about_ops()
        return self._notices

    def _notices_about_ops(self) -> list[str]:
        bf16, fp32 = set(self.autocast_bf16_ops or ()), set(self.autocast_fp32_ops or ())
        notices = []
        if both := sorted(bf16 & fp32):
            notices.append(
                f"both autocast_bf16_ops and autocast_fp32_ops hold {', '.join(both)}; fp32 wins. "
                "Keep each operator in one list."
            )
        if qualified := sorted(op for op in bf16 | fp32 if op.startswith(("aten::", "torch."))):
            notices.append(
                f"the SDK ignores {', '.join(qualified)}. Write bare names, such as 'linear'."
            )
        return notices


def fill_from_file(config: GaudiConfig, path: Path) -> list[str]:
    """Read a file into `config`. Returns the notices, for the caller to report."""
    try:
        notices = config._take(config_file.read_object(path))
    except GaudiError as error:
        raise GaudiError(f"Gaudi config {path}: {error}") from error
    return [f"Gaudi config {path}: {notice}" for notice in notices]


def restored(settings: Mapping[str, Any]) -> GaudiConfig:
    """Rebuild a config from `to_dict()` without repeating its warnings."""
    config = GaudiConfig()
    config._take(settings)
    return config


def checked_copy(config: GaudiConfig) -> tuple[GaudiConfig, list[str]]:
    """Copy a config that may have been changed since it was made, with any new notices."""
    duplicate = restored(config.to_dict())
    new = [notice for notice in duplicate._notices if notice not in config._notices]
    return duplicate, [f"Gaudi config: {notice}" for notice in new]


def default_config() -> GaudiConfig:
    """What a run with no config gets: the fused kernels, and the SDK's own operator lists."""
    return GaudiConfig(use_fused_adam=True, use_fused_clip_norm=True)


def _checked_switch(key: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise GaudiError(f"{key} must be true or false, with no quotes, not {reprlib.repr(value)}.")
    return value


def _checked_ops(key: str, value: object) -> list[str] | None:
    if value is None:
        return None
    if not isinstance(value, list | tuple):
        raise GaudiError(
            f'{key} must be a list of operator names, such as ["linear"], '
            f"not {reprlib.repr(value)}."
        )
    for op in value:
        if not isinstance(op, str) or len(op.split()) != 1 or "," in op:
            raise GaudiError(f"{key} holds {reprlib.repr(op)}, which is not one operator's name.")
    return [op.strip() for op in value]  # The SDK would skip a name with a stray space.


def _unknown_key(key: str) -> str:
    known = (*SWITCHES, *OP_LISTS)
    if close := difflib.get_close_matches(key.strip().lower(), (*known, *_RENAMED), n=1):
        suggestion = _RENAMED.get(close[0], close[0])
        return f"the key {key!r} is unknown and has no effect. Did you mean {suggestion!r}?"
    return f"the key {key!r} is unknown and has no effect. The keys are {', '.join(known)}."
