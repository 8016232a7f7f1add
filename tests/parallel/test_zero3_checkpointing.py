"""ZeRO-3 with gradient checkpointing, against runs without it. CI has DeepSpeed 0.16.1 too."""

import json
from pathlib import Path

import pytest
import torch
from accelerate import DeepSpeedPlugin
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from optimum_gaudi_ext import GaudiAccelerator
from optimum_gaudi_ext.cli.main import main
from tests.parallel.test_deepspeed import ON_CPU, loss_chunked_on_the_cpu, zero
from tests.support import oracle, runs, tiny

pytestmark = [pytest.mark.compat, pytest.mark.without_sdk(ranks=2, env=ON_CPU)]
FLAGS = {"use_cpu": True, "optim": "adamw_torch", "max_steps": 3}


def zero3():
    """It would keep weights as small as these gathered."""
    unset_hf_deepspeed_config()
    config = zero(3)
    limits = ("param_persistence_threshold", "max_reuse_distance", "prefetch_bucket_size")
    config["zero_optimization"] |= {f"stage3_{name}": 0 for name in limits}
    return config


def logged(history):
    found = [(log["loss"], log["grad_norm"]) for log in history if "loss" in log]
    assert len(found) == FLAGS["max_steps"]
    return torch.tensor(found)


def watch_gathered_weights(model):
    """How many numbers are whole on this rank when the backward pass has left the last layer."""
    gathered = []

    def note(_):
        gathered.append(sum(weight.numel() for weight in model.parameters()))

    def watch(_, __, output):
        if output.requires_grad:
            output.register_hook(note)

    first = next(one for one in model.modules() if type(one).__name__.endswith("DecoderLayer"))
    first.register_forward_hook(watch)
    return gathered


@pytest.mark.parametrize(("kind", "lora"), [("experts", True), ("dense", False)])
def test_the_trainer_learns_the_same_and_gathers_no_more(kind, lora):
    def run(**flags):
        config, model = zero3(), oracle.build(kind, lora)
        gathered = watch_gathered_weights(model)
        trainer = tiny.trainer(model, deepspeed=config, **FLAGS, **flags)
        with loss_chunked_on_the_cpu(model):
            trainer.train()
        assert model.is_gradient_checkpointing == bool(flags)
        return logged(trainer.state.log_history), max(gathered)

    tiny.assert_same(run(gradient_checkpointing=True), run(), tolerance=1e-6)


def test_a_loop_that_turns_it_on_after_prepare():
    plugin = DeepSpeedPlugin(hf_ds_config={**zero3(), "gradient_clipping": 1.0})
    accelerator = GaudiAccelerator(deepspeed_plugin=plugin, cpu=True)

    def run(checkpoints):
        model = oracle.build("dense", lora=True).train()
        optimizer = torch.optim.AdamW([w for w in model.parameters() if w.requires_grad], 0.01)
        loader = torch.utils.data.DataLoader(tiny.records(24), 4)
        engine, _, loader = accelerator.prepare(model, optimizer, loader)
        if checkpoints:
            model.gradient_checkpointing_enable()
        losses = []
        for batch in loader:
            accelerator.backward(loss := engine(**batch, use_cache=False).loss)
            losses.append(loss.item())
        accelerator.free_memory()
        return losses

    assert run(True) == pytest.approx(run(False), abs=1e-6)


@pytest.mark.parametrize(("name", "kind"), [("SFT", "experts"), ("DPO", "dense")])
def test_trl(name, kind):
    import datasets

    from optimum_gaudi_ext import trl

    answers = [{"completion": "b" * n} for n in range(1, 25)]
    if name == "DPO":
        answers = [{"chosen": "b" * n, "rejected": "cd" * n} for n in range(1, 25)]
    data = datasets.Dataset.from_list([{"prompt": "a", **one} for one in answers])

    def run(checkpoints):
        config, model = zero3(), oracle.build(kind, lora=True, vocabulary=257)
        flags = tiny.FLAGS | FLAGS | {"bf16": False, "gradient_checkpointing": checkpoints}
        args = getattr(trl, f"Gaudi{name}Config")(**flags, deepspeed=config)
        trainer = getattr(trl, f"Gaudi{name}Trainer")(
            model, args=args, train_dataset=data, processing_class=tiny.padding_tokenizer()
        )
        trainer.train()
        return logged(trainer.state.log_history)

    tiny.assert_same(run(True), run(False), tolerance=1e-5)


def test_the_train_command():
    config = zero3()
    tiny.arguments(use_cpu=True)

    def write():
        tiny.model("llama", vocabulary=257).save_pretrained("tiny")
        tiny.byte_tokenizer().save_pretrained("tiny")
        Path("data.txt").write_text("".join(f"line {n}\n" for n in range(200)))
        Path("zero.json").write_text(json.dumps(config))

    def run(checkpoints):
        job = "train --model tiny --data data.txt --max_length 16 --lora_rank 2 --max_steps 3"
        job += " --use_cpu --optim adamw_torch --logging_steps 1 --deepspeed zero.json"
        job += f" --gradient_checkpointing {checkpoints} --output_dir {checkpoints}"
        assert not main(job.split())
        torch.distributed.barrier()
        state = next(Path(str(checkpoints)).rglob("trainer_state.json"))
        return logged(json.loads(state.read_text())["log_history"])

    runs.on_first_rank(write)
    tiny.assert_same(run(True), run(False), tolerance=1e-6)
