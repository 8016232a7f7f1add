"""The precision that `gaudi-ext train` picks, LoRA's flags, and the model that it leaves."""

import contextlib
import io
import json
import re
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from torch.nn.utils import parameters_to_vector
from transformers import AutoModelForCausalLM, GenerationConfig

from optimum_gaudi_ext.cli.main import main
from tests.cli.train_jobs import EAGER, losses, small_job, trained
from tests.support import architectures, tiny
from tests.support.processes import python, script

LORA = ["--lora_rank", "4"]
BRIEFLY = ["--max_steps", "1", "--save_strategy", "no", "--attn_implementation", "sdpa"]


@pytest.fixture
def job():
    return [*small_job(), "--max_steps", "2", "--output_dir", "out"]


@pytest.fixture
def chat_job():
    tiny.byte_tokenizer().save_pretrained("base")
    tiny.model("llama", vocabulary=257, initializer_range=0.3).save_pretrained("base")
    Path("a.json").write_text(json.dumps([{"instruction": "Hi", "output": "Yo"}] * 40))
    flags = "--model base --data a.json --output_dir out --learning_rate 1e-2 --max_steps 30"
    return ["train", *flags.split(), "--sample_length", "9", "--lora_rank", "8"]


def precision(trainer):
    """Of the arithmetic, the frozen weights and those that train."""
    kinds = [
        {str(w.dtype)[6:] for w in trainer.model.parameters() if w.requires_grad == trains}
        for trains in (False, True)
    ]
    return " ".join([trainer.accelerator.mixed_precision, *(",".join(k) or "-" for k in kinds)])


@pytest.mark.hpu
@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--lora_rank 4", "bf16 bfloat16 float32"),
        ("", "bf16 - float32"),
        ("--lora_rank 4 --use_habana --use_lazy_mode", "bf16 bfloat16 float32"),
        ("--lora_rank 4 --dtype fp32", "no float32 float32"),
        ("--lora_rank 4 --bf16 False", "no float32 float32"),
        ("--lora_rank 4 --dtype float32 --bf16", "bf16 float32 float32"),
        ("--lora_rank 4 --fp16", "fp16 float32 float32"),
        ("--lora_rank 4 --use_cpu", "no float32 float32"),
        ("--pure_bf16", "bf16 - bfloat16"),
    ],
)
def test_a_card_trains_in_bf16_unless_told_otherwise(job, flags, expected):
    assert precision(trained([*job, *flags.split(), *EAGER, *BRIEFLY])) == expected


@pytest.mark.simulated(env={"GAUDI_SIMULATOR_CARDS": "0"})
def test_an_sdk_with_no_card_leaves_the_cpu_in_fp32(job):
    assert precision(trainer := trained([*job, *LORA])) == "no float32 float32"
    assert (trainer.gaudi_plan.mode, trainer.args.torch_compile) == ("eager", False)


def test_bf16_on_the_cpu_and_loras_flags(job):
    flags = "--dtype bf16 --lora_alpha 3 --lora_targets c_fc,attn.c_proj"
    assert precision(trained([*job, *LORA, *flags.split()])) == "bf16 bfloat16 float32"
    config = json.loads(Path("out/adapter_config.json").read_text())
    assert (config["lora_alpha"], {*config["target_modules"]}) == (3, {"c_fc", "attn.c_proj"})


def test_long_rows_from_the_data_make_smaller_batches(chat_job):
    Path("a.json").write_text(json.dumps([{"instruction": "Hi", "output": "Yo" * 520}] * 3))
    arguments = trained([*chat_job, "--max_steps", "1", "--sample_length", "0"]).args
    assert arguments.per_device_train_batch_size == 4096 // 1152


def assert_merged_is_base_and_adapter(tolerance):
    merged = AutoModelForCausalLM.from_pretrained("out", dtype=torch.float32)
    base = AutoModelForCausalLM.from_pretrained("base")
    tokens = torch.arange(20)[None]
    before = base(tokens).logits
    expected = PeftModel.from_pretrained(base, "out/adapter")(tokens).logits
    assert (merged(tokens).logits - expected).norm() < tolerance * (before - expected).norm()
    assert merged.config.use_cache


def test_a_merged_model_answers_and_stops_and_the_samples_show_it(chat_job, capsys):
    assert main([*chat_job, "--merge"]) == 0
    printed = capsys.readouterr().out
    assert 'A held-out prompt: "### Instruction:\\nHi\\n\\n### Response:\\n"' in printed
    assert re.search(r'Before: ".+" \(cut at 9 tokens\)\nAfter: "Yo<end>"\n', printed)
    assert_merged_is_base_and_adapter(1e-4)
    assert not list(Path("out").glob("adapter_*"))


def test_a_plain_text_is_continued_with_the_same_draws_before_and_after(job, capsys):
    assert main([*job, "--learning_rate", "0", "--sample_length", "9"]) == 0
    before, after = re.findall(r'^(?:Before|After): "(.*)"', capsys.readouterr().out, re.MULTILINE)
    assert before == after
    assert len(set(before)) > 4  # Greedily, this model repeats one token.


@pytest.mark.compat
@pytest.mark.parametrize("flags", [["--merge"], ["--lora_rank", "0"]], ids=str)
def test_the_stock_pipeline_alone_opens_the_folder(chat_job, flags):
    assert main([*chat_job, *flags]) == 0
    Path("base").rename("gone")
    source = """
        import sys
        sys.modules["peft"] = sys.modules["optimum_gaudi_ext"] = None
        from transformers import pipeline
        chat = [{"role": "user", "content": "Hi"}]
        (found,) = pipeline("text-generation", "out")(chat, do_sample=False)
        print(found["generated_text"][-1]["content"])
    """
    assert python(script(source)).stdout == "Yo\n"


def test_a_merge_in_bf16_keeps_updates_that_are_smaller_than_its_rounding(chat_job):
    flags = "--dtype bf16 --merge --max_steps 2 --learning_rate 2e-5 --sample_length 0"
    AutoModelForCausalLM.from_pretrained("base", dtype=torch.bfloat16).save_pretrained("base")
    stored = Path("base/model.safetensors").read_bytes()
    assert main([*chat_job, *flags.split()]) == 0
    assert Path("base/model.safetensors").read_bytes() == stored  # The merge writes to its mapping.

    def load(folder):
        return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).float()

    exact = PeftModel.from_pretrained(load("base"), "out/adapter").merge_and_unload()
    old, wanted, found = (
        parameters_to_vector(model.parameters()) for model in (load("base"), exact, load("out"))
    )

    def share(weights):
        return ((weights - old) @ (wanted - old) / (wanted - old).square().sum()).item()

    assert share(wanted.bfloat16().float()) < 0.3
    assert share(found) == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_a_mixtures_experts_can_be_named_and_merged(chat_job, kind):
    architectures.build(kind, vocab_size=257).save_pretrained("base")
    flags = "--lora_targets gate_proj up_proj down_proj --merge --max_steps 1 --sample_length 0"
    assert main([*chat_job, *flags.split()]) == 0
    old, new = (AutoModelForCausalLM.from_pretrained(f).state_dict() for f in ("base", "out"))
    changed = {name.partition("mlp.")[2] for name in old if not torch.equal(old[name], new[name])}
    assert changed == {"experts.gate_up_proj", "experts.down_proj"}
    assert_merged_is_base_and_adapter(1e-3)


def test_a_finished_adapter_can_be_merged_later(chat_job, capsys):
    chat_job += ["--sample_length", "0", "--max_steps", "4"]
    assert main([*chat_job, "--output_dir", "first"]) == 0
    later = [*chat_job, "--merge", "--resume_from_checkpoint", "first/checkpoint-4"]
    assert main([*later, "--output_dir", "first"]) == 2
    assert main(later) == 0
    _, after, *again = losses(capsys.readouterr().out)
    assert again == [after, after]
    assert_merged_is_base_and_adapter(1e-4)


def test_a_completion_ends_with_a_token_at_which_the_saved_model_stops(job):
    GenerationConfig(eos_token_id=5).save_pretrained("tiny")
    Path("data.txt").write_text('{"prompt": "a", "completion": "b"}\n' * 40)
    for flags in (["--output_dir", "whole"], [*LORA, "--merge"]):
        assert main([*job, *flags]) == 0
    assert [GenerationConfig.from_pretrained(f).eos_token_id for f in ("whole", "out")] == [
        [0, 5]
    ] * 2


@pytest.mark.compat
@pytest.mark.hpu(ranks=2)
@pytest.mark.parametrize("flags", ["--fsdp full_shard --torch_compile False", "--use_lazy_mode"])
def test_two_cards_merge(chat_job, flags):
    merge_on_two_ranks([*chat_job, *flags.split()])


@pytest.mark.long(reason="each of two ranks imports DeepSpeed and starts its engine")
@pytest.mark.without_sdk(ranks=2, env={"DS_ACCELERATOR": "cpu"})
def test_zero_3_merges(chat_job):
    from tests.parallel.test_deepspeed import zero

    config = json.dumps(zero(3) | {"bf16": {"enabled": "auto"}})
    merge_on_two_ranks([*chat_job, "--deepspeed", config, "--dtype", "bf16"])


def merge_on_two_ranks(job):
    with contextlib.redirect_stdout(printed := io.StringIO()):
        assert main([*job, "--merge"]) == 0
    if torch.distributed.get_rank() == 0:
        assert 'After: "Yo<end>"' in printed.getvalue()
        assert_merged_is_base_and_adapter(0.1)
