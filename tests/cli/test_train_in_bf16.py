"""The command that an owner types: bf16, lazy mode and long rows, against fp32 on the CPU."""

import contextlib
import io
from pathlib import Path
from pydoc_data.topics import topics

import pytest

from optimum_gaudi_ext.cli.main import main
from tests.cli.train_jobs import losses, rehearse_here
from tests.support import tiny
from tests.support.processes import gaudi_ext

ON_A_CARD = ["--use_habana", "--use_lazy_mode", "--bf16", "--max_steps", 2]


def job_and_fp32_loss(model, held_out_characters):
    Path("held_out.txt").write_text(topics["specialnames"][:held_out_characters])
    Path("data.txt").write_text(topics["compound"][: 4 * held_out_characters])
    job = (
        f"train --model {model} --data data.txt --eval_data held_out.txt --max_length 2048 "
        "--per_device_train_batch_size 1 --save_strategy no --report_to none --sample_length 0"
    ).split()
    with contextlib.redirect_stdout(printed := io.StringIO()):
        assert main([*job, "--max_steps", "1"]) == 0
    return job, losses(printed.getvalue())[0]


def assert_starts_as_fp32_and_learns(printed, exact, tolerance):
    before, after = losses(printed)
    assert before == pytest.approx(exact, abs=tolerance)
    assert after < before


@pytest.fixture
def tiny_llama():
    tokenizer = tiny.byte_tokenizer()
    tokenizer.save_pretrained("model")
    settings = {"initializer_range": 0.5, "max_position_embeddings": 2048}
    tiny.model("llama", vocabulary=len(tokenizer), **settings).save_pretrained("model")
    return job_and_fp32_loss("model", 2000)


@pytest.mark.simulated
def test_a_tiny_model_whose_attention_depends_on_positions(tiny_llama):
    job, exact = tiny_llama
    status, printed = rehearse_here(*job, *ON_A_CARD, "--learning_rate", 1e-2)
    assert status == 0
    assert_starts_as_fp32_and_learns(printed, exact, 0.01)


@pytest.mark.long(reason="downloads a real model, and trains it on rows of 2,048 tokens")
def test_smollm2():
    """In a process of its own, since a fork has only five minutes."""
    job, exact = job_and_fp32_loss("HuggingFaceTB/SmolLM2-135M", 8000)
    printed = gaudi_ext("rehearse", *job, *ON_A_CARD).stdout
    assert_starts_as_fp32_and_learns(printed, exact, 0.02)
