"""Shape buckets for a loader of the user's own."""

import itertools
from typing import Any

import torch
from torch.utils.data import SequentialSampler

from optimum_gaudi_ext.planning.messages import GaudiError
from optimum_gaudi_ext.training import bucket_trial
from optimum_gaudi_ext.training.bucket_collator import BucketCollator, rules_for
from optimum_gaudi_ext.training.checkpoints.generators import sampler_of
from optimum_gaudi_ext.training.models import is_causal_language_model, stock_model, trial_tolerance
from optimum_gaudi_ext.training.sampling import random_state_kept, sample_batches


def add_buckets(loader: Any, model: torch.nn.Module, limit: int, sharded: bool) -> list[str]:
    """Returns what to warn of."""
    loader = getattr(loader, "base_dataloader", loader)
    size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
    if size is None:
        raise GaudiError("Shape buckets need a loader that has a batch size. Pad in your collator.")
    collate = loader.collate_fn
    buckets = BucketCollator(collate, rules_for(model, getattr(collate, "tokenizer", None), limit))
    shuffled = not isinstance(sampler_of(loader), SequentialSampler)
    with random_state_kept(collate):
        batches = sample_batches(loader.dataset, collate, size, shuffled)
        first = list(itertools.islice(batches, bucket_trial.CANDIDATES))
        buckets.fit(itertools.chain(first, batches))
        stock = stock_model(model)
        if stock is not None and not sharded and not is_causal_language_model(stock):
            autocast = hasattr(model, "_original_forward")
            bucket_trial.try_padding(model, buckets, first, trial_tolerance(model, autocast))
    if not buckets.axes:
        return [
            "Shape buckets have no effect: they need batches with input_ids, and a model that "
            "takes an attention_mask. Drop the call."
        ]
    loader.collate_fn = buckets
    return []
