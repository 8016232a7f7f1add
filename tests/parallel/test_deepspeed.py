"""The real DeepSpeed on the CPU, against one stock process."""

import copy
import os
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from optimum_gaudi_ext import GaudiError, start_deepspeed
from optimum_gaudi_ext.modeling import chunked_loss
from optimum_gaudi_ext.modeling.experts import STATIC_EXPERTS, STATIC_EXPERTS_NAME, static_experts
from tests.modeling.test_chunked_loss import however_small
from tests.support import architectures, jobs, tiny

pytestmark = pytest.mark.compat
ON_CPU = {"DS_ACCELERATOR": "cpu"}
FLAGS = {"max_steps": 4, "gradient_accumulation_steps": 2, "optim": "adamw_torch"}
FLAGS |= {"learning_rate": 1e-3, "adam_epsilon": 1e-3, "max_grad_norm": 1.0}  # Adam hides less so.


def zero(stage):
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would compile C++.
    automatic = (
        "train_micro_batch_size_per_gpu",
        "gradient_accumulation_steps",
        "gradient_clipping",
    )
    return {"zero_optimization": {"stage": stage}, **dict.fromkeys(automatic, "auto")}


@pytest.fixture
def _one_process():
    jobs.store_one_process("llama", **FLAGS)
    tiny.model("llama").save_pretrained("start")


def trainer(stage, **flags):
    def loaded(_):
        return tiny.AutoModelForCausalLM.from_pretrained("start")

    return jobs.trainer(
        "llama", change_model=loaded, use_cpu=True, deepspeed=zero(stage), **FLAGS, **flags
    )


@pytest.mark.without_sdk(ranks=2, env=ON_CPU)
@pytest.mark.usefixtures("_one_process")
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_zero_trains_saves_resumes_and_loads(stage):
    flags = {"save_strategy": "steps", "save_steps": 1}
    first = trainer(stage, **flags)
    jobs.assert_like_one_process(jobs.results(first))
    assert first.model_wrapped.zero_optimization_stage() == stage
    resumed = jobs.results(trainer(stage, **flags), resume_from_checkpoint="out/checkpoint-1")
    jobs.assert_like_one_process(resumed)


@pytest.mark.without_sdk(ranks=2, env=ON_CPU)
@pytest.mark.usefixtures("_one_process")
@pytest.mark.parametrize("stage", [2, 3])
def test_with_context_parallelism_and_leaf_promotion(stage):
    from deepspeed.utils import z3_leaf_module

    made = trainer(stage, context_parallel_size=2, use_zero3_leaf_promotion=stage == 3)
    jobs.assert_like_one_process(jobs.results(made))
    assert z3_leaf_module(made.model.model.layers[0]) == (stage == 3)


@pytest.mark.without_sdk(ranks=2, env=ON_CPU)
@pytest.mark.usefixtures("_one_process")
def test_training_after_an_evaluation_is_refused_with_the_fix():
    made = trainer(3)
    made.evaluate()
    with pytest.raises(GaudiError, match="--eval_on_start"):
        made.train()


@pytest.mark.parametrize("variable", ["WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"])
@pytest.mark.parametrize("flags", [{}, {"deepspeed": {"zero_optimization": {"stage": 1}}}])
def test_ranks_that_think_they_are_alone_are_an_error(variable, flags):
    os.environ[variable] = "2"
    with pytest.raises(GaudiError, match=r"each would train alone.*--use_cpu"):
        tiny.arguments(**flags)


class Mpu:
    """Two ranks that hold one half of the model each."""

    def __init__(self):
        self.data = [dist.new_group([rank]) for rank in range(2)][dist.get_rank()]

    def get_data_parallel_group(self):
        return self.data

    def get_model_parallel_group(self):
        return dist.group.WORLD

    get_data_parallel_world_size = staticmethod(lambda: 1)
    get_data_parallel_rank = staticmethod(lambda: 0)
    get_model_parallel_world_size = staticmethod(dist.get_world_size)
    get_model_parallel_rank = staticmethod(dist.get_rank)


def settings(kind="torch.optim.SGD"):
    zero(1)
    tiny.arguments(use_cpu=True)
    return {
        "train_micro_batch_size_per_gpu": 1,
        "zero_optimization": {"stage": 1},
        "optimizer": {"type": kind, "params": {"lr": 0.1, "weight_decay": 0.5}},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 2, "warmup_max_lr": 0.1}},
    }


@pytest.mark.without_sdk(ranks=2, env=ON_CPU)
def test_start_deepspeed_uses_the_groups_the_mpu_and_a_dotted_optimizer():
    config, model = settings(), torch.nn.Linear(1, 1)
    before = copy.deepcopy(config)
    torch.nn.init.constant_(model.weight, dist.get_rank() + 1)
    model.weight.model_parallel, model.weight.lr_scale = True, 3
    engine, optimizer, loader, _ = start_deepspeed(model, config, [torch.ones(1)] * 3, Mpu())
    assert config == before
    assert model.weight.item() == dist.get_rank() + 1, "each rank keeps its own half"
    for batch in loader:
        engine.backward(engine(batch).sum())
        engine.step()
    assert type(optimizer.optimizer) is torch.optim.SGD
    values = [(group["lr"], group["weight_decay"]) for group in optimizer.param_groups]
    assert values == [(0.1, 0), (pytest.approx(0.3), 0.5)]


@pytest.mark.without_sdk(ranks=2, env=ON_CPU)
def test_start_deepspeed_without_data_and_with_a_wrong_optimizer():
    engine, *rest = start_deepspeed(torch.nn.Linear(1, 1), settings())
    assert (engine(torch.ones(1)).shape, rest) == ((1,), [None] * 3)
    for kind, message in (("os.system", "not a subclass"), ("no.such.Class", "can't be imported")):
        with pytest.raises(GaudiError, match=message):
            start_deepspeed(torch.nn.Linear(1, 1), settings(kind), [torch.ones(1)])


@pytest.fixture
def _a_mixture_in_one_process():
    jobs.store_one_process("llama", change_model=mixture, **FLAGS)
    mixture().save_pretrained("start")


@contextmanager
def loss_chunked_on_the_cpu(model):
    def promise(head, hidden):
        return chunked_loss.Logits(head._head, hidden, head.out_features, hidden.dtype)

    replacement = chunked_loss.CHUNKED_LOSS
    replacement.apply(next(filter(replacement.matches, model.modules())))
    with (
        however_small(),
        mock.patch.object(chunked_loss._Head, "__call__", promise),
        chunked_loss.logits_unneeded(model, model, cuts_graphs=False),
    ):
        yield


def mixture(*_):
    return architectures.build("mixtral", num_hidden_layers=1, tie_word_embeddings=True)


@pytest.mark.without_sdk(ranks=2, env=ON_CPU)
@pytest.mark.usefixtures("_a_mixture_in_one_process")
@pytest.mark.parametrize("stage", [2, 3])
def test_static_experts_and_the_chunked_loss(stage):
    """The simulator can't run DeepSpeed, so the replacements are applied here, on the CPU."""
    from transformers.integrations.moe import ExpertsInterface

    made = trainer(stage)
    STATIC_EXPERTS.apply(next(filter(STATIC_EXPERTS.matches, made.model.modules())))
    ExpertsInterface.register(STATIC_EXPERTS_NAME, static_experts)
    with loss_chunked_on_the_cpu(made.model):
        found = tiny.outcome(made)
    jobs.assert_like_one_process(found)


@pytest.mark.without_sdk(env={"DS_ACCELERATOR": "cpu"})
def test_each_of_zero_3s_gathers_is_waited_for_on_the_cpu():
    from deepspeed import comm

    work = mock.Mock()
    comm.all_gather_into_tensor = lambda *_, **__: work
    tiny.arguments(use_cpu=True, deepspeed=zero(3))
    assert comm.all_gather_into_tensor(None, None, async_op=True) is work
    work.wait.assert_called_once()
