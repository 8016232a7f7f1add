"""Each private or undocumented upstream name that the package leans on.

These run on the oldest and the newest Transformers 5.
"""

import inspect
from functools import cached_property

import pytest
import torch
from accelerate import PartialState
from accelerate.data_loader import BatchSamplerShard
from accelerate.state import AcceleratorState
from transformers import AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments
from transformers.utils import import_utils

from tests.support import tiny


def test_setup_devices_runs_once_inside_post_init_and_gives_the_device():
    calls = []

    class Probe(TrainingArguments):
        @cached_property
        def _setup_devices(self):
            calls.append(super()._setup_devices)
            return torch.device("meta")

    args = Probe("out")
    assert calls == [torch.device("cpu")], "upstream moved device set-up: the plan is not applied"
    assert (args.device, len(calls)) == (torch.device("meta"), 1)


def test_clipping_comes_once_per_update_and_its_result_is_logged():
    seen = []

    class Probe(Trainer):
        def _clip_grad_norm(self, model):
            seen.append("clip")
            super()._clip_grad_norm(model)
            return torch.tensor(123.0)

    class Witness(TrainerCallback):
        def on_optimizer_step(self, *args, **kwargs):
            seen.append("update")

    flags = {"max_steps": 2, "gradient_accumulation_steps": 3}
    outcome = tiny.outcome(tiny.stock_trainer(None, Probe, {"callbacks": [Witness()]}, **flags))
    assert seen == ["clip", "update"] * 2, "upstream moved clipping: fused clipping is bypassed"
    assert outcome["norms"].tolist() == [123, 123]


def test_edits_to_the_accelerator_arguments_reach_the_accelerator():
    class Probe(Trainer):
        def _build_accelerator_args(self, **kwargs):
            built = super()._build_accelerator_args(**kwargs)
            assert built["mixed_precision"] == "no"
            built["dataloader_config"].non_blocking = built["dynamo_plugin"].dynamic = True
            return {**built, "mixed_precision": "bf16"}

    accelerator = tiny.stock_trainer(None, Probe).accelerator
    assert accelerator.mixed_precision == "bf16", "upstream moved this: use_torch_autocast is lost"
    assert accelerator.non_blocking is accelerator.state.dynamo_plugin.dynamic is True


def test_labels_are_counted_in_one_place_and_the_counts_add_up():
    calls = []

    class Probe(Trainer):
        def _get_num_items_in_batch(self, batch_samples, device):
            count = super()._get_num_items_in_batch
            whole = count(batch_samples, device)
            calls.append(whole == sum(count([batch], device) for batch in batch_samples))
            return whole

    trainer = tiny.stock_trainer(None, Probe, max_steps=2, gradient_accumulation_steps=3)
    trainer.train()
    assert calls == [True, True], "upstream moved this: accumulation makes ever new graphs"
    assert trainer._train_batch_size == 4


def test_a_loaders_shard_follows_its_attributes():
    batches = torch.utils.data.BatchSampler(range(8), 2, drop_last=False)
    shard = BatchSamplerShard(batches, num_processes=4, process_index=3)
    shard.num_processes, shard.process_index = 2, 1
    assert list(shard) == [[2, 3], [6, 7]], "upstream moved this: sequence groups get other rows"
    shard.batch_sampler = torch.utils.data.BatchSampler(range(3), 2, drop_last=False)
    shard.num_processes, shard.process_index, shard.even_batches = 1, 0, False
    assert list(shard) == [[0, 1], [2]], "upstream moved this: the last batch repeats rows"


def test_a_mean_loss_is_divided_by_the_trainers_count_of_micro_batches():
    trainer = tiny.stock_trainer()
    losses, batch = [], trainer.data_collator(tiny.records(2))
    for trainer.current_gradient_accumulation_steps in (1, torch.tensor(4.0)):
        losses.append(trainer.training_step(trainer.model, batch))
    assert losses[0] == 4 * losses[1], "upstream moved this: ranks are weighted wrongly"


def test_accelerate_marks_a_prepared_model():
    trainer = tiny.stock_trainer()
    trainer.evaluate()
    assert vars(trainer.model)["_is_accelerate_prepared"], "evaluate() may now cost train() its DDP"


def test_models_say_what_they_support():
    model = tiny.model("llama")
    assert model._supports_sdpa is model._can_set_attn_implementation() is True
    assert model._can_compile_fullgraph is True
    assert list(model._no_split_modules) == ["LlamaDecoderLayer"]
    assert model.config._experts_implementation == "eager"


def test_compiled_autograd_takes_a_compiler():
    from torch._dynamo import compiled_autograd

    assert next(iter(inspect.signature(compiled_autograd._enable).parameters)) == "compiler_fn"


def test_every_pickle_of_a_checkpoint_is_written_by_torch_save_inside_save_checkpoint(monkeypatch):
    inside, written, save = [], [], torch.save

    class Probe(Trainer):
        def _save_checkpoint(self, model, trial):
            inside.append(True)
            super()._save_checkpoint(model, trial)
            inside.pop()

    monkeypatch.setattr(torch, "save", lambda *a: written.append(bool(inside)) or save(*a))
    tiny.stock_trainer(None, Probe, save_strategy="steps").train()
    assert written == [True] * 4, "upstream moved saving: lazy checkpoints may not be portable"
    assert list(inspect.signature(Trainer.save_model).parameters)[1:] == [
        "output_dir",
        "_internal_call",
    ]


def test_accelerates_state_lives_in_shared_dictionaries():
    tiny.stock_trainer()
    for state in (PartialState, AcceleratorState):
        assert state().__dict__ is state._shared_state, "failed arguments can't restore the state"


def test_the_hpu_probes_can_be_reset():
    assert hasattr(import_utils.is_torch_hpu_available, "cache_clear")
    assert callable(import_utils.is_torch_bf16_gpu_available)
    assert callable(import_utils.is_habana_gaudi1)


def test_the_attention_in_use_is_on_the_config():
    model = tiny.model()
    model.set_attn_implementation("eager")
    assert model.config._attn_implementation == "eager"


def test_dynamo_has_the_three_flags():
    from optimum_gaudi_ext.runtime.switches import DYNAMO_FLAGS

    assert all(hasattr(torch._dynamo.config, name) for name in DYNAMO_FLAGS)


@pytest.mark.simulated
def test_hub_kernels_can_be_turned_off_on_the_hpu():
    device = tiny.arguments().device
    tiny.model().save_pretrained("saved")
    model = AutoModelForCausalLM.from_pretrained("saved").to(device)
    model._kernels_device = torch.device("cpu")
    model.set_use_kernels(False)
    assert not model.train().use_kernels, "upstream moved this: pretrained models can't train"


def test_recomputed_layers_go_through_a_function_that_takes_use_reentrant():
    model, calls = tiny.model("llama"), []
    model.gradient_checkpointing_enable()
    layer = model.model.layers[0]
    stock = layer._gradient_checkpointing_func
    layer._gradient_checkpointing_func = lambda *call: stock(*call, use_reentrant=True)
    layer.mlp.register_forward_hook(lambda *_: calls.append(torch.is_grad_enabled()))
    model.train()(input_ids=torch.ones(1, 3).long()).logits.sum().backward()
    assert calls == [False, True], "fp8 layers can't tell their two passes apart"


def test_labels_that_are_shifted_already_are_all_counted():
    labels = dict.fromkeys(("labels", "shift_labels"), torch.ones(2, 3).long())
    for kind in ("gpt2", "llama"):
        trainer = Trainer(tiny.model(kind), TrainingArguments("out"))
        assert trainer._get_num_items_in_batch([labels], "cpu") == 6


def test_neftune_is_off_without_the_trainers_own_attribute():
    class Look(TrainerCallback):
        def on_step_end(self, *_, model, **__):
            assert not model.get_input_embeddings()._forward_hooks, "the noise is added twice"

    trainer = tiny.stock_trainer(options={"callbacks": [Look()]}, neftune_noise_alpha=5)
    trainer.neftune_noise_alpha = None
    assert trainer.train().global_step == 4


def test_models_name_the_weights_that_must_stay_in_fp32():
    assert hasattr(type(tiny.model()), "_keep_in_fp32_modules_strict")


def test_a_write_in_place_changes_a_tensors_version():
    mask = torch.ones(2)
    before = mask._version
    mask[0] = 0
    assert mask._version != before
