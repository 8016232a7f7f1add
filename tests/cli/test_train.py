import re
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, BertConfig

from optimum_gaudi_ext.cli.blocks import pack
from optimum_gaudi_ext.cli.main import main
from tests.support import tiny
from tests.support.processes import gaudi_ext

TEXT = "the quick brown fox jumps over the lazy dog. " * 60


@pytest.fixture
def job():
    Path("data.txt").write_text(TEXT)
    model = tiny.save_language_model("tiny")
    flags = f"train --model {model} --data data.txt --max_length 16 --learning_rate 1e-2"
    return [*flags.split(), "--max_steps", "10"]


def losses(output):
    return [float(loss) for loss in re.findall(r"Held-out loss \w+: ([\d.]+)", output)]


def test_it_saves_a_model_with_the_held_out_loss_that_it_printed(job, capsys):
    assert main(job) == 0
    output = capsys.readouterr().out
    before, after = losses(output)
    assert after < before
    assert "Gaudi plan" in output

    model = AutoModelForCausalLM.from_pretrained("outputs/tiny")
    held_out = pack([TEXT], AutoTokenizer.from_pretrained("outputs/tiny"), 16)[1].tokens.long()
    assert model(held_out, labels=held_out).loss.item() == pytest.approx(after, abs=1e-3)


def test_a_second_run_never_overwrites_the_first_unasked(job, capsys):
    assert main(job) == main(job) == 0
    assert sorted(path.name for path in Path("outputs").iterdir()) == ["tiny", "tiny-2"]
    again = [*job, "--output_dir", "outputs/tiny"]
    assert main(again) == 2
    assert "is not empty" in capsys.readouterr().err
    assert main([*again, "--overwrite_output_dir"]) == 0


def test_it_resumes(job):
    job += ["--save_steps", "5", "--save_total_limit", "2", "--output_dir", "out"]
    main(job)
    unbroken = AutoModelForCausalLM.from_pretrained("out").state_dict()
    unbroken = {name: weight.clone() for name, weight in unbroken.items()}
    assert main([*job, "--resume_from_checkpoint", "out/checkpoint-5"]) == 0
    tiny.assert_same(dict(AutoModelForCausalLM.from_pretrained("out").state_dict()), unbroken)


def test_a_16_bit_checkpoint_is_trained_in_fp32(job):
    AutoModelForCausalLM.from_pretrained("tiny").bfloat16().save_pretrained("half")
    tiny.byte_tokenizer().save_pretrained("half")
    main([*job, "--model", "half"])
    assert AutoModelForCausalLM.from_pretrained("outputs/half").dtype == torch.float32


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--data missing.txt", "missing.txt can't be read"),
        ("--model ./missing", "./missing can't be loaded"),
        ("--model bert", "not a causal language model"),
        ("--max_length 1", "--max_length must be"),
        ("--max_length 65", "more than the 64"),
        ("--max_length many", "invalid int value"),
        ("--data tiny/generation_config.json", "not valid JSON"),
        ("--data short.txt", "Add text"),
        ("--use_habanna", "unrecognized arguments: --use_habanna"),
        ("--output_dir data.txt/out", "no folder"),
        ("--optim nothing", "nothing"),
        ("--optim paged_adamw_32bit", "bitsandbytes"),
        ("--resume_from_checkpoint tiny", "is no checkpoint"),
        ("--per_device_train_batch_size 0", "1 or more"),
        ("--use_cpu --bf16_full_eval", "would round the weights"),
        ("--use_habana --gaudi_strict", "not installed"),
        ("--lr_scheduler_type cosine_with_min_lr", "--lr_scheduler_kwargs"),
        ("--lr_scheduler_kwargs {bad", "'{bad' is not valid JSON"),
        ("--adam_beta1 9", "optimizer's flags"),
        ("--dataloader_num_workers -1", "loader's flags"),
        ("--dataloader_drop_last --per_device_train_batch_size 999", "leaves no batch"),
        ("--use_liger_kernel", "liger-kernel"),
        ("--max_steps 0", "nothing to do"),
        ("--do_train False", "always trains"),
        ("--metric_for_best_model accuracy", "must be loss"),
        ("--resume_from_checkpoint other", "another model's weights"),
        ("--deepspeed missing.json", "missing.json"),
    ],
)
def test_a_mistake_ends_with_one_message_before_any_training(job, flags, message, capsys):
    BertConfig().save_pretrained("bert")
    tiny.model("llama").save_pretrained("other")
    Path("other/trainer_state.json").touch()
    Path("short.txt").write_text("too short")
    assert main([*job, *flags.split()]) == 2
    printed = capsys.readouterr()
    assert printed.err.count("gaudi-ext: error") == 1
    assert message in printed.err
    assert "Held-out" not in printed.out


def test_dropping_the_last_batch_leaves_something_to_evaluate(job):
    assert main([*job, "--dataloader_drop_last", "--per_device_eval_batch_size", "99"]) == 0


def test_a_run_that_diverged_fails_and_saves_no_model(job, capsys):
    assert main([*job, "--learning_rate", "1e30"]) == 2
    assert "loss is nan" in capsys.readouterr().err
    assert not Path("outputs/tiny/model.safetensors").exists()


def check_lazy_rehearsal(*job):
    output = gaudi_ext("rehearse", *job, "--use_habana", "--use_lazy_mode", "--bf16").stdout
    before, after = losses(output)
    assert after < before
    assert re.search(r"mode +lazy", output)
    assert " on hpu:0" in output
    assert "steps of FusedAdamW" in output


def test_rehearse_train(job):
    check_lazy_rehearsal(*job)


@pytest.mark.long
def test_rehearse_train_with_the_real_model_and_text():
    check_lazy_rehearsal("train", "--max_steps", "20")
