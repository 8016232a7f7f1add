"""What the launcher (torchrun, accelerate, mpirun or deepspeed) says of this job."""

import os

from optimum_gaudi_ext.planning.messages import GaudiError
from optimum_gaudi_ext.runtime import environment


def world_size() -> int:
    return _first_number("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE") or 1


def local_size() -> int | None:
    """The processes on this machine, if the launcher tells."""
    return _first_number("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "LOCAL_SIZE")


def is_a_rank_of_torchrun() -> bool:
    """RANK alone does not say so: clusters set it for each machine's launcher too."""
    return "TORCHELASTIC_RUN_ID" in os.environ


def visible_modules() -> int | None:
    listed = os.environ.get("HABANA_VISIBLE_MODULES")
    return len(listed.split(",")) if listed else None


def meet_on_this_machine() -> None:
    """mpirun names no meeting point. The SDK picks one when it loads, but a CPU run has none."""
    if world_size() > 1 and world_size() == local_size() and "MASTER_ADDR" not in os.environ:
        environment.write({"MASTER_ADDR": "127.0.0.1"})


def require_one_job(joined: int, cpu_option: str) -> None:
    if joined == 1 < world_size():
        raise GaudiError(
            f"The launcher started {world_size()} processes, but each would train alone. On the "
            f"CPU, pass {cpu_option}. On a device, each process needs LOCAL_RANK, RANK and "
            "WORLD_SIZE: `gaudi-ext run --cards N` sets them."
        )


def _first_number(*names: str) -> int | None:
    return next((int(os.environ[n]) for n in names if os.environ.get(n, "").isdecimal()), None)
