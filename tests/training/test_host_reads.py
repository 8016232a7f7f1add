import pytest
from transformers import T5PreTrainedModel, TrainerCallback

from optimum_gaudi_ext.simulator import read_counts
from tests.support import tiny

needs_sdpa_in_t5 = pytest.mark.skipif(
    not T5PreTrainedModel._supports_sdpa, reason="this Transformers has only eager attention for T5"
)


class Reads(TrainerCallback):
    def __init__(self):
        self.seen = []

    def on_step_begin(self, *args, **kwargs):
        self.seen.append(read_counts().host_reads)

    on_prediction_step = on_step_begin


@pytest.mark.simulated
@pytest.mark.parametrize("kind", ["gpt2", "llama", pytest.param("t5", marks=needs_sdpa_in_t5)])
@pytest.mark.parametrize(("mode", "counting"), [("lazy", "non_padding"), ("eager", "all")])
def test_none_between_logs_and_the_token_count_is_stocks(kind, mode, counting):
    flags = {"gradient_accumulation_steps": 2, "include_num_input_tokens_seen": counting}
    flags |= {"gradient_checkpointing": True, "max_steps": 8, "logging_steps": 4}
    reads = Reads()
    trainer = tiny.trainer(
        tiny.model(kind, pad_token_id=0),
        options={"callbacks": [reads]},
        **flags,
        **tiny.MODES[mode],
    )
    trainer.train()
    assert reads.seen == [reads.seen[0]] * 4 + [reads.seen[4]] * 4

    stock = tiny.stock_trainer(tiny.model(kind, pad_token_id=0), use_cpu=True, **flags)
    stock.train()
    found, expected = (
        [log["num_input_tokens_seen"] for log in run.state.log_history] for run in (trainer, stock)
    )
    assert found == expected
    assert trainer.args.include_num_input_tokens_seen == counting


@pytest.mark.simulated
def test_none_with_no_mask_and_one_for_a_whole_evaluation():
    records = [
        {"input_ids": record["input_ids"], "labels": record["input_ids"]}
        for record in tiny.records()
    ]
    reads = Reads()
    options = {"callbacks": [reads], "train_dataset": records}
    trainer = tiny.trainer(tiny.model("llama"), options=options, logging_steps=9, **tiny.SGD)
    trainer.train()
    assert len(set(reads.seen)) == 1
    for data in (records, tiny.records()):
        before = read_counts().host_reads
        trainer.evaluate(data)
        assert read_counts().host_reads == before + 1


@pytest.mark.simulated
def test_predictions_equal_stocks_and_cost_no_read_and_no_graph_per_batch():
    options = tiny.causal_options()
    trainer = tiny.trainer(options=options, use_lazy_mode=True)
    found = trainer.predict(tiny.uneven_records())
    costs = []
    for batches in (2, 5, 20):
        before = read_counts()
        trainer.predict([{"input_ids": [5] * 9}] * 4 * batches)
        after = read_counts()
        costs.append(
            (after.host_reads - before.host_reads, after.distinct_graphs - before.distinct_graphs)
        )
    assert costs[1:] == [(3, 1)] * 2, "losses, logits and labels, joined in one graph"

    expected = tiny.stock_trainer(options=options, use_cpu=True).predict(tiny.uneven_records())
    tiny.assert_same(found[:2], expected[:2], tolerance=1e-5)
    assert found.metrics["test_loss"] == pytest.approx(expected.metrics["test_loss"])


@pytest.mark.hpu(ranks=2)
def test_tokens_are_counted_over_all_processes():
    trainer = tiny.trainer(include_num_input_tokens_seen="non_padding", logging_steps=3)
    trainer.train()
    assert trainer.state.num_input_tokens_seen == sum(
        record["attention_mask"].sum() for record in tiny.records()
    )
