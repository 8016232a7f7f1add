"""What a step leaves out, on the card and on the host, with the same results."""

import copy
import importlib.util
import sys
from unittest import mock

import numpy as np
import pytest
import torch
from transformers import TrainerCallback

from optimum_gaudi_ext import GaudiTrainer
from optimum_gaudi_ext.checkpoints.generators import Generators, to_plain
from optimum_gaudi_ext.modeling import walks
from optimum_gaudi_ext.modeling.rotary_angles import FP32_ROTARY_ANGLES
from optimum_gaudi_ext.runtime import card
from optimum_gaudi_ext.simulator import read_counts
from tests.support import architectures, tiny


@pytest.mark.simulated
def test_a_lazy_mixtral_takes_fewer_operators_than_optimum_habanas():
    class Count(TrainerCallback):
        def on_step_end(self, *_, **__):
            ends.append(read_counts().operators)

    ends, model = [], architectures.build("mixtral", num_hidden_layers=2)
    flags = {"use_lazy_mode": True, "pure_bf16": True, "logging_steps": 9}
    tiny.trainer(model, options={"callbacks": [Count()]}, **flags).train()
    assert ends[-1] - ends[-2] < 145  # What `make bench` counts for theirs, with no padding.


@pytest.mark.hpu
@pytest.mark.parametrize("side", ["right", "left"])
def test_compile_mode_makes_no_mask_for_padding_on_the_right(side):
    options = tiny.causal_options(side)
    trainer = tiny.trainer(tiny.model("llama"), options=options, torch_compile=True, **tiny.SGD)
    spy = mock.patch.object(card, "fused_attention", wraps=card.fused_attention)
    with torch.compiler.set_stance("force_eager"), spy as kernel:
        found = tiny.outcome(trainer)
    assert {call.args[3] is None for call in kernel.mock_calls} == {side == "right"}
    tiny.assert_same(found, tiny.on_cpu(tiny.model("llama"), options, **tiny.SGD), tolerance=1e-4)


@pytest.mark.hpu
def test_labels_that_change_on_the_card_are_looked_at_there():
    class Unlabelling(GaudiTrainer):
        def compute_loss(self, model, inputs, **_):
            inputs["labels"].fill_(-100)
            return model(**inputs).loss

    assert tiny.trainer(None, Unlabelling, max_steps=1).train().training_loss == 0


def test_the_flops_are_stocks_with_one_count_of_the_weights_for_each_log():
    flags = {"options": tiny.causal_options(), "logging_steps": 2, "use_cpu": True}
    ours, stock = tiny.trainer(**flags), tiny.stock_trainer(**flags)
    with mock.patch.object(ours.model, "num_parameters", wraps=ours.model.num_parameters) as count:
        ours.train()
    stock.train()
    assert ours.state.total_flos == stock.state.total_flos > 0
    assert count.call_args_list.count(mock.call(exclude_embeddings=True)) == 2


def test_a_run_searches_for_lomo_once_where_stock_does_so_at_each_step():
    def searches(trainer):
        with mock.patch.object(importlib.util, "find_spec", wraps=importlib.util.find_spec) as find:
            trainer.train()
        return find.call_args_list.count(mock.call("lomo_optim"))

    ours, stock = (searches(make(use_cpu=True)) for make in (tiny.trainer, tiny.stock_trainer))
    assert stock - ours == 2 * 4 - 1


@pytest.mark.without_sdk
def test_numpys_state_is_copied_only_if_it_has_moved():
    generators, get_state = Generators(), np.random.get_state
    np.random.seed(0)
    np.random.randn()  # It makes two, and holds one back.
    held = generators.read()
    moves = [np.random.randn, lambda: generators.write(held), np.random.randn, np.random.rand]
    moves += [np.random.rand, lambda: np.random.rand(312), lambda: np.random.seed(1)]
    for move in (*moves, lambda: np.random.set_bit_generator(np.random.PCG64(0)), np.random.rand):
        move()
        assert to_plain(generators.read()["numpy"][1]) == to_plain(get_state(legacy=False))
    np.random.set_bit_generator(np.random.MT19937(0))
    with mock.patch.object(np.random, "get_state", wraps=get_state) as copies:
        generators.read(), generators.read()
    assert copies.call_count == 1


@pytest.mark.simulated
def test_a_step_between_logs_walks_the_model_three_times():
    """To look at the weights' dtypes, at the layers' modes, and to clip. `mfu` needs none."""

    def note(frame, event, _):
        if event == "call" and frame.f_code is walks.modules_of.__code__:
            walkers.append(frame.f_back.f_code.co_name)

    class Watch(TrainerCallback):
        def on_step_end(self, _, state, *__, **___):
            sys.setprofile(note if state.global_step == 1 else None)

    walkers, flags = [], {"bf16": True, "max_steps": 2, "logging_steps": 9}
    trainer = tiny.trainer(tiny.model("llama"), options={"callbacks": [Watch()]}, **flags)
    assert "train_mfu" in trainer.train().metrics
    assert len(walkers) == 3, walkers


def test_the_quick_walks_are_torchs_in_its_order():
    model = tiny.model("t5")  # It shares layers and weights.
    model.register_module("nothing", None)
    assert walks.modules_of(model) == list(model.modules())
    assert list(map(id, walks.parameters_of(model))) == list(map(id, model.parameters()))


def test_each_step_trains_every_layer_and_calls_a_train_of_your_own():
    class Meddle(TrainerCallback):
        def on_step_begin(self, *_, model, **__):
            model.lm_head.eval()

        def on_step_end(self, *_, model, **__):
            assert model.lm_head.training
            assert "train" not in vars(model)

    class Own(torch.nn.Identity):
        def train(self, mode=True):
            calls.append(mode)
            return super().train(mode)

    tiny.trainer(options={"callbacks": [Meddle()]}, use_cpu=True).train()
    calls, model = [], tiny.model()
    model.transformer.drop = Own()
    tiny.trainer(model, use_cpu=True).train()
    assert calls.count(True) >= 4


@pytest.mark.parametrize(
    ("rope", "is_plain"),
    [({}, True), ({"rope_type": "dynamic"}, False), ({"rope_type": "yarn"}, False)],
    ids=str,
)
def test_rotary_angles_are_stocks_to_the_bit(rope, is_plain):
    parameters = {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0, **rope}
    stock = tiny.model("llama", rope_parameters=parameters).model.rotary_emb
    FP32_ROTARY_ANGLES.apply(ours := copy.deepcopy(stock))
    x, positions = torch.ones(1), torch.arange(9000).view(2, -1)
    tiny.assert_same(ours(x, position_ids=positions), stock(x, positions))
    assert ours._gaudi_is_plain == is_plain
