"""No extra replaces Intel's torch or its fork of DeepSpeed, whatever it brings with it."""

import json
import sys
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.project.test_install import INTELS_TORCH, fake_distribution, new_environment, shell
from tests.support.processes import ROOT

INTELS = {"torch": INTELS_TORCH, "deepspeed": "0.16.1+hpu.synapse.v1.22.0"}
EXTRAS = metadata.metadata("optimum-gaudi-ext").get_all("Provides-Extra")


def replacing(wanted):
    """The requirements that Intel's builds fail, of `wanted` and all that it needs in turn."""
    waiting, seen, found = [("you", Requirement(wanted))], set(), []
    while waiting:
        asker, needed = waiting.pop()
        if (name := canonicalize_name(needed.name)) in INTELS:
            if needed.url or not needed.specifier.contains(INTELS[name], prereleases=True):
                found.append(f"{asker} needs {needed}")
            continue
        for extra in {"", *needed.extras} - {one for other, one in seen if other == name}:
            seen.add((name, extra))
            for one in map(Requirement, metadata.requires(name) or ()):
                if one.marker is None or one.marker.evaluate({"extra": extra}):
                    waiting.append((name, one))
    return found


@pytest.mark.parametrize("extra", EXTRAS)
def test_by_the_requirements_of_what_is_installed(extra):
    try:
        assert replacing(f"optimum-gaudi-ext[{extra}]") == []
    except metadata.PackageNotFoundError as missing:
        pytest.skip(f"{missing.name} is in another of make's environments")


def test_that_check_finds_trls_own_extra():
    pytest.importorskip("trl")
    (found,) = replacing("trl[deepspeed]")
    assert found.startswith("trl needs deepspeed>=")


@pytest.mark.long(reason="pip resolves every dependency from the index")
@pytest.mark.parametrize("extras", ["dev,qlora,sentence-transformers", "habana"])
def test_by_what_pip_would_do(extras):
    site = new_environment("image")
    for name, version in INTELS.items():
        fake_distribution(site, name, version)
    pip = f"{sys.executable} -m pip --python image/bin/python"
    shell(f"{pip} install --quiet --dry-run --report report.json '{ROOT}[{extras}]'")
    planned = json.loads(Path("report.json").read_text())["install"]
    names = {canonicalize_name(one["metadata"]["name"]) for one in planned}
    assert "transformers" in names
    assert not names & INTELS.keys()
