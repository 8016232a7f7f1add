"""Which layers `gaudi-ext train` adapts, and what it makes of an adapter that exists."""

import re

import pytest
import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

from optimum_gaudi_ext import GaudiError, GaudiWarning
from optimum_gaudi_ext.cli.main import main
from optimum_gaudi_ext.finetune import preparation
from optimum_gaudi_ext.finetune.job import Lora
from optimum_gaudi_ext.finetune.model.adapter_files import AdapterFiles
from optimum_gaudi_ext.finetune.model.lora import with_lora
from optimum_gaudi_ext.finetune.output import provenance
from optimum_gaudi_ext.finetune.output.provenance import Provenance
from optimum_gaudi_ext.modeling.usage import usage_of
from tests.cli.train_jobs import interrupt, one_step, stored_tensors
from tests.finetune.test_saved_files import CHECKPOINTS, TOKENS, logits, save_base
from tests.support import architectures, tiny

LATER = "--merge --resume_from_checkpoint first/checkpoint-1"


def adapted_layers(kind, *targets):
    adapted = with_lora(architectures.published(kind), Lora(2, targets=targets))
    return [*adapted.targeted_module_names, *adapted.targeted_parameter_names]


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("qwen3_moe", "q_proj k_proj v_proj o_proj gate_up_proj down_proj"),
        ("phimoe", "q_proj k_proj v_proj o_proj"),
        ("mamba", "in_proj x_proj"),
    ],
)
def test_the_default_leaves_out_routers_and_weights_that_are_used_without_a_call(kind, expected):
    found = {name.rpartition(".")[2] for name in adapted_layers(kind)}
    assert found == set(expected.split())


def test_no_target_reaches_into_a_tower():
    assert len(default := adapted_layers("gemma3")) == 7 * architectures.LAYERS
    assert len(named := adapted_layers("gemma3", "q_proj")) == architectures.LAYERS
    assert all(".language_model." in name for name in (*default, *named))
    with pytest.raises(GaudiError, match="no layer 'fc1' that LoRA can adapt on text"):
        adapted_layers("gemma3", "fc1")


@pytest.mark.parametrize("kind", ["qwen3_moe", "gemma3"])
def test_the_layers_of_a_full_size_model_are_found_without_its_weights(kind):
    config = transformers.AutoConfig.for_model(kind)
    with torch.device("meta"):
        skeleton = AutoModelForCausalLM.from_config(config)
    found = with_lora(skeleton, Lora(2, targets=("q_proj",))).targeted_module_names
    assert len(found) == config.get_text_config().num_hidden_layers


def test_no_large_result_is_computed_for_that():
    """Mamba 2 multiplies small tensors into ones of gigabytes."""
    config = transformers.Mamba2Config(num_hidden_layers=1)
    with torch.device("meta"):
        skeleton = AutoModelForCausalLM.from_config(config)
    with torch.profiler.profile(profile_memory=True) as trace:
        assert len(usage_of(skeleton).layers) == 3
    assert 0 < max(event.cpu_memory_usage for event in trace.events()) < 2**26


def assert_merge_of(adapter):
    adapted = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("base"), adapter)
    expected = adapted(TOKENS).logits
    assert (logits("out") - expected).norm() < 1e-3 * (logits("base") - expected).norm()


@pytest.mark.parametrize(
    ("first", "later", "said"),
    [
        ("--lora_alpha 32", "", None),
        ("--lora_targets q_proj v_proj", "", None),
        ("", "--lora_alpha 32", "--lora_alpha has no effect.*its own, 4"),
        ("", "--lora_rank 8", "--lora_rank has no effect.*its own, 2"),
        ("--lora_targets k_proj", "--lora_targets v_proj", "--lora_targets .*its own, k_proj"),
    ],
)
def test_a_later_merge_takes_the_adapters_own_config(first, later, said, recwarn):
    save_base()
    assert main(one_step("first", f"--lora_rank 2 {first} {CHECKPOINTS}")) == 0
    assert main(one_step("out", f"--lora_rank 2 {later} {LATER}")) == 0
    assert_merge_of("first")
    heard = [text for text in tiny.our_warnings(recwarn) if "has no effect" in text]
    assert len(heard) == bool(said)
    assert not said or re.search(said, heard[0])


@pytest.mark.parametrize(
    "settings",
    [
        {"use_rslora": True, "use_dora": True, "rank_pattern": {"q_proj": 4}},
        {"modules_to_save": ["lm_head", "norm"], "layers_to_transform": [1]},
        {"target_modules": ["embed_tokens", "q_proj"]},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_another_programs_adapter_is_merged_as_peft_applies_it(settings):
    save_base(tiny.model("llama", vocabulary=257, tie_word_embeddings=True))
    config = LoraConfig(task_type="CAUSAL_LM", lora_alpha=5, **settings)
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained("base"), config)
    tiny.stock_trainer(adapted, output_dir="first", max_steps=1, save_strategy="epoch").train()
    with pytest.warns(GaudiWarning, match="not exact"):
        assert main(one_step("out", f"--lora_rank 8 {LATER} --ignore_data_skip")) == 0
    assert_merge_of("first/checkpoint-1")


def as_release_0_2_0(patch):
    """It adapted all linear layers, trained towers, and wrote the trained class's own names."""

    def unrecorded(facts):
        return {name: fact for name, fact in vars(facts).items() if name != "trains_all_layers"}

    patch.setattr(preparation, "read_provenance", lambda _: Provenance(trains_all_layers=True))
    patch.setattr(provenance, "asdict", unrecorded)
    patch.setattr(AdapterFiles, "bind", lambda *_: None)


@pytest.mark.parametrize(
    ("kind", "flags"),
    [("qwen3_5", "--lora_rank 2"), ("qwen3_moe", "--lora_rank 2"), ("gemma3", "")],
)
def test_an_unfinished_run_with_other_layers_or_names_goes_on_as_it_began(kind, flags):
    save_base(architectures.published(kind))
    flags += f" {CHECKPOINTS} --max_steps 2" + " --merge" * bool(flags)
    with pytest.MonkeyPatch.context() as patch:
        as_release_0_2_0(patch)
        assert main(one_step("unbroken", flags)) == 0
        interrupt(one_step("out", flags), after_step=1)
    assert main(one_step("out", flags)) == 0
    tiny.assert_same(stored_tensors("out"), stored_tensors("unbroken"))
    if kind == "qwen3_5":
        assert all(".language_model." in name for name in stored_tensors("out/adapter"))
