import dataclasses
import re
from pathlib import Path

import pytest

import optimum_gaudi_ext
from optimum_gaudi_ext import simulator, trl
from optimum_gaudi_ext.training.fields import GaudiFields
from optimum_gaudi_ext.training.removed_flags import REMOVED
from tests.support.processes import ROOT, gaudi_ext, python, script

MANUAL = "\n".join(page.read_text() for page in sorted((ROOT / "docs").glob("*.md")))


def test_every_public_name_and_flag_is_in_the_manual():
    names = [*optimum_gaudi_ext.__all__, *simulator.__all__, *trl.__all__, *REMOVED]
    names += [field.name.removesuffix("_eval") for field in dataclasses.fields(GaudiFields)]
    assert [name for name in names if not re.search(rf"\b{name}\b", MANUAL)] == []


@pytest.mark.long
def test_the_example_of_the_api_page_runs():
    (example,) = re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)
    assert "train_loss" in gaudi_ext("rehearse", script(example)).stdout


@pytest.mark.long
@pytest.mark.parametrize("system", ["stock", "ours"])
def test_the_benchmarks_path_for_a_card_runs(system):
    env = {"PT_HPU_LAZY_MODE": "1", "PT_HPU_AUTOLOAD": "1"}
    flags = ["tokens", "--system", system, "--steps", "2"]
    result = python(Path(ROOT, "benchmarks/workload.py"), *flags, simulated=True, env=env)
    assert '"warm": ' in result.stdout
