"""Each engine is killed in a save, resumes exactly, obeys SIGTERM and stops on NaN."""

import math
import os
import signal
from unittest import mock

import pytest
import torch
from transformers.trainer_utils import get_last_checkpoint

from optimum_gaudi_ext import GaudiError, GaudiWarning
from tests.parallel.test_deepspeed import ON_CPU, zero
from tests.support import runs, tiny

pytestmark = pytest.mark.compat
FLAGS = {"max_steps": 4, "logging_steps": 2, "gradient_accumulation_steps": 2, **runs.EVERY_STEP}
FLAGS |= {"per_device_train_batch_size": 2, "save_total_limit": 2}


def trainer(engine, *callbacks, **flags):
    name, _, version = engine.partition(" ")
    flags |= {
        "ddp": dict,
        "zero": lambda: {"deepspeed": zero(int(version)), "use_cpu": True, "optim": "adamw_torch"},
        "fsdp": lambda: {"fsdp": True, "fsdp_config": {"version": int(version)}},
    }[name]()
    tiny.arguments(**FLAGS | flags)
    model = tiny.AutoModelForCausalLM.from_pretrained("start")
    options = {"callbacks": list(callbacks), "train_dataset": runs.Noisy(22)}
    return tiny.trainer(model, options=options, **FLAGS | flags)


def die_in_a_save(engine):
    def arm(**_):
        if os.environ["RANK"] == "0":
            runs.kill_at_file_operation(14, "out")
        else:  # As if killed with it. Or it may notice in time, and tidy up.
            mock.patch("shutil.rmtree").start()

    trainer(engine, runs.At(2, arm, "on_step_end")).train()


@pytest.fixture
def engine(request, fork_server):
    """Its first job has been killed."""
    tiny.model("llama", dropout=0.1, num_hidden_layers=1).save_pretrained("start")
    with pytest.raises(pytest.fail.Exception, match=r"Rank 0 ended with wait status 9|peer"):
        fork_server.run(die_in_a_save, {"engine": request.param}, env=ON_CPU, ranks=2)
    assert get_last_checkpoint("out") == "out/checkpoint-1"
    assert ".partial-save-checkpoint-2" in os.listdir("out")
    return request.param


def spoil(model, **_):
    if os.environ["RANK"] == "1":
        model.lm_head.register_forward_hook(spoil_the_gradient)


def spoil_the_gradient(module, inputs, output):
    if output.requires_grad:
        output.register_hook(lambda gradient: gradient * math.nan)


def check(engine):
    expected = runs.ending(trainer(engine, output_dir="unbroken", save_strategy="no"))
    terminate = runs.At(3, lambda **_: os.kill(os.getpid(), signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        trainer(engine, *[terminate] * int(os.environ["RANK"])).train(resume_from_checkpoint=True)
    with pytest.raises(GaudiError, match=r"not finite.*checkpoint-3"):
        trainer(engine, runs.At(4, spoil)).train(resume_from_checkpoint=True)
    assert runs.steps_in() == [2, 3]

    files = [os.path.join(d, name) for d, _, names in os.walk("out/checkpoint-3") for name in names]
    runs.on_first_rank(runs.flip_a_bit, max(file for file in files if "optim" in file))
    again = trainer(engine)
    os.environ["LOCAL_RANK"] = "0"  # So that each rank warns.
    with pytest.warns(GaudiWarning, match="optim.* was altered.*from out/checkpoint-2"):
        runs.assert_same_ending(runs.ending(again, resume_from_checkpoint=True), expected)
    torch.distributed.barrier()


@pytest.mark.hpu(ranks=2)
@pytest.mark.parametrize("engine", ["ddp", "fsdp 1", "fsdp 2"], indirect=True)
def test_on_two_cards_after_a_kill(engine):
    check(engine)


@pytest.mark.hpu(ranks=2)
def test_fsdp_2_resumes_an_optimizer_that_has_no_state():
    flags = {**FLAGS, **tiny.SGD, "fsdp": True, "fsdp_config": {"version": 2}}
    runs.assert_exact_from_each_checkpoint(lambda: tiny.trainer(tiny.model("llama"), **flags), [3])


@pytest.mark.without_sdk(ranks=2, env=ON_CPU)
@pytest.mark.parametrize("engine", ["zero 2", "zero 3"], indirect=True)
def test_deepspeed_on_the_cpu(engine):
    check(engine)
