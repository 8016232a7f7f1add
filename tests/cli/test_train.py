import contextlib
import io
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import xxhash
from transformers import AutoModelForCausalLM, AutoTokenizer, BertConfig

from optimum_gaudi_ext import GaudiError, GaudiWarning
from optimum_gaudi_ext.cli import train
from optimum_gaudi_ext.cli.main import main
from tests.cli.train_jobs import (
    EAGER,
    TEXT,
    interrupt,
    losses,
    rehearse_here,
    small_job,
    small_model,
)
from tests.support import tiny
from tests.support.processes import environment

ONE_STEP = ["--max_steps", "1"]


@pytest.fixture
def job():
    return small_job()


def test_it_saves_a_model_with_the_held_out_loss_that_it_printed(job, capsys):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    assert main(job) == 0
    output = capsys.readouterr().out
    before, after = losses(output)
    assert after < before
    assert "Gaudi plan" in output

    model = AutoModelForCausalLM.from_pretrained("outputs/tiny")
    tokens = AutoTokenizer.from_pretrained("outputs/tiny")(TEXT + "<end>")["input_ids"]
    pieces = torch.tensor(tokens).unfold(0, 16, 15)
    by_hash = sorted(pieces, key=lambda one: xxhash.xxh3_64_intdigest(one.int().numpy().tobytes()))
    held_out = torch.stack(by_hash[-16:])
    assert model(held_out, labels=held_out).loss.item() == pytest.approx(after, abs=1e-3)

    (logs,) = Path("outputs/tiny/runs").iterdir()
    assert [point.step for point in EventAccumulator(str(logs)).Reload().Scalars("train/loss")] == [
        10
    ]


def test_lora_names_its_extra(job, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "peft", None)
    assert main([*job, "--lora_rank", "2"]) == 2
    assert "pip install peft" in capsys.readouterr().err


def test_lora_on_a_table_with_its_own_evaluation_data_from_a_file_of_flags(job, capsys):
    Path("sums.csv").write_text("Q;A\n" + "".join(f"{n}+1=;{n + 1}\n" for n in range(60)))
    Path("check.jsonl").write_text('{"q": "7+1=", "a": "8"}')
    Path("job.yaml").write_text(
        "lora_rank: 2\neval_data: check.jsonl\nprompt_column: q\ncompletion_column: a\n"
    )
    job = ["train", "job.yaml", *job[1:-1], "sums.csv", "--output_dir", "out"]
    assert main(job) == 0
    before, after = losses(output := capsys.readouterr().out)
    assert "Data: 60 records" in output
    assert "and 6 more held out" in output

    tokens = AutoTokenizer.from_pretrained("out")("7+1=8<end>", return_tensors="pt")["input_ids"]
    labels = tokens.masked_fill(torch.arange(6) < 4, -100)
    for folder, printed in (("tiny", before), ("out", after)):
        loss = AutoModelForCausalLM.from_pretrained(folder)(tokens, labels=labels).loss
        assert loss.item() == pytest.approx(printed, abs=1e-3)
    assert after < before
    assert not Path("out/model.safetensors").exists()

    assert main([*job, "--resume_from_checkpoint", "out/checkpoint-10"]) == 0
    assert main([*job, "--lora_rank", "0", "--overwrite_output_dir"]) == 2
    assert "holds a LoRA adapter" in capsys.readouterr().err


def test_a_second_run_never_overwrites_the_first_unasked(job, capsys):
    job += ONE_STEP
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
    Path("out/checkpoint-5/model.safetensors").write_bytes(b"cut")
    assert main([*job, "--resume_from_checkpoint", "out/checkpoint-5"]) == 2


def test_an_unfinished_run_goes_on_as_if_it_had_not_stopped(job, capsys):
    small_model(dropout=0.1).save_pretrained("tiny")
    Path("data.jsonl").write_text("".join(f'{{"text": "{7**n % 10**9}"}}\n' for n in range(99)))
    job[-1:] = ["data.jsonl", "--save_steps", "4"]
    main([*job, "--output_dir", "unbroken"])
    interrupt(job, after_step=6)
    interrupt([*job, "--output_dir", "outputs/tiny"], after_step=9)
    assert main([*job, "--logging_steps", "1"]) == 0
    assert re.findall(r"Resuming after step (\d)", capsys.readouterr().out) == ["4", "8"]
    found, expected = map(AutoModelForCausalLM.from_pretrained, ("outputs/tiny", "unbroken"))
    tiny.assert_same(found.state_dict(), expected.state_dict())


def test_a_run_with_other_flags_or_data_is_resumed_only_when_asked(job, capsys):
    job += ["--save_steps", "4", "--output_dir", "out"]
    interrupt(job, after_step=6)
    assert main([*job, "--learning_rate", "0.5"]) == 2
    assert "--learning_rate 0.01 (now 0.5)" in capsys.readouterr().err
    Path("data.txt").write_text(TEXT.replace("fox", "cat", 1))
    assert main(job) == 2
    assert "other data" in capsys.readouterr().err
    with pytest.warns(GaudiWarning, match="other data"):
        assert main([*job, "--resume_from_checkpoint", "out/checkpoint-4"]) == 0


def test_a_run_that_overwrote_another_never_resumes_from_that_ones_checkpoint(job, capsys):
    job += ["--output_dir", "out", "--max_steps", "2"]
    main(job)
    interrupt([*job, "--seed", "1", "--overwrite_output_dir"], after_step=1)
    assert main([*job, "--seed", "1"]) == 0
    assert "Resuming" not in capsys.readouterr().out


def test_a_run_that_went_back_never_resumes_from_the_checkpoint_that_it_left(job, capsys):
    job += ["--output_dir", "out", "--save_steps", "5", "--save_total_limit", "2"]
    main(job)
    interrupt([*job, "--resume_from_checkpoint", "out/checkpoint-5"], after_step=6)
    shutil.copytree("out", "copy", copy_function=shutil.copy)  # With new modification times.
    capsys.readouterr()
    assert main([*job, "--output_dir", "copy"]) == 0
    assert "Resuming after step 5" in capsys.readouterr().out

    job += ["--max_steps", "12"]
    with pytest.warns(GaudiWarning, match="--max_steps 10"):
        interrupt([*job, "--resume_from_checkpoint", "out/checkpoint-5"], after_step=11)
    assert main(job) == 0
    assert "Resuming after step 10" in capsys.readouterr().out


def test_resuming_from_another_folder_overwrites_no_work_unasked(job, capsys):
    main([*job, "--output_dir", "finished"])
    interrupt([*job, "--output_dir", "unfinished", "--save_steps", "4"], after_step=6)
    for folder, checkpoint in (
        ("finished", "unfinished/checkpoint-4"),
        ("unfinished", "finished/checkpoint-10"),
    ):
        assert main([*job, "--output_dir", folder, "--resume_from_checkpoint", checkpoint]) == 2
        assert "is not empty" in capsys.readouterr().err
    job += ["--resume_from_checkpoint", "unfinished/checkpoint-4", "--output_dir"]
    assert main([*job, "new"]) == main([*job, "finished", "--overwrite_output_dir"]) == 0


@pytest.mark.parametrize("folder", [[], ["--output_dir", "second"]], ids=["default", "named"])
def test_a_run_that_began_in_another_folder_goes_on_by_the_same_command(job, folder, capsys):
    job += ["--save_steps", "4"]
    interrupt([*job, "--output_dir", "first"], after_step=6)
    again = [*job, *folder, "--resume_from_checkpoint", "first/checkpoint-4"]
    interrupt(again, after_step=9)
    interrupt([*job, *folder], after_step=9)
    capsys.readouterr()
    assert main(again) == 0
    assert "Resuming after step 8" in capsys.readouterr().out
    if folder:
        assert main(again) == 2
    else:
        Path("latest").symlink_to("first/checkpoint-4")
        assert main([*job, "--output_dir", "first", "--resume_from_checkpoint", "latest"]) == 0


def test_a_rehearsal_spares_a_model_whose_folder_has_an_interrupted_run(job):
    job += ["--output_dir", "out", "--save_strategy", "no", "--max_steps", "3"]
    main(job)
    interrupt([*job, "--overwrite_output_dir"], after_step=2)
    with pytest.raises(GaudiError, match="holds work that is no rehearsal"):
        train.main(job[1:], rehearsal_dir="scratch")


def test_a_rehearsal_and_a_real_run_never_go_on_from_each_other(job, capsys):
    def rehearse(*flags):
        train.main([*job[1:], *flags], rehearsal_dir="scratch")

    job += ["--save_steps", "4"]
    interrupt(job, after_step=6)
    for flags in ([], ["--overwrite_output_dir"]):
        with pytest.raises(GaudiError, match="holds work that is no rehearsal"):
            rehearse("--output_dir", "outputs/tiny", *flags)
    rehearse()
    assert "Resuming" not in capsys.readouterr().out
    assert [path.name for path in Path("outputs/tiny").glob("check*")] == ["checkpoint-4"]

    Path("scratch/tiny/model.safetensors").unlink()
    assert main([*job, "--output_dir", "scratch/tiny"]) == 2
    assert "1 x cpu in a rehearsal (now 1 x cpu)" in capsys.readouterr().err


def test_leftovers_do_not_stop_a_run_but_a_strangers_files_do(job):
    for name in ("out/.partial-4", "out/runs/today", "theirs/checkpoint-4"):
        os.makedirs(name)
    assert main([*job, *ONE_STEP, "--output_dir", "out"]) == 0
    assert main([*job, "--output_dir", "theirs"]) == 2


@pytest.mark.hpu(ranks=2)
def test_two_ranks_resume_together(job):
    job += ["--output_dir", "out", "--save_steps", "4", "--use_lazy_mode"]
    interrupt(job, after_step=6)
    torch.distributed.barrier()
    with contextlib.redirect_stdout(printed := io.StringIO()):
        assert main(job) == 0
    assert ("Resuming after step 4" in printed.getvalue()) == (os.environ["RANK"] == "0")


def test_the_help_lists_our_flags_and_the_stock_ones(capsys):
    with pytest.raises(SystemExit):
        main(["train", "--help"])
    listed = set(re.findall(r"--\w+", capsys.readouterr().out))
    assert {"--eval_data", "--messages_column", "--use_lazy_mode", "--learning_rate"} <= listed


def test_a_16_bit_checkpoint_is_trained_in_fp32(job):
    AutoModelForCausalLM.from_pretrained("tiny").bfloat16().save_pretrained("half")
    tiny.byte_tokenizer().save_pretrained("half")
    main([*job, *ONE_STEP, "--model", "half"])
    assert AutoModelForCausalLM.from_pretrained("outputs/half").dtype == torch.float32


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--data missing.txt", "missing.txt can't be read"),
        ("--model ./missing", "./missing can't be loaded"),
        ("--model bert", "not a causal language model"),
        ("--model adapter", "is a LoRA adapter"),
        ("--seed 1 short.txt", "put --data before it"),
        ("--max_length 1", "--max_length must be"),
        ("--max_length 65", "more than the 64"),
        ("--max_length many", "invalid int value"),
        ("--data tiny/generation_config.json", "a record needs 'text'"),
        ("--eval_data missing.csv", "missing.csv can't be read"),
        ("--text_column body", "plain text, which has no columns"),
        ("--text_column a --prompt_column b", "different kinds of record"),
        ("--lora_rank -1", "--lora_rank must be"),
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
        ("--merge", "Add --lora_rank"),
        ("--lora_alpha 8", "Add --lora_rank"),
        ("--lora_rank 2 --lora_alpha 0", "above 0"),
        ("--lora_rank 2 --lora_targets c_fc q_proj", "Choose from: c_attn c_proj c_fc."),
        ("--lora_rank 2 --lora_targets lm_head", "no layer 'lm_head'"),
        ("--lora_rank 2 --load_in_4bit", "pip install bitsandbytes"),
        ("--lora_rank 2 --merge --push_to_hub --hub_strategy checkpoint", "Drop --hub_strategy"),
        ("--lora_rank 2 --merge --output_dir tiny --overwrite_output_dir", "would write over"),
        ("--dtype int8", "neither bf16 nor fp32"),
        ("--dtype bf16 --fp16", "contradicts"),
        ("--chat_template missing.jinja", "no such file"),
        ("--chat_template short.txt", "no Jinja template"),
        ("--chat_template {{oops", "not valid Jinja, in line 1"),
        ("--chat_template tiny", "has no chat template"),
        ("--model other", "tokenizer"),
        ("--report_to wandb", "wandb"),
        ("--gaudi_strict --eval_on_start False", "--eval_on_start False has no effect"),
        ("--gaudi_strict --flash_attention_fp8", "--flash_attention_fp8"),
    ],
)
def test_a_mistake_ends_with_one_message_before_any_weight(job, flags, message, capsys):
    Path("tiny/model.safetensors").unlink()
    BertConfig().save_pretrained("bert")
    tiny.model("llama").save_pretrained("other")
    Path("other/trainer_state.json").touch()
    os.mkdir("adapter")
    Path("adapter/adapter_config.json").touch()
    Path("short.txt").write_text("too short")
    assert main([*(job[:-2] if "--data " in flags else job), *flags.split()]) == 2
    printed = capsys.readouterr()
    assert printed.err.count("gaudi-ext: error") == 1
    assert message in printed.err
    assert "Held-out" not in printed.out


def test_dropping_the_last_batch_leaves_something_to_evaluate(job):
    assert (
        main([*job, *ONE_STEP, "--dataloader_drop_last", "--per_device_eval_batch_size", "99"]) == 0
    )


def test_a_run_that_diverged_fails_and_saves_no_model(job, capsys):
    assert main([*job, "--learning_rate", "1e30"]) == 2
    assert "loss is nan" in capsys.readouterr().err
    assert not Path("outputs/tiny/model.safetensors").exists()


def check_lazy_rehearsal(*job):
    status, output = rehearse_here(*job, "--use_habana", "--use_lazy_mode", "--bf16")
    assert status == 0
    before, after = losses(output)
    assert after < before
    assert re.search(r"mode +lazy", output)
    assert " on hpu:0" in output
    assert "steps of FusedAdamW" in output
    return output


@pytest.mark.simulated
def test_a_rehearsal_of_train_leaves_no_files(job):
    saved = re.search(r"its tokenizer in (.+)", check_lazy_rehearsal(*job))[1]
    assert not Path(saved).exists()
    assert sorted(os.listdir()) == ["data.txt", "tiny"]


@pytest.mark.simulated
def test_an_interrupted_rehearsal_of_train_reports_and_keeps_a_folder_that_was_named(job):
    def rehearse(words):
        status, output = rehearse_here(*words)
        assert "interrupted after 6 optimizer steps" in output
        return status

    interrupt([*job, *EAGER, "--output_dir", "out", "--save_steps", "4"], 6, rehearse)
    assert Path("out/checkpoint-4").is_dir()


@pytest.mark.long(reason="a fresh interpreter for the command and each rank imports Transformers")
@pytest.mark.parametrize("cards", [[], ["--cards", "2"]])
def test_ctrl_c_ends_a_rehearsal_of_train_with_its_report(job, cards):
    command = [sys.executable, "-um", "optimum_gaudi_ext", "rehearse", *cards, *job, *EAGER]
    with subprocess.Popen(
        [*command, "--max_steps", "5000", "--logging_steps", "1"],
        env=environment(simulated=False),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A shell's & ignores it.
    ) as process:
        next(line for line in process.stdout if "'loss'" in line)
        process.send_signal(signal.SIGINT)
        output = process.stdout.read()
    assert "Traceback" not in output, output
    assert "interrupted after" in output.lower()
    assert process.returncode == 130


@pytest.mark.long(reason="downloads and trains a real model")
@pytest.mark.simulated(env={"TEST_SECONDS": "900"})
def test_rehearse_train_with_the_real_model_and_text():
    check_lazy_rehearsal(
        "train", "--max_length", "128", "--max_steps", "12", "--sample_length", "8"
    )
