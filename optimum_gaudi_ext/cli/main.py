"""Picks the subcommand, and turns a user's mistake into one message and exit status 2."""

import importlib
import os
import signal
import sys
from collections.abc import Sequence

from optimum_gaudi_ext import __version__
from optimum_gaudi_ext.cli import messages
from optimum_gaudi_ext.cli.flags import Parser
from optimum_gaudi_ext.planning.messages import GaudiError

COMMANDS = {
    "train": "fine-tune a causal language model on your own data",
    "estimate": "say whether a `train` job fits a card, from the model's config alone",
    "run": "run a script, a module or a command such as `trl sft` on a Gaudi, unchanged",
    "doctor": "check this host, and show the plan that flags would give",
    "rehearse": "run the same on a simulated Gaudi, and say what will be slow",
    "sweep": "search hyperparameters with Optuna, one process per trial",
}


def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    parser = Parser(prog="gaudi-ext", description="Train Hugging Face models on Intel Gaudi.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    command = parser.parse_args(argv[:1]).command

    messages.shorten_our_warnings(argv)
    try:
        # Imported late: each command decides when torch may load.
        importlib.import_module(f"optimum_gaudi_ext.cli.{command}").main(argv[1:])
    except GaudiError as error:
        return messages.show_error(error, argv)
    except (KeyboardInterrupt, BrokenPipeError) as error:
        if command in ("run", "rehearse"):  # In a user's script, the place is of interest.
            raise
        if isinstance(error, BrokenPipeError):  # Or the flush at exit fails again.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 128 + signal.SIGPIPE
        print("gaudi-ext: interrupted.", file=sys.stderr)
        return 128 + signal.SIGINT
    return 0
