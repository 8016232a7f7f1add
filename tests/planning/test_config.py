import json
import re
import socket
import warnings
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from optimum_gaudi_ext import GaudiConfig, GaudiError, GaudiWarning
from tests.support.cases import CASES, config_file, fill_hub_cache, go_offline
from tests.support.processes import python

SAMPLE = {"use_fused_adam": True, "autocast_fp32_ops": ["softmax"]}


@pytest.mark.parametrize("file", sorted(CASES.glob("gaudi_configs/*.json")), ids=lambda f: f.stem)
@pytest.mark.parametrize(("bom", "line_end"), [("", "\n"), ("\ufeff", "\r\n")])
def test_reads_real_configs(file, bom, line_end):
    raw = json.loads(file.read_text())
    Path("copy.json").write_bytes((bom + file.read_text().replace("\n", line_end)).encode())
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        config = GaudiConfig.from_pretrained("copy.json")

    assert len(heard) == file.name.startswith("hmp_")
    assert config.to_dict() == {
        "use_fused_adam": raw["use_fused_adam"],
        "use_fused_clip_norm": raw["use_fused_clip_norm"],
        "use_dynamic_shapes": raw.get("use_dynamic_shapes", False),
        "use_torch_autocast": raw.get("use_torch_autocast", raw.get("use_habana_mixed_precision"))
        or False,
        "autocast_bf16_ops": raw.get("autocast_bf16_ops", raw.get("hmp_bf16_ops")),
        "autocast_fp32_ops": raw.get("autocast_fp32_ops", raw.get("hmp_fp32_ops")),
    }


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_reads_a_file_or_its_folder_in_any_unicode_encoding(encoding, tmp_path):
    file = tmp_path / "gaudi_config.json"
    file.write_bytes(json.dumps(SAMPLE, indent=2).replace("\n", "\r\n").encode(encoding))
    for name in (file, tmp_path, str(tmp_path)):
        assert GaudiConfig.from_pretrained(name) == GaudiConfig(**SAMPLE)


def test_old_keys_are_translated_and_reported_once():
    old = {"use_habana_mixed_precision": True, "hmp_fp32_ops": ["mul"], "hmp_opt_level": "O1"}
    with pytest.warns(GaudiWarning, match="read as autocast_fp32_ops.*hmp_opt_level") as heard:
        config = GaudiConfig.from_pretrained(config_file(**old))
    assert len(heard) == 1
    assert config == GaudiConfig(use_torch_autocast=True, autocast_fp32_ops=["mul"])


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(("current", "expected"), [(["exp"], ["exp"]), (None, ["mul"])])
def test_a_current_key_beats_its_old_name_unless_it_is_null(order, current, expected):
    pairs = [("hmp_fp32_ops", ["mul"]), ("autocast_fp32_ops", current)][::order]
    with pytest.warns(GaudiWarning, match="hmp_fp32_ops"):
        assert GaudiConfig(**dict(pairs)).autocast_fp32_ops == expected


@pytest.mark.parametrize(
    ("content", "notice"),
    [
        ({"use_fused_adamw": True}, "'use_fused_adamw'.*Did you mean 'use_fused_adam'"),
        ({"USE_TORCH_AUTOCAST": True}, "Did you mean 'use_torch_autocast'"),
        ({"to_dict": 1}, "'to_dict' is unknown"),
        ({"autocast_bf16_ops": ["mm", "exp"], "autocast_fp32_ops": ["exp"]}, "hold exp; fp32 wins"),
        ({"autocast_bf16_ops": ["aten::mm"]}, "ignores aten::mm"),
    ],
)
def test_doubtful_settings_warn_and_name_the_file(content, notice):
    with pytest.warns(GaudiWarning, match=f"gaudi_config.json.*{notice}"):
        config = GaudiConfig.from_pretrained(config_file(**content))
    assert config.to_dict()["use_fused_adam"] is False


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'{"use_fused_adam": "false"}', "use_fused_adam must be true or false"),
        (b'{"use_fused_adam": 1}', "use_fused_adam must be true or false"),
        (b'{"use_habana_mixed_precision": "yes"}', "use_habana_mixed_precision must be"),
        (b'{"autocast_bf16_ops": "mm"}', "must be a list"),
        (b'{"autocast_bf16_ops": [1]}', "holds 1"),
        (b'{"autocast_bf16_ops": ["mm\\nexp"]}', "not one operator"),
        (b'{\n"use_fused_adam": true,,\n}', "not valid JSON.*line 2"),
        (b"", "not valid JSON"),
        (b'{"a": "\xe9"}', "UTF-8"),
        pytest.param(b"[" * 200_000, "not valid JSON", id="deep"),
        (b"[]", "JSON object"),
        (b'{"use_fused_adam": true, "use_fused_adam": false}', "appears twice"),
        pytest.param(b"{}" + b" " * 1_000_000, "over 1 MB", id="large"),
    ],
)
def test_a_bad_file_is_an_error_with_its_name_and_the_cause(content, cause):
    Path("mine.json").write_bytes(content)
    with pytest.raises(GaudiError, match=f"mine.json: .*{cause}"):
        GaudiConfig.from_pretrained("mine.json")


@pytest.mark.parametrize("name", ["missing.json", "./missing", "a/b/c", "."])
def test_a_missing_file_is_not_looked_for_on_the_hub(name):
    with (
        mock.patch("huggingface_hub.hf_hub_download", side_effect=AssertionError),
        pytest.raises(GaudiError, match=f"{re.escape(Path(name).name)}.*No such file"),
    ):
        GaudiConfig.from_pretrained(name)


def test_offline_it_reads_the_asked_revision_from_the_asked_cache(monkeypatch, tmp_path):
    go_offline(tmp_path / "empty", monkeypatch.setattr)
    fill_hub_cache("cache", "Habana/gpt2", SAMPLE)
    fill_hub_cache("cache", "Habana/gpt2", {}, revision="old", commit="b" * 40)
    assert GaudiConfig.from_pretrained("Habana/gpt2", cache_dir="cache") == GaudiConfig(**SAMPLE)
    old = GaudiConfig.from_pretrained("Habana/gpt2", cache_dir="cache", revision="old")
    assert old == GaudiConfig()


def test_offline_a_name_that_is_not_cached_is_an_error_with_the_way_out(monkeypatch, tmp_path):
    go_offline(tmp_path, monkeypatch.setattr)
    with pytest.raises(GaudiError, match=r"(?s)'Habana/gpt2'.*drop --gaudi_config_name"):
        GaudiConfig.from_pretrained("Habana/gpt2")


def test_the_token_reaches_the_hub_client():
    with mock.patch("huggingface_hub.hf_hub_download", return_value=config_file()) as download:
        GaudiConfig.from_pretrained("me/private", token="secret")
    assert download.call_args.kwargs["token"] == "secret"


@pytest.mark.long(reason="the Hub's client retries for 20 seconds")
def test_an_unreachable_hub_is_an_error_with_the_way_out(tmp_path):
    with socket.socket() as closed:  # Bound but not listening, so it refuses.
        closed.bind(("127.0.0.1", 0))
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}", "HF_HOME": "home"}
        code = "import optimum_gaudi_ext as g; g.GaudiConfig.from_pretrained('Habana/gpt2')"
        message = python("-c", code, env=env, status=1).stderr
    assert "GaudiError: 'Habana/gpt2'" in message
    assert "drop --gaudi_config_name to get the defaults" in message


_OPS = st.none() | st.lists(st.from_regex(r"[a-z_]{1,8}", fullmatch=True), max_size=4)


@settings(derandomize=True, max_examples=30, suppress_health_check=list(HealthCheck), deadline=None)
@given(adam=st.booleans(), autocast=st.booleans(), ops=_OPS)
def test_changes_survive_saving(adam, autocast, ops):
    config = GaudiConfig()
    config.use_fused_adam, config.use_torch_autocast, config.autocast_fp32_ops = adam, autocast, ops
    config.save_pretrained("new/folder")
    loaded = GaudiConfig.from_pretrained("new/folder")
    assert (loaded.use_fused_adam, loaded.use_torch_autocast) == (adam, autocast)
    assert loaded.autocast_fp32_ops == ops


def test_saving_keeps_unknown_keys_and_never_replaces_a_good_file_with_a_bad_one():
    with pytest.warns(GaudiWarning):
        config = GaudiConfig(comment="mine")
    config.save_pretrained("saved")
    config.use_fused_adam = "yes"
    with pytest.raises(GaudiError, match="use_fused_adam"):
        config.save_pretrained("saved")
    (file,) = Path("saved").iterdir()
    assert json.loads(file.read_text())["comment"] == "mine"
