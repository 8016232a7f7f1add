"""A resumed run against an unbroken one, bit for bit."""

import random

import pytest
import torch
import transformers

from optimum_gaudi_ext import GaudiWarning
from tests.parallel.test_fsdp import with_lora
from tests.support import jobs, runs, tiny

WORKERS = {"dataloader_num_workers": 2}
PERSISTENT = {**WORKERS, "dataloader_persistent_workers": True}
GROUPED = {"train_sampling_strategy": "group_by_length"}
EVALUATED = {"eval_strategy": "steps", "eval_steps": 2}
BY_EPOCH = {"eval_strategy": "epoch", "logging_strategy": "epoch"}
# Name: the data, and flags. An epoch has 4 batches, the last one short.
CASES = {
    "plain": ("records", {"max_steps": 5}),
    "short accumulation": ("records", {"gradient_accumulation_steps": 3, "max_steps": 5}),
    "evaluated by epoch": ("records", BY_EPOCH),
    "saved by epoch": ("records", {**BY_EPOCH, "save_strategy": "epoch"}),
    "evaluated on start": ("records", {**EVALUATED, "eval_on_start": True, "max_steps": 3}),
    "length-grouped": ("uneven", {**GROUPED, **EVALUATED}),
    "unseeded sampler": ("records", {"accelerator_config": {"use_seedable_sampler": False}}),
    "buckets": ("uneven", {"shape_buckets": 2, **EVALUATED}),
    "masking": ("masked", EVALUATED),
    "seeded masking": ("seeded masking", {**EVALUATED, "gradient_accumulation_steps": 2}),
    "noisy records": ("noisy", {}),
    "hidden generators": ("hidden", EVALUATED),
    "stream": ("stream", BY_EPOCH),
    "shuffling stream": ("shuffling", EVALUATED),
    "lora in bf16": ("lora", {"bf16": True}),
    "experts": ("experts", {"max_steps": 3}),
    "workers": ("uneven", {**WORKERS, **GROUPED, "per_device_train_batch_size": 2}),
    "noisy workers": ("noisy", WORKERS),
    "persistent workers": ("uneven", {**PERSISTENT, **GROUPED, **EVALUATED}),
    "masking in persistent workers": ("masked", {**PERSISTENT, **EVALUATED}),
    "stream in workers": ("shuffling", WORKERS),
}
ON_A_CARD = ["plain", "buckets", "masking", "shuffling stream", "lora in bf16", "noisy workers"]


def model_and_options(data):
    if "mask" in data:
        model, options = jobs.model_and_options(data, train_records=14)
        model.bert.embeddings.dropout.p = 0.1
        return model, {**options, "compute_metrics": None}
    model = runs.model()
    if data == "lora":
        model = with_lora(tiny.model("llama", dropout=0.1))
    if data == "experts":  # Its weights are saved under other names than they have.
        settings = {**tiny.model("llama").config.to_dict(), "model_type": "mixtral"}
        model = transformers.MixtralForCausalLM(transformers.MixtralConfig(**settings))
    if data == "hidden":
        order = random.Random(1)
        return model, {
            "train_dataset": torch.utils.data.ConcatDataset([runs.Noisy(7), runs.Noisy(7)]),
            "eval_dataset": runs.Noisy(4),
            "data_collator": lambda records: transformers.default_data_collator(
                order.choices(records, k=3)
            ),
        }
    if data == "uneven":
        return model, tiny.causal_options(count=14)
    sets = {"noisy": runs.Noisy(), "stream": runs.Stream(), "shuffling": runs.Stream(draws=True)}
    return model, {"train_dataset": sets.get(data, tiny.records(14))}


def maker(case, make=tiny.trainer, **more):
    data, flags = CASES[case]
    flags = {**runs.EVERY_STEP, "max_steps": 9, "logging_steps": 2, **flags, **more}

    def made():
        if make is tiny.trainer:
            tiny.arguments(**flags)
        model, options = model_and_options(data)
        return make(model, options=options, **flags)

    return made


def check_from(steps, make):
    def saving_only_those():
        made = make()
        made.add_callback(runs.SavingOnlyAt(steps))
        return made

    runs.assert_exact_from_each_checkpoint(saving_only_those, steps)


@pytest.mark.without_sdk
@pytest.mark.parametrize("case", sorted(CASES.keys() - {"evaluated on start", *ON_A_CARD}))
def test_on_the_cpu(case):
    make = maker(case, use_cpu=True)
    if {"max_steps", "save_strategy"} & CASES[case][1].keys():
        runs.assert_exact_from_each_checkpoint(make)
    else:  # After a log and an evaluation, at an epoch's edge, and between logs in the next.
        check_from([2, 4, 7], make)


@pytest.mark.long(reason="each of its ten trainings starts the loader's workers, for each epoch")
@pytest.mark.without_sdk
@pytest.mark.parametrize("case", [case for case in CASES if "workers" in case])
def test_from_every_step_however_far_ahead_the_workers_are(case):
    runs.assert_exact_from_each_checkpoint(maker(case, use_cpu=True))


@pytest.mark.hpu
@pytest.mark.parametrize("case", ON_A_CARD)
def test_in_lazy_mode_with_the_fused_kernels(case):
    check_from([3, 4], maker(case, use_lazy_mode=True, max_steps=6))


@pytest.mark.hpu(ranks=2)
@pytest.mark.parametrize("case", ["short accumulation", "masking", "unseeded sampler", "stream"])
def test_on_two_cards(case):
    check_from([3, 4], maker(case, per_device_train_batch_size=2, max_steps=6))


@pytest.mark.hpu(ranks=4)
def test_on_four_cards_where_the_order_of_a_sum_matters():
    check_from([2], maker("plain", per_device_train_batch_size=1, max_steps=4))


@pytest.mark.without_sdk
@pytest.mark.parametrize(
    "case", ["length-grouped", "masking", "noisy workers", "persistent workers", "stream"]
)
def test_an_unbroken_run_is_stocks(case):
    found = runs.ending(maker(case, use_cpu=True)())
    runs.assert_same_ending(
        found, runs.ending(maker(case, tiny.stock_trainer, use_cpu=True, save_strategy="no")())
    )


def test_an_evaluation_on_start_leaves_the_weights_alone():
    make = maker("evaluated on start", use_cpu=True)
    expected = runs.ending(make())
    found = runs.ending(make(), resume_from_checkpoint="out/checkpoint-1")
    tiny.assert_same(found[1], expected[1])


def test_records_before_the_resumed_one_are_not_loaded_again():
    class Counted(list):
        loads = 0

        def __getitem__(self, index):
            self.loads += 1
            return super().__getitem__(index)

    flags = {"max_steps": 22, "per_device_train_batch_size": 1, "use_cpu": True}
    tiny.trainer(save_strategy="steps", save_steps=20, **flags).train()
    records = Counted(tiny.records())
    tiny.trainer(options={"train_dataset": records}, **flags).train("out/checkpoint-20")
    assert records.loads <= 6


@pytest.mark.parametrize("resumed_step", [2, 3])
def test_early_stopping_keeps_its_count(resumed_step):
    def make():
        stopping = transformers.EarlyStoppingCallback(2, early_stopping_threshold=9)
        flags = {"eval_strategy": "steps", "load_best_model_at_end": True, "max_steps": 8}
        return tiny.trainer(options={"callbacks": [stopping]}, **runs.EVERY_STEP, **flags)

    runs.assert_exact_from_each_checkpoint(make, [resumed_step])
    assert runs.steps_in() == [1, 2, 3]


def test_a_run_that_ended_within_an_epoch_takes_more_steps():
    flags = {"save_strategy": "epoch", "lr_scheduler_type": "constant", "use_cpu": True}
    expected = runs.ending(maker("noisy records", output_dir="whole", **flags)())
    maker("noisy records", max_steps=6, **flags)().train()
    found = runs.ending(maker("noisy records", **flags)(), resume_from_checkpoint=True)
    tiny.assert_same(found[1], expected[1])


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ({"per_device_train_batch_size": 2}, "not exact: --per_device_train_batch_size was 4"),
        ({"gradient_accumulation_steps": 2}, "not exact: --gradient_accumulation_steps was 1"),
        ({"seed": 1}, "not exact: --seed was 42 and is 1"),
        ({"ignore_data_skip": True}, "not exact: --ignore_data_skip"),
        (
            {"options": {"train_dataset": tiny.records(20)}, "ignore_data_skip": True},
            "number of records was 32 and is 20",
        ),
        ({"learning_rate": 0.5}, "--learning_rate 0.5 has no effect"),
    ],
)
def test_a_resume_that_is_not_exact_says_so(flags, said):
    tiny.trainer(max_steps=2, **runs.EVERY_STEP).train()
    trainer = tiny.trainer(**flags)
    with pytest.warns(GaudiWarning, match=said):
        assert trainer.train(resume_from_checkpoint=True).global_step == 4


def test_a_checkpoint_of_the_model_alone_says_so():
    tiny.trainer(max_steps=2, save_only_model=True, **runs.EVERY_STEP).train()
    with pytest.warns(GaudiWarning, match="not exact: it holds no optimizer"):
        tiny.trainer().train(resume_from_checkpoint=True)


@pytest.fixture
def _from_one_process():
    tiny.trainer(max_steps=2, use_cpu=True, **runs.EVERY_STEP).train()


@pytest.mark.without_sdk(ranks=2)
@pytest.mark.usefixtures("_from_one_process")
def test_another_world_size_says_so():
    trainer = tiny.trainer(use_cpu=True)
    if torch.distributed.get_rank():
        trainer.train(resume_from_checkpoint=True)
    else:
        with pytest.warns(GaudiWarning, match="world size was 1 and is 2"):
            trainer.train(resume_from_checkpoint=True)
    assert trainer.state.global_step == 4
