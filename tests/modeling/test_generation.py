"""Static generation, against stock `generate()` on the CPU."""

import copy

import peft
import pytest
import torch
import transformers

from optimum_gaudi_ext import GaudiAccelerator, GaudiWarning
from optimum_gaudi_ext.modeling.generation import has_static_generation
from optimum_gaudi_ext.simulator import read_counts
from tests.support import architectures, tiny

SHARP = {"num_hidden_layers": 2, "initializer_range": 0.3}
BART = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "vocab_size": 64}
MODELS = {
    "llama": lambda: tiny.model("llama", initializer_range=0.3),
    "sliding window": lambda: architectures.build("gemma2", **SHARP, sliding_window=4),
    "experts": lambda: architectures.build("mixtral", **SHARP),
    "bart": lambda: transformers.BartForConditionalGeneration(
        transformers.BartConfig(**BART, init_std=0.5, forced_eos_token_id=None)
    ),
    "t5": lambda: tiny.model("t5", initializer_factor=3.0),
}
SETTINGS = [
    {},
    {"eos_token_id": list(range(20, 30))},
    {"eos_token_id": list(range(20, 50)), "min_new_tokens": 3, "repetition_penalty": 1.5},
    {"no_repeat_ngram_size": 2, "forced_eos_token_id": 5, "max_new_tokens": None, "max_length": 16},
    {"max_new_tokens": 1},
]


def prompts(length=7):
    ids = torch.randint(2, 64, (3, length), generator=torch.Generator().manual_seed(length))
    mask = torch.arange(length) >= torch.tensor([[0], [2], [5]])
    return {"input_ids": ids * mask, "attention_mask": mask.long()}


def generated(model, inputs, **settings):
    settings = {"max_new_tokens": 11, "pad_token_id": 0, "eos_token_id": None, **settings}
    return model.generate(**{k: v.to(model.device) for k, v in inputs.items()}, **settings).cpu()


def on_the_card(model):
    prepared = GaudiAccelerator(use_lazy_mode=True).prepare(copy.deepcopy(model)).eval()
    assert has_static_generation(prepared)
    return prepared


@pytest.mark.hpu
@pytest.mark.parametrize("name", MODELS)
def test_greedy_tokens_are_the_stock_ones(name):
    tiny.arguments(use_lazy_mode=True)
    ours = on_the_card(stock := MODELS[name]().eval())
    for settings in SETTINGS:
        expected = generated(stock, prompts(), **settings)
        tiny.assert_same(generated(ours, prompts(), **settings), expected)
        tiny.assert_same(generated(ours, prompts(), **settings, hpu_graphs=True), expected)


@pytest.mark.hpu
def test_samples_follow_the_stock_distribution():
    tiny.arguments(use_lazy_mode=True)
    ours = on_the_card(stock := MODELS["llama"]().eval())
    settings = {"do_sample": True, "top_k": 3, "top_p": 0.9, "temperature": 1.5}
    settings |= {"num_return_sequences": 2000, "max_new_tokens": 2}
    transformers.set_seed(0)
    first = {key: value[:1] for key, value in prompts().items()}
    pairs = (generated(model, first, **settings)[:, -2:] for model in (ours, stock))
    found, expected = ((pair[:, 0] * 64 + pair[:, 1]).bincount(minlength=4096) for pair in pairs)
    assert torch.equal(found > 0, expected > 0)
    assert (found - expected).abs().max() < 0.05 * 2000 < expected.max()


@pytest.mark.simulated
@pytest.mark.parametrize("name", ["llama", "bart"])
def test_reads_and_graphs_are_few_and_do_not_grow(name):
    tiny.arguments(use_lazy_mode=True)
    model, counts = on_the_card(MODELS[name]()), []
    settings = {"do_sample": True, "top_p": 0.9, "repetition_penalty": 1.1, "eos_token_id": 64}
    for length, tokens in ((7, 56), (9, 80), (7, 56)):
        before = read_counts()
        generated(model, prompts(length), max_new_tokens=tokens, **settings)
        after = read_counts()
        counts.append(
            (after.host_reads - before.host_reads, after.distinct_graphs - before.distinct_graphs)
        )
    assert max(counts[0]) <= 16
    assert counts[1][1] <= counts[0][1]
    assert counts[2][1] == 0


@pytest.mark.hpu
def test_other_settings_run_the_stock_loop_with_a_warning():
    tiny.arguments(use_lazy_mode=True)
    ours = on_the_card(stock := MODELS["llama"]().eval())
    with pytest.warns(GaudiWarning, match="does not take beam_search"):
        found = generated(ours, prompts(), num_beams=2)
    tiny.assert_same(found, generated(stock, prompts(), num_beams=2))


@pytest.mark.hpu
def test_a_learnt_prompt_is_not_lost():
    tiny.arguments(use_lazy_mode=True)
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
    stock = peft.get_peft_model(MODELS["llama"](), config).eval()
    ours = GaudiAccelerator(use_lazy_mode=True).prepare(copy.deepcopy(stock))
    with pytest.warns(GaudiWarning, match="its own prepare_inputs_for_generation"):
        found = generated(ours, prompts())
    tiny.assert_same(found, generated(stock, prompts()))
