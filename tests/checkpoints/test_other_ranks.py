"""With `keep_global_batch`, a run that moves to other ranks ends as one unbroken process does."""

import itertools
import json
import os
import warnings
from pathlib import Path

import pytest
import torch

from optimum_gaudi_ext import GaudiError, GaudiWarning
from optimum_gaudi_ext.checkpoints import shards
from optimum_gaudi_ext.parallel.global_batch import GlobalBatch
from tests.checkpoints.test_other_batches import BY_LENGTH, Stream, numbered, records_trained
from tests.parallel.test_deepspeed import ON_CPU, zero
from tests.support import runs, tiny
from tests.support.processes import free_port

FLAGS = {"max_steps": 5, "use_cpu": True, "keep_global_batch": True, "optim": "adamw_torch"}
FLAGS |= {"learning_rate": 1e-2, "adam_epsilon": 1e-3, "max_grad_norm": 1.0, **runs.EVERY_STEP}


def leg(stop, stream, stage, flags):
    def halt(control, **_):
        control.should_training_stop = True

    warnings.filterwarnings("ignore", "The run keeps its global batch|.*starting from zero")
    if stage is not None:
        alone = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1"}
        os.environ.update({**alone, "MASTER_PORT": str(free_port()), **os.environ})
        config = zero(stage) | {"bf16": {"enabled": "auto"}}
        if stage < 3:  # On the CPU, ZeRO-3 would check it before it knows the ranks.
            config["train_batch_size"] = "auto"
        # With these, the order of the weights and their groups depend on the number of ranks.
        config["zero_optimization"] |= {"round_robin_gradients": True, "sub_group_size": 1500}
        flags = {**flags, "deepspeed": config}
    tiny.arguments(**FLAGS | flags)
    model = tiny.AutoModelForCausalLM.from_pretrained("start")
    model.model.norm.requires_grad_(False)
    options = {"train_dataset": Stream(11) if stream else numbered(11)}
    options["callbacks"] = [runs.At(stop, halt, "on_step_end")]
    made = tiny.trainer(model, options=options, **FLAGS | flags)
    made.train(resume_from_checkpoint=True)
    assert made.args.per_device_train_batch_size == flags["per_device_train_batch_size"]


def ending(folder):
    last = Path(folder, "checkpoint-5")
    logs = json.loads((last / "trainer_state.json").read_text())["log_history"]
    weights = tiny.AutoModelForCausalLM.from_pretrained(last, dtype=torch.float32).state_dict()
    return {"losses": [log["loss"] for log in logs if "loss" in log], "weights": weights}


def check(server, legs, stream=False, stage=None, tolerance=1e-5, oracles_stage=None, **flags):
    """Each leg has its ranks and its last step. An epoch has steps of 4, 4 and 3 records."""
    tiny.model("llama", num_hidden_layers=1).save_pretrained("start")
    job = {"stream": stream, "stop": None}
    whole = {**flags, "per_device_train_batch_size": 4, "output_dir": "whole"}
    server.run(leg, {**job, "stage": oracles_stage, "flags": whole}, ON_CPU)
    job |= {"stage": stage, "flags": {**flags, "per_device_train_batch_size": 4 // legs[0][0]}}
    for ranks, stop in legs:
        server.run(leg, {**job, "stop": stop}, ON_CPU, ranks=ranks)
    tiny.assert_same(ending("out"), ending("whole"), tolerance)


def test_a_stream(fork_server):
    check(fork_server, [(2, 1), (1, 4), (2, None)], stream=True)


@pytest.mark.parametrize("flags", [BY_LENGTH, {"dataloader_drop_last": True}], ids=str)
def test_other_samplers_on_ranks_that_do_not_divide_the_batch(fork_server, flags):
    check(fork_server, [(1, 1), (3, None)], **flags)


@pytest.mark.compat
@pytest.mark.parametrize("stage", [2, 3])
def test_zero_splits_its_state_anew(fork_server, stage):
    check(fork_server, [(2, 1), (3, 3), (1, None)], stage=stage)


@pytest.mark.compat
@pytest.mark.parametrize("stage", [0, 1, 3])
def test_zero_in_bf16(fork_server, stage):
    check(fork_server, [(1, 2), (2, None)], False, stage, 4e-3, oracles_stage=stage, bf16=True)


@pytest.fixture
def _three_rows_of_a_stream():
    records_trained(1, stream=True, max_steps=8, per_device_train_batch_size=3)


@pytest.mark.without_sdk(ranks=2)
@pytest.mark.usefixtures("_three_rows_of_a_stream")
def test_a_stream_is_not_shared_out_unequally():
    os.environ["LOCAL_RANK"] = "0"  # So that each rank warns.
    flags = {"stream": True, "max_steps": 8, "per_device_train_batch_size": 3}
    with (
        pytest.warns(GaudiWarning, match="can't keep the 3 rows of a step, as 2 ranks"),
        pytest.raises(GaudiError, match="would skip or repeat records"),
    ):
        records_trained(resume=True, keep_global_batch=True, **flags)
    assert runs.steps_in() == [1]


def test_shards_that_cannot_be_split_are_refused():
    records_trained(1)
    Path("out/checkpoint-1/pytorch_model_fsdp_rank0.bin").write_bytes(b"")
    made = tiny.trainer(use_cpu=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(made.args), "world_size", 2)
        with pytest.raises(GaudiError, match=r"sharded for 1 cards.*LOCAL_STATE_DICT"):
            shards.require_loadable(Path("out/checkpoint-1"), made.args)


def test_no_rank_gets_a_larger_batch_than_it_was_given():
    for rows, ranks, most in itertools.product(range(1, 40), range(1, 9), range(1, 6)):
        size = GlobalBatch.shared(rows, ranks, most)
        assert size.batch_rows <= most * ranks
        assert size.rows_in(size.accumulation - 1) < rows == size.rows_in(size.accumulation)
        assert size.is_even == (rows % ranks == 0)
