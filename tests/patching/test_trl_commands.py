"""`gaudi-ext run trl METHOD --config FILE`. The oracle is TRL's own script on the CPU."""

import json
import os
import warnings
from pathlib import Path

import pytest
import torch
import trl.scripts.utils
from trl import DPOTrainer, GRPOTrainer, KTOTrainer, RewardTrainer, RLOOTrainer  # noqa: F401

from optimum_gaudi_ext import GaudiWarning, patching
from optimum_gaudi_ext.patching import flags
from optimum_gaudi_ext.simulator import read_counts
from tests.patching.programs import FEW_KERNELS, MODES, mode_of, on_the_cpu, run, save_model
from tests.support import tiny
from tests.support.processes import script

pytestmark = pytest.mark.compat
PAIRS = [{"prompt": f"{n}?", "chosen": " yes" * (1 + n % 3), "rejected": " no"} for n in range(16)]
PROMPTS = [{"prompt": f"{n} is"} for n in range(16)]
RECORDS = {
    "sft": [{"text": "one two " * (1 + n % 3) + str(n)} for n in range(16)],
    "dpo": PAIRS,
    "kto": [{"prompt": f"{n}?", "completion": " yes", "label": n % 2 == 0} for n in range(16)],
    "reward": PAIRS,
    "grpo": PROMPTS,
    "rloo": PROMPTS,
}
ONLINE = {"reward_funcs": ["rewards.by_place"], "num_generations": 2, "beta": 0.1}
ONLINE |= {"max_completion_length": 4}
LORA = {"use_peft": True, "lora_r": 2, "lora_dropout": 0.0}
COMPILING = pytest.mark.long(reason="it compiles a model and its reference")


def configured(method, **settings):
    save_model()
    Path("data").mkdir(exist_ok=True)
    Path("data/train.jsonl").write_text("\n".join(map(json.dumps, RECORDS[method])))
    code = "def by_place(completions, **_): return [float(n % 3) for n in range(len(completions))]"
    script(code, "rewards.py")
    settings = {
        "model_name_or_path": "model",
        "dataset_name": "data",
        "bf16": False,
        **tiny.FLAGS | tiny.SGD | {"max_steps": 3, "save_strategy": "steps", "save_steps": 3},
        **(ONLINE if RECORDS[method] is PROMPTS else {}),
        **settings,
    }
    Path(f"{method}.yaml").write_text(
        "\n".join(f"{k}: {json.dumps(v)}" for k, v in settings.items())
    )
    return [method, "--config", f"{method}.yaml"]


def logged(folder="out"):
    history = json.loads(Path(folder, "checkpoint-3/trainer_state.json").read_text())["log_history"]
    return [log[name] for log in history for name in ("loss", "grad_norm")]


def drawn_alike(probabilities, num_samples):
    """The card has a generator of its own, so both sample by this noise."""
    noise = torch.rand(probabilities.shape, generator=torch.Generator().manual_seed(0))
    return (probabilities / -noise.log().to(probabilities.device)).argmax(-1, keepdim=True)


def stock_logs(method, *words):
    torch.manual_seed(0)
    on_the_cpu("-m", f"trl.scripts.{method}", *words, "--use_cpu", "--output_dir", "cpu")
    return logged("cpu")


@pytest.mark.hpu
@pytest.mark.parametrize(
    ("method", "mode", "settings"),
    [
        *((method, "eager", {}) for method in RECORDS),
        ("sft", "lazy", {"bf16": None}),  # TRL's default, which is on.
        ("sft", "compile", LORA),
        ("dpo", "lazy", LORA),
        ("grpo", "lazy", {}),
        pytest.param("dpo", "compile", LORA, marks=COMPILING),
        *(pytest.param(method, "compile", {}, marks=COMPILING) for method in RECORDS),
    ],
    ids=str,
)
def test_each_command_learns_what_it_does_on_the_cpu(method, mode, settings):
    words, torch.multinomial = configured(method, **settings), drawn_alike
    torch.manual_seed(0)
    printed = run(*FEW_KERNELS, *MODES[mode], "trl", *words)
    assert printed.count("Gaudi plan") == 1
    assert mode_of(printed) == mode
    assert read_counts().operators
    assert ("bf16 was asked for" in printed) == ("bf16" in settings)
    tolerance = 2e-2 if "bf16" in settings else 1e-4
    assert logged() == pytest.approx(stock_logs(*words), abs=tolerance, rel=tolerance)
    assert min(logged()[1::2]) > 1e-3


@pytest.mark.hpu(ranks=2, env={"TORCHELASTIC_RUN_ID": "test"})
@pytest.mark.parametrize("method", ["sft", "dpo"])
def test_on_two_cards(method):
    os.makedirs(rank := os.environ["RANK"])
    os.chdir(rank)
    words = configured(method, output_dir="../out", per_device_train_batch_size=2, **LORA)
    torch.manual_seed(0)
    run(*FEW_KERNELS, "trl", *words)
    assert Path("../out/checkpoint-3/rng_state_1.pth").exists()
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
        del os.environ[name]
    if rank == "0":
        expected = stock_logs(*words, "--per_device_train_batch_size", 4)
        assert logged("../out") == pytest.approx(expected, abs=1e-4, rel=1e-4)


@pytest.mark.hpu
def test_a_file_for_a_gpu_gets_one_notice_and_one_for_vllm_stops_before_the_model_loads():
    settings = {"attn_implementation": "kernels-community/flash-attn2", "tf32": True}
    settings |= {"use_liger_kernel": True, "activation_offloading": True, "packing": True}
    settings |= {"optim": "adamw_torch_fused", "max_grad_norm": 1.0}
    settings |= {"model_init_kwargs": {"device_map": "auto", "use_kernels": True}}
    with pytest.warns(GaudiWarning) as heard:
        run("trl", *configured("sft", **settings, max_length=32))
    (notice,) = tiny.our_warnings(heard)
    for name in (
        "flash-attn2",
        "tf32",
        "liger",
        "offloading",
        "device_map",
        "use_kernels",
        "fused",
    ):
        assert name in notice
    words = configured("grpo", use_vllm=True, model_name_or_path="nowhere")
    assert "--use_vllm needs vLLM" in run("trl", *words, status=2)


@pytest.mark.hpu
@pytest.mark.parametrize("args", ["plain", None])
def test_trl_still_makes_its_config_from_plain_arguments_or_none(args):
    import datasets
    import transformers

    flags.hand_down({})
    patching.install()
    save_model()
    given = args and transformers.TrainingArguments(**tiny.FLAGS)
    trainer = trl.SFTTrainer(
        "model", given, train_dataset=datasets.Dataset.from_list(RECORDS["sft"])
    )
    assert isinstance(trainer.args, trl.SFTConfig)
    assert trainer.args.output_dir == ("out" if args else "model-SFT")
    assert trainer.gaudi_plan.fused_adam
    assert trainer.gaudi_traits.scales_loss_for_ranks


def work_of(method, mode, classes, lora):
    """Leaves the counts of a run, with TRL's command or with our own classes."""
    import datasets

    os.makedirs(rank := os.environ.get("RANK", "0"), exist_ok=True)
    os.chdir(rank)
    settings = {"ddp_find_unused_parameters": False}  # Our default. A program keeps its own.
    words = configured(method, output_dir=f"../{classes}", **settings | (LORA if lora else {}))
    warnings.simplefilter("error", GaudiWarning)
    if classes == "stock":
        run(*FEW_KERNELS, *MODES[mode], "trl", *words)
    else:
        from optimum_gaudi_ext import trl as ours

        name = "GaudiReward" if method == "reward" else f"Gaudi{method.upper()}"
        parse = trl.scripts.utils.TrlParser
        (args, _) = parse(getattr(ours, f"{name}Config")).parse_args_and_config(
            [*words[1:], *MODES[mode], *FEW_KERNELS, "--adam_epsilon=1e-8"], True
        )
        adapter = trl.get_peft_config(trl.ModelConfig(**LORA)) if lora else None
        data = datasets.Dataset.from_list(RECORDS[method])
        trainer = getattr(ours, f"{name}Trainer")(
            "model", args=args, train_dataset=data, peft_config=adapter
        )
        trainer.train()
        trainer.save_model()
    breaks = sum(torch._dynamo.utils.counters["graph_break"].values())
    Path(f"{classes}.txt").write_text(f"{read_counts()}, {breaks} breaks")


@pytest.mark.parametrize("host", ["simulator"], indirect=True)
@pytest.mark.parametrize(
    ("method", "mode", "lora", "ranks"),
    [
        ("sft", "lazy", True, 2),
        ("dpo", "eager", True, 2),
        *((method, "eager", False, 1) for method in ("sft", "dpo", "kto", "reward")),
        pytest.param("sft", "compile", True, 1, marks=COMPILING),
        pytest.param("dpo", "compile", False, 1, marks=COMPILING),
    ],
)
def test_reads_graphs_and_breaks_equal_those_of_our_own_classes(
    method, mode, lora, ranks, fork_server
):
    for classes in ("stock", "ours"):
        given = {"method": method, "mode": mode, "classes": classes, "lora": lora}
        fork_server.run(work_of, given, {"TORCHELASTIC_RUN_ID": "test"}, ranks)
    assert Path("0/stock.txt").read_text() == Path("0/ours.txt").read_text()
