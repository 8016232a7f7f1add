"""Real command lines and Gaudi configs, kept beside the checkout, and a Hub cache for tests."""

import json
from pathlib import Path

CASES = Path(__file__).parents[3] / "shared" / "cases"


def command_lines():
    file = CASES / "command_lines.jsonl"
    return [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []


def fill_hub_cache(cache, name, settings, revision="main", commit="a" * 40):
    repository = Path(cache, f"models--{name.replace('/', '--')}")
    (repository / "refs").mkdir(parents=True, exist_ok=True)
    (repository / "refs" / revision).write_text(commit)
    (repository / "snapshots" / commit).mkdir(parents=True)
    (repository / "snapshots" / commit / "gaudi_config.json").write_text(json.dumps(settings))


def go_offline(cache, set_attribute=setattr):
    from huggingface_hub import constants

    set_attribute(constants, "HF_HUB_OFFLINE", True)
    set_attribute(constants, "HF_HUB_CACHE", str(cache))


def config_file(name="gaudi_config.json", **settings):
    Path(name).write_text(json.dumps(settings))
    return name
