"""No secret is stored, printed or uploaded."""

import copy
import dataclasses
import json
import pickle
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from huggingface_hub import HfApi
from huggingface_hub.utils import filter_repo_objects

from optimum_gaudi_ext import GaudiTrainer, GaudiTrainingArguments
from optimum_gaudi_ext.cli.main import main
from optimum_gaudi_ext.planning import secrets
from tests.support import tiny


@dataclasses.dataclass
class OwnArguments(GaudiTrainingArguments):
    wandb_api_key: str | None = None
    storage: str | None = None
    load_options: dict | None = None
    eos_token: str | None = None


SECRETS = {
    "push_to_hub_token": "hunter2-hub",
    "wandb_api_key": "hunter2-key",
    "storage": "postgresql://me:hunter2@db.invalid/runs",
    "load_options": {"token": "hunter2-nested", "revision": "main"},
}


@pytest.mark.parametrize(
    "name", ["hub_token", "--api-key", "HF_TOKEN", "PGPASSWORD", "AWS_SECRET_ACCESS_KEY", "token"]
)
def test_secret_names(name):
    assert secrets.is_secret_name(name)


@pytest.mark.parametrize(
    "name", ["eos_token", "--text_key", "max_tokens", "tokenizer_name", "PWD", "HF_TOKEN_PATH"]
)
def test_plain_names(name):
    assert not secrets.is_secret_name(name)


@pytest.mark.parametrize(
    ("text", "hidden"),
    [
        ("https://me:p@ss/word@a.invalid/b", "https://me:***@a.invalid/b"),
        ("https://ghp123@a.invalid/b.git", "https://***@a.invalid/b.git"),
        ("url=https://a.invalid/?sig=abc%3D&db=1", "url=https://a.invalid/?sig=***&db=1"),
        ("use hf_abcdefghijklmnopqrstuvwx now", "use hf_*** now"),
        *((same, same) for same in ("me@a.invalid", "owner/data:en@v1.2", "eos_token=</s>")),
    ],
)
def test_credentials_are_known_by_their_form(text, hidden):
    assert secrets.without_credentials(text) == hidden


@pytest.mark.without_sdk
def test_arguments_use_their_secrets_but_never_show_or_store_them():
    args = OwnArguments(**tiny.FLAGS, **copy.deepcopy(SECRETS), eos_token="</s>")
    for shown in (str(args), repr(args), args.to_json_string(), str(args.to_sanitized_dict())):
        assert "hunter2" not in shown
    stored = pickle.dumps(args)
    assert b"hunter2" not in stored
    opened = pickle.loads(stored)
    assert (opened.hub_token, opened.eos_token) == (None, "</s>")
    assert opened.load_options == {"token": None, "revision": "main"}
    for same in (args, copy.copy(args), copy.deepcopy(args), dataclasses.replace(args)):
        assert same.hub_token == "hunter2-hub"
        assert {name: getattr(same, name) for name in SECRETS} == SECRETS


@pytest.mark.without_sdk
def test_a_push_has_the_token_and_publishes_neither_it_nor_our_working_files():
    uploaded = {}

    def upload(*_, folder_path, token, ignore_patterns=None, **__):
        assert token == "hunter2-hub"
        folder = Path(folder_path)
        names = [str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()]
        for name in filter_repo_objects(names, ignore_patterns=ignore_patterns):
            uploaded[name] = (folder / name).read_bytes()
        return mock.Mock()

    def create(*_, **__):
        return mock.Mock(repo_id="me/out")

    Path("out").mkdir()
    Path("out/.gaudi-run.json").write_text("{}")
    flags = {"push_to_hub": True, "hub_strategy": "checkpoint", "save_strategy": "steps"}
    args = OwnArguments(**{**tiny.FLAGS, **flags}, **SECRETS, save_steps=2)
    owner = transformers.trainer if hasattr(transformers.trainer, "upload_folder") else HfApi
    with mock.patch.multiple(owner, upload_folder=upload, create_repo=create):
        trainer = GaudiTrainer(tiny.model(), args, train_dataset=tiny.records())
        trainer.train()
        trainer.save_model()
    assert {"training_args.bin", "model.safetensors", "optimizer.pt"} <= uploaded.keys()
    assert [name for name in uploaded if name.startswith(".")] == []
    assert [f for f in Path("out").rglob("*") if f.is_file() and b"hunter2" in f.read_bytes()] == []
    assert torch.load("out/training_args.bin", weights_only=False).save_steps == 2


def test_a_command_repeats_no_secret_in_an_error(capsys):
    Path("space.json").write_text(json.dumps({"wandb_token": ["hunter2-a", "hunter2-b"]}))
    assert main(["sweep", "--space", "space.json", "--output_dir", "out", "train"]) == 2
    assert main(["run", "https://me:hunter2@a.invalid/script.py"]) == 2
    for command in ("run", "rehearse"):
        assert main([command, "--hub_token=hunter2", "train"]) == 2
    with pytest.raises(SystemExit):
        main(["--hub_token=hunter2"])
    printed = capsys.readouterr().err
    assert "named like a secret" in printed
    assert "hunter2" not in printed
