"""What the replacements hold on the card, by the simulator's allocator."""

import gc

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model

from optimum_gaudi_ext import GaudiAccelerator
from tests.support import architectures, tiny
from tests.support.counting import InSteps

pytestmark = pytest.mark.simulated
MODES = {"compile": {"torch_compile": True}, "eager": {}, "lazy": {"use_lazy_mode": True}}


def full_rows(rows, length, vocabulary):
    tokens = torch.randint(vocabulary, (rows, length), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "labels": row} for row in tokens]


class Held(transformers.TrainerCallback):
    def __init__(self):
        self.bytes = []

    def on_step_end(self, *_, **__):
        self.bytes.append(torch.hpu.memory_allocated())


@pytest.mark.parametrize("mode", MODES)
def test_with_bf16_weights_and_no_garbage_collector_memory_is_flat(mode):
    tiny.arguments(**MODES[mode])
    model = architectures.build("llama", num_hidden_layers=1)
    trainer = tiny.trainer(model, **MODES[mode], pure_bf16=True, max_steps=6)
    trainer.add_callback(held := Held())
    gc.disable()
    trainer.train()
    assert len(set(held.bytes[1:])) == 1, held.bytes


@pytest.mark.parametrize(
    ("mode", "user"),
    [
        *((mode, "trainer") for mode in MODES),
        ("eager", "loop"),
        *(pytest.param(mode, "loop", marks=pytest.mark.long) for mode in ("compile", "lazy")),
    ],
)
def test_in_bf16_large_logits_peak_below_half_their_size(mode, user):
    """The model is built after the SDK has loaded, so in lazy mode it has the SDK's hooks."""
    shape = (4, 512, 32_768)
    if user == "loop":
        accelerator = GaudiAccelerator(mixed_precision="bf16", **MODES[mode])
    else:
        tiny.arguments(**MODES[mode])
    model, rows = (
        architectures.build("llama", num_hidden_layers=1, vocab_size=shape[2]),
        full_rows(*shape),
    )
    if user == "loop":
        model = accelerator.prepare(model)
        batch = {k: v.to("hpu") for k, v in transformers.default_data_collator(rows).items()}
        torch.hpu.reset_peak_memory_stats()
        held, outputs = torch.hpu.memory_allocated(), model(**batch)
        accelerator.backward(outputs.loss)
        peak, plan = torch.hpu.max_memory_allocated() - held, accelerator.gaudi_plan
        assert outputs.logits.shape == shape
    else:
        flags = {"bf16": True, "max_steps": 1, **MODES[mode], **tiny.SGD}
        counted = InSteps(trainer := tiny.trainer(model, options={"train_dataset": rows}, **flags))
        trainer.train()
        peak, plan = counted.peaks[0], trainer.gaudi_plan
    assert peak < 0.5 * 4 * torch.Size(shape).numel()
    assert "chunked_loss" in [name for name, applied, _ in plan.replacements if applied]


def peak(name, lora, checkpointing, skipped, mode="eager"):
    flags = {"gradient_checkpointing": checkpointing, "skip_replacements": skipped, **MODES[mode]}
    tiny.arguments(**flags)
    model = architectures.build(name)
    if lora:
        model = get_peft_model(model, LoraConfig(target_modules=["q_proj", "v_proj"]))
    options = {"train_dataset": full_rows(4, 128, 128)}
    counted = InSteps(
        trainer := tiny.trainer(model, options=options, bf16=True, max_steps=1, **flags)
    )
    trainer.train()
    return counted.peaks[0], [
        name for name, applied, _ in trainer.gaudi_plan.replacements if applied
    ]


@pytest.mark.parametrize(("lora", "checkpointing"), [(True, False), (False, True)])
def test_shared_casts_do_not_raise_the_peak_where_layers_read_the_residual(lora, checkpointing):
    with_all, applied = peak("olmo2", lora, checkpointing, None)
    assert "shared_casts" in applied
    assert with_all <= peak("olmo2", lora, checkpointing, ["shared_casts"])[0]
