import functools
import warnings

import pytest
import torch
from transformers import (
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
)

from optimum_gaudi_ext import GaudiSeq2SeqTrainer, GaudiSeq2SeqTrainingArguments
from optimum_gaudi_ext.simulator import read_counts
from tests.support import tiny

FLAGS = {**tiny.FLAGS, "predict_with_generate": True, "generation_max_length": 20}
END = 1


def summariser(**flags):
    """Trained to answer 5, 6, 7 and the end token."""
    args = GaudiSeq2SeqTrainingArguments(**{**FLAGS, "max_steps": 25, **flags}, use_lazy_mode=True)
    model = tiny.model("t5", pad_token_id=0, eos_token_id=END)
    records = [{**record, "labels": [5, 6, 7, END]} for record in tiny.uneven_records(8)]
    collator = DataCollatorForSeq2Seq(tiny.padding_tokenizer(), model)
    trainer = GaudiSeq2SeqTrainer(model, args, collator, train_dataset=records)
    trainer.train()
    return trainer, records


@pytest.mark.hpu
@pytest.mark.parametrize("flags", [{}, {"generation_num_beams": 2, "shape_buckets": 1}])
def test_generation_stops_at_the_end_token_and_equals_stocks(flags):
    warnings.filterwarnings("ignore", ".*does not take beam_search")
    trainer, records = summariser(**flags)
    found = trainer.predict(records).predictions
    assert found[0].tolist() == [0, 5, 6, 7, END] + [0] * 15
    args = Seq2SeqTrainingArguments(**FLAGS, use_cpu=True)
    stock = Seq2SeqTrainer(trainer.model.cpu(), args, trainer.data_collator)
    tiny.assert_same(found, stock.predict(records).predictions)


@pytest.mark.simulated
def test_ignore_eos_runs_on_and_every_token_reuses_the_models_graph():
    trainer, records = summariser(ignore_eos=True)
    forward, news = trainer.model.forward, []

    @functools.wraps(forward)
    def watched(*args, **kwargs):
        before = read_counts()
        outputs = forward(*args, **kwargs)
        torch.ops.gaudi_simulator.cut_graph()
        news.append(
            (before.pending_operators, read_counts().distinct_graphs - before.distinct_graphs)
        )
        return outputs

    trainer.model.forward = watched
    assert trainer.predict(records[:4]).predictions[0, 5:].any()
    assert news[2:19] == [(0, 0)] * 17


@pytest.mark.hpu
def test_prompt_tuning_generates_with_its_own_cache():
    import peft

    warnings.filterwarnings("ignore", ".*runs the stock loop")
    args = GaudiSeq2SeqTrainingArguments(**FLAGS)
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    model = peft.get_peft_model(tiny.model("llama", pad_token_id=0), config)
    records = [{"input_ids": [5, 6], "attention_mask": [1, 1]}] * 2
    assert (
        GaudiSeq2SeqTrainer(model, args).predict(records).predictions[:, :2].tolist()
        == [[5, 6]] * 2
    )


@pytest.mark.long(reason="it downloads and trains T5-small")
@pytest.mark.hpu
def test_t5_small_learns_and_generates():
    flags = {**FLAGS, "learning_rate": 1e-3, "max_steps": 12, "shape_buckets": 2}
    args = GaudiSeq2SeqTrainingArguments(**flags, use_lazy_mode=True)
    tokenizer = AutoTokenizer.from_pretrained("google-t5/t5-small")
    model = AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small")
    words = ["apple", "the old house", "river", "a very green tree", "window", "music"]
    records = [tokenizer(f"repeat twice: {word}", text_target=f"{word} {word}") for word in words]
    trainer = GaudiSeq2SeqTrainer(model, args, DataCollatorForSeq2Seq(tokenizer, model), records)
    before = trainer.predict(records).metrics["test_loss"]
    trainer.train()
    after = trainer.predict(records)
    assert after.metrics["test_loss"] < before / 2
    on_cpu = Seq2SeqTrainingArguments(**FLAGS, use_cpu=True)
    stock = Seq2SeqTrainer(model.cpu(), on_cpu, trainer.data_collator).predict(records)
    tiny.assert_same(after.predictions, stock.predictions)
