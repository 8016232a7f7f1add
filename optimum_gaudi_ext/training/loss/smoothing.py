"""`--label_smoothing_factor`, for whatever wraps or subclasses the model."""

from typing import Any

from transformers.trainer_pt_utils import LabelSmoother
from transformers.utils.generic import ModelOutput

from optimum_gaudi_ext.modeling.introspection import next_token_vocabulary
from optimum_gaudi_ext.training.loss.share import LossShare, count_labels


class Smoother(LabelSmoother):
    """Stock shifts the labels only if it knows the name of the model's class.

    It also drops a router's loss, and on Transformers 5.3 ignores the step's label count.
    """

    def __init__(self, stock: LabelSmoother, share: LossShare, model: Any, shifts: bool) -> None:
        super().__init__(stock.epsilon, stock.ignore_index)
        self._share, self._vocabulary = share, next_token_vocabulary(model) if shifts else set()

    def __call__(
        self,
        model_output: Any,
        labels: Any,
        shift_labels: bool = False,
        num_items_in_batch: Any = None,
    ) -> Any:
        logits = model_output["logits"] if isinstance(model_output, dict) else model_output[0]
        # A subclass that hands over logits of its own making has aligned them too.
        if isinstance(model_output, ModelOutput) and logits.shape[-1] in self._vocabulary:
            shift_labels = True
        share = self._share
        if shift_labels and getattr(share.shift_labels, "shape", None) == logits.shape[:-1]:
            labels = share.shift_labels.to(logits.device)
        elif shift_labels:  # Prompt tuning puts tokens in front.
            logits, labels = logits[..., -labels.shape[-1] : -1, :], labels[..., 1:]
        count = share.count if num_items_in_batch is None else num_items_in_batch
        mean = super().__call__({"logits": logits.float()}, labels)  # type: ignore[no-untyped-call]
        loss = share.of_mean(mean, count_labels(labels), count)
        return share.with_router(loss, share.router_loss(model_output), count)
