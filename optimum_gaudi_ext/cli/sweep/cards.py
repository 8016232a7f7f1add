"""Shares the cards, and the cores, among the trials that run at once."""

import os
import re
import sys

from optimum_gaudi_ext.cli.flags import parse_bool
from optimum_gaudi_ext.cli.sweep.job import Job
from optimum_gaudi_ext.planning.messages import GaudiError
from optimum_gaudi_ext.runtime import child, environment, sdk
from optimum_gaudi_ext.runtime.hl_smi import ask_hl_smi

_SECONDS = 120
_COUNT = "from optimum_gaudi_ext.runtime import sdk; print('cards:', sdk.card_count())"


def share_cards(parallel: int, job: Job) -> list[dict[str, str]]:
    """The environment variables of each trial that runs at once: its card, and its cores."""
    shared = {}
    if parallel > 1 and "OMP_NUM_THREADS" not in os.environ:
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        shared["OMP_NUM_THREADS"] = str(max(cores // parallel, 1))
    modules = _named_modules()
    if not modules and parallel > 1 and sdk.is_installed() and not _keeps_off_the_cards(job):
        modules = _modules_of_this_machine()  # One trial alone takes whichever card is free.
    if not modules or _keeps_off_the_cards(job):
        return [shared] * parallel
    if parallel > len(modules):
        raise GaudiError(
            f"--parallel {parallel} needs a card for each trial, but there are only the modules "
            f"{','.join(modules)}. Lower it to {len(modules)}."
        )
    # The second picks the card; without the first, the SDK takes another if that one is busy.
    return [
        {**shared, "HABANA_VISIBLE_MODULES": module, "HLS_MODULE_ID": module}
        for module in modules[:parallel]
    ]


def _keeps_off_the_cards(job: Job) -> bool:
    given = {name: parse_bool(value or "true") for name, value in job.given().items()}
    on_cpu = given.get("use_cpu") or environment.is_true("ACCELERATE_USE_CPU")
    return on_cpu or given.get("use_habana") is False


def _named_modules() -> list[str]:
    listed = os.environ.get("HABANA_VISIBLE_MODULES", "").replace(" ", "")
    if listed and not re.fullmatch(r"\d+(,\d+)*", listed):
        raise GaudiError(f"HABANA_VISIBLE_MODULES must be module ids such as 0,1, not {listed!r}.")
    return list(dict.fromkeys(re.findall(r"\d+", listed)))


def _modules_of_this_machine() -> list[str]:
    """A container may have any of the machine's modules, and only `hl-smi` says which."""
    cards = ask_hl_smi(_SECONDS)[1] or []
    if modules := {card.module_id for card in cards if card.module_id.isdecimal()}:
        return sorted(modules, key=int)
    count = re.search(r"cards: (\d+)", child.run([sys.executable, "-c", _COUNT], _SECONDS).output)
    if count is None:
        raise GaudiError(
            "Neither hl-smi nor the SDK says which cards there are. Name them, as in "
            "HABANA_VISIBLE_MODULES=0,1; `gaudi-ext doctor` checks the host."
        )
    return [str(module) for module in range(int(count[1]))]
