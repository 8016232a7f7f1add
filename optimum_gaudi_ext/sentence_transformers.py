"""Sentence Transformers' trainer on Gaudi. Needs the `sentence-transformers` extra."""

from dataclasses import dataclass

from optimum_gaudi_ext.runtime.imports import sdk_held_back
from optimum_gaudi_ext.training.arguments import GaudiArgumentsMixin
from optimum_gaudi_ext.training.trainer import GaudiTrainerMixin
from optimum_gaudi_ext.training.traits import TrainerTraits

try:
    with sdk_held_back():
        from sentence_transformers import (
            SentenceTransformer,
            SentenceTransformerTrainer,
            SentenceTransformerTrainingArguments,
        )
except ModuleNotFoundError as error:
    needs = "These classes need `pip install sentence-transformers`."
    raise ModuleNotFoundError(f"{error}. {needs}") from error

__all__ = ["SentenceTransformerGaudiTrainer", "SentenceTransformerGaudiTrainingArguments"]

# Unless this is true, `encode()` wraps the model in an HPU graph for good, and it can't train.
SentenceTransformer.is_hpu_graph_enabled = property(lambda _: True, lambda *_: None)


@dataclass
class SentenceTransformerGaudiTrainingArguments(
    GaudiArgumentsMixin,
    SentenceTransformerTrainingArguments,  # type: ignore[misc]
):
    """`SentenceTransformerTrainingArguments`, plus the Gaudi flags."""


class SentenceTransformerGaudiTrainer(GaudiTrainerMixin, SentenceTransformerTrainer):  # type: ignore[misc]
    """`SentenceTransformerTrainer`, with what `GaudiTrainer` adds."""

    gaudi_traits = TrainerTraits(
        SentenceTransformerGaudiTrainingArguments,
        stock_saving=tuple(SentenceTransformerTrainer.__mro__),
    )
