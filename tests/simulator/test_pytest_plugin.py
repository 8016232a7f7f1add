"""The fixture, as a user's own test suite has it."""

import re
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.support.processes import ROOT, python, script

pytestmark = pytest.mark.compat
SUITE = """
    import importlib.util, os
    import pytest

    def test_fails(simulated_gaudi, tmp_path):
        import torch
        total = torch.ones(3, device=simulated_gaudi.load(lazy=True), requires_grad=True).sum()
        total.backward()
        print(total.device, total.item())
        assert simulated_gaudi.counts().host_reads == 0

    def test_others_have_no_sdk():
        spec = importlib.util.find_spec("habana_frameworks")
        assert spec is None or "optimum_gaudi_ext" not in spec.origin
"""
MORE = """
    import os
    import pytest

    def test_before(): pass

    @pytest.mark.parametrize("lazy", [True, False])
    def test_arguments_choose_the_mode(simulated_gaudi, lazy):
        from tests.support import tiny
        trainer = tiny.trainer(use_lazy_mode=lazy)
        trainer.train()
        assert (simulated_gaudi.counts().graph_cuts > 0) == lazy

    def test_skips(simulated_gaudi):
        pytest.skip("not today")

    def test_crashes(simulated_gaudi):
        os._exit(9)
"""


def run_suite(*flags, status=1, **options):
    script('pytest_plugins = ["optimum_gaudi_ext.simulator.pytest_plugin"]', "conftest.py")
    result = python("-m", "pytest", "--junitxml=all.xml", *flags, status=status, **options)
    cases = ElementTree.parse("all.xml").iter("testcase")
    return {case.get("name"): [part.tag for part in case] for case in cases}, result.stdout


def test_only_the_test_that_asks_gets_a_device_and_its_failure_is_reported_as_usual():
    outcomes, output = run_suite(script(SUITE, "test_own.py"))
    assert outcomes == {"test_fails": ["failure"], "test_others_have_no_sdk": []}
    assert "assert 1 == 0" in output
    assert "hpu:0 3.0" in output


def test_a_simulator_that_cannot_be_built_fails_only_its_tests():
    env = {"CXX": "no-such-compiler", "GAUDI_SIMULATOR_CACHE": "empty"}
    outcomes, output = run_suite(script(SUITE, "test_own.py"), env=env)
    assert outcomes == {"test_fails": ["failure"], "test_others_have_no_sdk": []}
    assert "needs a C++20 compiler" in output


@pytest.mark.long(reason="A new interpreter for each test of its suite, and three of them train")
def test_modes_skips_crashes_and_the_manuals_example_under_xdist():
    manual = (ROOT / "docs/simulator.md").read_text()
    Path("test_own.py").write_text(re.findall(r"```py\n(.*?)```", manual, re.DOTALL)[-1])
    script(MORE, "test_more.py")
    outcomes, output = run_suite("-n", "1", "-rs")
    assert outcomes == {
        "test_before": [],
        "test_arguments_choose_the_mode[True]": [],
        "test_arguments_choose_the_mode[False]": [],
        "test_skips": ["skipped"],
        "test_crashes": ["failure"],
        "test_a_step_reads_nothing": [],
    }
    assert "ended early, with status 9" in output
    assert "not today" in output
