"""The trainer's data loaders, with shape buckets."""

import itertools
from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader, IterableDataset
from transformers.trainer import Trainer
from transformers.trainer_seq2seq import Seq2SeqTrainer

from optimum_gaudi_ext.training.attributes import swapped
from optimum_gaudi_ext.training.bucket_collator import (
    BucketCollator,
    BucketRules,
    rules_for,
)
from optimum_gaudi_ext.training.bucket_trial import CANDIDATES, try_padding
from optimum_gaudi_ext.training.models import (
    is_causal_language_model,
    stock_model,
)
from optimum_gaudi_ext.training.sampling import random_state_kept, sample_batches
from optimum_gaudi_ext.training.trainer_base import GaudiTrainerBase


class LoaderMixin(GaudiTrainerBase):
    _padding_tried = False

    def get_train_dataloader(self) -> DataLoader[Any]:
        make = super().get_train_dataloader
        return self._loader(make, self.data_collator, self.train_dataset, True)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> DataLoader[Any]:
        make, source = super().get_eval_dataloader, self.eval_dataset
        if eval_dataset is not None:
            source = source[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset  # type: ignore[index]
        return self._loader(lambda: make(eval_dataset), self.data_collator, source, False)

    def get_test_dataloader(self, test_dataset: Any) -> DataLoader[Any]:
        make = super().get_test_dataloader
        return self._loader(lambda: make(test_dataset), self.data_collator, test_dataset, False)

    def _loader(
        self, make: Callable[[], DataLoader[Any]], collate: Any, source: Any, training: bool
    ) -> DataLoader[Any]:
        # generate() continues a decoder's input, so there it must stay as it is.
        prompts = not training and self._generates and not self._is_encoder_decoder()
        buckets = None
        if self.args.shape_buckets and not prompts:
            collate = buckets = BucketCollator(collate, self._bucket_rules(source, training))
        # Only for this call: saving and TRL look at the user's own collator.
        with swapped(self, "data_collator", collate):
            loader = make()
        if buckets:
            self._fit(buckets, loader, source, training)
        return loader

    def _fit(self, buckets: BucketCollator, loader: Any, source: Any, training: bool) -> None:
        key = (id(source), training)
        if key in self._fitted_buckets:  # Evaluation makes a new loader every time.
            buckets.axes = self._fitted_buckets[key][1]
            return
        size = self.args.train_batch_size if training else self.args.eval_batch_size
        strategy = self.args.train_sampling_strategy
        if strategy == "group_by_length":
            size = 1  # Such a batch is about as long as each of its rows.
        shuffled = training and strategy == "random"
        with random_state_kept(self.data_collator):
            batches = sample_batches(loader.dataset, loader.collate_fn, size, shuffled)
            first = list(itertools.islice(batches, CANDIDATES))
            buckets.fit(itertools.chain(first, batches))
            self._try_padding(buckets, first)
        self._fitted_buckets[key] = (source, buckets.axes)  # `source` is kept, to keep its id.
        if not buckets.axes:
            self._planner.report(
                [
                    "--shape_buckets has no effect: it needs batches with input_ids, and a model "
                    "that takes an attention_mask. Drop the flag."
                ]
            )

    def _try_padding(self, buckets: BucketCollator, batches: list[Any]) -> None:
        """A causal language model can't see what follows, and a sharded one can't run yet."""
        model = stock_model(self.model)
        sharded = self.is_deepspeed_enabled or self.is_fsdp_enabled
        own_loss = (
            type(self).compute_loss is not Trainer.compute_loss
        )  # Its batches may be its own.
        if (
            model is None
            or sharded
            or own_loss
            or is_causal_language_model(model)
            or self._padding_tried
        ):
            return
        assert self.model is not None
        self._padding_tried = try_padding(self.model, buckets, batches, self._trial_tolerance())

    def _bucket_rules(self, source: Any, training: bool) -> BucketRules:
        assert self.model is not None
        tokenizer = getattr(self.data_collator, "tokenizer", self.processing_class)
        size = self._train_batch_size if training else self.args.eval_batch_size
        fills = self._loss_ignores_filler() and (training or self._evaluation_drops_filler(source))
        return rules_for(self.model, tokenizer, self.args.shape_buckets, size if fills else None)

    def _loss_ignores_filler(self) -> bool:
        """True of a stock model's cross-entropy, in which rows don't affect each other."""
        if self.model is None or (model := stock_model(self.model)) is None:
            return False
        config = model.config
        return bool(
            type(model).__module__.startswith("transformers.")
            and type(self).compute_loss is Trainer.compute_loss
            and self.compute_loss_func is None
            and self.label_names == ["labels"]
            and config.num_labels != 1
            and getattr(config, "problem_type", None) in (None, "single_label_classification")
            and not getattr(config, "output_router_logits", False)
            and not any("BatchNorm" in type(layer).__name__ for layer in model.modules())
        )

    def _evaluation_drops_filler(self, source: Any) -> bool:
        """Accelerate cuts the last batch's results to the rows that the data has left."""
        return not (
            isinstance(source, IterableDataset)
            or isinstance(self, Seq2SeqTrainer)  # It gathers without that cut.
            or self.args.world_size > 1
            or self.args.batch_eval_metrics
            or self.args.eval_use_gather_object
        )
