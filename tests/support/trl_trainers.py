"""Each trainer that TRL ships, made tiny: on the CPU as it is, or with our mixins."""

import dataclasses
import importlib
import random
import warnings
from typing import NamedTuple
from unittest import mock

import datasets
import torch
import transformers

from optimum_gaudi_ext import GaudiArgumentsMixin, GaudiTrainerMixin
from optimum_gaudi_ext.runtime.imports import sdk_held_back
from tests.support import tiny

TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] + ':' + m.content + eos_token }}{% endfor %}"
    "{{ 'a:' if add_generation_prompt }}"
)
SAMPLES = {"max_completion_length": 6}
GROUPS = {**SAMPLES, "num_generations": 2}


class Recipe(NamedTuple):
    columns: tuple
    flags: dict | None = None
    models: tuple = ()  # The constructor's arguments that take another model.


PAIRS, ROLLOUTS = ("prompt", "chosen", "rejected"), ("prompt", "privileged_context")
TEACHER, REWARD = ("teacher_model",), ("reward_funcs",)
DPO = Recipe(PAIRS, {"sync_ref_model": True, "ref_model_sync_steps": 1})
KTO = Recipe(("prompt", "completion", "label"))
GRPO = Recipe(("prompt",), {**GROUPS, "beta": 0.1}, REWARD)
DISTILLATION = Recipe(("prompt",), SAMPLES, TEACHER)
TRAINED = {
    "SFT": Recipe(("prompt", "completion")),
    "DPO": DPO,
    "KTO": KTO,
    "Reward": Recipe(PAIRS),
    "GRPO": GRPO,
    "RLOO": GRPO,
    "Distillation": DISTILLATION,
    "bema_for_ref_model.DPO": DPO,
    "cpo.CPO": Recipe(PAIRS),
    "distillation.Distillation": DISTILLATION,
    "gkd.GKD": Recipe(("messages",), {"max_new_tokens": 6, "seq_kd": True}, TEACHER),
    "gmpo.GMPO": GRPO,
    "gold.GOLD": Recipe(("messages",), SAMPLES, TEACHER),
    "iw_opd.IWOPD": Recipe(("messages",), SAMPLES, TEACHER),
    "kto.KTO": KTO,
    "orpo.ORPO": Recipe(PAIRS),
    "sdft.SDFT": Recipe(ROLLOUTS, GROUPS),
    "sdpo.SDPO": Recipe(ROLLOUTS, {**GROUPS, "success_reward_threshold": -9}, REWARD),
}
# Each with the trainer whose config it takes.
REFUSED = {
    "AsyncGRPO": "AsyncGRPO",
    "async_distillation.AsyncDistillation": "async_distillation.AsyncDistillation",
    "async_grpo.AsyncGRPO": "async_grpo.AsyncGRPO",
    "async_grpo.HarnessAsyncGRPO": "AsyncGRPO",
    "server_distillation.ServerDistillation": "server_distillation.ServerDistillation",
}


def classes(name):
    """`name` is that of a stable trainer, or an experimental one's after its package."""
    package, _, kind = name.rpartition(".")
    with warnings.catch_warnings(action="ignore"), sdk_held_back():
        stable = importlib.import_module("trl")
        module = importlib.import_module(f"trl.experimental.{package}") if package else stable
        config = getattr(module, f"{kind}Config", None) or getattr(stable, f"{kind}Config")
        return getattr(module, f"{kind}Trainer"), config


def mixed(name):
    trainer, config = classes(name)
    ours = dataclasses.dataclass(type(config.__name__, (GaudiArgumentsMixin, config), {}))
    globals()[config.__name__] = ours  # A checkpoint pickles it by its name.
    return type(trainer.__name__, (GaudiTrainerMixin, trainer), {}), ours


def save_models():
    """The student's head is tied, and the teacher is of another size."""
    common = {"vocabulary": 257, "initializer_range": 0.2, "pad_token_id": 0}
    student = tiny.model("llama", num_hidden_layers=1, tie_word_embeddings=True, **common)
    teacher = tiny.model("llama", num_hidden_layers=1, intermediate_size=40, **common)
    scorer = transformers.LlamaForSequenceClassification(
        transformers.LlamaConfig(**{**student.config.to_dict(), "id2label": {0: "reward"}})
    )
    for folder, one in (("student", student), ("teacher", teacher), ("scorer", scorer)):
        one.save_pretrained(folder)
        tokenizer().save_pretrained(folder)


def tokenizer():
    made = tiny.padding_tokenizer("left")
    made.chat_template = TEMPLATE
    return made


def records(columns, count=24):
    generator = random.Random(0)

    def cell(name):
        if name == "messages":
            return [{"role": role, "content": cell(role)} for role in ("user", "assistant")]
        text = "".join(generator.choices("abcdefgh ", k=generator.randint(2, 9)))
        return generator.random() < 0.5 if name == "label" else text

    return datasets.Dataset.from_list([{n: cell(n) for n in columns} for _ in range(count)])


def make(name, kinds, loaded=False, options=(), **flags):
    """`kinds` are the classes of the trainer and its config."""
    recipe, defaults = TRAINED[name], {"learning_rate": 0.01, "max_steps": 3, "bf16": False}
    args = kinds[1](**{**tiny.FLAGS, **tiny.SGD, **defaults, **(recipe.flags or {}), **flags})
    models = {"model": "scorer" if name == "Reward" else "student"}
    models |= {key: "teacher" if key in TEACHER else "scorer" for key in recipe.models}
    if loaded and recipe in (DPO, KTO):
        models["ref_model"] = "student"
    models = {key: load(folder) if loaded else folder for key, folder in models.items()}
    data = {"train_dataset": records(recipe.columns), "eval_dataset": records(recipe.columns, 4)}
    return kinds[0](args=args, processing_class=tokenizer(), **{**data, **models, **dict(options)})


def load(folder):
    kind = "SequenceClassification" if folder == "scorer" else "CausalLM"
    return getattr(transformers, f"AutoModelFor{kind}").from_pretrained(folder)


def sample(probabilities, num_samples):
    """The card has a generator of its own, so both draw by this noise, which is fixed."""
    noise = torch.rand(probabilities.shape, generator=torch.Generator().manual_seed(0))
    return (probabilities / -noise.log().to(probabilities.device)).argmax(-1, keepdim=True)


def outcome(trainer, **options):
    with mock.patch("torch.multinomial", sample):
        return tiny.outcome(trainer, **options)
