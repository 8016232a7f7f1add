"""The package as users get it: from a wheel, a git URL or the Dockerfile's commands."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from importlib.metadata import requires
from pathlib import Path

import pytest

from tests.support import tiny
from tests.support.processes import ROOT

INTELS_TORCH = "2.11.0a0+git009b5f6"
FROM_GIT = pytest.mark.long(reason="pip clones and builds the project, then two interpreters train")


def shell(command, **variables):
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(
        command, shell=True, env={**inherited, **variables}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def new_environment(folder):
    shell(f"{sys.executable} -m venv {folder}")
    return next(Path(folder).glob("lib/python*/site-packages"))


def fake_distribution(site, name, version):
    (site / f"{name}-{version}.dist-info").mkdir()
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    (site / f"{name}-{version}.dist-info/METADATA").write_text(metadata)
    (site / name).mkdir()
    (site / name / "__init__.py").touch()


def torch_version(python):
    return shell(
        f"{python} -c \"import importlib.metadata as m; print(m.version('torch'))\""
    ).strip()


def test_requirements_are_lower_bounds_and_leave_torch_alone():
    base = [line for line in requires("optimum-gaudi-ext") if "extra ==" not in line]
    assert "torch" in base
    assert not [line for line in base if line.startswith(("trl", "diffusers", "sentence"))]
    assert all(re.fullmatch(r"[\w-]+(>=[\d.]+)?", line) for line in base)


@pytest.mark.compat
@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=FROM_GIT)])
def test_the_commands_work_when_installed_outside_the_checkout(source):
    if source == "wheel":
        shell(f"{sys.executable} -m build --outdir dist {ROOT}")  # By way of the sdist.
    site = new_environment("venv")
    package = "dist/*.whl" if source == "wheel" else f"git+{ROOT.as_uri()}"
    shell(f"venv/bin/pip install --no-deps {package}")
    # The dependencies are borrowed. A folder named so brings no editable install with it.
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    assert "venv/lib" in shell(
        "venv/bin/python -c 'import optimum_gaudi_ext as g; print(g.__file__)'"
    )
    assert (site / "optimum_gaudi_ext/py.typed").exists()

    Path("data.txt").write_text("some text " * 100)
    job = f"train --model {tiny.save_language_model('tiny')} --data data.txt --max_length 16"
    assert " on cpu" in shell(f"venv/bin/gaudi-ext {job}")
    assert " on hpu:0" in shell(f"venv/bin/gaudi-ext rehearse {job} --use_lazy_mode")


@pytest.mark.long(reason="pip installs every dependency from the index")
def test_the_dockerfiles_commands_keep_intels_torch():
    fake_distribution(new_environment("image"), "torch", INTELS_TORCH)
    dockerfile = (ROOT / "Dockerfile.gaudi").read_text().replace("\\\n", " ")
    for sources in re.findall(r"^COPY (.+) \S+$", dockerfile, re.MULTILINE):
        for name in sources.split():
            (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, name)
    for command in re.findall(r"^RUN (.+)$", dockerfile, re.MULTILINE):
        shell(command, PATH=f"{Path('image/bin').absolute()}:{os.environ['PATH']}")
    assert torch_version("image/bin/python") == INTELS_TORCH
    assert "rehearse" in shell("image/bin/gaudi-ext --help")


@pytest.mark.long(reason="pip installs every dependency from the index")
def test_make_keeps_intels_torch_where_the_sdk_is():
    Path("image").mkdir()
    fake_distribution(Path("image"), "torch", INTELS_TORCH)
    fake_distribution(Path("image"), "habana_frameworks", "1.24.1")
    image = {"PYTHONPATH": str(Path("image").absolute()), "PYTHON": sys.executable}
    shell(f"{ROOT}/scripts/make-venv venv {ROOT}", **image)
    assert "include-system-site-packages = true" in Path("venv/pyvenv.cfg").read_text()
    assert not list(Path("venv").glob("lib/*/site-packages/torch"))
    assert INTELS_TORCH in Path("venv/keep-torch.txt").read_text()
