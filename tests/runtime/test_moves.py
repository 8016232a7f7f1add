import pytest
import torch

from tests.support import tiny


def check_an_own_optimizer():
    def options(model):
        return {"optimizers": (torch.optim.SGD(model.parameters(), 0.3), None)}

    tiny.arguments(use_lazy_mode=True)
    ours, stock = tiny.model(), tiny.model()
    assert ours.lm_head.weight is ours.transformer.wte.weight
    found = tiny.outcome(tiny.trainer(ours, options=options(ours), use_lazy_mode=True, **tiny.SGD))
    tiny.assert_same(found, tiny.on_cpu(stock, options(stock), **tiny.SGD), tolerance=1e-5)


@pytest.mark.hpu
def test_an_optimizer_made_before_the_move_trains_tied_weights():
    check_an_own_optimizer()


@pytest.mark.hpu(env={"PT_HPU_WEIGHT_SHARING": "0"})
def test_also_without_the_sdks_weight_sharing():
    check_an_own_optimizer()
