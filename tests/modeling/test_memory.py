"""What the replacements hold on the card, by the simulator's allocator."""

import copy
import gc
from unittest import mock

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model

from optimum_gaudi_ext import GaudiAccelerator
from optimum_gaudi_ext.modeling import chunked_loss
from optimum_gaudi_ext.modeling.prepare import prepare_model
from optimum_gaudi_ext.modeling.registry import REPLACEMENTS
from tests.modeling.common import applied, leave_kernels_unchecked
from tests.modeling.test_ordinary_model import speech
from tests.support import architectures, tiny
from tests.support.counting import InSteps

LOGITS = (2, 128, 8192)
LOGIT_BYTES = 4 * torch.Size(LOGITS).numel()


def full_records(count, length, vocabulary):
    tokens = torch.randint(vocabulary, (count, length), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": one, "labels": one} for one in tokens]


def on_the_card(records):
    return {k: v.to("hpu") for k, v in transformers.default_data_collator(records).items()}


def with_large_logits():
    """Built after the SDK has loaded, so in lazy mode it has the SDK's hooks."""
    mock.patch.object(chunked_loss, "LEAST_BYTES", LOGIT_BYTES).start()
    leave_kernels_unchecked()
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, vocab_size=LOGITS[2])
    return transformers.LlamaForCausalLM(config)


@pytest.mark.parametrize(
    ("tokens", "trains", "chunks"),
    [(2048, False, True), (2047, False, False), (2048, True, False), (4096, True, True)],
)
def test_logits_are_large_from_256_mb_and_if_they_outweigh_a_head_that_trains(
    tokens, trains, chunks
):
    head = torch.nn.Linear(4096, 32_768, device="meta").requires_grad_(trains)
    hidden = torch.empty(1, tokens, 4096, device="meta")
    assert chunked_loss._repays_chunks(head, hidden, 32_768) == chunks


class Held(transformers.TrainerCallback):
    def __init__(self):
        self.bytes = []

    def on_step_end(self, *_, **__):
        self.bytes.append(torch.hpu.memory_allocated())


@pytest.mark.simulated
@pytest.mark.parametrize("mode", tiny.MODES)
def test_a_trainer_peaks_below_half_of_large_logits_and_is_flat_with_no_garbage_collector(mode):
    flags = {"bf16": True, "pure_bf16": True, "max_steps": 3, **tiny.MODES[mode]}
    flags["per_device_train_batch_size"] = LOGITS[0]
    tiny.arguments(**flags)
    options = {"train_dataset": full_records(*LOGITS), "callbacks": [held := Held()]}
    counted = InSteps(trainer := tiny.trainer(with_large_logits(), options=options, **flags))
    gc.disable()
    trainer.train()
    assert len(set(held.bytes[1:])) == 1, held.bytes
    assert max(counted.peaks) < 0.5 * LOGIT_BYTES
    assert {"chunked_loss", "fused_rotary"} <= applied(trainer.gaudi_plan)


@pytest.mark.simulated
@pytest.mark.parametrize("mode", tiny.MODES)
def test_a_loop_peaks_below_half_of_large_logits(mode):
    accelerator = GaudiAccelerator(mixed_precision="bf16", **tiny.MODES[mode])
    model, batch = accelerator.prepare(with_large_logits()), on_the_card(full_records(*LOGITS))
    torch.hpu.reset_peak_memory_stats()
    held, outputs = torch.hpu.memory_allocated(), model(**batch)
    accelerator.backward(outputs.loss)
    assert torch.hpu.max_memory_allocated() - held < 0.5 * LOGIT_BYTES
    assert outputs.logits.shape == LOGITS
    assert "chunked_loss" in applied(accelerator.gaudi_plan)


def peak(model, batch, plan, skipped):
    """Of a step, above the weights, and the replacements that were applied."""
    plan, _ = prepare_model(model := copy.deepcopy(model), plan, skipped=skipped)
    model.to("hpu").train()
    transformers.set_seed(0)
    torch.hpu.reset_peak_memory_stats()
    held = torch.hpu.memory_allocated()
    with torch.autocast("hpu", torch.bfloat16), chunked_loss.logits_unneeded(model, model, False):
        loss = model(**batch).loss
    loss.backward()
    return torch.hpu.max_memory_allocated() - held, applied(plan)


def with_lora(model):
    return get_peft_model(model, LoraConfig(target_modules=["q_proj", "v_proj"]))


def checkpointed(model):
    model.gradient_checkpointing_enable()
    return model


def mixtral(**settings):
    return architectures.build("mixtral", num_hidden_layers=2, use_cache=False, **settings)


def olmo2():
    """Its layers read the residual."""
    return architectures.build("olmo2", num_hidden_layers=2, use_cache=False)


# A model does not run on a card without these, or they make no tensor in a step.
NOTHING_TO_COMPARE = {"real_rotary", "missing_operators", "eager_experts", "no_hub_kernels"}
NOTHING_TO_COMPARE |= {"static_generation", "tracked_embeddings"}
OF_EXPERTS = {"static_experts", "fused_experts", "short_routers"}
OF_SPEECH = {"fused_ctc", "static_spec_augment"}
OF_ANY_DECODER = {each.name for each in REPLACEMENTS} - NOTHING_TO_COMPARE - OF_EXPERTS - OF_SPEECH
WIDE = {"intermediate_size": 224, "num_local_experts": 8}
MANY = {"intermediate_size": 24, "num_local_experts": 16, "num_experts_per_tok": 4}
# Bytes that a kernel takes besides, whatever the model's width and depth: one bf16 table each of
# cosines and sines with their positions, and the targets with their lengths.
OWN_INPUTS = {"fused_rotary": 128 * (2 * 16 * 2 + 8), "fused_ctc": 256}
CASES = {
    "olmo2, LoRA": (lambda: with_lora(olmo2()), {"shared_casts"}),
    "olmo2, checkpointed": (lambda: checkpointed(olmo2()), {"shared_casts"}),
    "mixtral": (mixtral, OF_EXPERTS | {"fused_rotary", "fused_attention", "chunked_loss"}),
    "mixtral, LoRA": (lambda: with_lora(checkpointed(mixtral())), OF_ANY_DECODER | OF_EXPERTS),
    "wide experts": (lambda: with_lora(checkpointed(mixtral(**WIDE).bfloat16())), OF_EXPERTS),
    "many experts": (lambda: with_lora(checkpointed(mixtral(**MANY))), OF_EXPERTS),
    "speech": (speech, OF_SPEECH),
}


@pytest.mark.simulated
def test_no_replacement_raises_the_peak():
    plan = GaudiAccelerator(use_lazy_mode=True, mixed_precision="bf16").gaudi_plan
    text, raised = on_the_card(full_records(2, 128, 128)), {}
    text["attention_mask"] = torch.ones_like(text["labels"])
    sound = {"input_values": torch.randn(2, 4000).to("hpu"), "labels": text["labels"][:, :9] % 64}
    mock.patch.object(chunked_loss, "LEAST_BYTES", 0).start()
    leave_kernels_unchecked()
    for case, (make, names) in CASES.items():
        given = (make(), sound if case == "speech" else text, plan)
        with_all, in_use = peak(*given, ())
        assert names <= in_use
        peaks = {name: peak(*given, [name])[0] for name in names}
        with_it = dict.fromkeys(names, with_all)
        if "fused_experts" in names:  # Each form of experts, against the stock loop.
            with_it["static_experts"] = peaks["fused_experts"]
            peaks["fused_experts"] = peaks["static_experts"]
        raised |= {(case, name): with_it[name] - peaks[name] for name in names}
    assert not {key: size for key, size in raised.items() if size > OWN_INPUTS.get(key[1], 0)}
