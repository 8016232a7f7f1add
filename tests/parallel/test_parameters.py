import pytest
import torch
import torch.distributed as dist

from optimum_gaudi_ext import GaudiError, parameter_groups, sync_initial_weights
from tests.support import tiny


class SelfManaged(torch.nn.Module):
    def __init__(self, value=1.0):
        super().__init__()
        self.norm = torch.nn.RMSNorm(1)
        for name in ("plain", "bias", "spared", "fast", "frozen"):
            setattr(self, name, torch.nn.Parameter(torch.tensor([value])))
        self.spared.no_weight_decay, self.fast.lr_scale = True, 10

    def disable_untrainable_params(self):
        self.frozen.requires_grad_(False)

    def forward(self, input_ids):
        return {"loss": sum(self.parameters()).sum()}


def settings_by_name(model, groups):
    names = {weight: name for name, weight in model.named_parameters()}
    return {names[w]: (g["lr"], g["weight_decay"]) for g in groups for w in g["params"]}


EXPECTED = {
    "plain": (1, 0.5),
    "fast": (10, 0.5),
    "bias": (1, 0),
    "spared": (1, 0),
    "norm.weight": (1, 0),
}


def test_groups_follow_the_marks_and_leave_frozen_parameters_out():
    model = SelfManaged()
    assert settings_by_name(model, parameter_groups(model, 1.0, 0.5)) == EXPECTED


@pytest.mark.hpu
def test_the_trainer_uses_them_and_the_scale_holds_through_the_schedule():
    trainer = tiny.trainer(SelfManaged(), learning_rate=1.0, weight_decay=0.5, use_lazy_mode=True)
    assert settings_by_name(trainer.model, trainer.create_optimizer().param_groups) == EXPECTED

    trainer = tiny.trainer(SelfManaged(0.0), **tiny.SGD, warmup_steps=2, lr_scheduler_type="cosine")
    weights = tiny.outcome(trainer)["weights"]
    assert (weights["fast"] / weights["plain"]).item() == pytest.approx(10)
    assert weights["frozen"] == 0


def test_the_trainer_refuses_what_it_would_get_wrong():
    scheduled = {"zero_optimization": {"stage": 1}, "scheduler": {"type": "WarmupLR"}}
    with pytest.raises(GaudiError, match="would ignore"):
        tiny.trainer(SelfManaged(), deepspeed=scheduled)
    model = SelfManaged()
    model.plain.model_parallel = True
    with pytest.raises(GaudiError, match="plain is marked model_parallel"):
        tiny.trainer(model)


@pytest.mark.hpu(ranks=4)
@pytest.mark.parametrize("own_mpu", [False, True])
def test_initial_weights_agree_where_they_should(own_mpu):
    args = tiny.arguments(context_parallel_size=2)
    rank, mpu = args.process_index, None
    if own_mpu:
        group = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])][rank // 2]
        mpu = type("Mpu", (), {"get_data_parallel_group": lambda _: group})()
    model = SelfManaged(float(rank)).to(args.device)
    model.plain.model_parallel, model.fast.ds_id = True, 0
    sync_initial_weights(model, mpu)
    source = rank // 2 * 2 if own_mpu else rank % 2
    assert [model.bias.item(), model.plain.item(), model.fast.item()] == [0, source, rank]
