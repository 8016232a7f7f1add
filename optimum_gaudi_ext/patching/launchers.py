"""Keeps a program that starts processes of its own from launching a job twice."""

import functools
import os
import runpy
import sys
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any

from optimum_gaudi_ext.patching import flags
from optimum_gaudi_ext.planning.messages import GaudiError, report
from optimum_gaudi_ext.runtime import environment, launcher, sdk
from optimum_gaudi_ext.runtime.attributes import swapped

_RANK_VARIABLE = "GAUDI_LOCAL_RANK_OF_RUN"


def note_this_rank() -> None:
    if launcher.is_a_rank_of_torchrun() and launcher.world_size() > 1:
        environment.write({_RANK_VARIABLE: os.environ.get("LOCAL_RANK")})


def refuse_a_second_launch() -> None:
    """Of a launcher that uses no torchrun. Some of its ranks have another number than ours."""
    rank = os.environ.get("OMPI_COMM_WORLD_LOCAL_RANK") or os.environ.get("LOCAL_RANK")
    if rank and rank != os.environ.get(_RANK_VARIABLE, rank) and launcher.world_size() > 1:
        raise GaudiError(
            "The program starts its processes itself, so --cards, or the launcher in front of "
            "`gaudi-ext run`, would launch the job twice. Drop that."
        )


def patch_torchrun(module: Any) -> None:
    """`accelerate launch` and most others start it too."""
    from torch.distributed.elastic.utils.api import macros

    stock = module.launch_agent

    @functools.wraps(stock)
    def launch_agent(config: Any, entrypoint: Any, args: Any, *rest: Any, **named: Any) -> Any:
        if not (flags.are_handed_down() and launcher.is_a_rank_of_torchrun()):
            return stock(config, entrypoint, args, *rest, **named)
        asked, size = config.nproc_per_node * config.max_nodes, launcher.world_size()
        if asked > 1 and asked != size:
            report(
                [
                    f"The program's own launcher is set to {asked} processes, but {size} have "
                    "been started already, so the job has those. Give both the same number."
                ]
            )
        if callable(entrypoint):
            return {int(os.environ["RANK"]): entrypoint(*args)}
        sys.stdout.flush()
        words = macros.substitute(args, os.environ["LOCAL_RANK"])
        return os.execvp(entrypoint, [entrypoint, *words])

    module.launch_agent = launch_agent


def patch_trl_command(module: Any) -> None:
    """`trl sft` builds the arguments, counts the cards, and starts its script on all of them."""
    stock = module.TrainingCommand.run

    @functools.wraps(stock)
    def run(self: Any, *positional: Any, **keywords: Any) -> Any:
        if not (flags.are_handed_down() and (sdk.is_installed() or launcher.world_size() > 1)):
            return stock(self, *positional, **keywords)
        import torch
        from trl.scripts.utils import TrlParser

        def find_the_launchers_flags(parser: Any, args: list[str], **_: Any) -> Any:
            return (parser.parse_known_args(args)[1],)

        def run_here(command: list[str], **_: Any) -> None:
            """So that a signal reaches the trainer, and its exit status the user."""
            as_a_launcher.close()
            sys.argv = command[1:]
            runpy.run_path(command[1], run_name="__main__")

        with ExitStack() as as_a_launcher:
            for owner, name, value in (
                (TrlParser, "parse_args_into_dataclasses", find_the_launchers_flags),
                (torch.accelerator, "device_count", lambda: 1),
                (module, "subprocess", SimpleNamespace(run=run_here)),
            ):
                as_a_launcher.enter_context(swapped(owner, name, value))
            return stock(self, *positional, **keywords)

    module.TrainingCommand.run = run
