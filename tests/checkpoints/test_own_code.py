"""A resume with the callbacks, subclasses and models that users bring."""

import pytest
import torch
import transformers
from transformers.trainer_callback import ExportableState

from tests.support import runs, tiny

FLAGS = {**runs.EVERY_STEP, "use_cpu": True}
EVALUATED = {"eval_strategy": "steps", "load_best_model_at_end": True}


@pytest.mark.parametrize("event", ["on_step_end", "on_train_end"])
def test_an_evaluation_on_the_training_rows_keeps_its_loss(event):
    def make():
        made = tiny.trainer(**FLAGS)

        def evaluate(**_):
            found.append(made.evaluate(tiny.records(4), metric_key_prefix="train")["train_loss"])

        made.add_callback(runs.At(4 + (event == "on_train_end"), evaluate, event))
        return made

    found = []
    runs.assert_exact_from_each_checkpoint(make, [2])
    assert found[0] == found[1]


class Patient(transformers.EarlyStoppingCallback):
    pass


class NeverBeforeStep5(transformers.EarlyStoppingCallback):
    def on_evaluate(self, args, state, control, metrics, **keywords):
        super().on_evaluate(args, state, control, metrics, **keywords)
        control.should_training_stop &= state.global_step >= 5


@pytest.mark.parametrize(("kind", "last"), [(Patient, 3), (NeverBeforeStep5, 5)])
def test_a_subclass_of_early_stopping_keeps_its_count(kind, last):
    def make():
        options = {"callbacks": [kind(2, early_stopping_threshold=9)]}
        return tiny.trainer(options=options, max_steps=8, **FLAGS, **EVALUATED)

    runs.assert_exact_from_each_checkpoint(make, [2, 3])
    assert runs.steps_in()[-1] == last


class Counter(transformers.TrainerCallback, ExportableState):
    def __init__(self, by):
        self.by, self.count = by, 0

    def on_step_end(self, *_, **__):
        self.count += self.by

    def state(self):
        return {"args": {"by": self.by}, "attributes": {"count": self.count}}


@pytest.mark.parametrize("before", [[], [1], [1, 10]])
def test_any_callback_that_exports_its_state_gets_it_back(before):
    tiny.trainer(options={"callbacks": list(map(Counter, before))}, max_steps=2, **FLAGS).train()
    counters = list(map(Counter, before or [1]))
    tiny.trainer(options={"callbacks": counters}, **FLAGS).train(True)
    assert [counter.count for counter in counters] == ([4 * by for by in before] or [2])


@pytest.mark.parametrize("step", [2, 4, 6])
def test_a_save_from_on_step_end_resumes_exactly(step):
    def make():
        flags = {"eval_strategy": "steps", "eval_steps": 2, "logging_steps": 2, "max_steps": 6}
        data = {"train_dataset": runs.Noisy(), "eval_dataset": runs.Noisy(4)}
        made = tiny.trainer(runs.model(), options=data, use_cpu=True, **flags)
        save = runs.At(step, lambda model, **_: made._save_checkpoint(model, None), "on_step_end")
        made.add_callback(save)
        return made

    runs.assert_exact_from_each_checkpoint(make)
    assert runs.steps_in() == [step]


@torch.compiler.set_stance("force_eager")  # It is the wrapper that matters.
def test_a_model_that_the_user_compiled_saves_resumes_and_loads_its_best():
    flags = {**tiny.FLAGS, **FLAGS, **EVALUATED, "greater_is_better": True}
    flags |= {"remove_unused_columns": False, "label_names": ["labels"]}  # As stock needs them.

    def make(kind=tiny.GaudiTrainer, arguments=tiny.arguments, **more):
        data = {"train_dataset": tiny.records(), "eval_dataset": tiny.records(8)}
        model = torch.compile(tiny.model(), backend="eager")
        return kind(model=model, args=arguments(**flags | more), **data)

    stock = make(transformers.Trainer, transformers.TrainingArguments, output_dir="stock")
    expected = runs.ending(tiny.counting_right(stock))
    for asked in (None, "out/checkpoint-2"):
        runs.assert_same_ending(runs.ending(make(), resume_from_checkpoint=asked), expected)
    saved = transformers.AutoModelForCausalLM.from_pretrained("out/checkpoint-1")
    tiny.assert_same(saved.state_dict(), stock.model._orig_mod.state_dict())
    from_stocks = make(output_dir="next")
    found = runs.ending(from_stocks, resume_from_checkpoint="stock/checkpoint-2")
    assert found[0]["logs"][:-1] == expected[0]["logs"][:-1]
    tiny.assert_same(found[1], expected[1])
