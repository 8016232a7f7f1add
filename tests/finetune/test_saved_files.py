"""The tensors, configs and companion files that `gaudi-ext train` saves, beside the base's."""

import json
import os
import shutil
import time
from pathlib import Path

import pytest
import torch
from huggingface_hub.utils import filter_repo_objects
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from optimum_gaudi_ext.cli.main import main
from tests.cli.train_jobs import interrupt, one_step, stored_tensors, trained
from tests.support import architectures, tiny

MERGE = "--lora_rank 2 --merge"
WHOLE = pytest.mark.parametrize("flags", ["", MERGE], ids=["full", "merge"])
CHECKPOINTS = "--save_strategy steps --save_steps 1"
TOKENS = torch.arange(5, 21)[None]


def save_base(model=None, **options):
    model = model or tiny.model("llama", vocabulary=257)
    model.save_pretrained("base", **options)
    tiny.byte_tokenizer().save_pretrained("base")
    return model


def read(path):
    return json.loads(Path(path).read_text())


def update(path, **settings):
    Path(path).write_text(json.dumps(read(path) | settings))


def rewrite(change):
    tensors = {name: tensor.clone() for name, tensor in stored_tensors("base").items()}
    save_file(change(tensors), "base/model.safetensors", metadata={"format": "pt"})


def logits(folder):
    return AutoModelForCausalLM.from_pretrained(folder)(TOKENS).logits


@pytest.mark.parametrize("flags", ["", MERGE, "--lora_rank 2"], ids=["full", "merge", "lora"])
def test_companions_are_kept_and_nothing_else_in_the_folder(flags):
    save_base(architectures.build("gemma2"), max_shard_size="200KB")
    kept = {"tokenizer.model": "\0pieces", "LICENSE": "Be good", "preprocessor_config.json": "{ }"}
    kept |= {"custom.py": "from .helpers import x", "helpers.py": "x = 1"}
    others = ("optimizer.pt", "trainer_state.json", "model.gguf", "chats.jsonl", "job.yaml", "a.py")
    for name, text in (kept | dict.fromkeys(others, "the base's")).items():
        Path("base", name).write_text(text)
    update("base/config.json", auto_map={"AutoModel": "custom.Model"})
    assert main(one_step("out", f"{flags} {CHECKPOINTS}")) == 0
    for folder in map(Path, ("out", "out/checkpoint-1")):
        assert {name: (folder / name).read_text() for name in kept} == kept
        assert not [p for p in folder.iterdir() if p.is_file() and p.read_bytes() == b"the base's"]
        assert not [*folder.glob("*-of-*"), *folder.glob("*.index.json")]


def test_a_model_from_the_hub_keeps_its_companions(monkeypatch):
    """Only the config and the weights are in the cache, as after `from_pretrained`."""
    save_base()
    cached = Path("cache/models--ann--tiny").absolute()
    snapshot = shutil.copytree("base", cached / "snapshots" / ("a" * 40))
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text("a" * 40)

    def download(name, revision, allow_patterns):
        assert (name, revision) == ("ann/tiny", "a" * 40)
        files = ["tokenizer.model", "consolidated.safetensors"]
        for file in filter_repo_objects(files, allow_patterns=allow_patterns):
            (snapshot / file).write_text("fetched")

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cached.parent))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("optimum_gaudi_ext.finetune.model.loading.is_offline_mode", bool)
    monkeypatch.setattr("optimum_gaudi_ext.finetune.model.loading.snapshot_download", download)
    assert main(one_step("out", f"--model ann/tiny {MERGE}")) == 0
    assert Path("out/tokenizer.model").read_text() == "fetched"
    assert not (snapshot / "consolidated.safetensors").exists()


@pytest.mark.parametrize("flags", ["", MERGE, "--lora_rank 2"], ids=["full", "merge", "lora"])
def test_each_file_has_the_new_template_and_end_token(flags):
    save_base()
    tokenizer = tiny.byte_tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|im_start|>", "<|im_end|>"]})
    tiny.model("llama", vocabulary=259).save_pretrained("base")
    tokenizer.save_pretrained("base")
    update("base/tokenizer_config.json", chat_template="{{ 'old' }}")
    Path("base/chat_template.json").write_text('{"chat_template": "old"}')
    Path("base/special_tokens_map.json").write_text('{"eos_token": "<end>"}')
    job = one_step("out", f"{flags} --chat_template chatml --max_length 64")
    chats = ([{"role": r, "content": str(n)} for r in ("user", "assistant")] for n in range(9))
    Path("data.jsonl").write_text("\n".join(json.dumps({"messages": chat}) for chat in chats))
    used = trained(job).processing_class

    saved = AutoTokenizer.from_pretrained("out")
    assert "<|im_start|>" in saved.chat_template
    assert saved.chat_template == read("out/chat_template.json")["chat_template"]
    assert saved.eos_token == used.eos_token == read("out/special_tokens_map.json")["eos_token"]
    if not flags:
        assert saved.eos_token == "<|im_end|>"
        assert read("out/config.json")["eos_token_id"] == saved.eos_token_id
        assert read("out/generation_config.json")["eos_token_id"] == [saved.eos_token_id, 0]


@WHOLE
def test_a_generation_config_that_transformers_wont_write_is_kept(flags):
    save_base()
    settings = {"temperature": 0.6, "top_p": 0.9, "eos_token_id": 5}
    Path("base/generation_config.json").write_text(json.dumps(settings))
    assert main(one_step("out", f"{flags} {CHECKPOINTS}")) == 0
    assert read("out/generation_config.json") == settings | {"eos_token_id": [0, 5]}


def test_a_save_that_cannot_work_stops_the_run_before_its_first_step(monkeypatch, capsys):
    def refuse(*_, **__):
        raise ValueError("no such setting")

    save_base()
    with monkeypatch.context() as patch:
        patch.setattr("transformers.LlamaConfig.save_pretrained", refuse)
        assert main(one_step("out", MERGE)) == 2
    usage = shutil.disk_usage(".")._replace(free=100_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert main(one_step("out")) == 2
    printed = capsys.readouterr()
    assert "could not be saved again: no such setting" in printed.err
    assert "has 0.0001 GB free, and the model takes 0.000128 GB" in printed.err
    assert "Held-out" not in printed.out


@WHOLE
def test_a_config_keeps_its_format_and_is_true_of_the_weights(flags):
    """Older servers read `rope_theta`, which Transformers 5 would write elsewhere."""
    save_base(architectures.published("qwen3_5").bfloat16())
    config = read("base/config.json")
    text = config["text_config"]
    text |= {"dtype": "bfloat16", "rope_theta": text["rope_parameters"].pop("rope_theta")}
    config["torch_dtype"] = config.pop("dtype")
    Path("base/config.json").write_text(json.dumps(config | {"_name_or_path": "/home/ann"}))
    assert main(one_step("out", f"{flags} {CHECKPOINTS} --gradient_checkpointing")) == 0

    config["torch_dtype"] = text["dtype"] = "float32"
    config["vision_config"] |= {"dtype": "float32"} if config["vision_config"].get("dtype") else {}
    for folder in ["out"] if flags else ["out", "out/checkpoint-1"]:
        assert read(f"{folder}/config.json") == config
        assert {tensor.dtype for tensor in stored_tensors(folder).values()} == {torch.float32}


@WHOLE
def test_tensors_keep_their_names_and_those_that_do_not_load_are_kept(flags):
    """GPT-2 is published without its prefix, Qwen3 with a tied head, and Qwen3.5 with a draft."""
    save_base(tiny.model(vocabulary=257))
    draft = {"mtp.fc.weight": torch.randn(3, 3)}

    def published(tensors):
        tensors = {name.removeprefix("transformer."): tensor for name, tensor in tensors.items()}
        return tensors | draft | {"lm_head.weight": tensors["wte.weight"].clone()}

    rewrite(published)
    model = trained(one_step("out", flags)).model
    saved = stored_tensors("out")
    assert saved.keys() == stored_tensors("base").keys()
    assert torch.equal(saved["mtp.fc.weight"], draft["mtp.fc.weight"])
    assert torch.equal(saved["lm_head.weight"], saved["wte.weight"])
    tiny.assert_same(logits("out"), model(TOKENS).logits, 1e-5)


def test_a_base_in_pickles_leaves_none():
    torch.save(save_base().state_dict() | {"mtp.weight": torch.ones(2)}, "base/pytorch_model.bin")
    Path("base/model.safetensors").unlink()
    assert main(one_step("out")) == 0
    assert stored_tensors("out").keys() == torch.load("base/pytorch_model.bin").keys()
    assert not Path("out/pytorch_model.bin").exists()


@WHOLE
def test_a_head_that_is_not_tied_as_the_config_says_is_saved_as_untied(flags):
    save_base()
    update("base/config.json", tie_word_embeddings=True)
    model = trained(one_step("out", flags)).model
    assert read("out/config.json")["tie_word_embeddings"] is False
    tiny.assert_same(logits("out"), model(TOKENS).logits, 1e-5)


def test_a_base_that_lacks_weights_is_refused(capsys):
    save_base()
    rewrite(lambda tensors: {n: t for n, t in tensors.items() if n != "lm_head.weight"})
    assert main(one_step("out", "--lora_rank 2")) == 2
    assert "such as lm_head.weight, so they would be random" in capsys.readouterr().err


@WHOLE
def test_a_base_with_weights_and_an_adapter_is_what_from_pretrained_gives(flags, capsys):
    config = LoraConfig(init_lora_weights=False, modules_to_save=["lm_head"])
    plain = save_base()(TOKENS).logits
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained("base"), config)
    adapted.lm_head.modules_to_save.default.weight.data *= 2
    adapted.save_pretrained("base")
    assert not torch.allclose(logits("base"), plain, atol=1e-2)

    model = trained(one_step("out", f"{flags} --learning_rate 0")).model
    assert flags or all(weight.requires_grad for weight in model.parameters())
    tiny.assert_same(logits("out"), logits("base"), 1e-5)
    assert not list(Path("out").glob("adapter_*"))
    assert main(one_step("lora", "--lora_rank 2")) == 2
    assert "holds both weights and an adapter" in capsys.readouterr().err


@WHOLE
def test_nothing_of_an_earlier_model_in_the_folder_is_left_to_load(flags):
    save_base(max_shard_size="50KB")
    shutil.copytree("base", "out")
    for name in ("chat_template.jinja", "tokenizer.model", "special_tokens_map.json", "notes.txt"):
        Path("out", name).write_text("{}")
    assert main(one_step("out", f"{flags} --overwrite_output_dir")) == 0
    assert [path.name for path in Path("out").glob("model*")] == ["model.safetensors"]
    left = [p.name for p in Path("out").iterdir() if p.is_file() and p.read_bytes() == b"{}"]
    assert left == ["notes.txt"]


def test_a_tower_is_frozen_in_a_full_fine_tune():
    save_base(architectures.published("gemma3"))
    model = trained(one_step("out")).model
    trains = {name for name, weight in model.named_parameters() if weight.requires_grad}
    assert trains == {name for name, _ in model.named_parameters() if "language_model" in name}


@pytest.mark.parametrize("flags", ["", "--lora_rank 2"], ids=["full", "lora"])
@pytest.mark.parametrize("kind", ["qwen3_5", "gemma3"])
def test_a_checkpoint_under_the_published_names_resumes(kind, flags):
    save_base(architectures.published(kind, tie_word_embeddings=True))
    update("base/tokenizer_config.json", pad_token="<end>")
    flags += f" {CHECKPOINTS} --max_steps 2"
    assert main(one_step("unbroken", flags)) == 0
    interrupt(one_step("out", flags), after_step=1)
    assert stored_tensors("out/checkpoint-1").keys() == stored_tensors("unbroken").keys()
    assert main(one_step("out", f"{flags} --resume_from_checkpoint out/checkpoint-1")) == 0
    tiny.assert_same(stored_tensors("out"), stored_tensors("unbroken"))


def train_on_two_ranks(kind, *flags):
    """Weight decay must not reach the tower, nor the engine's names the files."""
    if os.environ["RANK"] == "0":
        save_base(architectures.published(kind).bfloat16())
        one_step("out")
        Path("ready").touch()
    while not Path("ready").exists():  # The ranks meet only in the command.
        time.sleep(0.1)
    job = "--model base --data data.jsonl --max_length 24 --max_steps 1 --learning_rate 1e-2"
    job += " --weight_decay 1 --sample_length 0 --output_dir out --per_device_train_batch_size 1"
    assert main(["train", *job.split(), *flags]) == 0
    if os.environ["RANK"] == "0":
        old, new = stored_tensors("base"), stored_tensors("out")
        assert old.keys() == new.keys()
        changed = {name for name in old if not torch.equal(old[name].float(), new[name].float())}
        assert changed
        assert all("language_model" in name or "lm_head" in name for name in changed)
        assert read("out/config.json")["dtype"] == str(new[min(changed)].dtype)[6:]


@pytest.mark.compat
@pytest.mark.hpu(ranks=2)
def test_fsdp_saves_the_whole_model_with_its_tower_unchanged():
    train_on_two_ranks("gemma3", "--fsdp", "full_shard", "--torch_compile", "False")


@pytest.mark.long(reason="each of two ranks imports DeepSpeed and starts its engine")
@pytest.mark.without_sdk(ranks=2, env={"DS_ACCELERATOR": "cpu"})
def test_zero_3_saves_the_whole_model_with_its_tower_unchanged():
    from tests.parallel.test_deepspeed import zero

    config = json.dumps(zero(3) | {"bf16": {"enabled": "auto"}})
    train_on_two_ranks("gemma3", "--deepspeed", config, "--dtype", "bf16")


def test_a_base_in_fp8_is_saved_without_its_scales():
    def quantized(tensors):
        for name in [name for name in tensors if name.endswith("q_proj.weight")]:
            tensors[name] = (tensors[name] * 4).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = torch.full((1, 1), 0.25)
        return tensors | {"visual.weight": torch.ones(2)}

    names = {*save_base().state_dict(), "visual.weight"}
    rewrite(quantized)
    settings = {"quant_method": "fp8", "weight_block_size": [32, 32], "dequantize": True}
    update("base/config.json", quantization_config=settings)
    model = trained(one_step("out")).model
    assert "quantization_config" not in read("out/config.json")
    assert stored_tensors("out").keys() == names
    tiny.assert_same(logits("out"), model(TOKENS).logits, 1e-5)


def test_a_base_that_trains_quantized_stays_so():
    save_base(architectures.build("bitnet"))
    settings = {"quant_method": "bitnet", "linear_class": "autobitlinear"}
    update("base/config.json", quantization_config=settings | {"quantization_mode": "online"})
    with torch.compiler.set_stance("force_eager"):
        model = trained(one_step("out")).model
        tiny.assert_same(logits("out"), model(TOKENS).logits, 1e-5)
    assert read("out/config.json") == read("base/config.json")


@pytest.mark.hpu
@pytest.mark.parametrize(
    "flags",
    [
        f"--use_lazy_mode {MERGE}",
        pytest.param(
            "--torch_compile --use_regional_compilation",
            marks=pytest.mark.long(reason="compiles each kind of block of Llama 4"),
        ),
    ],
)
def test_a_card_saves_the_whole_model(flags):
    tiny.arguments(use_lazy_mode="lazy" in flags)  # Before the model's module loads the SDK.
    save_base(architectures.published("llama4"))
    assert main(one_step("out", flags)) == 0
    old, new = stored_tensors("base"), stored_tensors("out")
    assert old.keys() == new.keys()
    changed = {name for name in old if not torch.equal(old[name].to(new[name].dtype), new[name])}
    assert {name.partition(".")[0] for name in changed} == {"language_model"}
