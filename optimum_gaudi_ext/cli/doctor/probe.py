"""The child process of `doctor`. It notes each stage before it starts, as any may be its last."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from optimum_gaudi_ext.cli.doctor.import_check import ImportCheck
from optimum_gaudi_ext.planning.inputs import Host, OpLists, SdkMode
from optimum_gaudi_ext.planning.messages import GaudiError
from optimum_gaudi_ext.planning.mode import decide_sdk_mode
from optimum_gaudi_ext.runtime import sdk
from optimum_gaudi_ext.runtime.host import read_host, with_devices
from optimum_gaudi_ext.runtime.imports import sdk_held_back


def main(flags: list[str], answer: str, kernels: bool = False) -> None:
    check = ImportCheck()

    @contextmanager
    def stage(name: str) -> Iterator[None]:
        check.stage = name
        check.save(Path(answer), flags)
        try:
            yield
        except GaudiError as error:
            cause = error.__cause__ if name == "sdk" else None
            check.failures[name] = _described(cause) if cause else str(error)
        except Exception as error:
            check.failures[name] = _described(error)

    with stage("torch"), sdk_held_back():
        importlib.import_module("torch")
    if not check.failures:
        # In the order of the arguments: plan, load the SDK as planned, and plan with its cards.
        host, request, plan = read_host(), None, None
        with stage("transformers"):
            from optimum_gaudi_ext.cli.doctor.flags import read_request
        if not check.failures:
            with stage("plan"):
                request = read_request(flags, host, check)
                plan = request and request.plan(host, check)
        if host.sdk_installed and not check.bad_flag:
            with stage("sdk"):
                mode = (plan and plan.sdk_mode) or _default_mode(host)
                sdk.load(mode, plan.autocast_ops if plan else OpLists())
                host = with_devices(host)
                check.cards = host.cards
            if request and plan and "sdk" not in check.failures:
                with stage("plan"):
                    if flags[:1] == ["train"] and not host.cards:  # Its defaults are a card's.
                        request = read_request(flags, host, check) or request
                    plan = request.plan(host, check)
        if kernels and plan and not check.failures:
            with stage("kernels"):
                from optimum_gaudi_ext.cli.doctor.kernels import check_kernels

                check.kernels = check_kernels(plan)
    check.stage = None
    check.save(Path(answer), flags)


def _default_mode(host: Host) -> SdkMode:
    try:
        return decide_sdk_mode(None, host).value
    except GaudiError:  # The check of the variables reports it.
        return "eager"


def _described(error: BaseException) -> str:
    """With its first cause, since Transformers wraps a failed import in an error of its own."""
    first = error
    while first.__cause__:
        first = first.__cause__
    return "\n".join(f"{type(one).__name__}: {one}" for one in dict.fromkeys((error, first)))
