"""FSDP 1 lies within the compiled wrapper, which puts a prefix before each weight's name."""

import warnings

import pytest

from optimum_gaudi_ext import GaudiWarning
from tests.support import runs, tiny

FLAGS = {**tiny.SGD, **runs.EVERY_STEP, "max_steps": 2, "fsdp": True, "fsdp_config": {"version": 1}}
FLAGS |= {"optim": "adamw_torch", "learning_rate": 1e-3}
FLAGS |= {"eval_strategy": "steps", "load_best_model_at_end": True, "greater_is_better": True}


def trainer(**flags):
    tiny.arguments(**FLAGS, **flags)
    return tiny.trainer(tiny.model("llama"), **FLAGS, **flags)


@pytest.mark.hpu(ranks=2)
def test_regional_compilation_is_left_out_with_a_warning():
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always", GaudiWarning)
        made = trainer(torch_compile=True, use_regional_compilation=True)
    said = ["Regional compilation is not used" in one for one in tiny.our_warnings(heard)]
    assert said == ([] if made.args.process_index else [True])
    assert not made.accelerator.state.dynamo_plugin.use_regional_compilation


@pytest.mark.long(reason="two ranks compile a model with graph breaks, twice")
@pytest.mark.hpu(ranks=2)
def test_a_compiled_run_loads_its_best_model_and_resumes_in_either_mode():
    expected = tiny.outcome(trainer())
    runs.on_first_rank(runs.forget_after, 0)
    for flags in ({"torch_compile": True}, {}, {"torch_compile": True}):
        resumes = bool(runs.steps_in()) or None
        found = tiny.outcome(trainer(**flags), resume_from_checkpoint=resumes)
        tiny.assert_same(found, expected, 1e-3)
        runs.on_first_rank(runs.forget_after, 1)
