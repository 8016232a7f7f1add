"""bf16 on the HPU, on long rows, against fp32 and torch's own autocast on the CPU."""

import copy
import importlib
import os
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model

from optimum_gaudi_ext import (
    GaudiAccelerator,
    GaudiConfig,
    GaudiError,
    GaudiSeq2SeqTrainer,
    GaudiSeq2SeqTrainingArguments,
    GaudiTrainer,
    GaudiWarning,
)
from optimum_gaudi_ext.runtime import card
from tests.support import tiny

LENGTH, FAR = 1280, 1024
TOKENS = torch.randint(1, 64, (1, LENGTH), generator=torch.Generator().manual_seed(0))
USERS_LIST = "linear\nmatmul\nmul\nsin\ncos\n"


def rotary_model():
    """Its weights are large enough for attention to depend on positions."""
    return tiny.model("llama", initializer_range=0.2, max_position_embeddings=LENGTH)


def far_error(logits, exact):
    return (logits.float().cpu() - exact)[:, FAR:].square().mean().sqrt().item()


def cpu_autocast_error(model):
    with torch.no_grad():
        exact = model(TOKENS).logits
        with torch.autocast("cpu", torch.bfloat16):
            return exact, far_error(model(TOKENS).logits, exact)


def predicted(model, options=None, **flags):
    trainer = tiny.trainer(model, options=options, **flags)
    return torch.tensor(trainer.predict([{"input_ids": TOKENS[0]}]).predictions)


def after_an_early_load(model):
    importlib.import_module("habana_frameworks.torch")
    return predicted(model, bf16=True)


def with_the_users_list(model):
    Path("ops").write_text(USERS_LIST)
    os.environ["PT_HPU_AUTOCAST_LOWER_PRECISION_OPS_LIST"] = "ops"
    return predicted(model, bf16=True)


def from_the_launcher(model):
    os.environ["ACCELERATE_MIXED_PRECISION"] = "bf16"
    return predicted(model)


def in_a_loop(model):
    model = GaudiAccelerator(mixed_precision="bf16", use_lazy_mode=True).prepare(model)
    with torch.no_grad():
        return model(TOKENS.to("hpu")).logits


ROADS = {
    "flag": lambda model: predicted(model, bf16=True, use_lazy_mode=True),
    "compiled": lambda model: predicted(model, bf16=True, torch_compile=True),
    "config": lambda m: predicted(m, {"gaudi_config": GaudiConfig(use_torch_autocast=True)}),
    "fp8": lambda model: predicted(model, fp8=True),
    "early load": after_an_early_load,
    "own list": with_the_users_list,
    "launcher": from_the_launcher,
    "loop": in_a_loop,
}


@pytest.mark.hpu
@pytest.mark.parametrize("road", ROADS)
def test_far_positions_are_as_exact_as_under_torchs_autocast(road):
    model = rotary_model()
    exact, allowed = cpu_autocast_error(model)
    logits = ROADS[road](model)
    assert model.config._attn_implementation == "gaudi_fused_sdpa"
    assert 0 < far_error(logits, exact) < 2 * allowed


@pytest.mark.hpu
@pytest.mark.parametrize("road", ["model.to", "bf16_full_eval", "pure_bf16"])
def test_casting_the_model_does_not_round_its_rotary_frequencies(road):
    """The oracle is the model as `from_pretrained(dtype=...)` gives it, with fp32 frequencies."""
    model = rotary_model()
    model.save_pretrained("saved")
    with torch.no_grad():
        exact = model(TOKENS).logits
        loaded = transformers.AutoModelForCausalLM.from_pretrained("saved", dtype=torch.bfloat16)
        allowed = far_error(loaded(TOKENS).logits, exact)
    if road == "model.to":
        logits = predicted(model.to(torch.bfloat16), {"train_dataset": None}, bf16=True)
    else:
        logits = predicted(model, **{road: True})
    assert model.dtype == torch.bfloat16
    assert far_error(logits, exact) < 1.5 * allowed


@pytest.mark.hpu
def test_autocast_follows_cudas_rules_where_the_sdks_lose_precision():
    tiny.arguments(bf16=True)
    wide = torch.rand(4, 4, device="hpu")
    narrow, index = wide.bfloat16(), torch.tensor([1], device="hpu")
    with torch.autocast("hpu", torch.bfloat16):
        in_fp32 = [wide * wide, wide * 2, wide.mean(), wide.mean(0), wide.softmax(0)]
        in_fp32 += [narrow.softmax(0), torch.nn.functional.log_softmax(narrow, 0)]
        in_fp32 += [torch.layer_norm(narrow, [4]), torch.dropout(wide, 0.5, True)]
        in_fp32 += [torch.linalg.solve_triangular(narrow, narrow, upper=True)]
        in_bf16 = [wide @ wide, narrow * narrow, torch.nn.functional.embedding(index, narrow)]
    assert {result.dtype for result in in_fp32} == {torch.float32}
    assert {result.dtype for result in in_bf16} == {torch.bfloat16}


@pytest.mark.hpu
@pytest.mark.parametrize("kind", ["qwen3_5_text", "qwen3_next"])
def test_delta_nets_train(kind):
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip("this Transformers is older than the model")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 16, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": 64}
    sizes |= {f"linear_{part}_head_dim": 8 for part in ("key", "value")}
    sizes |= {f"linear_num_{part}_heads": 2 for part in ("key", "value")}
    sizes |= {"layer_types": ["linear_attention", "full_attention"], "mlp_only_layers": [0, 1]}
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, **sizes)
    )
    trainer = tiny.trainer(copy.deepcopy(model), bf16=True, use_lazy_mode=True, **tiny.SGD)
    tiny.assert_same(tiny.outcome(trainer), tiny.on_cpu(model, **tiny.SGD), tolerance=2e-2)


SMALL_STEPS = {"bf16": True, "learning_rate": 1e-5, "data_seed": 1}


@pytest.mark.hpu
@pytest.mark.parametrize("source", ["model", "model_init", "unfrozen later"])
def test_a_bf16_checkpoint_trains_as_its_fp32_copy_does(source):
    expected = tiny.outcome(tiny.trainer(tiny.model("llama").bfloat16().float(), **SMALL_STEPS))
    model = tiny.model("llama").bfloat16().requires_grad_(source != "unfrozen later")
    trainer = tiny.trainer(model, **SMALL_STEPS)
    model.requires_grad_(True)
    if source == "model_init":
        trainer.model_init = lambda: tiny.model("llama").bfloat16()
    found = tiny.outcome(trainer)
    assert {weight.dtype for weight in found["weights"].values()} == {torch.float32}
    tiny.assert_same(found["losses"], expected["losses"], tolerance=1e-3)
    before = tiny.model("llama").bfloat16().lm_head.weight
    assert (found["weights"]["lm_head.weight"] != before).float().mean() > 0.99


class Unfreezes(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, model, **_):
        model.lm_head.requires_grad_(state.global_step > 0)


@pytest.mark.hpu
@pytest.mark.parametrize("resumed", [None, "out/checkpoint-2"])
def test_a_weight_that_a_callback_unfreezes_trains_in_fp32(resumed):
    def made():
        model = tiny.model("llama").bfloat16()
        model.lm_head.requires_grad_(False)
        optimizers = (torch.optim.AdamW(model.parameters(), lr=1e-5), None)
        options = {"callbacks": [Unfreezes()], "optimizers": optimizers}
        return tiny.trainer(model, options=options, bf16=True, save_strategy="steps", save_steps=2)

    if resumed:
        made().train()
    found = tiny.outcome(made(), resume_from_checkpoint=resumed)["weights"]["lm_head.weight"]
    assert (found != tiny.model("llama").bfloat16().lm_head.weight).float().mean() > 0.99


@pytest.mark.hpu
def test_a_weight_that_a_loop_unfreezes_trains_in_fp32():
    accelerator = GaudiAccelerator(mixed_precision="bf16")
    model = tiny.model("llama").bfloat16().requires_grad_(False)
    model, optimizer = accelerator.prepare(model, accelerator.adamw(model.parameters(), lr=1e-5))
    before = model.lm_head.requires_grad_(True).weight.detach().clone()
    tokens = torch.arange(8, device="hpu")[None]
    accelerator.backward(model(tokens, labels=tokens).loss)
    optimizer.step()
    assert (model.lm_head.weight != before).float().mean() > 0.99


@pytest.mark.hpu
@pytest.mark.parametrize("through", ["trainer", "loop"])
def test_frozen_weights_stay_as_they_came(through):
    lora = LoraConfig(target_modules=["q_proj"], task_type="CAUSAL_LM")
    model = get_peft_model(tiny.model("llama").bfloat16(), lora, autocast_adapter_dtype=False)
    if through == "trainer":
        tiny.trainer(model, bf16=True).train()
    else:
        GaudiAccelerator(mixed_precision="bf16").prepare(model)
    dtypes = {(weight.requires_grad, weight.dtype) for weight in model.parameters()}
    assert dtypes == {(True, torch.float32), (False, torch.bfloat16)}


@pytest.mark.hpu
@pytest.mark.parametrize("kind", ["bart", "llama"])
def test_a_partly_frozen_model_generates(kind):
    flags = {"bf16": True, "predict_with_generate": True, "generation_max_length": 16}
    args = GaudiSeq2SeqTrainingArguments(**tiny.FLAGS, **flags)
    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "vocab_size": 64}
    bart = transformers.BartForConditionalGeneration(transformers.BartConfig(**sizes))
    model = (bart if kind == "bart" else tiny.model("llama", pad_token_id=0)).bfloat16()
    for name, weight in model.named_parameters():
        weight.requires_grad = "layers." in name
    trainer = GaudiSeq2SeqTrainer(model, args, train_dataset=tiny.records())
    trainer.train()
    assert len(trainer.predict(tiny.records(4)).predictions) == 4


@pytest.mark.hpu
def test_pure_bf16_holds_the_weights_and_the_moments_in_bf16():
    trainer = tiny.trainer(tiny.model("llama"), pure_bf16=True)
    with mock.patch.object(card, "fused_attention", wraps=card.fused_attention) as kernel:
        found = tiny.outcome(trainer)
    moments = [state["exp_avg"] for state in trainer.optimizer.state.values()]
    held = [*found["weights"].values(), *moments, kernel.call_args.args[0]]
    assert {tensor.dtype for tensor in held} == {torch.bfloat16}
    tiny.assert_same(found["losses"], tiny.on_cpu(tiny.model("llama"))["losses"], tolerance=2e-2)
    with pytest.raises(GaudiError, match="exclude each other"):
        tiny.arguments(pure_bf16=True, fp16=True)
    with pytest.warns(GaudiWarning, match="--pure_bf16 has no effect"):
        tiny.arguments(pure_bf16=True, deepspeed={"zero_optimization": {"stage": 1}})


def partly_frozen(dtype):
    model = tiny.model("llama").bfloat16().to(dtype)
    model.model.layers[0].requires_grad_(False)
    return model


@pytest.mark.hpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("mode", [{"use_lazy_mode": True}, {}], ids=str)
def test_with_no_precision_flag_a_16_bit_checkpoint_trains_in_fp32(dtype, mode):
    flags = {**tiny.SGD, "learning_rate": 1e-3}
    found = tiny.outcome(tiny.trainer(partly_frozen(dtype), **flags, **mode))
    tiny.assert_same(found, tiny.on_cpu(partly_frozen(dtype).float(), **flags), tolerance=1e-6)


@pytest.mark.hpu(ranks=2)
def test_with_no_precision_flag_fsdp_trains_in_fp32_too():
    trainer = tiny.trainer(tiny.model("llama").bfloat16(), fsdp="full_shard", max_steps=1)
    trainer.train()
    assert {weight.dtype for weight in trainer.model.parameters()} == {torch.float32}


@pytest.mark.hpu
def test_with_no_precision_flag_a_loop_trains_in_fp32_and_an_adapter_keeps_its_base():
    accelerator = GaudiAccelerator()
    whole = accelerator.prepare(partly_frozen(torch.bfloat16))
    assert {weight.dtype for weight in whole.parameters()} == {torch.float32}
    lora = LoraConfig(target_modules=["c_attn"], task_type="CAUSAL_LM", fan_in_fan_out=True)
    adapted = accelerator.prepare(get_peft_model(tiny.model().bfloat16(), lora))
    dtypes = {(weight.requires_grad, weight.dtype) for weight in adapted.parameters()}
    assert dtypes == {(True, torch.float32), (False, torch.bfloat16)}


class Distilling(GaudiTrainer):
    """It declares no teacher."""

    def compute_loss(self, model, inputs, **_):
        with torch.no_grad():
            target = self.teacher(**inputs).logits
        return (model(**inputs).logits - target).abs().max()


@pytest.mark.hpu
@pytest.mark.parametrize("flags", [{"bf16": True, "use_lazy_mode": True}, {}], ids=str)
def test_a_teacher_with_the_students_weights_gives_its_logits(flags):
    trainer = tiny.trainer(rotary_model().bfloat16(), Distilling, learning_rate=0, **flags)
    trainer.teacher = rotary_model().bfloat16().requires_grad_(False).to("hpu")
    trainer.larger = tiny.model("llama", vocabulary=99).bfloat16()
    assert tiny.outcome(trainer)["losses"].tolist() == [0] * 4
    assert trainer.larger.dtype == torch.bfloat16  # Another model keeps its memory.


@pytest.mark.hpu
@pytest.mark.parametrize("order", [1, -1, None])
def test_in_a_loop_too(order):
    models = [rotary_model().bfloat16(), rotary_model().bfloat16().requires_grad_(False)]
    accelerator = GaudiAccelerator(mixed_precision="bf16")
    if order:
        one, other = accelerator.prepare(*models[::order])
    else:  # One module holds both.
        one, other = accelerator.prepare(torch.nn.ModuleList(models))
    with accelerator.autocast():
        assert torch.equal(*(model(TOKENS[:, :32].to("hpu")).logits for model in (one, other)))


@pytest.mark.hpu
@pytest.mark.parametrize(("lists", "fused"), [({}, True), ({"autocast_fp32_ops": ["bmm"]}, False)])
def test_a_loop_fuses_attention_where_the_trainer_does(lists, fused):
    config = GaudiConfig(use_torch_autocast=True, **lists)
    looped = GaudiAccelerator(gaudi_config=config).prepare(tiny.model("llama"))
    trained = tiny.trainer(tiny.model("llama"), options={"gaudi_config": config}).model
    assert looped.config._attn_implementation == trained.config._attn_implementation
    assert (looped.config._attn_implementation == "gaudi_fused_sdpa") == fused
