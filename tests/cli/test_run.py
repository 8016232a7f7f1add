from pathlib import Path

import pytest

from optimum_gaudi_ext.cli import program
from optimum_gaudi_ext.cli.flags import Parser
from optimum_gaudi_ext.cli.main import main
from optimum_gaudi_ext.patching.early_load import mode_in_words
from tests.support.processes import gaudi_ext, script

pytestmark = pytest.mark.compat


def test_a_script_runs_as_python_would_run_it():
    Path("project").mkdir()
    script("NAME = 'neighbour'", "project/helper.py")
    code = "import sys, helper; print(__name__, helper.NAME, sys.argv, __file__); sys.exit(7)"
    result = gaudi_ext("run", script(code, "project/job.py"), "--help", "--", "a b", status=7)
    words = ["project/job.py", "--help", "--", "a b"]
    assert result.stdout == f"__main__ neighbour {words} {Path.cwd() / words[0]}\n"


def test_a_mistake_in_the_flags_is_one_message_but_the_scripts_own_error_keeps_its_traceback():
    code = "import optimum_gaudi_ext as g; g.GaudiConfig(use_fused_adam=3)"
    (line,) = gaudi_ext("run", script(code), status=2).stderr.splitlines()
    assert line.startswith("gaudi-ext: error: use_fused_adam")
    assert 'script.py", line 1' in gaudi_ext("run", script("int('x')"), status=1).stderr


def test_a_module_runs_as_python_would_run_it():
    script("import sys; print(__name__, sys.argv[1:], 'torch' in sys.modules)", "job.py")
    assert gaudi_ext("run", "-m", "job", "-m").stdout == "__main__ ['-m'] False\n"


@pytest.mark.parametrize("command", ["run", "rehearse"])
@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("nothing.py", "nothing.py"),
        ("-m no_such.module", "no module named no_such.module"),
        ("--cards 2 deepspeed a.py", "would launch the job twice"),
    ],
)
def test_a_program_that_cant_be_started(command, words, message, capsys):
    assert main([command, *words.split()]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "flags"),
    [
        ("--use_lazy_mode", {"use_lazy_mode": True}),
        ("--use-lazy-mode false --torch_compile", {"use_lazy_mode": False, "torch_compile": True}),
        ("--no_use_habana --shape_buckets=4 --", {"use_habana": False, "shape_buckets": 4}),
        (
            "--skip_replacements fused_rotary fused_rms_norm",
            {"skip_replacements": ["fused_rotary", "fused_rms_norm"]},
        ),
    ],
)
def test_our_flags_end_where_the_program_begins(words, flags):
    _, job = program.parse(Parser(), [*words.split(), "train", "--shape_buckets", "1"])
    assert (job.flags, job.words) == (flags, ["train", "--shape_buckets", "1"])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--learning_rate 1", "own flags come after its name"),
        ("--optim sgd", "comes after its name"),
        ("--shape_buckets -1", "0 or more"),
        ("--shape_buckets many", "invalid int value"),
        ("--skip_replacements nothing", "takes a list of names"),
        ("--unpatched --fp8", "can't reach an --unpatched program"),
    ],
)
def test_a_wrong_flag_is_refused_before_the_program_starts(words, message, capsys):
    assert main(["run", *words.split(), script("raise KeyError")]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "mode"),
    [
        ("--do_train --use_lazy_mode --bf16", "lazy"),
        ("--use_lazy_mode=True --torch_compile False", "lazy"),
        ("--use_lazy_mode False", "eager"),
        ("--use_lazy_mode --torch_compile_backend hpu_backend", "eager"),
        ("flags.json", None),
    ],
)
def test_the_mode_for_a_script_that_loads_the_sdk_itself(flags, mode):
    assert mode_in_words(flags.split()) == mode


@pytest.mark.parametrize(
    "first",
    [
        "torch",
        pytest.param(
            "habana_frameworks.torch.core",
            marks=pytest.mark.long(reason="a second fresh interpreter imports Transformers"),
        ),
    ],
)
def test_rehearse_lets_the_flags_decide_whatever_is_imported_first_and_reports_counts(first):
    code = f"""
        import {first}
        import torch
        from transformers import HfArgumentParser, Trainer
        from optimum_gaudi_ext import GaudiTrainingArguments
        (args,) = HfArgumentParser(GaudiTrainingArguments).parse_args_into_dataclasses()
        print(args.gaudi_plan.mode, torch.ones(2, device=args.device).sum().item())
    """
    result = gaudi_ext("rehearse", script(code), "--use_habana", "--use_lazy_mode")
    assert result.stdout == "lazy 2.0\n"
    assert "SIMULATED" in result.stderr
    assert "2 operators, 1 host reads, 1 graph cuts, 1 distinct graphs" in result.stderr
