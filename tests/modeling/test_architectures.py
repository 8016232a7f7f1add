"""Recurrent, complex-valued, vision and speech models, against the stock Trainer on the CPU."""

import copy
import pickle
from unittest import mock

import pytest
import torch
import transformers

from optimum_gaudi_ext import GaudiAccelerator
from optimum_gaudi_ext.modeling import missing_operators
from optimum_gaudi_ext.runtime import card
from tests.support import architectures, tiny
from tests.support.counting import InSteps

SGD = {**tiny.SGD, "learning_rate": 0.05}
TWO_LAYERS = {"num_hidden_layers": 2}
TEXT = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "vocab_size": 64}
TEXT |= {"num_hidden_layers": 1, "num_key_value_heads": 1, "head_dim": 16, "pad_token_id": 0}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "image_size": 16}
VISION |= {"num_hidden_layers": 1, "patch_size": 4}


def reads_in_steps(model, options=None, tolerance=1e-4, learning_rate=0.05, **flags):
    """Checks too that it trains as on the CPU, and that the graphs settle."""
    sgd = {**SGD, "learning_rate": learning_rate}
    trainer = tiny.trainer(
        copy.deepcopy(model), options=options, use_lazy_mode=True, **sgd, **flags
    )
    counted = InSteps(trainer)
    tiny.assert_same(tiny.outcome(trainer), tiny.on_cpu(model, options, **sgd), tolerance)
    assert counted.graphs[2:] == [0, 0]
    return counted.reads[-1]


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("qwen3_next", {"layer_types": ["linear_attention", "full_attention"]}),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}),
        ("deepseek_v2", {}),
        ("llama4_text", {}),
    ],
)
def test_they_train_in_bf16_with_no_read(name, settings):
    model = architectures.build(name, **TWO_LAYERS, **settings)
    assert reads_in_steps(model, tolerance=2e-2, bf16=True) == 0


@pytest.mark.simulated
@pytest.mark.parametrize("value_size", [8, 24])
def test_attention_is_fused_where_queries_and_values_differ_in_size(value_size):
    model = architectures.build("deepseek_v2", v_head_dim=value_size, initializer_range=0.1)
    tiny.trainer(copy.deepcopy(model), use_lazy_mode=True)  # It checks the kernel.
    with mock.patch.object(card, "fused_attention", wraps=card.fused_attention) as kernel:
        assert reads_in_steps(model) == 0
    assert kernel.call_count == 4 * architectures.LAYERS
    assert kernel.call_args.args[-1], "it recomputes by default"


@pytest.mark.parametrize("unit", [False, True])
@pytest.mark.parametrize("left", [False, True])
@pytest.mark.parametrize("upper", [False, True])
@pytest.mark.parametrize("size", [1, 13, 64])
def test_the_triangular_solve_is_torchs(size, upper, left, unit):
    torch.manual_seed(0)
    given = torch.randn(2, size, size) / 4 + 2 * torch.eye(size), torch.randn(2, size, size)
    options = {"upper": upper, "left": left, "unitriangular": unit}
    expected = torch.linalg.solve_triangular(*given, **options)
    tiny.assert_same(missing_operators.solve_triangular(*given, **options), expected, 1e-3)


@pytest.mark.hpu
def test_the_supplied_operators_are_torchs_with_their_gradients():
    tiny.trainer()
    uses = (
        lambda x: x.round().cummax(1).indices + x.cummax(-2).values,
        lambda x: x.unfold(1, 4, 3).square(),
        lambda x: x.unfold(-1, 2, 2).square(),
        lambda x: torch.histc(x.detach(), 5) * torch.histc(x.detach(), 5, -1, 1) + x.sum(),
        lambda x: torch.linalg.solve_triangular(
            x[:, :5], x[:, 5:10], upper=True, unitriangular=True
        ),
    )
    values = torch.randn(3, 11, 5, generator=torch.Generator().manual_seed(0))
    for use in uses:
        found, expected = (
            [result.cpu(), torch.autograd.grad(result.sum(), x)[0].cpu()]
            for x in (values.to("hpu").requires_grad_(), values.clone().requires_grad_())
            for result in [use(x)]
        )
        tiny.assert_same(found, expected, tolerance=1e-4)


@pytest.mark.simulated
def test_packed_rows_make_no_read():
    positions = torch.tensor([0, 1, 2, 3, 4, 0, 1, 2, 0, 1, 2, 3])
    records = [
        {"input_ids": record["input_ids"], "labels": record["input_ids"], "position_ids": positions}
        for record in tiny.records()
    ]
    assert reads_in_steps(tiny.model("llama", use_cache=False), {"train_dataset": records}) == 0


@pytest.mark.simulated
def test_whisper_makes_no_read():
    sizes = {
        f"{side}coder_{size}": 2 for side in ("en", "de") for size in ("layers", "attention_heads")
    }
    sizes |= {f"{name}_token_id": 1 for name in ("pad", "bos", "eos", "decoder_start")}
    sizes |= {"d_model": 16, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16, "num_mel_bins": 8}
    config = transformers.WhisperConfig(**sizes, vocab_size=64, max_source_positions=10)
    records = [
        {"input_features": torch.randn(8, 20), "labels": record["labels"]}
        for record in tiny.records()
    ]
    model = transformers.WhisperForConditionalGeneration(config)
    assert reads_in_steps(model, {"train_dataset": records}) == 0


@pytest.mark.simulated
@pytest.mark.parametrize(("reduction", "rate"), [("mean", 0.03), ("sum", 0.001)])
def test_wav2vec2_reads_only_its_label_check_and_the_lengths_for_spec_augment(reduction, rate):
    """A summed loss diverges at the mean's rate, and then rounding alone parts the two runs."""
    settings = {"conv_dim": [8, 8], "conv_stride": [4, 2], "conv_kernel": [8, 4], "layerdrop": 0.0}
    settings |= {f"{name}_dropout": 0.0 for name in ("hidden", "activation", "attention", "final")}
    settings |= {"mask_time_prob": 0.3, "mask_time_length": 2, "ctc_loss_reduction": reduction}
    settings |= {"mask_feature_prob": 0.2, "mask_feature_length": 2, "num_conv_pos_embeddings": 4}
    torch.manual_seed(0)
    model = transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(**TEXT, **settings))
    records = [
        {
            "input_values": torch.randn(400),
            "attention_mask": (torch.arange(400) < 400 - 4 * number).long(),
            "labels": record["labels"].index_fill(0, torch.tensor(1), 0),  # A blank among them.
        }
        for number, record in enumerate(tiny.records())
    ]
    assert reads_in_steps(model, {"train_dataset": records}, learning_rate=rate) == 2


@pytest.mark.hpu(ranks=2)
def test_gemma3_trains_on_text_under_ddp_beside_its_vision_tower():
    config = transformers.Gemma3Config(
        text_config=TEXT, vision_config=VISION, mm_tokens_per_image=4
    )
    torch.manual_seed(0)
    model = transformers.Gemma3ForConditionalGeneration(config)
    records = [{**record, "token_type_ids": 0 * record["input_ids"]} for record in tiny.records()]
    before = copy.deepcopy(model.state_dict())
    after = tiny.outcome(tiny.trainer(model, options={"train_dataset": records}, **SGD))["weights"]
    trained = {name for name in before if not torch.equal(before[name], after[name])}
    assert "lm_head.weight" in trained
    assert not any("vision_tower" in name for name in trained)


@pytest.mark.hpu(ranks=2)
def test_reentrant_checkpointing_trains_under_ddp_beside_a_frozen_tower():
    config = transformers.SmolVLMConfig(text_config=TEXT, vision_config=VISION, scale_factor=2)
    model = transformers.SmolVLMForConditionalGeneration(config)
    for tower in (model.model.vision_model, model.model.connector):
        tower.requires_grad_(False)
    flags = {
        "gradient_checkpointing": True,
        "gradient_checkpointing_kwargs": {"use_reentrant": True},
    }
    assert tiny.outcome(tiny.trainer(model, **flags))["losses"].isfinite().sum() == 4


@pytest.mark.hpu
def test_llama4s_vision_tower_runs_and_its_pickle_is_a_stock_model():
    tiny.arguments()
    sizes = {"vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16}
    config = transformers.Llama4VisionConfig(**VISION | {"intermediate_size": 64}, **sizes)
    stock, images = transformers.Llama4VisionModel(config).eval(), torch.randn(2, 3, 16, 16)
    expected = stock(images).last_hidden_state
    ours = GaudiAccelerator().prepare(copy.deepcopy(stock))
    tiny.assert_same(ours(images.to("hpu")).last_hidden_state.cpu(), expected, tolerance=1e-4)
    tiny.assert_same(
        pickle.loads(pickle.dumps(ours.cpu()))(images).last_hidden_state, expected, 1e-4
    )


@pytest.mark.hpu
def test_buckets_pad_smolvlm_with_a_token_of_its_vocabulary():
    config = transformers.SmolVLMConfig(text_config=TEXT, vision_config=VISION, scale_factor=2)
    assert config.pad_token_id > TEXT["vocab_size"]
    model, options = transformers.SmolVLMForConditionalGeneration(config), tiny.causal_options()
    trainer = tiny.trainer(copy.deepcopy(model), options=options, shape_buckets=1, **SGD)
    tiny.assert_same(tiny.outcome(trainer), tiny.on_cpu(model, options, **SGD), tolerance=1e-4)
