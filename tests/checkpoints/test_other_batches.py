"""A resume with other ranks or batches trains on each record that is left, once, or refuses."""

import json
import os
import warnings
from pathlib import Path

import pytest
import torch
import transformers

from optimum_gaudi_ext import GaudiError, GaudiTrainer
from tests.support import runs, tiny

pytestmark = pytest.mark.filterwarnings("ignore:The resume from .* is not exact")
RECORDS, STOP = 24, 6
FLAGS = {"max_steps": -1, "num_train_epochs": 1, "per_device_train_batch_size": 2, "use_cpu": True}
FLAGS |= {"save_strategy": "steps", "save_steps": 100, "optim": "sgd"}
BY_LENGTH = {"train_sampling_strategy": "group_by_length"}


def numbered(count):
    return [
        {**one, "input_ids": torch.cat([torch.tensor([number]), one["input_ids"][1:]])}
        for number, one in enumerate(tiny.records(count))
    ]


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, count=RECORDS):
        self.count = count

    def __iter__(self):
        return iter(numbered(self.count))


def records_trained(
    stop=None, resume=None, make=tiny.trainer, count=RECORDS, stream=False, **flags
):
    """On all ranks, in the order of the steps."""

    def halt(control, **_):
        control.should_save = control.should_training_stop = True

    def note(module, _, inputs):
        if module.training:
            real = (inputs["labels"] != -100).any(1)
            seen.extend((made.state.global_step, int(n)) for n in inputs["input_ids"][real, 0])

    seen, model = [], runs.model(dropout=0)
    model.register_forward_pre_hook(note, with_kwargs=True)
    options = {"train_dataset": Stream(count) if stream else numbered(count)}
    options["callbacks"] = [runs.At(stop, halt, "on_step_end")]
    made = make(model, options=options, **{**FLAGS, **flags})
    made.train(resume)
    assert stop or made.state.global_step == made.state.max_steps
    if torch.distributed.is_initialized():
        torch.distributed.all_gather_object(parts := [None] * made.args.world_size, seen)
        seen = [pair for part in parts for pair in part]
    return [number for _, number in sorted(seen)]


def each_record(times=1, count=RECORDS):
    return sorted([*range(count)] * times)


@pytest.mark.parametrize("make", [tiny.trainer, tiny.stock_trainer], ids=["ours", "stock"])
@pytest.mark.parametrize(
    ("stop", "flags"),
    [
        (6, {"per_device_train_batch_size": 4}),
        (6, {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}),
        (9, {"gradient_accumulation_steps": 3}),
        (15, {"per_device_train_batch_size": 1}),
        (12, {"per_device_train_batch_size": 5}),
    ],
)
def test_by_epochs(make, stop, flags):
    first = records_trained(stop, make=make, num_train_epochs=2)
    assert sorted(first + records_trained(resume=True, num_train_epochs=2, **flags)) == each_record(
        2
    )


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("size", "steps"), [(4, 6 + 3 + 6), (1, 6 + 12 + 24), (1, 6 + 12)])
def test_by_steps(stream, size, steps):
    first = records_trained(STOP, max_steps=steps, stream=stream)
    flags = {"max_steps": steps, "stream": stream, "per_device_train_batch_size": size}
    rest = records_trained(resume=True, **flags)
    assert sorted(first + rest) == each_record(1 if steps == 18 else 2)


@pytest.mark.parametrize("flags", [{}, BY_LENGTH], ids=["random", "by length"])
def test_a_second_resume_is_exact(flags):
    first = records_trained(STOP, num_train_epochs=2, **flags)
    flags = {**flags, "per_device_train_batch_size": 4, "num_train_epochs": 2}
    whole = records_trained(resume="out/checkpoint-6", output_dir="whole", **flags)
    assert sorted(first + whole) == each_record(2)
    assert records_trained(7, True, **flags) + records_trained(resume=True, **flags) == whole
    name = "checkpoint-15/model.safetensors"
    assert Path("out", name).read_bytes() == Path("whole", name).read_bytes()


def stop_on_these_ranks(flags):
    Path("first.json").write_text(json.dumps(records_trained(STOP, **flags)))


def assert_the_rest_is_trained(**flags):
    first = json.loads(Path("first.json").read_text())
    assert sorted(first + records_trained(resume=True, **flags)) == each_record()


@pytest.fixture
def after_one_rank(request):
    stop_on_these_ranks(request.param)
    return {name: value for name, value in request.param.items() if name != "make"}


@pytest.mark.without_sdk(ranks=2)
@pytest.mark.parametrize(
    "after_one_rank",
    [
        pytest.param({}, id="ours"),
        pytest.param({"make": tiny.stock_trainer}, id="stock"),
        pytest.param(BY_LENGTH, id="by length"),
        pytest.param({"stream": True, "max_steps": 9}, id="stream"),
    ],
    indirect=True,
)
def test_from_one_rank_to_two(after_one_rank):
    warnings.filterwarnings("ignore", "The resume from .* is not exact")
    assert_the_rest_is_trained(**after_one_rank)


@pytest.mark.usefixtures("_after_two_ranks")
def test_from_two_ranks_to_one():
    assert_the_rest_is_trained(per_device_train_batch_size=3)


@pytest.fixture
def _after_two_ranks(fork_server):
    flags = {"per_device_train_batch_size": 1}
    fork_server.run(stop_on_these_ranks, {"flags": flags}, ranks=2)


@pytest.mark.without_sdk(ranks=2)
@pytest.mark.usefixtures("_after_two_ranks")
def test_from_two_ranks_to_one_context_parallel_group():
    warnings.filterwarnings("ignore", "The resume from .* is not exact")
    flags = {**FLAGS, "per_device_train_batch_size": 1, "context_parallel_size": 2}
    made = tiny.trainer(runs.model(0), options={"train_dataset": numbered(RECORDS)}, **flags)
    assert made.train(True).global_step == 6 + 12


def test_other_records_after_an_epoch():
    records_trained(12, num_train_epochs=2)
    assert sorted(records_trained(resume=True, num_train_epochs=2, count=7)) == each_record(count=7)


@pytest.mark.parametrize(
    ("before", "flags", "cause"),
    [
        ({}, {"per_device_train_batch_size": 5}, "12 records are no whole number of steps of 5"),
        ({}, {"count": 10}, "number of records was 24 and is 10"),
        ({}, {"train_sampling_strategy": "sequential"}, "another order"),
        ({"make": tiny.stock_trainer}, {"count": 10}, "other records or batches"),
    ],
)
def test_what_cannot_go_on_is_refused_and_the_way_out_works(before, flags, cause):
    records_trained(STOP, **before)
    with pytest.raises(GaudiError, match=f"skip or repeat records.*{cause}.*--ignore_data_skip"):
        records_trained(resume=True, **flags)
    assert runs.steps_in() == [STOP]
    rest = records_trained(resume=True, ignore_data_skip=True, **flags)
    assert sorted(rest) == each_record(count=flags.get("count", RECORDS))


def uneven(make, **flags):
    options = {"train_dataset": Stream((40, 22)[int(os.environ["RANK"])])}
    flags = {"use_cpu": True, "max_steps": 12, "ddp_timeout": 60, **flags}
    return make(
        options=options, accelerator_config={"dispatch_batches": False}, **tiny.SGD, **flags
    )


class MeanLoss(GaudiTrainer):
    def __init__(self, **options):
        super().__init__(**options)
        self.model_accepts_loss_kwargs = False


@pytest.mark.simulated(ranks=2)
@pytest.mark.parametrize("trainer_class", [GaudiTrainer, MeanLoss])
def test_a_step_may_have_fewer_micro_batches_on_one_rank(trainer_class):
    flags = {"use_cpu": False, "use_lazy_mode": True, "gradient_accumulation_steps": 3}
    made = uneven(tiny.trainer, trainer_class=trainer_class, **flags, max_steps=5, ddp_timeout=20)
    weights = tiny.outcome(made)["weights"]
    torch.distributed.all_gather_object(both := [None] * 2, weights)
    assert made.state.global_step == 5
    tiny.assert_same(*both)


@pytest.mark.without_sdk(ranks=2)
def test_streams_of_uneven_lengths_train_as_stocks_and_resume():
    expected = tiny.outcome(uneven(tiny.stock_trainer))
    found = tiny.outcome(uneven(tiny.trainer, **runs.EVERY_STEP))
    tiny.assert_same(found, expected, 1e-5)
    for step in (3, 5):  # The last of each rank's first pass.
        resumed = tiny.outcome(
            uneven(tiny.trainer), resume_from_checkpoint=f"out/checkpoint-{step}"
        )
        tiny.assert_same(resumed, found)


@pytest.mark.without_sdk(ranks=2)
def test_what_their_epochs_ask_for_follows_the_next_step():
    class Listens(transformers.TrainerCallback):
        def on_epoch_end(self, *_, **__):
            pass

    by_epoch = dict.fromkeys(("save_strategy", "eval_strategy", "logging_strategy"), "epoch")
    made = uneven(tiny.trainer, **by_epoch)
    made.add_callback(Listens())
    made.train()
    evaluated = [log["step"] for log in made.state.log_history if "eval_loss" in log]
    assert runs.steps_in() == evaluated == [6, 11, 12]
