"""The Sentence Transformers classes, against the library's own on the CPU."""

import importlib.util
import random
import runpy
import sys
from pathlib import Path

import datasets
import pytest
import torch
import transformers

from tests.support import tiny
from tests.support.counting import InSteps
from tests.support.jobs import BERT
from tests.support.processes import ROOT

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("sentence_transformers"), reason="run by `make test-compat`"
)


@pytest.fixture(autouse=True)
def _saved_model():
    torch.manual_seed(0)
    config = transformers.BertConfig(**BERT, initializer_range=0.3)
    transformers.BertModel(config).save_pretrained("bert")
    tiny.padding_tokenizer().save_pretrained("bert")


def texts(seed, longest, count=128):
    generator = random.Random(seed)
    return [
        "".join(generator.choices("abc d", k=generator.randint(2, longest))) for _ in range(count)
    ]


def make(ours=True, cached=False, several=False, use_cpu=True, **flags):
    from optimum_gaudi_ext import sentence_transformers as gaudi  # isort: skip
    import sentence_transformers as library
    from sentence_transformers.sentence_transformer import evaluation, losses

    flags = {**tiny.FLAGS, **tiny.SGD, "learning_rate": 0.01, **flags}
    if ours:
        args = gaudi.SentenceTransformerGaudiTrainingArguments(**flags, use_lazy_mode=True)
    else:
        args = library.SentenceTransformerTrainingArguments(**flags, use_cpu=use_cpu)
    model = library.SentenceTransformer("bert", device="cpu" if use_cpu and not ours else None)
    data = datasets.Dataset.from_dict({"anchor": texts(0, 12), "anchor_2": texts(1, 40)})
    if several:
        data = {"a": data, "b": data.rename_columns({"anchor": "query", "anchor_2": "answer"})}
    evaluator = evaluation.MSEEvaluator(texts(2, 9, 8), texts(3, 9, 8), teacher_model=model)
    loss = losses.MultipleNegativesRankingLoss(model)
    if cached:
        loss = losses.CachedMultipleNegativesRankingLoss(model, mini_batch_size=2)
    trainer = gaudi.SentenceTransformerGaudiTrainer if ours else library.SentenceTransformerTrainer
    return trainer(model, args, train_dataset=data, loss=loss, evaluator=evaluator)


def outcome(trainer, **options):
    found = tiny.outcome(trainer, **options)
    history = trainer.state.log_history
    return found, [log["eval_negative_mse"] for log in history if "eval_negative_mse" in log]


@pytest.mark.hpu
@pytest.mark.parametrize("options", [{}, {"cached": True}, {"several": True}], ids=str)
def test_it_trains_and_evaluates_as_the_library_does(options):
    options = {**options, "eval_strategy": "steps", "eval_steps": 2}
    found = outcome(make(shape_buckets=2, **options))
    assert len(found[1]) == 2
    tiny.assert_same(found, outcome(make(ours=False, **options)), tolerance=1e-3)


@pytest.mark.hpu
def test_the_librarys_own_classes_get_ours_under_run():
    from optimum_gaudi_ext import patching

    patching.flags.hand_down({"use_lazy_mode": True})
    patching.install()
    options = {"ours": False, "eval_strategy": "steps", "eval_steps": 2}
    found = outcome(trainer := make(**options, use_cpu=False))
    assert (trainer.model.device.type, trainer.gaudi_plan.mode) == ("hpu", "lazy")
    patching.flags.hand_down(None)
    tiny.assert_same(found, outcome(make(**options)), tolerance=1e-3)


@pytest.mark.hpu
def test_evaluation_in_hpu_graphs():
    losses = []
    for flags in ({"use_hpu_graphs_for_inference": True}, {"ours": False}):
        trainer = make(**flags)
        losses.append(trainer.evaluate(trainer.train_dataset.select(range(32)))["eval_loss"])
    tiny.assert_same(*losses, tolerance=1e-4)


@pytest.mark.hpu
def test_a_resume_goes_on_as_an_unbroken_run():
    flags = {"save_strategy": "steps", "save_steps": 2}
    whole = outcome(make(**flags))
    tiny.assert_same(outcome(make(**flags), resume_from_checkpoint="out/checkpoint-2"), whole)


@pytest.mark.simulated
def test_with_buckets_for_each_column_the_graphs_settle():
    counted = InSteps(trainer := make(shape_buckets=2, max_steps=30, bf16=True, logging_steps=10))
    trainer.train()
    assert counted.graphs[-10:] == [0] * 10


@pytest.mark.hpu
def test_the_example_learns():
    datasets.config.HF_DATASETS_CACHE = Path("cache")
    sys.path.insert(0, str(ROOT / "examples"))
    flags = "--use_lazy_mode --bf16 --model bert --output_dir out --max_steps 20 --eval_on_start"
    sys.argv = ["embeddings.py", *flags.split(), "--learning_rate", "3e-3", "--max_length", "32"]
    trainer = runpy.run_path(str(ROOT / "examples/embeddings.py"))["trainer"]
    before, *_, after = trainer.state.log_history
    assert after["eval_loss"] < before["eval_loss"]
    assert Path("out/modules.json").exists()
