"""Which device a run gets."""

from optimum_gaudi_ext.planning.decision import Decision
from optimum_gaudi_ext.planning.inputs import Host, Options
from optimum_gaudi_ext.planning.messages import GaudiError


def wants_cpu(options: Options, host: Host) -> bool:
    return options.use_cpu or host.accelerate_use_cpu


def decide_device(options: Options, host: Host) -> Decision[str]:
    """Until the SDK has loaded and counted its cards, this assumes that there is one."""
    if wants_cpu(options, host):
        return Decision("cpu", "--use_cpu" if options.use_cpu else "ACCELERATE_USE_CPU is set")
    if host.sdk_installed and host.cards != 0:
        if options.use_habana is False:
            return Decision("cpu", "--use_habana is false")
        _require_a_card_per_rank(host)
        return Decision("hpu", "the Gaudi SDK is installed and has a card")
    if options.use_habana and host.sdk_installed:
        raise GaudiError(
            "--use_habana was given and the Gaudi SDK is installed, but it finds no card. Check "
            "that `hl-smi` lists one, and that a container was started with --runtime=habana and "
            "HABANA_VISIBLE_DEVICES=all. To train on the CPU instead, pass --use_cpu."
        )
    if options.use_habana and host.incomplete_sdk:
        raise GaudiError(
            "--use_habana was given, but the Gaudi SDK is incomplete: habana_frameworks, in "
            f"{host.incomplete_sdk}, has no torch package. Install habana-torch-plugin, as in "
            "Intel's Gaudi image. To train on the CPU instead, pass --use_cpu."
        )
    stock_choice = host.other_accelerator or "cpu"
    if options.use_habana:
        return Decision(
            stock_choice,
            "the Gaudi SDK is not installed",
            "--use_habana was given, but the Gaudi SDK (habana_frameworks) is not installed, so "
            f"this runs on {'the CPU' if stock_choice == 'cpu' else stock_choice}. Run it in "
            "Intel's Gaudi image to use a card, or with `gaudi-ext rehearse` to simulate one.",
        )
    return Decision(stock_choice, "there is no Gaudi, and Transformers picks this")


def must_force_cpu(options: Options, host: Host, device: str) -> bool:
    """Whether Transformers needs `use_cpu` to keep off the HPU, or to allow bf16 and gloo."""
    has_card = host.sdk_installed and host.cards != 0
    return device == "cpu" and (wants_cpu(options, host) or has_card or bool(options.use_habana))


def _require_a_card_per_rank(host: Host) -> None:
    limits = {"this machine has": host.cards, "HABANA_VISIBLE_MODULES names": host.visible_modules}
    for source, cards in limits.items():
        if cards is not None and host.local_ranks > cards:
            raise GaudiError(
                f"{host.local_ranks} processes were started here, and each needs a card of its "
                f"own, but {source} {cards}. Start at most {cards}."
            )
