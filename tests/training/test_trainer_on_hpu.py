"""The trainer on the HPU. The oracle is the stock Trainer on the CPU."""

import copy
import dataclasses
import gc
import pickle
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM, MixtralConfig, TrainerCallback

from optimum_gaudi_ext import (
    GaudiConfig,
    GaudiError,
    GaudiSeq2SeqTrainer,
    GaudiSeq2SeqTrainingArguments,
    GaudiTrainer,
    GaudiWarning,
)
from optimum_gaudi_ext.simulator import read_counts
from tests.support import tiny
from tests.support.cases import config_file
from tests.support.processes import NO_EXTRAS, python, script

# The fused AdamW differs from torch's only in where epsilon enters, so keep that out of sight.
ADAM = {"adam_epsilon": 1e-12, "adam_beta1": 0.8, "weight_decay": 0.1}


@pytest.fixture
def _saved_model():
    """Made outside the test's own process, where saving would load the SDK."""
    tiny.model("llama").save_pretrained("saved")


def optimizer_name(trainer):
    return type(trainer.optimizer.optimizer).__name__


@pytest.mark.hpu
@pytest.mark.parametrize("mode", tiny.MODES)
def test_each_mode_trains_like_the_cpu_with_the_fused_kernels(mode):
    flags = {**ADAM, "gradient_accumulation_steps": 2, "max_grad_norm": 0.3}
    model = tiny.model("llama", num_hidden_layers=1 if mode == "compile" else 2)
    trainer = tiny.trainer(copy.deepcopy(model), **flags, **tiny.MODES[mode])
    if mode == "compile":
        trainer.evaluate()  # After this, the stock Trainer would train uncompiled.
        torch._dynamo.utils.counters.clear()
    with mock.patch.object(trainer.accelerator, "clip_grad_norm_", side_effect=AssertionError):
        found = tiny.outcome(trainer)
    assert (trainer.model.device.type, optimizer_name(trainer)) == ("hpu", "FusedAdamW")
    assert bool(torch._dynamo.utils.counters["stats"]) == (mode == "compile")
    assert found["norms"].min() > 0.3, "the test must really clip"
    tiny.assert_same(found, tiny.on_cpu(model, **flags), tolerance=2e-4)


@pytest.mark.simulated
def test_lazy_mode_cuts_the_graph_after_backward_update_and_each_evaluation_batch():
    pending = []

    class Watched(GaudiTrainer):
        def training_step(self, *args):
            loss = super().training_step(*args)
            pending.append(("backward", read_counts().pending_operators))
            return loss

        def prediction_step(self, *args, **kwargs):
            outputs = super().prediction_step(*args, **kwargs)
            pending.append(("evaluation", read_counts().pending_operators))
            return outputs

    class Witness(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            pending.append(("update", read_counts().pending_operators))

    # The fused kernels cut the graph themselves, which would hide a missing cut of ours.
    options = {"gaudi_config": GaudiConfig(), "callbacks": [Witness()]}
    flags = {"use_lazy_mode": True, "max_steps": 1, "gradient_accumulation_steps": 2}
    trainer = tiny.trainer(None, Watched, options, **flags)
    trainer.train()
    trainer.evaluate()
    assert pending == [("backward", 0)] * 2 + [("update", 0)] + [("evaluation", 0)] * 2


@pytest.mark.hpu
@pytest.mark.parametrize("source", ["flag", "named config", "config object"])
def test_bf16_autocast(source):
    settings = {"use_torch_autocast": True}
    trainer = tiny.trainer(
        bf16=source == "flag",
        gaudi_config_name=config_file(**settings) if source == "named config" else None,
        options={"gaudi_config": GaudiConfig(**settings) if source == "config object" else None},
    )
    dtypes = set()
    trainer.model.lm_head.register_forward_hook(lambda *call: dtypes.add(call[2].dtype))
    found = tiny.outcome(trainer)
    assert (dtypes, trainer.model.dtype) == ({torch.bfloat16}, torch.float32)
    assert trainer.args.bf16 == (source == "flag")
    tiny.assert_same(found["losses"], tiny.on_cpu()["losses"], tolerance=2e-2)


@pytest.mark.hpu
def test_a_config_object_may_repeat_the_lists_in_force_but_bring_no_others():
    name = config_file(autocast_fp32_ops=["softmax"])
    args = tiny.arguments(bf16=True, gaudi_config_name=name)
    config = GaudiConfig.from_pretrained(name)
    assert GaudiTrainer(tiny.model(), config, args).gaudi_plan.autocast_ops.fp32 == ("softmax",)
    config.autocast_fp32_ops.append("mul")
    with pytest.raises(GaudiError, match="too late"):
        GaudiTrainer(tiny.model(), config, args)


@pytest.mark.hpu
@pytest.mark.parametrize(
    ("way", "expected"),
    [
        ("flag", "AdamW"),
        ("later", "SGD"),
        ("class", "SGD"),
        ("method", "SGD"),
        ("config", "AdamW"),
        ("setter", "AdamW"),
    ],
)
def test_the_users_optimizer_wins(way, expected):
    sgd = (torch.optim.SGD, {"lr": 0.1})

    class Own(GaudiTrainer):
        get_optimizer_cls_and_kwargs = staticmethod(lambda args, model=None: sgd)

    trainer = tiny.trainer(
        trainer_class=Own if way == "method" else GaudiTrainer,
        options={"optimizer_cls_and_kwargs": sgd if way == "class" else None},
        optim="adamw_torch" if way == "flag" else None,
    )
    if way == "later":
        trainer.args.optim = "sgd"
    if way == "setter":
        trainer.args.set_optimizer("adamw_torch")
    if way == "config":
        trainer.gaudi_config.use_fused_adam = False
    trainer.train()
    assert (optimizer_name(trainer), trainer.gaudi_plan.fused_adam) == (expected, False)


@pytest.mark.hpu
def test_a_precision_changed_after_the_trainer_was_made_is_refused():
    trainer = tiny.trainer()
    trainer.gaudi_config.use_torch_autocast = True
    with pytest.raises(GaudiError, match="too late"):
        trainer.train()


@pytest.mark.hpu
def test_no_clipping_leaves_the_gradients_alone():
    flags = {"optim": "sgd", "max_grad_norm": 0}
    tiny.assert_same(tiny.outcome(tiny.trainer(**flags)), tiny.on_cpu(**flags), tolerance=1e-5)


@pytest.mark.hpu
def test_mixed_dtypes_get_a_group_each_and_stock_clipping():
    class Mixed(torch.nn.Module):
        _keep_in_fp32_modules_strict = ("wide",)

        def __init__(self):
            super().__init__()
            self.wide = torch.nn.Parameter(torch.ones(2))
            self.narrow = torch.nn.Parameter(torch.ones(2, dtype=torch.bfloat16))

        def forward(self, input_ids):
            return {"loss": (self.wide * self.narrow).sum()}

    trainer = tiny.trainer(Mixed(), pure_bf16=True)
    dtypes = []
    trainer.create_optimizer().register_step_pre_hook(
        lambda fused, *_: dtypes.append(
            [[w.dtype for w in g["params"]] for g in fused.param_groups]
        )
    )
    assert tiny.outcome(trainer)["norms"][0] == pytest.approx(2, rel=1e-2)
    assert dtypes == [[[torch.float32], [torch.bfloat16]]] * 4, "and no empty group"
    assert [group.get("step") for group in trainer.optimizer.param_groups] == [4, 0]


@pytest.mark.hpu
@pytest.mark.parametrize("way", ["plain", "moved first", "model_init", "peft"])
@pytest.mark.usefixtures("_saved_model")
def test_a_model_from_from_pretrained_trains(way):
    model = AutoModelForCausalLM.from_pretrained("saved")  # Even before the arguments.
    args = tiny.arguments(use_habana=True, use_lazy_mode=True, max_steps=8)
    if way == "moved first":
        model.to(args.device)
    if way == "peft":
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))
    source = {"model": model}
    if way == "model_init":
        source = {"model_init": lambda: AutoModelForCausalLM.from_pretrained("saved")}
    trainer = GaudiTrainer(args=args, train_dataset=tiny.records(4), **source)
    losses = tiny.outcome(trainer)["losses"]
    assert losses[-1] < losses[0]


@pytest.mark.hpu
def test_a_lazy_checkpoint_resumes_exactly_and_opens_with_no_sdk():
    flags = {"use_lazy_mode": True, "save_strategy": "steps", "save_steps": 2}
    unbroken = tiny.outcome(tiny.trainer(tiny.model(dropout=0.1), **flags))
    resumed = tiny.trainer(tiny.model(dropout=0.1), **flags)
    tiny.assert_same(tiny.outcome(resumed, resume_from_checkpoint="out/checkpoint-2"), unbroken)
    assert resumed.model.lm_head.weight is resumed.model.transformer.wte.weight

    reader = """
        import sys
        sys.path[:] = [folder for folder in sys.path if not folder.endswith("sdk")]
        import torch
        for name in ("optimizer.pt", "scheduler.pt"):
            torch.load(f"out/checkpoint-2/{name}", weights_only=True)
        print(torch.load("out/checkpoint-2/training_args.bin", weights_only=False).gaudi_plan.mode)
        assert "habana_frameworks.torch" not in sys.modules
    """
    assert python(script(reader), env={"PT_HPU_AUTOLOAD": "0", **NO_EXTRAS}).stdout == "lazy\n"


@pytest.mark.hpu
def test_arguments_planned_in_another_process_must_be_planned_anew():
    saved = Path(__file__).parents[1] / "stored" / "0.1.0" / "training_args.bin"
    args = torch.load(saved, weights_only=False, pickle_module=pickle)
    with pytest.raises(GaudiError, match=r"dataclasses\.replace"):
        GaudiTrainer(tiny.model(), args)
    assert GaudiTrainer(tiny.model(), dataclasses.replace(args)).gaudi_plan.mode == "lazy"


@pytest.mark.hpu
def test_a_config_that_a_flag_overrules_is_named_once():
    with pytest.warns(GaudiWarning, match="use_fused_adam .--optim sgd wins") as heard:
        tiny.trainer(optim="sgd", gaudi_config_name=config_file(use_fused_adam=True)).train()
    assert len(tiny.our_warnings(heard)) == 1


@pytest.mark.hpu(ranks=2)
@pytest.mark.parametrize("mode", ["lazy", "eager"])
def test_two_cards_equal_one_process(mode):
    flags = {"optim": "sgd", "learning_rate": 0.5, "train_sampling_strategy": "sequential"}
    trainer = tiny.trainer(**flags, **tiny.MODES[mode], per_device_train_batch_size=2, max_steps=1)
    trainer.evaluate()  # After this, the stock Trainer would train without DDP.
    found = tiny.outcome(trainer)
    assert torch.distributed.get_backend() == "hccl"

    model, batch = tiny.model(), trainer.data_collator(tiny.records()[:4])
    model(**batch).loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    torch.optim.SGD(model.parameters(), lr=0.5).step()
    tiny.assert_same(found["weights"], dict(model.state_dict()), tolerance=1e-5)


@pytest.mark.hpu
@pytest.mark.parametrize(("asked", "used"), [(None, "gaudi_static"), ("batched_mm", "batched_mm")])
def test_a_mixture_of_experts_trains(asked, used):
    def network():
        torch.manual_seed(0)
        sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32}
        config = MixtralConfig(**sizes, num_hidden_layers=1, num_attention_heads=8)
        return AutoModelForCausalLM.from_config(config, experts_implementation=asked)

    trainer = tiny.trainer(network(), **tiny.SGD)
    assert trainer.model.config._experts_implementation == used
    tiny.assert_same(tiny.outcome(trainer), tiny.on_cpu(network(), **tiny.SGD), tolerance=1e-4)


@pytest.mark.hpu
def test_a_model_that_the_user_compiled():
    options = {**tiny.causal_options(count=4), "eval_dataset": tiny.uneven_records(4)}
    flags = {**tiny.SGD, "max_steps": 1, "shape_buckets": 1, "bf16": True}
    flags |= {"remove_unused_columns": False, "label_names": ["labels"]}  # As stock needs.
    args = GaudiSeq2SeqTrainingArguments(**{**tiny.FLAGS, **flags})
    compiled = torch.compile(tiny.model(n_layer=1), backend="eager")
    trainer = GaudiSeq2SeqTrainer(compiled, args, **options)
    loss = trainer.train().training_loss
    assert trainer.evaluate()["eval_loss"] < loss
    trainer.save_model("saved")
    expected = tiny.on_cpu(tiny.model(n_layer=1), options, **tiny.SGD, max_steps=1)["losses"][0]
    assert loss == pytest.approx(expected.item(), abs=0.02)


@pytest.mark.hpu
@pytest.mark.parametrize("flags", [{"use_cpu": True}, {"use_lazy_mode": True, "shape_buckets": 2}])
def test_a_deleted_trainer_frees_its_optimizer_at_once_as_stocks_does(flags):
    tiny.trainer(max_steps=1, **flags).train()  # What is imported late may keep its caller's frame.
    gc.disable()
    trainer = tiny.trainer(max_steps=1, eval_strategy="epoch", save_strategy="epoch", **flags)
    trainer.train()
    left = [weakref.ref(trainer), weakref.ref(trainer.optimizer)]
    del trainer
    assert [reference() for reference in left] == [None, None]
