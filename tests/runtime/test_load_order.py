"""Import order, which only a new interpreter can show."""

import json
from pathlib import Path

import pytest

from tests.support.cases import config_file
from tests.support.processes import NO_EXTRAS, gaudi_ext, python, script

pytestmark = pytest.mark.compat
TRAIN = """
import warnings
from optimum_gaudi_ext import GaudiTrainingArguments
args = GaudiTrainingArguments("out", use_habana=True, use_lazy_mode=True)
import torch
from habana_frameworks.torch.utils.internal import is_lazy
weight = torch.ones(2, device=args.device, requires_grad=True)
(weight * 3).sum().backward()
print(args.gaudi_plan.mode, is_lazy(), weight.grad.device, weight.grad.tolist())
"""
LAZY, EAGER = "lazy True hpu:0 [3.0, 3.0]\n", "eager False hpu:0 [3.0, 3.0]\n"
SORTED_IMPORTS = "import torch\nfrom transformers import Trainer\n"


@pytest.mark.parametrize("simulated", [False, True])
def test_importing_the_package_changes_nothing(simulated):
    code = """
        import os, sys
        def refuse_processes(event, arguments):
            assert event != "subprocess.Popen"
        sys.addaudithook(refuse_processes)
        before = dict(os.environ)
        from optimum_gaudi_ext import GaudiConfig
        assert not {"torch", "transformers", "habana_frameworks"} & set(sys.modules)
        assert os.environ == before
    """
    assert python(script(code), simulated=simulated).stderr == ""


@pytest.mark.parametrize("autoload", [None, "1"])
def test_importing_the_classes_leaves_the_sdk_unloaded_and_torch_as_it_was(autoload):
    code = """
        import os, sys
        from optimum_gaudi_ext import GaudiTrainingArguments
        import torch
        print("habana_frameworks.torch" in sys.modules, os.environ.get("PT_HPU_AUTOLOAD"))
        print(torch.accelerator.current_accelerator.__module__)
    """
    env = {"PT_HPU_AUTOLOAD": autoload} if autoload else {}
    output = python(script(code), simulated=True, env=env).stdout
    assert output.split() == ["False", str(autoload), "torch.accelerator"]


@pytest.mark.parametrize(
    "first",
    [
        "from optimum_gaudi_ext import GaudiTrainingArguments; import peft",
        "from optimum_gaudi_ext.trl import GaudiSFTTrainer",
        # A base install. With PEFT there, Transformers asks for the accelerator at another moment.
        "import sys; sys.modules.update(peft=None, deepspeed=None, datasets=None)\n"
        "from optimum_gaudi_ext import GaudiConfig, GaudiTrainer, GaudiTrainingArguments",
    ],
    ids=["peft", "trl", "no extras"],
)
def test_the_flag_alone_gives_lazy_mode_whatever_is_imported_after_us(first):
    later = "from transformers import GPT2LMHeadModel, Trainer, pipeline"
    assert python(script(f"{first}\n{later}\n{TRAIN}"), simulated=True).stdout == LAZY


def test_torch_first_fixes_eager_mode_and_the_warning_has_the_fix():
    result = python(script(SORTED_IMPORTS + TRAIN), simulated=True)
    assert result.stdout == EAGER
    assert result.stderr.count("GaudiWarning") == 1
    assert "script.py:" in result.stderr
    assert "gaudi-ext run" in result.stderr


def test_transformers_first_in_lazy_mode_is_one_error_and_each_of_its_fixes_works():
    name, lazy = script(SORTED_IMPORTS + TRAIN), {"PT_HPU_LAZY_MODE": "1"}
    error = python(name, simulated=True, env=lazy, status=1).stderr.splitlines()[-1]
    assert all(fix in error for fix in ("gaudi-ext run", "PT_HPU_AUTOLOAD=1", "isort: skip"))
    assert python(name, simulated=True, env={**lazy, "PT_HPU_AUTOLOAD": "1"}).stdout == LAZY
    assert gaudi_ext("run", name, simulated=True).stdout == LAZY


def test_torch_alone_may_come_first_in_lazy_mode():
    name = script("import torch\n" + TRAIN)
    assert python(name, simulated=True, env={"PT_HPU_LAZY_MODE": "1"}).stdout == LAZY


def test_the_list_files_are_private_outlive_a_forked_child_and_go_at_exit():
    config_file(autocast_fp32_ops=["softmax"])
    code = """
        import json, os, sys
        from optimum_gaudi_ext import GaudiTrainingArguments
        GaudiTrainingArguments("out", bf16=True, gaudi_config_name="gaudi_config.json")
        if os.fork() == 0:
            sys.exit()
        os.wait()
        files = [value for name, value in os.environ.items() if name.endswith("_OPS_LIST")]
        paths = [*files, os.path.dirname(files[0])]
        print(json.dumps({path: os.stat(path).st_mode & 0o77 for path in paths}))
    """
    access_for_others = json.loads(python(script(code), env=NO_EXTRAS, simulated=True).stdout)
    assert list(access_for_others.values()) == [0, 0, 0]
    assert not any(Path(path).exists() for path in access_for_others)


@pytest.mark.parametrize("left", ["habana_frameworks", "habana_frameworks/torch/lib"])
def test_an_empty_package_of_the_sdks_name_is_no_sdk(left):
    Path(left).mkdir(parents=True)
    Path("habana_frameworks/__init__.py").touch()
    code = """
        from optimum_gaudi_ext import GaudiError, GaudiTrainingArguments
        from tests.support import tiny
        print(tiny.trainer().train().global_step)
        try:
            GaudiTrainingArguments("out", use_habana=True)
        except GaudiError as error:
            print(error)
    """
    *_, steps, error = python(script(code), env=NO_EXTRAS).stdout.splitlines()
    assert steps == "4"
    assert "the Gaudi SDK is incomplete" in error
