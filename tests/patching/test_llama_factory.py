"""`gaudi-ext run llamafactory-cli train FILE`. The oracle is the same command on the CPU."""

import importlib.util
import json
import os
import sys
from pathlib import Path

import pytest

from tests.patching.programs import FEW_KERNELS, MODES, mode_of, on_the_cpu, run, save_model
from tests.support import tiny
from tests.support.processes import gaudi_ext

pytestmark = [
    pytest.mark.long(reason="LLaMA-Factory needs an environment of its own"),
    pytest.mark.skipif(not importlib.util.find_spec("llamafactory"), reason="`make test-long`"),
]
OFFLINE = {"HF_HUB_OFFLINE": "1"}
RECORDS = {
    "sft": [{"instruction": f"{n}?", "output": " yes" * (1 + n % 3)} for n in range(32)],
    "dpo": [
        {"instruction": f"{n}?", "chosen": " yes" * (1 + n % 3), "rejected": " no"}
        for n in range(32)
    ],
}
DESCRIPTIONS = {
    "sft": {"columns": {"prompt": "instruction", "response": "output"}},
    "dpo": {
        "ranking": True,
        "columns": {"prompt": "instruction", "chosen": "chosen", "rejected": "rejected"},
    },
}


def configured(stage, name="job.yaml", **settings):
    save_model()
    Path("data").mkdir(exist_ok=True)
    Path("data/records.json").write_text(json.dumps(RECORDS[stage]))
    description = {"file_name": "records.json", **DESCRIPTIONS[stage]}
    Path("data/dataset_info.json").write_text(json.dumps({"records": description}))
    settings = {
        "stage": stage,
        "do_train": True,
        "finetuning_type": "lora",
        "lora_rank": 2,
        "model_name_or_path": "model",
        "dataset": "records",
        "template": "default",
        **tiny.FLAGS | tiny.SGD | {"save_strategy": "steps", "save_steps": 2},
        "gradient_accumulation_steps": 2,
        "val_size": 4,
        "eval_strategy": "steps",
        "eval_steps": 4,
        "cache_dir": "cache",
        **settings,
    }
    Path(name).write_text("\n".join(f"{key}: {json.dumps(one)}" for key, one in settings.items()))
    return ["llamafactory-cli", "train", name]


def logged(folder="out"):
    history = json.loads(Path(folder, "trainer_state.json").read_text())["log_history"]
    names = ("loss", "grad_norm", "eval_loss")
    return [log[name] for log in history for name in names if name in log]


def stock_logs(stage, **settings):
    on_the_cpu(*configured(stage, **settings, use_cpu=True, output_dir="cpu"))
    return logged("cpu")


@pytest.mark.hpu(env=OFFLINE)
@pytest.mark.parametrize(
    ("stage", "mode", "settings"),
    [
        *((stage, mode, {}) for stage in RECORDS for mode in MODES),
        ("sft", "eager", {"neat_packing": True, "cutoff_len": 96, "flash_attn": "fa2"}),
        ("sft", "lazy", {"bf16": True}),
        ("dpo", "eager", {"finetuning_type": "full", "learning_rate": 0.01}),
    ],
    ids=str,
)
def test_it_learns_what_it_does_on_the_cpu(stage, mode, settings):
    printed = run(*FEW_KERNELS, *MODES[mode], *configured(stage, **settings))
    assert (printed.count("Gaudi plan"), mode_of(printed)) == (1, mode)
    assert Path("out/checkpoint-4/gaudi_manifest.json").exists()
    tolerance = 2e-2 if "bf16" in settings else 1e-4
    assert logged() == pytest.approx(stock_logs(stage, **settings), abs=tolerance, rel=tolerance)
    assert len(logged()) == 9
    assert min(logged()) > 1e-3


@pytest.mark.without_sdk(env=OFFLINE)
def test_its_own_launcher_starts_no_second_job():
    words = configured("sft", per_device_train_batch_size=2, per_device_eval_batch_size=2)
    # This environment borrows its torch, and so lacks the command.
    Path("torchrun").write_text(f'#!/bin/sh\nexec {sys.executable} -m torch.distributed.run "$@"')
    os.chmod("torchrun", 0o755)
    launching = {"FORCE_TORCHRUN": "1", "PATH": os.pathsep.join([os.getcwd(), os.environ["PATH"]])}
    gaudi_ext("run", "--cards", 2, *words, simulated=True, env=OFFLINE | launching)
    assert Path("out/checkpoint-4/rng_state_1.pth").exists()
    assert logged()[:8] == pytest.approx(stock_logs("sft")[:8], abs=1e-4, rel=1e-4)
