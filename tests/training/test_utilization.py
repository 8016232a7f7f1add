"""The logs' `mfu`, against torch's FLOP counter on the stock model and the CPU."""

import copy
import random
from types import SimpleNamespace
from unittest import mock

import peft
import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from optimum_gaudi_ext import GaudiTrainer
from optimum_gaudi_ext.modeling.flops import FlopCount, Pass
from optimum_gaudi_ext.simulator import read_counts
from optimum_gaudi_ext.training.metrics import throughput
from optimum_gaudi_ext.training.metrics.utilization import Utilization, shapes_of
from tests.cli import train_jobs
from tests.support import architectures, tiny
from tests.support.counting import breaks

GAUDI2 = 432e12


def batch(rows=4, length=12, **others):
    tokens = torch.randint(2, 60, (rows, length))
    return {"input_ids": tokens, "attention_mask": tokens.sign(), "labels": tokens, **others}


def torchs_count(model, inputs, trains=True):
    """Its counter has no formula for the CPU's attention kernel or for grouped products."""
    model = copy.deepcopy(model)
    model.set_attn_implementation("eager")
    model.set_experts_implementation("eager")
    with FlopCounterMode(display=False) as counter, torch.set_grad_enabled(trains):
        loss = model(**inputs).loss
        if trains:
            loss.backward()
    return counter.get_total_flops()


def llama(**settings):
    return tiny.model("llama", num_hidden_layers=1, **settings)


def lora(model, **settings):
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **settings))


def bert():
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
    config = transformers.BertConfig(vocab_size=64, num_hidden_layers=2, **sizes)
    return transformers.BertForSequenceClassification(config)


MODELS = {
    "dense, with a tied head": (tiny.model, {}),
    "grouped queries": (lambda: tiny.model("llama"), {}),
    "experts": (lambda: architectures.build("qwen2_moe", num_hidden_layers=1), {}),
    "LoRA": (lambda: lora(tiny.model("llama"), target_modules="all-linear"), {}),
    "LoRA on the last layer": (lambda: lora(tiny.model("llama"), layers_to_transform=[1]), {}),
    "encoder": (bert, {"labels": torch.tensor([0, 1, 1, 0])}),
    "encoder-decoder": (lambda: tiny.model("t5"), {"labels": torch.ones(4, 7, dtype=int)}),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_count_is_torchs_without_recomputation(name):
    model, inputs = MODELS[name][0](), batch(**MODELS[name][1])
    expected = torchs_count(model, inputs)
    model.gradient_checkpointing_enable()
    assert FlopCount([Pass(model)])(shapes_of(inputs)) == expected
    assert model.is_gradient_checkpointing
    assert not any(weight.is_meta or weight.grad is not None for weight in model.parameters())


def test_many_lengths_take_few_traces():
    model, generator = tiny.model("t5"), random.Random(0)
    lengths = [(generator.randint(4, 400), generator.randint(2, 90)) for _ in range(200)]
    batches = [batch(2, one, labels=torch.ones(2, other, dtype=int)) for one, other in lengths]
    utilization = Utilization([Pass(model)], peak=1, is_sharded=False)
    with mock.patch.object(
        FlopCount, "__call__", autospec=True, side_effect=FlopCount.__call__
    ) as trace:
        counts = [utilization.seconds_at_peak({shapes_of(one): 1}) for one in batches]
    assert trace.call_count < 16
    assert counts[-3:] == pytest.approx([torchs_count(model, one) for one in batches[-3:]])


def test_a_count_that_is_no_quadratic_is_traced_each_time():
    model = architectures.build("mamba2", num_hidden_layers=1)  # It pads to chunks of 16.
    batches = [batch(1, length) for length in (8, 40, 20, 30, 33, 15)]
    utilization = Utilization([Pass(model)], peak=1, is_sharded=False)
    counts = [utilization.seconds_at_peak({shapes_of(one): 1}) for one in batches]
    assert counts[-2:] == [torchs_count(model, one) for one in batches[-2:]]


def flops_logged(trainer, peak=GAUDI2):
    """By each log, on a clock by which the whole run takes a second. None where it has no mfu."""
    throughput.time = SimpleNamespace(perf_counter=lambda: min(trainer.state.global_step, 1))
    trainer.train()
    *logs, summary = trainer.state.log_history
    assert all("tokens_per_second" in log for log in logs)
    assert summary.get("train_mfu") == logs[-1].get("mfu")
    return [log["mfu"] * peak if "mfu" in log else None for log in logs]


@pytest.mark.simulated
@pytest.mark.parametrize("mode", tiny.MODES)
def test_each_mode_logs_it_at_no_cost_to_the_card(mode):
    def counted(*given):
        before, generator = read_counts(), torch.get_rng_state()
        seconds = usual(*given)
        costs.append((before == read_counts(), generator.equal(torch.get_rng_state())))
        graphs.append(before.compiled_graphs)
        return seconds

    usual, costs, graphs = Utilization.seconds_at_peak, [], []
    Utilization.seconds_at_peak = counted  # This process is the test's own.
    flags = {"bf16": True, "gradient_accumulation_steps": 2, "max_steps": 2, **tiny.MODES[mode]}
    flags["skip_replacements"] = tiny.KERNELS if mode == "compile" else []
    trainer = tiny.trainer(llama(), gradient_checkpointing=mode != "compile", **flags)
    found, each = flops_logged(trainer), torchs_count(llama(), batch())
    assert found == pytest.approx([2 * each, 4 * each], rel=1e-3)
    assert set(costs) == {(True, True)}
    assert len(set(graphs)) == 1
    assert not breaks()


@pytest.mark.simulated(env={"GAUDI_SIMULATOR_DEVICE": "GAUDI3"})
def test_the_peak_is_that_of_the_card_and_the_warm_up_is_left_out():
    model = architectures.build("mixtral", num_hidden_layers=1)
    trainer = tiny.trainer(
        copy.deepcopy(model), pure_bf16=True, max_steps=2, throughput_warmup_steps=1
    )
    throughput.time = SimpleNamespace(perf_counter=lambda: 5 * trainer.state.global_step)
    found = trainer.train().metrics["train_mfu"] * 1678e12
    assert found == pytest.approx(torchs_count(model, batch()) / 5, rel=1e-3)


@pytest.mark.simulated
def test_fp8_has_its_own_peak():
    trainer = tiny.trainer(llama(), fp8=True, max_steps=1)
    assert flops_logged(trainer, 865e12) == pytest.approx([torchs_count(llama(), batch())], 1e-3)


@pytest.mark.simulated(ranks=2)
@pytest.mark.parametrize(
    ("flags", "share"), [({"fsdp": "full_shard"}, 1), ({"context_parallel_size": 2}, 0.5)], ids=str
)
def test_each_card_has_its_own_share(flags, share):
    trainer = tiny.trainer(llama(), bf16=True, max_steps=1, **flags)
    assert flops_logged(trainer) == pytest.approx([torchs_count(llama(), batch()) * share], 1e-3)


@pytest.mark.simulated
def test_it_is_left_out_where_it_could_be_wrong():
    class TwoPasses(GaudiTrainer):
        def compute_loss(self, model, inputs, **_):
            return model(**inputs).loss + model(**inputs).loss

    class Unfreeze(transformers.TrainerCallback):
        def on_log(self, *_, model, **__):
            model.requires_grad_(True)

    one = {"bf16": True, "max_steps": 1}
    assert flops_logged(tiny.trainer(llama(), TwoPasses, **one)) == [None]
    for name in ("llama4_text", "dbrx"):  # Each expert runs; shapes depend on the routing.
        model = architectures.build(name, num_hidden_layers=1)
        assert (
            str(Utilization([Pass(model)], 1, False).seconds_at_peak({shapes_of(batch()): 1}))
            == "nan"
        )
    (model := llama()).model.requires_grad_(False)
    trainer = tiny.trainer(model, options={"callbacks": [Unfreeze()]}, bf16=True, max_steps=2)
    assert [bool(flops) for flops in flops_logged(trainer)] == [True, False]


@pytest.mark.parametrize(
    "flags",
    [
        pytest.param({}, marks=pytest.mark.simulated, id="fp32"),
        pytest.param(
            {"bf16": True},
            marks=pytest.mark.simulated(env={"GAUDI_SIMULATOR_DEVICE": "GAUDI"}),
            id="first Gaudi",
        ),
    ],
)
def test_it_is_left_out_where_the_peak_is_unknown(flags):
    assert flops_logged(tiny.trainer(llama(), max_steps=1, **flags)) == [None]


@pytest.mark.simulated
def test_train_logs_it_for_packed_rows():
    llama(vocabulary=257).save_pretrained("base")
    tiny.byte_tokenizer().save_pretrained("base")
    job = train_jobs.one_step("out", "--lora_rank 2 --bf16 --max_length 48")
    trainer = train_jobs.trained([*job, *train_jobs.EAGER])
    assert "position_ids" in next(iter(trainer.get_train_dataloader()))
    assert any(0 < log.get("train_mfu", 0) < 1 for log in trainer.state.log_history)


@pytest.mark.compat
@pytest.mark.simulated
def test_sft_makes_one_pass_and_dpo_also_its_references():
    import datasets

    from optimum_gaudi_ext import trl

    def logged(kind, record, **options):
        flags = {**tiny.FLAGS, "max_steps": 1, **options.pop("flags", {})}
        data = datasets.Dataset.from_list([record] * 4)
        args, make = (
            getattr(trl, f"Gaudi{kind}Config")(**flags),
            getattr(trl, f"Gaudi{kind}Trainer"),
        )
        return flops_logged(make("tiny", args=args, train_dataset=data, **options))[0]

    (model := llama(vocabulary=257)).save_pretrained("tiny")
    tiny.padding_tokenizer().save_pretrained("tiny")
    pair = {"prompt": "abcde", "chosen": "fghijk", "rejected": "lm"}  # 12 tokens, with the end.
    found = [
        logged("SFT", {"text": "abcdefghijk"}),
        logged("DPO", pair),
        logged("DPO", pair, flags={"precompute_ref_log_probs": True}),
        logged("DPO", pair, peft_config=peft.LoraConfig(task_type="CAUSAL_LM")),
    ]
    assert logged("KTO", {"prompt": "abc", "completion": "de", "label": True}) is None
    trained, reference = (torchs_count(model, batch(8), trains) for trains in (True, False))
    expected = [torchs_count(model, batch()), trained + reference, trained]
    expected += [torchs_count(lora(model), batch(8)) + reference]
    assert found == pytest.approx(expected, rel=1e-3)
