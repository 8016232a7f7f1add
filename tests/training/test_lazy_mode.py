import os
from pathlib import Path
from unittest import mock

import pytest
import torch

from optimum_gaudi_ext import GaudiConfig, GaudiError, GaudiTrainer
from optimum_gaudi_ext.simulator import read_counts
from optimum_gaudi_ext.simulator.build import native_library
from tests.support import tiny

LAZY = {"use_lazy_mode": True}


@pytest.mark.hpu
@pytest.mark.parametrize("flags", [{}, {"gradient_accumulation_steps": 3, "bf16": True}])
def test_training_graphs_keep_the_results_and_leave_the_model_as_it_was(flags):
    expected = tiny.outcome(tiny.trainer(**LAZY, **flags))
    trainer = tiny.trainer(**LAZY, **flags, use_hpu_graphs_for_training=True, max_hpu_graphs=5)
    cacher = torch.hpu.ModuleCacher
    with (
        mock.patch.object(torch.hpu, "ModuleCacher", wraps=cacher) as made,
        mock.patch.object(cacher, "set_iteration_count", autospec=True) as counted,
    ):
        tiny.assert_same(tiny.outcome(trainer), expected)
    made.assert_called_once_with(max_graphs=5)
    micro_batches = [call.args[1] for call in counted.mock_calls]
    assert micro_batches == ([0, 1, 2, 0, 1, 2, 0, 1, 0, 1, 2] if flags else [0] * 4)
    assert trainer.model.forward.__self__ is trainer.model
    assert tiny.outcome(trainer)["losses"][0] < expected["losses"][0], "a second train() works"


@pytest.mark.hpu
@pytest.mark.parametrize("flag", ["use_hpu_graphs_for_inference", "use_hpu_graphs"])
def test_inference_graphs_keep_each_batchs_outputs_and_are_captured_once(flag):
    expected = tiny.trainer(**LAZY).predict(tiny.records(12))
    flags = {flag: True, "disable_tensor_cache_hpu_graphs": True, "max_hpu_graphs": 3}
    trainer = tiny.trainer(**LAZY, **flags, eval_on_start=True)
    wrap = torch.hpu.wrap_in_hpu_graph
    with mock.patch.object(torch.hpu, "wrap_in_hpu_graph", wraps=wrap) as wrapped:
        found = trainer.predict(tiny.records(12))
        trainer.train()
        assert trainer.evaluate(tiny.records(12))["eval_loss"] < found.metrics["test_loss"]
    tiny.assert_same(found.predictions, expected.predictions)
    assert found.metrics["test_loss"] == expected.metrics["test_loss"]
    once = mock.call(mock.ANY, disable_tensor_cache=True, max_graphs=3)
    assert wrapped.call_args_list == [once]


@pytest.mark.simulated
def test_a_failed_capture_names_the_flag_and_keeps_the_error():
    trainer = tiny.trainer(**LAZY, use_hpu_graphs_for_inference=True)
    trainer.model.lm_head.register_forward_hook(lambda *call: call[2].sum().item() and None)
    with pytest.raises(GaudiError, match="Drop --use_hpu_graphs_for_inference") as failure:
        trainer.evaluate()
    assert "capture" in str(failure.value.__cause__)
    assert "forward" not in vars(trainer.model)


@pytest.mark.simulated
@pytest.mark.parametrize("pipelined", [False, True])
def test_pipelining_cuts_between_forward_and_backward(pipelined):
    trainer, pending = tiny.trainer(**LAZY, pipelining_fwd_bwd=pipelined, max_steps=1), []
    backward = trainer.accelerator.backward
    trainer.accelerator.backward = lambda loss: (
        pending.append(read_counts().pending_operators) or backward(loss)
    )
    trainer.train()
    assert (pending[0] <= 1) == pipelined


@pytest.mark.simulated
def test_evaluation_compiles_the_model_once_however_many_batches_follow():
    trainer, pending = tiny.trainer(**LAZY), []
    trainer.model.register_forward_pre_hook(
        lambda *_: pending.append(read_counts().pending_operators)
    )
    trainer.evaluate(tiny.records(16))
    assert len(set(pending)) == 1, "the growing results must not join the next batch's graph"


@pytest.mark.hpu
def test_non_blocking_copies_and_dynamic_shapes():
    options = {"gaudi_config": GaudiConfig(use_dynamic_shapes=True)}
    trainer, dynamic = tiny.trainer(options=options, **LAZY, non_blocking_data_copy=True), []
    trainer.model.register_forward_hook(
        lambda *_: dynamic.append(torch.hpu.get_dynamic_shape_status())
    )
    with mock.patch(
        "accelerate.data_loader.send_to_device", side_effect=lambda b, *_, **__: b
    ) as send:
        trainer.train()
    assert send.call_args.kwargs["non_blocking"] is True
    assert dynamic == [True] * 4
    assert not torch.hpu.get_dynamic_shape_status()


@pytest.mark.hpu
@pytest.mark.parametrize("users", [None, ",false,1024"])
def test_the_recipe_cache_is_on_unless_the_user_set_it(users, tmp_path):
    os.environ["GAUDI_SIMULATOR_CACHE"] = str(native_library().parent)
    os.environ["XDG_CACHE_HOME"] = str(tmp_path)
    if users:
        os.environ["PT_HPU_RECIPE_CACHE_CONFIG"] = users
    tiny.arguments(**LAZY)
    folder, clear_at_start, _ = os.environ["PT_HPU_RECIPE_CACHE_CONFIG"].split(",")
    assert clear_at_start == "false"
    assert folder == "" if users else Path(folder).is_dir() and tmp_path in Path(folder).parents


@pytest.mark.hpu(env={"PT_HPU_WEIGHT_SHARING": "0"})
@pytest.mark.parametrize("source", ["model", "model_init"])
def test_tied_weights_stay_tied_even_where_the_move_parts_them(source):
    args = tiny.arguments(**LAZY, **tiny.SGD, data_seed=1)
    moved = tiny.model().to("hpu")
    assert moved.lm_head.weight is not moved.transformer.wte.weight
    given = {"model": tiny.model()} if source == "model" else {"model_init": lambda: tiny.model()}
    found = tiny.outcome(GaudiTrainer(args=args, train_dataset=tiny.records(), **given))
    tiny.assert_same(found, tiny.on_cpu(**tiny.SGD, data_seed=1), tolerance=1e-5)
