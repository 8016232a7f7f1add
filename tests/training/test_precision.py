"""fp16 and fp8. The simulator does no fp8 arithmetic, so these test what the engine is handed."""

import importlib

import pytest
import torch
import transformers

from optimum_gaudi_ext import GaudiAccelerator, GaudiError
from tests.support import tiny


@pytest.mark.hpu
def test_fp16_scales_the_loss_and_follows_the_cpu():
    trainer, dtypes = tiny.trainer(fp16=True, use_lazy_mode=True), set()
    trainer.model.lm_head.register_forward_hook(lambda *call: dtypes.add(call[2].dtype))
    found, expected = tiny.outcome(trainer), tiny.on_cpu()
    assert (dtypes, trainer.accelerator.scaler.is_enabled()) == ({torch.float16}, True)
    for name in ("losses", "norms"):
        tiny.assert_same(found[name], expected[name], tolerance=1e-2)


@pytest.mark.simulated(env={"GAUDI_SIMULATOR_DEVICE": "GAUDI"})
@pytest.mark.parametrize("name", ["fp16", "fp8", "fp16_full_eval"])
def test_the_first_gaudi_has_bf16_only(name):
    with pytest.raises(GaudiError, match=f"--{name} needs a Gaudi 2"):
        tiny.trainer(**{name: True})


@pytest.mark.simulated
def test_fp8_converts_every_fitting_layer_and_keeps_ties_frozen_weights_and_layer_norms():
    sizes = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    # The first of two sibling layers has a size that 16 does not divide.
    model = transformers.OPTForCausalLM(transformers.OPTConfig(**sizes, ffn_dim=32))
    attention = model.model.decoder.layers[0].self_attn
    attention.k_proj = torch.nn.Sequential(torch.nn.Linear(32, 7), torch.nn.Linear(7, 32))
    attention.v_proj.requires_grad_(False)
    parameters = dict(model.named_parameters())
    trainer = tiny.trainer(model, fp8=True)
    trainer.train()

    engine = importlib.import_module("intel_transformer_engine")
    converted = {
        name.split(".")[-1] for name, m in model.named_modules() if type(m) is engine.Linear
    }
    assert converted == {"q_proj", "v_proj", "out_proj", "fc1", "fc2"}
    assert all(weight is parameters[name] for name, weight in model.named_parameters())
    assert model.lm_head.weight is model.model.decoder.embed_tokens.weight
    assert not attention.v_proj.weight.requires_grad


@pytest.mark.simulated
def test_fp8_autocast_covers_recomputed_layers_but_not_evaluation():
    trainer = tiny.trainer(tiny.model("llama"), fp8=True, gradient_checkpointing=True, max_steps=1)
    engine, seen = importlib.import_module("intel_transformer_engine"), []
    trainer.model.model.layers[0].self_attn.q_proj.register_forward_hook(
        lambda *call: seen.append((engine._recipes[-1], call[2].dtype))
    )
    trainer.train()
    trainer.evaluate(tiny.records(4))
    recipe = engine.recipe.DelayedScaling(0, 16, engine.recipe.Format.HYBRID, reduce_amax=False)
    assert seen == [(recipe, torch.bfloat16)] * 2 + [(None, torch.bfloat16)]


@pytest.mark.simulated(env={"ACCELERATE_FP8_INTERVAL": "1", "ACCELERATE_FP8_MARGIN": "2"})
def test_a_loops_fp8_recipe_is_hybrid_too_and_takes_accelerates_variables():
    accelerator, seen = GaudiAccelerator(mixed_precision="fp8"), []
    model = torch.nn.Sequential(torch.nn.Linear(16, 16))
    model, _ = accelerator.prepare(model, torch.optim.SGD(model.parameters()))
    engine = importlib.import_module("intel_transformer_engine")
    model[0].register_forward_hook(lambda *_: seen.append(engine._recipes[-1]))
    model(torch.ones(16, device="hpu"))
    assert seen == [
        engine.recipe.DelayedScaling(2, 1, engine.recipe.Format.HYBRID, reduce_amax=False)
    ]


@pytest.mark.simulated
def test_a_recomputed_fp8_layer_advances_its_scales_once_a_step():
    def run(**flags):
        model = tiny.model("llama")
        model.model.embed_tokens.requires_grad_(False)
        found = tiny.outcome(tiny.trainer(model, fp8=True, **tiny.SGD, **flags))
        return found, model.model.layers[0].mlp.up_proj.run_cnt

    tiny.assert_same(run(gradient_checkpointing=True), run(), tolerance=1e-6)


@pytest.mark.simulated
def test_fp8_with_nothing_to_convert_is_refused():
    with pytest.raises(GaudiError, match="GPT2LMHeadModel has none"):
        tiny.trainer(fp8=True)
