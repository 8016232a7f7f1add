"""`--shape_buckets`: fits a bucket collator to the data of a loader."""

import itertools
from typing import Any

import torch

from optimum_gaudi_ext.modeling.introspection import (
    is_causal_language_model,
    is_stock_class,
    rounding_tolerance,
    stock_model,
)
from optimum_gaudi_ext.training.batches.collator import BucketCollator, rules_for
from optimum_gaudi_ext.training.batches.padding_check import CANDIDATES, check_padding
from optimum_gaudi_ext.training.batches.sampling import random_state_kept, sample_batches

NO_EFFECT = "needs batches with input_ids, and a model that takes an attention_mask"


class ShapeBuckets:
    """For one model. The lengths of a data set are chosen once, since loaders are made anew."""

    def __init__(self, autocast: bool) -> None:
        self._autocast = autocast
        self._fitted: dict[tuple[int, bool], tuple[Any, Any]] = {}
        self._padding_checked = False

    def collator(
        self, collate: Any, model: Any, limit: int, tokenizer: Any = None, rows: int | None = None
    ) -> BucketCollator:
        """It fills a short batch up to `rows`, if the model's loss ignores such filler."""
        tokenizer = getattr(collate, "tokenizer", tokenizer)
        full_batch = rows if rows and _loss_ignores_filler(stock_model(model)) else None
        return BucketCollator(collate, rules_for(model, tokenizer, limit, full_batch))

    def fit(
        self,
        collator: BucketCollator,
        loader: Any,
        *,
        source: Any,
        batch_size: int,
        shuffled: bool,
        checked_model: Any,
    ) -> bool:
        """Returns whether batches are padded. `checked_model` is None where it can't run alone."""
        key = (id(source), shuffled)
        if key not in self._fitted:
            with random_state_kept(collator.collate):
                batches = sample_batches(loader.dataset, loader.collate_fn, batch_size, shuffled)
                first = list(itertools.islice(batches, CANDIDATES))
                collator.fit(itertools.chain(first, batches))
                self._check_padding(checked_model, collator, first)
            self._fitted[key] = (source, collator.axes)  # `source` is kept, to keep its id.
        collator.axes = self._fitted[key][1]
        return bool(collator.axes)

    def _check_padding(self, model: Any, collator: BucketCollator, batches: list[Any]) -> None:
        """A causal language model can't see what follows, so it needs no check."""
        inner = stock_model(model)
        if inner is not None and not is_causal_language_model(inner) and not self._padding_checked:
            tolerance = rounding_tolerance(model, self._autocast)
            self._padding_checked = check_padding(model, collator, batches, tolerance)


def _loss_ignores_filler(model: Any) -> bool:
    """True of the cross-entropy of Transformers' own models, in which rows are independent."""
    if model is None or not is_stock_class(model):
        return False
    config, batch_norm = model.config, torch.nn.modules.batchnorm._BatchNorm
    return bool(
        config.num_labels != 1
        and getattr(config, "problem_type", None) in (None, "single_label_classification")
        and not getattr(config, "output_router_logits", False)
        and not any(isinstance(layer, batch_norm) for layer in model.modules())
    )
