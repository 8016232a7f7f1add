"""The command that an owner types: bf16, lazy mode and long rows, against fp32 on the CPU."""

import re
from pathlib import Path
from pydoc_data.topics import topics

import pytest

from tests.support import tiny
from tests.support.processes import gaudi_ext

ON_A_CARD = ["rehearse", "train", "--use_habana", "--use_lazy_mode", "--bf16"]


def held_out_losses(command, model, held_out_characters, *flags):
    Path("held_out.txt").write_text(topics["specialnames"][:held_out_characters])
    Path("data.txt").write_text(topics["compound"][: 4 * held_out_characters])
    flags += ("--data", "data.txt", "--eval_data", "held_out.txt", "--save_strategy", "no")
    flags += ("--per_device_train_batch_size", 1, "--report_to", "none")
    printed = gaudi_ext(*command, "--model", model, "--max_length", 2048, *flags).stdout
    return [float(loss) for loss in re.findall(r"Held-out loss \w+: ([\d.]+)", printed)]


def assert_starts_as_fp32_and_learns(model, characters, tolerance, *flags):
    exact, _ = held_out_losses(["train"], model, characters, "--max_steps", 1)
    before, after = held_out_losses(ON_A_CARD, model, characters, "--max_steps", 3, *flags)
    assert before == pytest.approx(exact, abs=tolerance)
    assert after < before


def test_a_tiny_model_whose_attention_depends_on_positions():
    tokenizer = tiny.byte_tokenizer()
    tokenizer.save_pretrained("model")
    settings = {"initializer_range": 0.5, "max_position_embeddings": 2048}
    tiny.model("llama", vocabulary=len(tokenizer), **settings).save_pretrained("model")
    assert_starts_as_fp32_and_learns("model", 2000, 0.01, "--learning_rate", 1e-2)


@pytest.mark.long
def test_smollm2():
    assert_starts_as_fp32_and_learns("HuggingFaceTB/SmolLM2-135M", 8000, 0.02)
