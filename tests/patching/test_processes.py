"""What only new interpreters can show: the order of imports, children and launchers."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.patching.programs import STEPS, WITH_A_LOOP, WITH_A_TRAINER, mode_of, seen, written
from tests.patching.test_trl_commands import configured
from tests.support.processes import NO_EXTRAS, environment, free_port, gaudi_ext, python, script

pytestmark = pytest.mark.compat
MANY_IMPORTS = pytest.mark.long(reason="three or more new interpreters import Transformers")
LAUNCHERS = {
    "torchrun": "torchrun --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}",
    "accelerate": "accelerate launch --multi_gpu --num_processes 2 --main_process_port {port}",
    "deepspeed": "deepspeed --num_gpus 2 --master_addr 127.0.0.1 --master_port {port}",
}


def on_a_card(*words, command="run", env=NO_EXTRAS, **options):
    return gaudi_ext(command, *words, simulated=True, env=env, **options)


def test_a_loop_that_seeds_first_trains_in_the_mode_of_the_variable():
    result = on_a_card(written(WITH_A_LOOP), env=NO_EXTRAS | {"PT_HPU_LAZY_MODE": "1"})
    assert (seen()["device"], mode_of(seen()["plan"])) == ("hpu", "lazy")
    assert "warning" not in result.stderr


def test_a_parent_takes_no_card_and_hands_on_our_flags_but_nothing_that_the_sdk_wrote():
    child = "import os, sitecustomize as s; print(*sorted(os.environ), s.__file__)"
    parent = f"""
        import subprocess, sys, torch, transformers
        transformers.TrainingArguments("out")
        assert not torch.hpu._initialized
        subprocess.run([sys.executable, "-c", {child!r}], check=True)
        subprocess.run([sys.executable, *sys.argv[1:]], check=True)
    """
    words = ["--use_lazy_mode", script(parent, "parent.py"), written(WITH_A_TRAINER), *STEPS]
    result = on_a_card(*words)
    *names, hidden = result.stdout.splitlines()[0].split()
    assert not [name for name in names if name.startswith(("HLS_", "MASTER_", "PT_HPU_"))]
    assert hidden.endswith("tests/support/site/sitecustomize.py")
    assert mode_of(seen()["plan"]) == "lazy"
    assert result.stderr.count("Gaudi plan") == 1

    opened = """
        import sys, torch
        sys.modules["optimum_gaudi_ext"] = None
        import transformers
        transformers.AutoModelForCausalLM.from_pretrained("out")
        Settings = type("Settings", (transformers.TrainingArguments,), {})
        print(torch.load("out/training_args.bin", weights_only=False).max_steps)
    """
    assert python(script(opened, "open.py"), env=NO_EXTRAS).stdout == "4\n"


@pytest.mark.parametrize(
    ("cards", "launcher"),
    [
        ("--cards 2", "torchrun"),
        pytest.param("--cards 2", None, marks=MANY_IMPORTS),
        pytest.param("--cards 2", "accelerate", marks=MANY_IMPORTS),
        *(pytest.param("", launcher, marks=MANY_IMPORTS) for launcher in LAUNCHERS),
    ],
)
def test_each_launcher_gives_one_job_whose_ranks_have_our_classes(cards, launcher):
    start = LAUNCHERS.get(launcher, "").format(port=free_port()).split()
    name = written(f"    open('started', 'a').write('.')\n{WITH_A_TRAINER}")
    env = {} if launcher == "deepspeed" else NO_EXTRAS
    result = on_a_card(*cards.split(), "--use_lazy_mode", *start, name, *STEPS, env=env)
    assert Path("started").read_text() == ".."
    assert [(mode_of(seen(n)["plan"]), seen(n)["size"]) for n in (0, 1)] == [("lazy", 2)] * 2
    assert result.stderr.count("Gaudi plan") == 1


@pytest.mark.parametrize(
    ("before", "after", "ranks"),
    [
        ("--shape_buckets 1 --nnodes 2", "", 1),
        pytest.param("--cards 2", "", 2, marks=MANY_IMPORTS),
        pytest.param("", "--nproc_per_node 2", 2, marks=MANY_IMPORTS),
        pytest.param("--cards 2", "--num_processes 2 --multi_gpu", 2, marks=MANY_IMPORTS),
    ],
)
def test_rehearse_follows_trls_command_into_its_processes(before, after, ranks):
    words = ["--steps=2", "--report", "report.json", *before.split(), "trl", *configured("dpo")]
    result = on_a_card(*words, *after.split(), command="rehearse", env={})
    summaries = json.loads(Path("report.json").read_text())["ranks"]
    found = [(one["rank"], one["steps"], one["ending"]) for one in summaries]
    assert found == [(rank, 2, "stopped") for rank in range(ranks)]
    assert result.stderr.count("Gaudi plan") == 1


@MANY_IMPORTS
def test_train_is_a_program_too():
    configured("sft")
    words = "train --model model --data data/train.jsonl --max_steps 2 --output_dir out"
    on_a_card("--cards", 2, "--use_lazy_mode", *words.split(), "--sample_length", 0)
    assert Path("out/model.safetensors").exists()


def test_a_command_that_is_no_python_takes_our_place_and_its_children_get_one_message():
    script("from optimum_gaudi_ext import GaudiConfig; GaudiConfig(use_fused_adam=3)")
    Path("job").write_text(f'#!/bin/sh\necho $$ "$1"\nexec {sys.executable} script.py\n')
    os.chmod("job", 0o755)
    command = [sys.executable, "-m", "optimum_gaudi_ext", "run", "./job", "a b"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    process = subprocess.Popen(command, env=environment(False), **pipes)
    printed, error = process.communicate()
    assert (printed, process.returncode) == (f"{process.pid} a b\n", 2)
    assert error.startswith("gaudi-ext: error: use_fused_adam")


def test_a_launcher_in_a_shell_script_is_refused_under_cards():
    script("import time; time.sleep(60)")
    launch = f"mpirun --allow-run-as-root --oversubscribe -n 2 {sys.executable} script.py"
    Path("job").write_text(f"#!/bin/sh\nexec {launch}\n")
    os.chmod("job", 0o755)
    assert "would launch the job twice" in gaudi_ext("run", "--cards", 2, "./job", status=2).stderr
