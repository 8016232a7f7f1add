"""The private names of TRL that our trainers rely on. `training/upstream.py` checks them."""

from optimum_gaudi_ext.training.upstream import By, Name

_METRICS, _ON_THE_HOST = "TRL's metrics", "scoring completions on the host"


def _owner(method: str) -> str:
    return f"trl.trainer.{method.lower()}_trainer:{method}Trainer"


def _of_static_loss(method: str) -> tuple[Name, ...]:
    held = ("_metrics", "_total_train_tokens", "_tp_size")
    return tuple(Name(_owner(method), name, _METRICS, By.BUILT, "trainer") for name in held)


def _of_preferences(method: str) -> tuple[Name, ...]:
    return (
        *_of_static_loss(method),
        Name(_owner(method), "_compute_loss", "a loss with no read", is_minor=True),
        Name(_owner(method), "compute_ref_log_probs", "the reference's scores"),
    )


def _of_online(method: str) -> tuple[Name, ...]:
    owner, steps = _owner(method), ("_generate", "_calculate_rewards", "_prepare_inputs")
    module, functions = owner.partition(":")[0], ("gather", "gather_object", "nanmin", "nanmax")
    return (
        Name(owner, "_metrics", _METRICS, By.BUILT, "trainer"),
        Name(owner, "_get_per_token_logps_and_entropies", _ON_THE_HOST),
        *(Name(owner, name, _ON_THE_HOST) for name in steps),
        Name(owner, "_compute_loss", "metrics with no read", is_minor=True),
        *(Name(module, name, "metrics with no read", is_minor=True) for name in functions),
    )


SFT = _of_static_loss("SFT")
DPO = _of_preferences("DPO")
KTO = (*_of_preferences("KTO"), Name(_owner("KTO"), "_compute_kl_logps", "the KL estimate"))
GRPO = _of_online("GRPO")
RLOO = _of_online("RLOO")
