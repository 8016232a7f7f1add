"""Ulysses against one stock process. The rows' lengths are mostly odd, and labels uneven."""

import pytest
import torch
import transformers

from optimum_gaudi_ext import GaudiError
from tests.support import jobs, tiny

FLAGS = {"max_steps": 4, "gradient_accumulation_steps": 3}
TASKS = ["causal", "left padding", "llama, left padding", "sliding window", "flattened"]


@pytest.fixture
def name(request):
    jobs.store_one_process(request.param, **FLAGS)
    return request.param


def check(name, size, **flags):
    trainer = jobs.trainer(name, context_parallel_size=size, **FLAGS, **flags)
    lengths = set()
    embeddings = trainer.model.get_input_embeddings()
    embeddings.register_forward_hook(lambda _, tokens, __: lengths.add(tokens[0].shape[1]))
    jobs.assert_like_one_process(jobs.results(trainer))
    assert name == "flattened" or max(lengths) <= max(24 // size, 4 * size), "it must really slice"


@pytest.mark.without_sdk(ranks=2)
@pytest.mark.parametrize("name", TASKS, indirect=True)
def test_on_the_cpu(name):
    check(name, 2, use_cpu=True)


@pytest.mark.without_sdk(ranks=4)
@pytest.mark.parametrize("name", ["llama"], indirect=True)
@pytest.mark.parametrize("size", [2, 4], ids=["2 x 2", "more ranks than key heads"])
def test_four_ranks(name, size):
    check(name, size, use_cpu=True, gradient_checkpointing=True)


@pytest.mark.hpu(ranks=2)
@pytest.mark.parametrize("name", ["llama, left padding", "flattened"], indirect=True)
def test_with_fused_attention_on_hccl(name):
    check(name, 2, use_lazy_mode=True)


@pytest.mark.hpu(ranks=4)
@pytest.mark.parametrize("name", ["llama"], indirect=True)
def test_two_by_two_on_hccl(name):
    check(name, 2, use_lazy_mode=True, flash_attention_causal_mask=True)


@pytest.mark.without_sdk(ranks=2)
def test_what_would_train_wrongly_is_refused_by_name():
    def llama(**settings):
        return tiny.model("llama", **settings)

    class LooksBack(torch.nn.Module):
        def forward(self, states):
            return states.cumsum(1)

    mixing = llama()
    mixing.model.layers[0].mlp = LooksBack()
    mamba = transformers.MambaConfig(vocab_size=64, hidden_size=8, num_hidden_layers=1)
    three_heads = transformers.GPT2Config(vocab_size=64, n_embd=6, n_head=3, n_layer=1)
    dynamic = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    for model, flags, reason in [
        (transformers.GPT2LMHeadModel(three_heads), {}, "3 heads, which 2 does not divide"),
        (transformers.MambaForCausalLM(mamba), {}, "recurrent"),
        (llama(rope_parameters=dynamic), {}, "dynamic RoPE"),
        (tiny.model("t5"), {}, "not a Transformers decoder"),
        (llama(), {"label_smoothing_factor": 0.1}, "--label_smoothing_factor"),
        (llama(), {"options": {"train_dataset": jobs.Stream()}}, "iterable dataset"),
        (mixing, {}, "LlamaForCausalLM: on a test batch"),
    ]:
        with pytest.raises(GaudiError, match=reason):
            tiny.trainer(model, use_cpu=True, context_parallel_size=2, **flags).train()
