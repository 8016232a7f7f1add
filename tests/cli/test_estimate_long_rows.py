"""`gaudi-ext estimate` on long rows: it does no more work, and finds what a whole trace finds."""

import contextlib

import pytest
from transformers import AutoConfig

from tests.cli.train_jobs import estimate_here
from tests.support import architectures, tiny

FIGURES = ("peak_gib", "largest_activations_gib", "least_step_seconds")
ROWS = ["--per_device_train_batch_size", 2, "--per_device_eval_batch_size", 2]
RECOMPUTED = "--lora_rank 4 --gradient_checkpointing"


def counted(*flags, whole=False):
    """The report, and how many operators ran for it. `whole` leaves out the trace's short cuts."""
    tiny.arguments()
    from optimum_gaudi_ext.cli.estimate import trace

    meters = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trace, "Meter", lambda own=trace.Meter: meters.append(own()) or meters[-1])
        if whole:
            patch.setattr(trace, "fold_recurrences", lambda *_: None)
            patch.setattr(trace, "skip_repeated_layers", lambda *_: None)
            patch.setattr(trace, "repeated_chunks_skipped", lambda *_: contextlib.nullcontext())
        report = estimate_here("--model", "model", "--card", "gaudi2", *flags)
    return report, sum(meter.operators for meter in meters)


def save(kind, **settings):
    config = architectures.shrunk(AutoConfig.for_model(kind), False, **settings)
    if getattr(config, "max_position_embeddings", None):
        config.max_position_embeddings = 2**20
    config.save_pretrained("model")


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long(reason="also traces token by token"))


ONE_OF_EACH = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
JAMBA = {"num_hidden_layers": 2, "attn_layer_period": 2, "attn_layer_offset": 1}


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("kind", "settings", "length", "flags"),
    [
        ("mamba", {"num_hidden_layers": 1}, 64, ""),
        long("mamba", {"num_hidden_layers": 4}, 64, ""),
        long("qwen3_5_text", ONE_OF_EACH, 3000, ""),
        long("jamba", JAMBA, 125, RECOMPUTED),
        long("rwkv", {"num_hidden_layers": 4, "attention_hidden_size": 64}, 64, ""),
        long("recurrent_gemma", {"num_hidden_layers": 3, "lru_width": 64}, 256, ""),
    ],
    ids=lambda value: str(value)[:15],
)
def test_a_recurrent_layer_is_not_traced_token_by_token(kind, settings, length, flags):
    save(kind, **settings)
    words = [*ROWS, *flags.split(), "--max_length"]
    expected, all_work = counted(*words, length, whole=True)
    found, work = counted(*words, length)
    for figure, share in zip(FIGURES, (0.04, 0.04, 0.1), strict=True):
        assert found[figure] == pytest.approx(expected[figure], rel=share), figure
    assert counted(*words, 16 * length)[1] < 2 * work < 4 * all_work


@pytest.mark.simulated
@pytest.mark.parametrize("flags", ["", "--lora_rank 4"])
def test_the_chunks_of_the_loss_that_are_left_out_change_nothing(flags):
    save("llama", num_hidden_layers=1, vocab_size=2**18)
    words = [*ROWS, *flags.split(), "--max_length", 9001]
    (expected, all_work), (found, work) = counted(*words, whole=True), counted(*words)
    for figure in FIGURES:
        assert found[figure] == pytest.approx(expected[figure], rel=1e-4), figure
    assert work < 0.75 * all_work


@pytest.mark.long(reason="traces a model of full size several times")
@pytest.mark.simulated
def test_qwen3_5_as_published_is_answered_at_65536_tokens():
    config = AutoConfig.for_model("qwen3_5", architectures=["Qwen3_5ForConditionalGeneration"])
    config.text_config.max_position_embeddings = 2**18
    config.save_pretrained("model")
    found, work = counted("--max_length", 65536)
    assert not found["fits"]
    assert work < 100_000  # With the advice.
    short = counted("--max_length", 4096)[0]["largest_activations_gib"]
    assert 14 < found["largest_activations_gib"] / short < 17  # The weights' casts do not grow.
