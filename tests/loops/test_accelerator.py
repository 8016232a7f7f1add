"""A standard loop on `GaudiAccelerator`, against the same loop on Accelerate's class."""

import itertools
import os
import pickle
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator, DeepSpeedPlugin, FullyShardedDataParallelPlugin, PartialState
from accelerate.state import AcceleratorState
from accelerate.utils import ProjectConfiguration
from torch.utils.data import DataLoader

from optimum_gaudi_ext import GaudiAccelerator, GaudiConfig, GaudiError, GaudiWarning
from optimum_gaudi_ext.simulator import read_counts
from tests.modeling.test_chunked_loss import any_size
from tests.parallel.test_deepspeed import ON_CPU, zero
from tests.support import architectures, runs, tiny
from tests.support.counting import breaks
from tests.support.kills import Kills

UNPADDED = [{"input_ids": one["input_ids"], "labels": one["input_ids"]} for one in tiny.records()]


class Loop:
    def __init__(self, accelerator, dropout=0.0, make=None, records=None, batch=4, kind="gpt2"):
        self.accelerator = accelerator
        model = runs.model(dropout) if kind == "gpt2" else tiny.model(kind, dropout)
        optimizer = (make or torch.optim.SGD)(model.parameters(), lr=0.1 if make is None else 1e-2)
        loader = DataLoader(records or tiny.records(), batch, generator=torch.Generator())
        self.model, self.optimizer, self.loader = accelerator.prepare(model, optimizer, loader)

    def run(self, first=0, last=4):
        for batch in itertools.islice(self.loader, first, last):
            with self.accelerator.accumulate(self.model):
                self.accelerator.backward(self.model(**batch).loss)
                if self.accelerator.sync_gradients:
                    self.accelerator.clip_grad_norm_(self.model.parameters(), 1.0)
                self.optimizer.step()
                self.optimizer.zero_grad()
        return self

    def weights(self):
        weights = self.accelerator.get_state_dict(self.model)
        return {name.removeprefix("_orig_mod."): w.cpu().clone() for name, w in weights.items()}


def fresh(make=GaudiAccelerator, **keywords):
    AcceleratorState._reset_state(reset_partial_state=True)
    return make(**keywords)


@pytest.mark.without_sdk
@pytest.mark.parametrize("precision", ["no", "bf16"])
def test_with_no_gaudi_it_is_accelerates(precision):
    assert pickle.loads(pickle.dumps(fresh())).gaudi_plan.mode == "eager"
    settings = {"mixed_precision": precision, "gradient_accumulation_steps": 2}
    expected = Loop(fresh(Accelerator, **settings), 0.1, torch.optim.AdamW).run().weights()
    ours = fresh(**settings)
    tiny.assert_same(Loop(ours, 0.1, ours.adamw).run().weights(), expected)


@pytest.mark.without_sdk
def test_asking_for_a_gaudi_that_is_not_there_warns_once():
    with pytest.warns(GaudiWarning, match="SDK") as heard:
        assert GaudiAccelerator(use_habana=True, use_lazy_mode=True).device.type == "cpu"
    assert len(tiny.our_warnings(heard)) == 1
    with pytest.raises(GaudiError, match="use_lazy_mode must be True or False"):
        GaudiAccelerator(use_lazy_mode="no")


@pytest.fixture
def _on_the_cpu():
    for name, records in (("padded", None), ("full", UNPADDED)):
        weights = Loop(fresh(Accelerator, cpu=True), records=records).run().weights()
        Path(name).write_bytes(pickle.dumps(weights))
    AcceleratorState._reset_state(reset_partial_state=True)


def expected(name):
    return pickle.loads(Path(name).read_bytes())


@pytest.mark.hpu
@pytest.mark.usefixtures("_on_the_cpu")
@pytest.mark.parametrize(
    ("keywords", "mode"),
    [({"use_lazy_mode": True}, "lazy"), ({}, "eager"), ({"torch_compile": True}, "compile")],
)
def test_each_mode_trains_as_the_cpu_does(keywords, mode):
    loop = Loop(GaudiAccelerator(**keywords))
    assert (loop.accelerator.gaudi_plan.mode, loop.accelerator.device.type) == (mode, "hpu")
    assert hasattr(loop.model, "_orig_mod") == (mode == "compile")
    assert loop.model.lm_head.weight is loop.model.transformer.wte.weight
    tiny.assert_same(loop.run().weights(), expected("padded"), 1e-5)


@pytest.mark.simulated
@pytest.mark.parametrize("fused", [True, False])
def test_a_lazy_step_reads_nothing_and_repeats_its_graphs(fused):
    accelerator = GaudiAccelerator(use_lazy_mode=True, mixed_precision="bf16")
    loop = Loop(accelerator, make=accelerator.adamw if fused else None, kind="llama").run(0, 3)
    before = read_counts()
    loop.run(0, 4)
    with torch.no_grad():
        for batch in loop.loader:
            loop.model(**batch)
    after = read_counts()
    assert after.host_reads == before.host_reads
    assert after.graph_cuts - before.graph_cuts >= 4 * 2 + 8
    assert after.distinct_graphs - before.distinct_graphs <= 2
    assert (type(loop.optimizer.optimizer).__name__ == "FusedAdamW") == fused


@pytest.mark.simulated
def test_a_config_object_comes_in_time_for_its_operator_lists():
    config = GaudiConfig(use_torch_autocast=True, autocast_fp32_ops=["mm"])
    accelerator = GaudiAccelerator(gaudi_config=config)
    ones = torch.ones(2, 2).to(accelerator.device)
    with accelerator.autocast():
        assert (ones.mm(ones).dtype, ones.matmul(ones).dtype) == (torch.float32, torch.bfloat16)
    assert type(accelerator.adamw([ones.requires_grad_()])) is torch.optim.AdamW


@pytest.mark.without_sdk
@pytest.mark.parametrize("prepared", [False, True])
def test_buckets_leave_few_shapes_and_the_same_losses(prepared):
    accelerator, model, options = GaudiAccelerator(), tiny.model(), tiny.causal_options(count=64)
    plain, loader = (
        DataLoader(options["train_dataset"], 2, collate_fn=options["data_collator"]) for _ in "ab"
    )
    if prepared:
        model, loader = accelerator.prepare(model, loader)
    accelerator.use_shape_buckets(loader, model, 3)
    assert (
        len({b["input_ids"].shape for b in loader})
        == 3
        < len({b["input_ids"].shape for b in plain})
    )
    tiny.assert_same(*([model(**b).loss for b in batches] for batches in (loader, plain)), 1e-5)
    with pytest.warns(GaudiWarning, match="no effect"):
        accelerator.use_shape_buckets(DataLoader([1, 2]), model)


def engine_settings(engine):
    if engine == "fsdp":
        return {
            "fsdp_plugin": FullyShardedDataParallelPlugin(
                fsdp_version=2, state_dict_type="FULL_STATE_DICT"
            )
        }
    if engine == "ddp":
        return {}
    config = {**zero(2), "gradient_clipping": 1.0, "zero_allow_untested_optimizer": True}
    return {"deepspeed_plugin": DeepSpeedPlugin(hf_ds_config=config), "cpu": True}


def check_two_processes(engine, **keywords):
    loop = Loop(GaudiAccelerator(**engine_settings(engine), **keywords), records=UNPADDED, batch=2)
    assert PartialState().num_processes == 2
    loop.run(0, 2).accelerator.save_state("state")
    unbroken = loop.run(2, 4).weights()
    loop.accelerator.load_state("state")
    tiny.assert_same(loop.run(2, 4).weights(), unbroken)
    if loop.accelerator.is_main_process:
        tiny.assert_same(unbroken, expected("full"), 1e-5)
    runs.on_first_rank(runs.flip_a_bit, "state/random_states_1.pkl")
    with pytest.raises(GaudiError, match=r"random_states_1\.pkl was altered"):
        loop.accelerator.load_state("state")


@pytest.mark.hpu(ranks=2)
@pytest.mark.usefixtures("_on_the_cpu")
@pytest.mark.parametrize("engine", ["ddp", "fsdp"])
def test_on_two_cards(engine):
    check_two_processes(engine, use_lazy_mode=engine == "ddp")


@pytest.mark.without_sdk(ranks=2, env=ON_CPU)
@pytest.mark.usefixtures("_on_the_cpu")
def test_with_deepspeed_on_the_cpu():
    check_two_processes("deepspeed")


@pytest.mark.hpu
def test_a_state_holds_the_cards_generator_and_opens_anywhere():
    accelerator = GaudiAccelerator(use_lazy_mode=True)
    loop = Loop(accelerator, 0.1, accelerator.adamw).run(0, 2)
    accelerator.save_state("state")
    unbroken = loop.run(2, 4).weights()
    accelerator.load_state("state")
    tiny.assert_same(loop.run(2, 4).weights(), unbroken)
    assert b"\x80\x02}" in Path("state/optimizer.bin").read_bytes()[:200], "pickle protocol 2"


@pytest.mark.without_sdk
def test_a_kill_while_a_state_is_replaced_leaves_the_old_or_the_new():
    loop = Loop(GaudiAccelerator(), make=torch.optim.AdamW).run(0, 1)
    versions = [loop.weights()]
    loop.accelerator.save_state("state")
    Path("state/notes.txt").write_text("mine")
    versions.append(loop.run(1, 2).weights())
    (kills := Kills("state")).start()
    loop.accelerator.save_state("state")

    seen = set()
    for _ in kills:
        loop.accelerator.load_state("state")
        seen.add(steps := int(next(iter(loop.optimizer.state.values()))["step"]))
        tiny.assert_same(loop.weights(), versions[steps - 1])
    assert (seen, Path("state/notes.txt").read_text()) == ({1, 2}, "mine")


@pytest.mark.without_sdk
def test_numbered_states():
    def start():
        project = ProjectConfiguration("out", automatic_checkpoint_naming=True, total_limit=2)
        return Loop(fresh(project_config=project), 0.1)

    loop = start()
    with pytest.warns(GaudiWarning, match="starting from zero"):
        assert loop.accelerator.load_state() is None
    for step in range(3):
        loop.run(step, step + 1).accelerator.save_state()
    unbroken = loop.weights()
    runs.flip_a_bit("out/checkpoints/checkpoint_2/model.safetensors")

    loop = start()
    with pytest.warns(GaudiWarning, match=r"checkpoint_2/model\.safetensors.*checkpoint_1"):
        loop.accelerator.load_state()
    loop.run(2, 3).accelerator.save_state()
    assert sorted(os.listdir("out/checkpoints")) == ["checkpoint_1", "checkpoint_2"]
    stock = Loop(fresh(Accelerator))
    stock.accelerator.load_state("out/checkpoints/checkpoint_2")
    tiny.assert_same(stock.weights(), unbroken)
    stock.accelerator.save_state("stock")
    loop = start()
    loop.accelerator.load_state("stock")
    tiny.assert_same(loop.weights(), unbroken)


class Doubling(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: 2 * x)
    backward = staticmethod(lambda ctx, gradient: 2 * gradient)


def reading_loop(accelerator):
    """It adds a loss of its own in two ways, and reads other logits only after the step."""
    model = architectures.build("gemma2", num_hidden_layers=1, final_logit_softcapping=2.0)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    model, optimizer, loader = accelerator.prepare(
        model, optimizer, DataLoader(tiny.records(12), 4)
    )
    read = []
    for penalty, batch in zip((None, torch.square, Doubling.apply), loader, strict=True):
        outputs = model(**batch)
        accelerator.backward(outputs.loss + (penalty(outputs.logits).mean() if penalty else 0))
        optimizer.step()
        optimizer.zero_grad()
        logits = accelerator.gather_for_metrics(outputs.logits)
        read += [logits.detach().cpu().numpy(), outputs.logits[0, 0].tolist()]
    return read, outputs.logits


@pytest.mark.hpu
def test_the_logits_are_those_of_a_head_that_the_user_has_hooked():
    model, tokens = (
        GaudiAccelerator().prepare(tiny.model("llama")),
        torch.ones(2, 4).long().to("hpu"),
    )
    model.lm_head.register_forward_pre_hook(lambda _, given: 8 * given[0])
    with any_size():
        tiny.assert_same(model(tokens, labels=tokens).logits.cpu(), model(tokens).logits.cpu())


@pytest.fixture
def _read_on_the_cpu():
    Path("read").write_bytes(pickle.dumps(reading_loop(fresh(Accelerator, cpu=True))[0]))
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.hpu
@pytest.mark.usefixtures("_read_on_the_cpu")
@pytest.mark.parametrize("keywords", [{"use_lazy_mode": True}, {"torch_compile": True}], ids=str)
def test_beside_a_chunked_loss_the_logits_are_those_of_the_forward_pass(keywords):
    with any_size():
        read, logits = reading_loop(GaudiAccelerator(**keywords))
    assert not breaks()
    tiny.assert_same(read, expected("read"), 1e-4)
    with pytest.raises(GaudiError, match="skip_replacements"):
        logits.retain_grad()


@pytest.mark.hpu
def test_packed_rows_are_refused_for_a_model_that_would_mix_their_records():
    model = fresh().prepare(tiny.model("llama", layer_types=["full_attention", "linear_attention"]))
    tokens = torch.ones(1, 4, dtype=int, device="hpu")
    with pytest.raises(GaudiError, match="would see one another, as LlamaForCausalLM has recurr"):
        model(input_ids=tokens, position_ids=torch.tensor([[0, 1, 0, 1]], device="hpu"))
