"""FSDP against one stock process."""

from unittest import mock

import pytest
import torch
from accelerate import DistributedType, PartialState
from accelerate.state import AcceleratorState
from torch.distributed.fsdp import StateDictType
from torch.distributed.tensor import DTensor

from tests.support import jobs, tiny

pytestmark = pytest.mark.compat
FLAGS = {"max_steps": 4, "gradient_accumulation_steps": 2, "max_grad_norm": 1.0}
OLD_CONFIG = {"transformer_layer_cls_to_wrap": "GaudiLlamaDecoderLayer"}


def with_lora(model):
    import peft

    torch.manual_seed(0)
    return peft.get_peft_model(
        model, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    )


@pytest.fixture
def lora(request):
    jobs.store_one_process("llama", change_model=with_lora if request.param else None, **FLAGS)
    return request.param


def force_fsdp_on_the_cpu():
    """Accelerate allows it only on a device. This process is the test's own."""
    init = AcceleratorState.__init__

    def forced(self, *args, fsdp_plugin=None, **kwargs):
        init(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None and self.distributed_type == DistributedType.MULTI_CPU:
            PartialState._shared_state["distributed_type"] = DistributedType.FSDP
            self.distributed_type, self.fsdp_plugin = DistributedType.FSDP, fsdp_plugin

    AcceleratorState.__init__ = forced


def check(version, lora, **flags):
    config = {**OLD_CONFIG, "version": version}
    change = with_lora if lora else None
    trainer = jobs.trainer(
        "llama", change_model=change, fsdp=True, fsdp_config=config, **FLAGS, **flags
    )
    whole = sum(weight.numel() for weight in trainer.model.parameters())
    if lora:  # Its saved form is the adapter alone.
        tiny.whole_weights = lambda _: {}
    found = jobs.results(trainer)
    jobs.assert_like_one_process(
        {key: found[key] for key in found if not (lora and key == "weights")}
    )

    shards = [w.to_local() if isinstance(w, DTensor) else w for w in trainer.model.parameters()]
    assert sum(shard.numel() for shard in shards) < 0.6 * whole, "it must really shard"
    if lora and version == 1:
        plugin = trainer.accelerator.state.fsdp_plugin
        with (
            mock.patch.object(plugin, "state_dict_type", StateDictType.SHARDED_STATE_DICT),
            pytest.raises(ValueError, match="would lose it"),
        ):
            trainer.train(resume_from_checkpoint=True)
    modules = [type(module) for module in trainer.model.modules()]
    again = tiny.outcome(trainer)
    assert [type(module) for module in trainer.model.modules()] == modules
    assert trainer.state.log_history[0]["learning_rate"] == 0.05
    assert again["losses"][0] < found["losses"][0]
    assert trainer.evaluate()["eval_loss"] != found["metrics"]["eval_loss"]


@pytest.mark.hpu(ranks=2)
@pytest.mark.parametrize("lora", [False, True], indirect=True)
@pytest.mark.parametrize("version", [1, 2])
def test_on_hccl(version, lora):
    check(version, lora)


@pytest.mark.without_sdk(ranks=2)
@pytest.mark.parametrize("lora", [False], indirect=True)
def test_on_the_cpu(lora):
    force_fsdp_on_the_cpu()
    check(2, lora, use_cpu=True)


@pytest.mark.without_sdk(ranks=2)
def test_the_cpus_silent_ddp_is_named():
    with pytest.raises(ValueError, match="shards nothing on the CPU"):
        tiny.trainer(use_cpu=True, fsdp=True, gaudi_strict=True)
