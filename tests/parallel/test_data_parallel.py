"""DDP and fast_ddp against one stock process, with uneven label counts and short last batches."""

import pytest
import torch
import torch.distributed as dist
from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments

from optimum_gaudi_ext import GaudiSeq2SeqTrainer, GaudiSeq2SeqTrainingArguments, TrainerTraits
from optimum_gaudi_ext.simulator import read_counts
from tests.support import jobs, tiny

FLAGS = {"max_steps": 4, "gradient_accumulation_steps": 3}
needs_a_declarable_loss = pytest.mark.skipif(
    not hasattr(Seq2SeqTrainer, "loss_is_scaled_for_ga"),
    reason="this Transformers never divides a compute_loss_func's loss",
)
TASKS = [
    "causal",
    "stream",
    "flattened",
    "regression",
    "token labels",
    "encoder-decoder",
]


@pytest.fixture
def name(request):
    jobs.store_one_process(request.param, **FLAGS)
    return request.param


@pytest.mark.without_sdk(ranks=2)
@pytest.mark.parametrize("name", TASKS, indirect=True)
def test_ddp_on_the_cpu(name):
    jobs.assert_like_one_process(jobs.results(jobs.trainer(name, use_cpu=True, **FLAGS)))


@pytest.mark.hpu(ranks=2)
@pytest.mark.parametrize("name", ["llama", "classes"], indirect=True)
@pytest.mark.parametrize("flags", [{}, {"distribution_strategy": "fast_ddp", "shape_buckets": 2}])
def test_on_hccl(name, flags):
    jobs.assert_like_one_process(
        jobs.results(jobs.trainer(name, use_lazy_mode=True, **FLAGS, **flags))
    )


@pytest.mark.without_sdk(ranks=4)
@pytest.mark.parametrize("name", ["llama"], indirect=True)
def test_four_ranks_resume_too(name):
    flags = {"use_cpu": True, "save_strategy": "steps", "save_steps": 1, **FLAGS}
    jobs.trainer(name, **flags).train()
    dist.barrier()
    found = jobs.results(jobs.trainer(name, **flags), resume_from_checkpoint="out/checkpoint-1")
    jobs.assert_like_one_process(found)


@pytest.fixture
def own_loss(request):
    name, loss, members = request.param
    jobs.store_one_process(name, loss=loss, members=members, **FLAGS)
    return request.param


SCALES = {"gaudi_traits": TrainerTraits(scales_loss_for_ranks=True)}


@pytest.mark.without_sdk(ranks=2)
@pytest.mark.parametrize(
    "own_loss",
    [
        ("llama", jobs.override_with_a_helper, SCALES),
        pytest.param(
            ("llama", jobs.mean_override, {"loss_is_scaled_for_ga": False}),
            marks=needs_a_declarable_loss,
        ),
        ("regression", jobs.summed_loss, {}),
        pytest.param(("classes", jobs.mean_loss, {}), marks=needs_a_declarable_loss),
    ],
    indirect=True,
    ids=lambda case: f"{case[0]}, {case[1].__name__}",
)
def test_a_known_loss_gives_the_result_of_one_process(own_loss):
    name, loss, members = own_loss
    trainer = jobs.trainer(name, loss=loss, members=members, use_cpu=True, **FLAGS)
    jobs.assert_like_one_process(jobs.results(trainer))


@pytest.mark.without_sdk(ranks=2)
def test_any_other_compute_loss_gives_the_stock_trainers_result():
    for loss in (
        jobs.summing_override,
        jobs.override_with_a_helper,
        jobs.stateful_override,
        jobs.mean_override,
    ):
        found, expected = (
            jobs.results(jobs.trainer("llama", make, loss=loss, use_cpu=True, **FLAGS))
            for make in (tiny.trainer, tiny.stock_trainer)
        )
        tiny.assert_same(found, expected, tolerance=1e-5)


class Branching(torch.nn.Module):
    """One weight is frozen, one never used, and one used only by rows that start with 1."""

    def __init__(self):
        super().__init__()
        self.weights = torch.nn.ParameterList(torch.ones(2) for _ in range(4))
        self.weights[0].requires_grad_(False)

    def forward(self, values):
        frozen, _, sometimes, always = self.weights
        rows = [row * (frozen + always + (sometimes if row[0] == 1 else 0)) for row in values]
        return {"loss": torch.stack(rows).square().mean()}


def branching(make, batch_size, **flags):
    records = [{"values": [float(n == 0), n / 9]} for n in range(11)]
    flags |= {"train_sampling_strategy": "sequential", "gradient_accumulation_steps": 2}
    flags |= {
        "optim": "adamw_torch",
        "weight_decay": 0.5,
        "per_device_train_batch_size": batch_size,
    }
    return make(Branching(), options={"train_dataset": records}, use_cpu=True, **flags)


@pytest.fixture
def expected(request):
    return request.param()


@pytest.mark.without_sdk(ranks=2)
@pytest.mark.parametrize(
    "expected", [lambda: tiny.outcome(branching(tiny.stock_trainer, 4))], indirect=True
)
def test_fast_ddp_reduces_once_a_step_and_leaves_frozen_and_unused_weights_alone(expected):
    trainer = branching(tiny.trainer, 2, distribution_strategy="fast_ddp")
    with torch.profiler.profile() as trace:  # It sees DDP's own all-reduces too.
        tiny.assert_same(tiny.outcome(trainer), expected, tolerance=1e-6)
    assert [event.name for event in trace.events()].count("c10d::allreduce_") == 4


@pytest.mark.simulated(ranks=2)
@pytest.mark.parametrize(
    "flags", [{}, {"distribution_strategy": "fast_ddp"}, {"context_parallel_size": 2}]
)
def test_no_host_read_between_logs(flags):
    trainer, reads = (
        tiny.trainer(
            tiny.model("llama"), use_lazy_mode=True, logging_steps=9, max_steps=5, **flags
        ),
        [],
    )
    trainer.model.lm_head.register_forward_hook(lambda *_: reads.append(read_counts().host_reads))
    trainer.train()
    assert len(set(reads[-3:])) == 1  # DDP rebuilds its buckets, once, after the first step.


def generation_metrics(trainer_class, arguments_class, batch_size):
    flags = {"predict_with_generate": True, "per_device_eval_batch_size": batch_size}
    args = arguments_class(**{**tiny.FLAGS, **flags}, use_cpu=True)
    model, options = jobs.model_and_options("encoder-decoder")
    options["compute_metrics"] = lambda found: {
        "rows": len(found.predictions),
        "sum": found.label_ids.clip(0).sum(),
    }
    output = trainer_class(model, args, **options).predict(options["eval_dataset"])
    return [output.predictions, *(output.metrics[f"test_{key}"] for key in ("loss", "rows", "sum"))]


@pytest.mark.without_sdk(ranks=2)
@pytest.mark.parametrize(
    "expected",
    [lambda: generation_metrics(Seq2SeqTrainer, Seq2SeqTrainingArguments, 4)],
    indirect=True,
)
def test_generation_counts_each_row_once(expected):
    found = generation_metrics(GaudiSeq2SeqTrainer, GaudiSeq2SeqTrainingArguments, 2)
    tiny.assert_same(found, expected, tolerance=1e-5)
