"""Whatever users do with a model works after we have trained it, and gives the stock result."""

import copy
import inspect
import io
import pickle
from pathlib import Path

import peft
import pytest
import torch
import transformers

from optimum_gaudi_ext import GaudiAccelerator
from tests.modeling.common import applied, leave_kernels_unchecked
from tests.support import architectures, tiny
from tests.support.processes import python, script

ONE_LAYER = {"num_hidden_layers": 1, "initializer_range": 0.2, "hidden_size": 32}
SMALL = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "vocab_size": 64}
SMALL |= {"num_hidden_layers": 1}


def whisper():
    sizes = {f"{side}coder_{size}": 1 for side in ("en", "de") for size in ("layers", "ffn_dim")}
    sizes |= {f"{side}coder_attention_heads": 2 for side in ("en", "de")}
    sizes |= {f"{name}_token_id": 1 for name in ("pad", "bos", "eos", "decoder_start")}
    sizes |= {"d_model": 16, "num_mel_bins": 8, "max_source_positions": 10, "vocab_size": 64}
    config = transformers.WhisperConfig(**sizes, begin_suppress_tokens=None)
    return transformers.WhisperForConditionalGeneration(config)


def speech():
    """Like wav2vec2, whose weight norm torch can't pickle."""
    convolutions = {"conv_dim": (8,), "conv_stride": (5,), "conv_kernel": (10,)}
    config = transformers.Data2VecAudioConfig(
        **SMALL, **convolutions, mask_time_length=2, num_conv_pos_embeddings=1
    )
    return transformers.Data2VecAudioForCTC(config)


MODELS = {
    "llama": lambda: architectures.build("llama", **ONE_LAYER),
    "mixtral": lambda: architectures.build("mixtral", **ONE_LAYER),
    "deepseek_v2": lambda: architectures.build("deepseek_v2", num_hidden_layers=2),
    "gpt2": tiny.model,
    "bert": lambda: transformers.BertForMaskedLM(transformers.BertConfig(**SMALL)),
    "t5": lambda: tiny.model("t5", pad_token_id=0),
    "whisper": whisper,
    "speech": speech,
}


def records(model, count=4):
    shapes = {"input_features": (8, 20), "input_values": (400,)}
    if (name := model.main_input_name) not in shapes:
        return tiny.records(count)
    sounds = torch.randn(count, *shapes[name], generator=torch.Generator().manual_seed(0))
    return [
        {name: x, "labels": y["labels"]} for x, y in zip(sounds, tiny.records(count), strict=True)
    ]


def batch(model):
    made = transformers.default_data_collator(records(model, 2))
    return {
        name: x.to(model.device, model.dtype if x.is_floating_point() else None)
        for name, x in made.items()
    }


def logits(model):
    return model.eval()(**batch(model)).logits.detach().cpu()


def gradients(model):
    model.eval()(**batch(model)).loss.backward()
    return {name: weight.grad for name, weight in model.named_parameters()}


def generated(model):
    if not model.can_generate():
        return None
    name, settings = model.main_input_name, {"max_new_tokens": 3, "pad_token_id": 0}
    return model.eval().generate(**{name: batch(model)[name]}, **settings).cpu()


def halved(model):
    return [logits(model.to(dtype)).isfinite() for dtype in (torch.bfloat16, torch.float32)]


def changed_copy(model):
    with torch.no_grad():
        for weight in (twin := copy.deepcopy(model)).parameters():
            weight.mul_(1.5)
    return logits(twin), generated(twin), logits(model)


def saved_and_loaded(model):
    model.save_pretrained("saved")
    assert not any("gaudi" in file.read_text() for file in Path("saved").glob("*.json"))
    return logits(type(model).from_pretrained("saved"))


def built_from_its_config(model):
    new = type(model)(model.config)
    new.load_state_dict(model.state_dict())
    return logits(new)


def looked_into(model):
    hooked, first = [], next(x for x in model.modules() if type(x).__name__ in ("Linear", "Conv1D"))
    first.register_forward_hook(lambda *call: hooked.append(call[-1]))
    model.eval().set_attn_implementation("eager")
    output = model(**batch(model), output_attentions=True, output_hidden_states=True)
    return hooked, {k: v for k, v in output.items() if k.endswith(("attentions", "hidden_states"))}


def resized(model):
    if model.main_input_name != "input_ids":
        return None
    model.resize_token_embeddings(200, mean_resizing=False)
    return gradients(model)


def adapted(model):
    adapter = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    adapter.fan_in_fan_out = model.config.model_type == "gpt2"
    with_adapter = peft.get_peft_model(model, adapter)
    found = logits(with_adapter), logits(merged := with_adapter.merge_and_unload())
    vars(merged).pop("peft_config", None)
    merged.add_adapter(adapter)
    return *found, logits(merged)


def trained_by_stock(model):
    return tiny.on_cpu(model, max_steps=1, **tiny.SGD)


USES = (
    *(gradients, generated, halved, changed_copy, saved_and_loaded, built_from_its_config),
    *(looked_into, resized, adapted),
)


class WithNothingOfGaudi(pickle.Unpickler):
    def find_class(self, module, name):
        assert not module.startswith(("habana_frameworks", "optimum_gaudi_ext")), (module, name)
        return super().find_class(module, name)


def looks(model):
    parts = [model.config, *model.modules()]
    signatures = [inspect.signature(getattr(model, name, len)) for name in ("forward", "generate")]
    return repr(model), list(map(type, parts)), list(model.state_dict()), signatures


def state(model):
    """But for what Accelerate and `torch.compile` leave on any model."""
    left = {"_is_accelerate_prepared", "_original_forward", "forward", "_is_torch_compile"}
    held = {(name, key) for name, layer in model.named_modules() for key in vars(layer)}
    hooks = sum(len(one._forward_hooks) + len(one._forward_pre_hooks) for one in model.modules())
    in_use = model.config._attn_implementation, model.config._experts_implementation
    return held - {("", key) for key in left} | {hooks, in_use}


def assert_ordinary(ours, stock, uses=USES):
    """`stock` was built as `ours` was, before the SDK loaded."""
    untouched = state(stock)
    stock.load_state_dict({name: x.cpu() for name, x in ours.state_dict().items()})
    assert looks(ours) == looks(stock)
    ours.to("cpu")
    opened = WithNothingOfGaudi(io.BytesIO(pickle.dumps(ours))).load()
    assert not state(opened) ^ untouched
    tiny.assert_same(logits(opened), logits(stock))
    for use in uses:
        results = []
        for model in (ours, stock):
            torch.manual_seed(0)
            results.append(use(copy.deepcopy(model)))
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4, msg=f"{use}: {{}}".format)


def two(name, load_sdk):
    leave_kernels_unchecked()
    stock = MODELS[name]()
    made = load_sdk()
    return made, MODELS[name](), stock


@pytest.mark.hpu
@pytest.mark.parametrize(
    ("name", "mode"), [("llama", "compile"), ("mixtral", "eager"), ("mixtral", "lazy")]
)
def test_after_a_trainer(name, mode):
    flags = {"bf16": True, "max_steps": 1, **tiny.MODES[mode]}
    _, ours, stock = two(name, lambda: tiny.arguments(**flags))
    trainer = tiny.trainer(ours, **flags)
    trainer.train()
    if mode != "compile":
        trainer.evaluate()
    assert_ordinary(ours, stock, (*USES, trained_by_stock))


@pytest.mark.hpu
def test_after_a_loop_whatever_the_model():
    stock = {name: MODELS[name]() for name in MODELS if name not in ("llama", "mixtral")}
    leave_kernels_unchecked()
    accelerator = GaudiAccelerator(use_lazy_mode=True, mixed_precision="bf16")
    for name in stock:
        ours = accelerator.prepare(MODELS[name]())
        accelerator.backward(ours(**batch(ours)).loss)
        ours.zero_grad()
        assert_ordinary(ours, stock[name])


@pytest.mark.hpu
def test_it_compiles_exports_and_serves_a_pipeline():
    accelerator, ours, stock = two("llama", lambda: GaudiAccelerator(use_lazy_mode=True))
    ours, tokenizer = accelerator.prepare(ours).eval(), tiny.byte_tokenizer()

    def piped(model):
        pipeline = transformers.pipeline("text-generation", model, None, tokenizer, device="cpu")
        return pipeline("1+2", max_new_tokens=3, do_sample=False)

    assert piped(ours.to("cpu")) == piped(stock)
    given = {"input_ids": batch(stock)["input_ids"], "use_cache": False}
    with torch.no_grad():
        exported = torch.export.export(ours, (), given)
        assert not any(word in str(exported.graph) for word in ("hpu", "gaudi"))
        for run in (exported.module(), torch.compile(ours, backend="eager", fullgraph=True)):
            tiny.assert_same(run(**given).logits, stock(**given).logits, 1e-5)


@pytest.mark.hpu
def test_a_second_run_has_its_own_replacements():
    first, ours, _ = two("mixtral", GaudiAccelerator)
    first.prepare(ours)
    everything, skipped = applied(first.gaudi_plan), ["fused_rms_norm", "fused_attention"]
    opened = pickle.loads(pickle.dumps(ours))
    (second := GaudiAccelerator(skip_replacements=skipped)).prepare(ours)
    assert applied(second.gaudi_plan) == everything - set(skipped) != everything
    assert "forward" not in vars(ours.model.norm)
    assert ours.config._attn_implementation == "sdpa"
    for model in (opened, ours):
        assert applied(tiny.trainer(model).gaudi_plan) == everything


@pytest.mark.hpu
@pytest.mark.parametrize(
    "trained",
    [
        peft.LoraConfig(task_type="CAUSAL_LM", modules_to_save=["lm_head"]),
        ("embed_tokens", "q_proj", "input_layernorm"),
    ],
    ids=["adapter", "some layers"],
)
def test_a_bf16_model_that_trained_in_part_runs_without_autocast(trained):
    def model():
        config = tiny.model("llama", initializer_range=0.2).config
        made = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        if not isinstance(trained, tuple):
            return peft.get_peft_model(made, copy.deepcopy(trained))
        for name, weight in made.named_parameters():
            weight.requires_grad_(any(part in name for part in trained))
        return made

    flags = {"bf16": True, "max_steps": 1, "gradient_checkpointing": True}
    (trainer := tiny.trainer(ours := model(), **flags)).train()
    assert {weight.dtype for weight in ours.parameters() if weight.requires_grad} == {torch.float32}
    assert generated(ours).shape == (2, 15)
    ours.disable_input_require_grads()  # Transformers' hook can't be pickled.
    ours = pickle.loads(pickle.dumps(trainer.model.cpu()))
    (stock := model()).load_state_dict(ours.state_dict())
    tiny.assert_same(logits(ours), logits(stock), 0.1)
    stock.float().load_state_dict(ours.float().state_dict())
    tiny.assert_same(logits(ours), logits(stock))


ELSEWHERE = """
    import sys

    sys.modules["optimum_gaudi_ext"] = sys.modules["habana_frameworks"] = None
    import torch

    model, given, expected = torch.load("whole.pt", weights_only=False)
    torch.testing.assert_close(model(**given).logits, expected)
    model.generate(given["input_ids"], max_new_tokens=2)
"""


@pytest.mark.compat
@pytest.mark.simulated
def test_a_saved_model_opens_in_a_process_with_neither_the_sdk_nor_this_package():
    flags = {"use_lazy_mode": True, "bf16": True, "max_steps": 1}
    _, ours, stock = two("mixtral", lambda: tiny.arguments(**flags))
    tiny.trainer(ours, **flags).train()
    stock.load_state_dict(ours.to("cpu").eval().state_dict())
    torch.save((ours, batch(stock), logits(stock)), "whole.pt")
    python(script(ELSEWHERE), env={"PT_HPU_AUTOLOAD": "0", "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"})
