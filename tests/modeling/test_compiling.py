"""Every replacement compiles with no break, and so does its check."""

from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model

from optimum_gaudi_ext import GaudiAccelerator, GaudiWarning
from optimum_gaudi_ext.modeling import self_check
from optimum_gaudi_ext.modeling.registry import REPLACEMENTS
from optimum_gaudi_ext.runtime import card
from optimum_gaudi_ext.simulator import read_counts
from optimum_gaudi_ext.simulator.counts import is_in_compiled_graph
from tests.modeling.common import applied
from tests.modeling.test_chunked_loss import any_size
from tests.support import architectures, tiny
from tests.support.counting import breaks

# They only choose among Transformers' own code, or act in `generate()`, which is never compiled.
NOT_IN_THE_FORWARD_PASS = {"no_hub_kernels", "eager_experts", "static_generation"}


def trained(name, **settings):
    def run(accelerator):
        model = architectures.build(name, num_hidden_layers=1, **settings)
        if name == "mixtral":
            model.gradient_checkpointing_enable()
            model = get_peft_model(model, LoraConfig(target_modules=["q_proj"]))
        model = accelerator.prepare(model).train()
        batch = transformers.default_data_collator(tiny.records(2))
        with any_size(chunks=2):
            model(**{key: value.to("hpu") for key, value in batch.items()}, use_cache=False)

    return run


def speech(accelerator):
    """The model's own code has breaks, so these two are compiled alone."""
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    convolutions = {"conv_dim": (8,), "conv_stride": (5,), "conv_kernel": (10,)}
    config = transformers.Wav2Vec2Config(
        **sizes, **convolutions, num_hidden_layers=1, mask_time_length=2, mask_time_prob=0.5
    )
    model = accelerator.prepare(transformers.Wav2Vec2ForCTC(config)).train()
    states, labels = torch.randn(2, 12, 16).to("hpu"), torch.tensor([[1, 2], [3, -100]]).to("hpu")

    def loss(states):
        logits = model.lm_head(model.wav2vec2._mask_hidden_states(states))
        return model.loss_function(logits, labels, labels.new_full([2], 12), 0)

    losses = []
    for run in (loss, torch.compile(loss, backend="hpu_backend", fullgraph=True)):
        np.random.seed(0)
        losses.append([run(states).item() for _ in range(2)])
    assert losses[1] == pytest.approx(losses[0])
    assert losses[0][0] != losses[0][1]


CASES = {
    "mixtral": trained("mixtral", output_router_logits=True),
    "deepseek_v2": trained("deepseek_v2"),
    "gpt_oss": trained("gpt_oss", num_local_experts=2),
    "recurrent_gemma": trained("recurrent_gemma", block_types=["attention"]),  # It caps its logits.
    "speech": speech,
}


@pytest.mark.hpu
def test_every_replacement_is_traceable_and_stays_on():
    accelerator, in_use = GaudiAccelerator(torch_compile=True, mixed_precision="bf16"), set()
    checked, check = set(), self_check.check

    def check_once(replacement, layers, *rest):
        """Another model would only give it other sizes."""
        is_new = layers and replacement.name not in checked
        checked.update([replacement.name] if layers else [])
        return check(replacement, layers, *rest) if is_new else None

    for name, run in CASES.items():
        with mock.patch.object(self_check, "check", check_once):
            run(accelerator)
        assert not breaks(), name
        in_use |= applied(accelerator.gaudi_plan)
    everything = {replacement.name for replacement in REPLACEMENTS}
    assert everything - in_use <= NOT_IN_THE_FORWARD_PASS, "add a model that gets it to CASES"


@pytest.mark.simulated
@pytest.mark.parametrize("fault", ["result differs", "raised"])
def test_a_kernel_that_is_wrong_only_in_a_compiled_graph_is_left_out(fault):
    accelerator, right = GaudiAccelerator(torch_compile=True), card.fused_rms_norm

    @torch.library.custom_op("test::scale", mutates_args=())
    def scale(like: torch.Tensor) -> torch.Tensor:
        if is_in_compiled_graph() and fault == "raised":
            raise RuntimeError("Graph compile failed")
        return like.new_full((), 2.0 if is_in_compiled_graph() else 1.0)

    scale.register_fake(lambda like: like.new_empty(()))
    model = tiny.model("llama").model.norm
    with (
        mock.patch.object(card, "fused_rms_norm", lambda x, *y: right(x, *y) * scale(x.detach())),
        pytest.warns(GaudiWarning, match=f"fused_rms_norm.*{fault}"),
    ):
        accelerator.prepare(model)
    assert read_counts().compiled_graphs > 0
