"""Fused RMSNorm and rotary embeddings. test_attention.py compares their results with the CPU's."""

import copy
import pickle
from unittest import mock

import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from optimum_gaudi_ext.runtime import card
from tests.support import tiny


def kernel_calls(model):
    with (
        mock.patch.object(card, "fused_rms_norm", wraps=card.fused_rms_norm) as norm,
        mock.patch.object(card, "fused_rotary", wraps=card.fused_rotary) as rotary,
    ):
        model(torch.ones(2, 3, dtype=torch.long, device=model.device))
    return norm.call_count, rotary.call_count


@pytest.mark.hpu
def test_transformers_marks_the_layers_and_only_this_model_on_the_hpu_is_changed():
    model = tiny.trainer(tiny.model("llama")).model
    assert kernel_calls(model) == (5, 4), "upstream moved kernel_layer_name or _kernel_funcs"
    assert kernel_calls(copy.deepcopy(model)) == (5, 4)
    unfused = tiny.trainer(copy.deepcopy(model), attn_implementation="eager").model
    assert kernel_calls(unfused) == (0, 0)
    assert kernel_calls(tiny.trainer(tiny.model("llama"), attn_implementation="sdpa").model) == (
        0,
        0,
    )
    assert kernel_calls(pickle.loads(pickle.dumps(model.cpu()))) == kernel_calls(model) == (0, 0)


@pytest.mark.hpu
def test_a_marked_layer_that_computes_something_else_is_left_alone():
    class Shifted(LlamaRMSNorm):
        def forward(self, hidden_states):
            return super().forward(hidden_states) + 1

    class Unscaled(LlamaRMSNorm):
        def forward(self, hidden_states):
            return hidden_states * self.weight

    model = tiny.model("llama")
    model.model.norm, model.model.layers[0].input_layernorm = Shifted(32), Unscaled(32)
    assert kernel_calls(tiny.trainer(model).model) == (3, 4)
