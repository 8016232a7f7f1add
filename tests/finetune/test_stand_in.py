"""What `gaudi-ext train` saves stands in for its base, for each architecture as it is published."""

import json
import re
import warnings
from pathlib import Path

import pytest
import torch
import transformers
from peft import PeftModel
from safetensors.torch import load_file
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tests.cli.train_jobs import one_step, stored_tensors, trained
from tests.support import architectures, tiny

# A text class under a tower, a whole class with one, a recurrent model, and fused experts.
SOME = ("qwen3_5", "gemma3", "mamba2", "qwen3_moe")
TOKENS = torch.arange(5, 21)[None]
EACH = pytest.mark.long(reason="imports and trains each of about 150 architectures, twice")
ROUTER = re.compile(r"\.(router|gate|shared_expert_gate)\.")


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=TOKENS, use_cache=False).logits


def opened(folder):
    """With the class that the base's config names."""
    (name,) = json.loads(Path("base/config.json").read_text())["architectures"]
    model, found = getattr(transformers, name).from_pretrained(folder, output_loading_info=True)
    assert not found["missing_keys"]
    return model


def assert_stands_in(folder, expected, before):
    def layout(folder):
        return {name: (t.shape, t.dtype) for name, t in stored_tensors(folder).items()}

    assert layout(folder) == layout("base")
    for file in Path("base").glob("*.json"):
        if file.name != "generation_config.json":  # It gains the token that ends a record.
            assert Path(folder, file.name).read_bytes() == file.read_bytes()
    assert (logits(opened(folder)) - expected).norm() < 1e-2 * (before - expected).norm()


def assert_adapts(folder, expected, before):
    weights = load_file(f"{folder}/adapter_model.safetensors")
    assert [name for name, weight in weights.items() if not weight.any()] == []
    assert list(filter(ROUTER.search, weights)) == []
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*adapter keys")
        adapted = PeftModel.from_pretrained(opened("base"), folder)
    assert (logits(adapted) - expected).norm() < 1e-2 * (before - expected).norm()


def save_base(kind):
    for fill_unset in (False, True):  # Some defaults leave a size unset that the model needs.
        try:
            model = architectures.published(kind, fill_unset)
            assert model(input_ids=TOKENS, labels=TOKENS, use_cache=False).loss.isfinite()
            break
        except Exception as error:
            if fill_unset and kind in SOME:
                raise
            if fill_unset:
                pytest.skip(f"no tiny {kind} can be built: {error}")
    with torch.no_grad():
        for weight in model.parameters():  # Zeros would keep the gradient from other weights.
            if not weight.any():
                weight.normal_(std=0.02)
    model.save_pretrained("base")
    tiny.byte_tokenizer().save_pretrained("base")
    return logits(model)


@pytest.mark.parametrize(
    "kind",
    [
        kind if kind in SOME else pytest.param(kind, marks=EACH)
        for kind in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        if kind != "xlm"  # It sees the tokens to predict, and is refused.
    ],
)
def test_the_result_opens_as_the_base_does_and_gives_the_trained_logits(kind, capsys):
    before = save_base(kind)
    assert_stands_in("full", logits(trained(one_step("full")).model), before)

    expected = logits(trained(one_step("merged", "--lora_rank 2 --merge")).model)
    assert_adapts("merged/adapter", expected, before)
    assert_stands_in("merged", expected, before)
    if kind in SOME:
        assert_adapts("lora", logits(trained(one_step("lora", "--lora_rank 2")).model), before)
        said = "put it on a Qwen3_5ForConditionalGeneration" in capsys.readouterr().out
        assert said == (kind == "qwen3_5")
