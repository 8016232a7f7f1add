"""`--shape_buckets`: fits a bucket collator to the data of a loader."""

import itertools
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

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

    def pad(
        self,
        loader: Any,
        model: Any,
        limit: int,
        *,
        shuffled: bool,
        checks: bool,
        source: Any = None,
        tokenizer: Any = None,
        fills: bool = False,
        grouped: bool = False,
    ) -> bool:
        """Have `loader` pad its batches to at most `limit` lengths. Returns whether it does.

        `source` is the user's data set, of which the loader may hold a copy. If it
        `fills`, a short batch gets more rows, where the model's loss ignores them. `checks` is
        false where the model can't run alone.
        """
        plain = getattr(loader, "base_dataloader", loader)
        if not isinstance(plain, DataLoader):
            return False
        collate: Any = plain.collate_fn
        if isinstance(collate, BucketCollator):  # A subclass has taken it from a loader of ours.
            return True
        size = plain.batch_size or getattr(plain.batch_sampler, "batch_size", None)
        rows = size if fills and _loss_ignores_filler(stock_model(model)) else None
        collator = getattr(collate, "data_collator", collate)  # The Trainer wraps the user's.
        tokenizer = getattr(collator, "tokenizer", tokenizer)
        padding = BucketCollator(collate, rules_for(model, tokenizer, limit, rows))
        source = plain.dataset if source is None else source
        if (key := (id(source), shuffled)) not in self._fitted:
            with random_state_kept(collator):
                # Grouped by length, a batch's records are alike.
                batches = sample_batches(
                    plain.dataset, collate, 1 if grouped else size or 1, shuffled
                )
                first = list(itertools.islice(batches, CANDIDATES))
                padding.fit(itertools.chain(first, batches))
                self._check_padding(model if checks else None, padding, first)
            self._fitted[key] = (source, padding.axes)  # `source` is kept, to keep its id.
        padding.axes = self._fitted[key][1]
        if padding.axes:
            plain.collate_fn = padding
        return bool(padding.axes)

    def _check_padding(self, model: Any, collator: BucketCollator, batches: list[Any]) -> None:
        """A causal language model can't see what follows, so it needs no check."""
        inner = stock_model(model)
        if inner is not None and not is_causal_language_model(inner) and not self._padding_checked:
            tolerance = rounding_tolerance(model, self._autocast)
            self._padding_checked = check_padding(model, collator, batches, tolerance)


def results_are_cut(loader: Any, source: Any, args: Any) -> bool:
    """Whether Accelerate cuts an evaluation's last batch to the records that the data has left."""
    return bool(
        args.world_size == 1
        and hasattr(loader, "end_of_dataloader")
        and not (args.batch_eval_metrics or args.eval_use_gather_object)
        and not isinstance(source, IterableDataset)
    )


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
