"""What each trial runs: a script or `train`, with the user's flags and the sampled ones."""

import os
import re
import shlex
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from optimum_gaudi_ext.cli.sweep.space import Flag
from optimum_gaudi_ext.planning.secrets import command_without_secrets, variable_for
from optimum_gaudi_ext.runtime import sdk


@dataclass(frozen=True)
class Job:
    name: str
    flags: list[str]
    searched: Mapping[str, Flag]

    def given(self) -> dict[str, str | None]:
        """The user's flags, named as in a space, each with the word after it."""
        words = [p for w in self.flags for p in (w.split("=", 1) if w.startswith("--") else [w])]
        return {
            word[2:].replace("-", "_"): None if after.startswith("--") else after
            for word, after in zip(words, [*words[1:], "--"], strict=False)
            if re.match(r"--[A-Za-z]", word)
        }

    def command(self, values: Mapping[str, Any], output_dir: Path) -> list[str]:
        if self.name == "train":
            start = ["-m", "optimum_gaudi_ext", "train"]
        else:  # Without the SDK, `run` has nothing to do.
            start = [*(["-m", "optimum_gaudi_ext", "run"] if sdk.is_installed() else []), self.name]
        return [sys.executable, *start, *self.flags, *self._as_flags(values, output_dir)]

    def to_repeat(self, values: Mapping[str, Any], output_dir: Path) -> str:
        """The trial as a line for a shell."""
        start = ["gaudi-ext"] if self.name == "train" else ["gaudi-ext", "run"]
        line = shlex.join([*start, *self.shown(), *self._as_flags(values, output_dir)])
        for variable in filter(None, map(variable_for, self.shown())):
            line = line.replace(f"'{variable}'", f'"{variable}"')
        return line

    def shown(self) -> list[str]:
        """The job and its flags as they may be stored and printed."""
        return command_without_secrets([os.path.normpath(self.name), *self.flags])

    def _as_flags(self, values: Mapping[str, Any], output_dir: Path) -> list[str]:
        words = [word for name, flag in self.searched.items() for word in flag.words(values[name])]
        return [*words, *Flag("--output_dir", []).words(output_dir)]
