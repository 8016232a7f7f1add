"""Refuses the settings of TRL's configs that hand a part of the work to vLLM."""

from typing import Any

from optimum_gaudi_ext.planning.messages import GaudiError

# The switch, the address of its server, and what to do without one.
_SERVERS = (
    ("use_vllm", "vllm_server_base_url", "generate with the model that trains"),
    ("use_teacher_server", "teacher_model_server_url", "run the teacher on the card"),
)


def refuse_vllm(arguments: Any) -> None:
    """Call this for a run on the HPU. A config with an address and no switch always needs it."""
    for switch, address, instead in _SERVERS:
        if getattr(arguments, switch, False):
            raise GaudiError(
                f"--{switch} needs vLLM, which is not supported on Gaudi. Turn it off to {instead}."
            )
        if hasattr(arguments, address) and not hasattr(arguments, switch):
            raise GaudiError(
                f"The trainer of {type(arguments).__name__} always needs a vLLM server "
                f"(--{address}), which is not supported on Gaudi. TRL's GRPOTrainer and "
                "DistillationTrainer need none."
            )
