"""The same `gaudi-ext train` command goes on, on however many cards it gets, as if unbroken."""

import contextlib
import io
import json
import os
import signal
import warnings
from collections import defaultdict
from pathlib import Path

import pytest
from transformers import BloomConfig, BloomForCausalLM

from optimum_gaudi_ext import GaudiTrainer
from optimum_gaudi_ext.cli.main import main
from tests.cli.train_jobs import stored_tensors
from tests.parallel.test_deepspeed import ON_CPU, zero
from tests.support import runs, tiny
from tests.support.processes import free_port

JOB = (
    "train --model tiny --data data.jsonl --eval_data held.jsonl --max_length 24 --dtype fp32 "
    "--num_train_epochs 2 --learning_rate 1e-2 --logging_steps 2 --sample_length 0 --report_to none"
)
EAGER, LORA = "--torch_compile False", "--lora_rank 2"
TORCHS_ADAMW = "--gaudi_config_name unfused.json"  # As under FSDP. The fused one's epsilon differs.


def fsdp(version, state="FULL"):
    config = {"version": version, "state_dict_type": f"{state}_STATE_DICT"}
    return f"--fsdp full_shard --fsdp_config {json.dumps(config, separators=(',', ':'))}"


def write_inputs(packed):
    """The records fill 21 rows, so an epoch has two steps of 8 rows and one of 5."""
    model = tiny.model("llama", vocabulary=257, num_hidden_layers=1)
    if not packed:  # Bloom takes no positions.
        model = BloomForCausalLM(BloomConfig(vocab_size=257, hidden_size=16, n_layer=1, n_head=2))
    model.save_pretrained("tiny")
    tiny.byte_tokenizer().save_pretrained("tiny")
    Path("unfused.json").write_text('{"use_fused_adam": false}')
    texts = [f"{n:02}" + "abcdefgh"[: 6 + n % 3] for n in range(42 if packed else 21)]
    for name, part in (("data", texts), ("held", texts[:3])):
        Path(f"{name}.jsonl").write_text("\n".join(json.dumps({"text": one}) for one in part))


def until_preempted(words, stop):
    """Notes each row that is learnt, with its step."""

    def training_step(self, model, inputs, *rest):
        step, learnt = self.state.global_step + 1, (inputs["labels"] != -100).any(1)
        rows = [[*filter(None, row)] for row in inputs["input_ids"][learnt].tolist()]  # 0 pads.
        with Path(f"{self.args.output_dir}.rows").open("a") as file:
            file.write(json.dumps([step, rows]) + "\n")
        if step == stop:
            os.kill(os.getpid(), signal.SIGTERM)
        return usual(self, model, inputs, *rest)

    if "RANK" not in os.environ:  # As torchrun starts one card.
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1")
        os.environ["MASTER_PORT"] = str(free_port())
    if "--deepspeed" in words:
        Path(mine := f"zero-{os.getpid()}").write_text(json.dumps(zero(3)))
        os.replace(mine, "zero.json")
    usual, GaudiTrainer.training_step = GaudiTrainer.training_step, training_step
    warnings.filterwarnings("ignore", "The run keeps its global batch of 8 rows")
    with pytest.raises(SystemExit, match="143") if stop else contextlib.nullcontext():
        assert main(words) == 0


def outcome(folder):
    rows = defaultdict(list)
    for step, learnt in map(json.loads, Path(f"{folder}.rows").read_text().splitlines()):
        rows[step] = sorted(rows[step] + learnt)
    last = Path(folder, f"checkpoint-{runs.steps_in(folder)[-1]}", "trainer_state.json")
    logs = [log for log in json.loads(last.read_text())["log_history"] if "loss" in log]
    numbers = [[log[key] for key in ("step", "loss", "learning_rate")] for log in logs]
    return rows, {"logs": numbers, "weights": stored_tensors(folder)}


def check(server, flags, legs, unbroken_flags, env=None, packed=True):
    """Each leg has its cards, and the step at which it is pre-empted. One card is the oracle."""
    write_inputs(packed)
    whole = f"{JOB} {unbroken_flags} --per_device_train_batch_size 8 --output_dir whole"
    server.run(until_preempted, {"words": whole.split(), "stop": None}, env)
    words = f"{JOB} {flags} --per_device_train_batch_size {8 // legs[0][0]}".split()
    for cards, stop in legs:
        server.run(until_preempted, {"words": words, "stop": stop}, env, ranks=cards)
    expected, found = outcome("whole"), outcome("outputs/tiny")
    assert [len(rows) for rows in expected[0].values()] == [8, 8, 5] * 2
    assert found[0] == expected[0]
    tiny.assert_same(found[1], expected[1], 1e-4)


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long(reason="it starts six processes or more"))


@pytest.mark.parametrize("host", ["simulator"], indirect=True)
@pytest.mark.parametrize(
    ("mode", "flags", "packed", "legs"),
    [
        (EAGER, "", True, [(2, 1), (3, 3), (1, None)]),
        ("--use_lazy_mode", LORA, False, [(1, 2), (2, None)]),
        long("--torch_compile", "", True, [(2, 1), (3, None)]),
    ],
)
def test_under_ddp(fork_server, mode, flags, packed, legs):
    check(fork_server, f"{mode} {flags}", legs, f"{EAGER} {flags}", packed=packed)


@pytest.mark.compat
@pytest.mark.parametrize("host", ["simulator"], indirect=True)
@pytest.mark.parametrize(
    ("engine", "flags", "legs"),
    [
        (fsdp(2, "SHARDED"), "", [(2, 1), (3, None)]),
        (fsdp(1), LORA, [(2, 1), (3, None)]),
        long(fsdp(2), "", [(2, 1), (3, 3), (1, None)]),
        long(fsdp(1), "", [(2, 1), (3, 3), (1, None)]),
        long(fsdp(1, "SHARDED"), "", [(2, 1), (3, 3), (1, None)]),
        long(fsdp(2), LORA, [(2, 1), (1, 4), (2, None)]),
        long(fsdp(2, "SHARDED"), f"{LORA} --merge", [(2, 1), (1, 4), (2, None)]),
    ],
)
def test_under_fsdp(fork_server, engine, flags, legs):
    check(fork_server, f"{EAGER} {flags} {engine}", legs, f"{EAGER} {flags} {TORCHS_ADAMW}")


@pytest.mark.simulated
def test_fsdp_1_with_lora_is_refused_on_one_card():
    write_inputs(packed=True)
    with contextlib.redirect_stderr(said := io.StringIO()):
        assert main(f"{JOB} {EAGER} {LORA} {fsdp(1)}".split()) == 2
        assert main(f"{JOB} {EAGER} {fsdp(2)}".split()) == 2
    assert "On one card, FSDP 1 can't save" in said.getvalue()
    assert "--fsdp needs a launcher" in said.getvalue()


@pytest.mark.compat
def test_under_zero_3_on_the_cpu(fork_server):
    flags = f"{EAGER} --use_cpu --optim adamw_torch {LORA}"
    check(fork_server, f"{flags} --deepspeed zero.json", [(2, 1), (1, None)], flags, ON_CPU)
