"""The common losses of SFT, DPO and KTO with fixed shapes and no host read.

TRL's own read each metric as they go, and select rows by a mask. Any other setting runs TRL's.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.nn.functional import logsigmoid

from optimum_gaudi_ext.modeling.introspection import IGNORED_LABEL
from optimum_gaudi_ext.trl.compiled import Compiled
from optimum_gaudi_ext.trl.metrics import DeferredMetrics, mean

# Of the chosen and the rejected rows' log-ratios to the reference, their lengths, and beta.
_PAIR_LOSSES: dict[str, Callable[..., torch.Tensor]] = {
    "sigmoid": lambda ratios, lengths, beta: -logsigmoid(beta * _gap(ratios)),
    "hinge": lambda ratios, lengths, beta: (1 - beta * _gap(ratios)).relu(),
    "ipo": lambda ratios, lengths, beta: (_gap(ratios / lengths) - 0.5 / beta).square(),
    "sigmoid_norm": lambda ratios, lengths, beta: -logsigmoid(beta * _gap(ratios / lengths)),
}


def _gap(values: torch.Tensor) -> torch.Tensor:
    chosen, rejected = values.chunk(2)
    return chosen - rejected


def _is_text_on_the_card(trainer: Any, inputs: Mapping[str, Any], wants_outputs: bool) -> bool:
    has_images = any("pixel" in key or "token_type" in key for key in inputs)
    parallel = trainer.accelerator.parallelism_config
    return trainer.args.device.type == "hpu" and not (wants_outputs or has_images or parallel)


def _forward(trainer: Any, model: Any, inputs: Mapping[str, Any]) -> Any:
    """Through TRL's fused head, which gives each label's log-probability, and 0 elsewhere."""
    routers = {"output_router_logits": True} if trainer.aux_loss_enabled else {}
    return model(**{**inputs, **routers, "use_cache": False}, fused_lm_head=True)


def _score_completions(trainer: Any, model: Any, inputs: Mapping[str, Any]) -> Any:
    labels = torch.where(inputs["completion_mask"] != 0, inputs["input_ids"], IGNORED_LABEL)
    rows = {name: inputs[name] for name in ("input_ids", "attention_mask")}
    return _forward(trainer, model, {**rows, "labels": labels})


def _router_loss(trainer: Any, outputs: Any) -> Any:
    return trainer.router_aux_loss_coef * outputs.aux_loss if trainer.aux_loss_enabled else 0


def _reference(trainer: Any, inputs: Mapping[str, Any], *names: str) -> Any:
    if trainer.precompute_ref_logps:
        return [inputs.get(name) for name in names]
    model = trainer.model if trainer.ref_model is None else trainer.ref_model
    return trainer.compute_ref_log_probs(trainer._for_scoring(model), inputs)


class StaticSFTLoss(Compiled, DeferredMetrics):
    def compute_loss(
        self: Any,
        model: Any,
        inputs: Any,
        return_outputs: bool = False,
        num_items_in_batch: Any = None,
    ) -> Any:
        plain = self.args.loss_type != "dft" and not (self.compute_loss_func or self.label_smoother)
        if not (plain and _is_text_on_the_card(self, inputs, return_outputs)):
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)  # type: ignore[misc]
        outputs = _forward(self, model, inputs)
        learnt, count, steps = outputs.label_mask, num_items_in_batch, 1
        ratios = {"entropy": outputs.entropy, "mean_token_accuracy": outputs.is_top1}
        self._defer(inputs, outputs, {name: mean(x, learnt) for name, x in ratios.items()})
        loss = -outputs.log_probs.sum()
        if count is not None:  # It is that of all micro-batches, and perhaps of all ranks.
            steps = getattr(self, "current_gradient_accumulation_steps", 1)
            if self.args.average_tokens_across_devices:
                loss = loss * self.accelerator.num_processes
        count = learnt.sum() if count is None else torch.as_tensor(count)
        return loss / count.clamp(min=1) + _router_loss(self, outputs) / steps


class StaticDPOLoss(Compiled, DeferredMetrics):
    def _compute_loss(self: Any, model: Any, inputs: Any, return_outputs: bool) -> Any:
        plain = self.f_divergence_type == "reverse_kl" and self.ld_alpha is None
        plain = plain and not self.use_weighting and _PAIR_LOSSES.keys() >= set(self.loss_types)
        if not (plain and _is_text_on_the_card(self, inputs, return_outputs)):
            return super()._compute_loss(model, inputs, return_outputs)  # type: ignore[misc]
        outputs = _score_completions(self, model, inputs)
        scores, learnt = outputs.log_probs.sum(1), outputs.label_mask
        ratios = scores - torch.cat(
            _reference(self, inputs, "ref_chosen_logps", "ref_rejected_logps")
        )

        rewards, masks = self.beta * ratios.detach(), learnt.chunk(2)
        metrics = {
            "entropy": mean(outputs.entropy, learnt),
            "mean_token_accuracy": mean(outputs.is_top1.chunk(2)[0], masks[0]),
            "rewards/accuracies": mean(_gap(rewards) > 0),
            "rewards/margins": mean(_gap(rewards)),
        }
        for half, side in enumerate(("chosen", "rejected")):
            metrics[f"logits/{side}"] = mean(outputs.mean_logits.chunk(2)[half], masks[half])
            metrics[f"rewards/{side}"] = mean(rewards.chunk(2)[half])
            metrics[f"logps/{side}"] = mean(scores.chunk(2)[half])
        self._defer(inputs, outputs, metrics)

        lengths = inputs["completion_mask"].sum(1).clamp(min=1)
        return _router_loss(self, outputs) + sum(
            weight * _PAIR_LOSSES[name](ratios, lengths, self.beta).mean()
            for name, weight in zip(self.loss_types, self.loss_weights, strict=True)
        )


class StaticKTOLoss(Compiled, DeferredMetrics):
    def _compute_loss(self: Any, model: Any, inputs: Any, return_outputs: bool) -> Any:
        known = self.loss_type in ("kto", "apo_zero_unpaired")
        if not (known and _is_text_on_the_card(self, inputs, return_outputs)):
            return super()._compute_loss(model, inputs, return_outputs)  # type: ignore[misc]
        mismatched = self._compute_kl_logps(model, inputs)
        outputs = _score_completions(self, model, inputs)
        scores, learnt = outputs.log_probs.sum(1), outputs.label_mask
        reference, reference_mismatched = _reference(self, inputs, "ref_logps", "ref_KL_logps")
        ratios, desirable, kl = scores - reference, inputs["label"].bool(), scores.new_zeros(())
        if self.calculate_KL:
            kl = self.accelerator.gather((mismatched - reference_mismatched).mean())
            kl = kl.mean().clamp(min=0)

        metrics = {"kl": mean(kl), "entropy": mean(outputs.entropy, learnt)}
        for side, rows in (("chosen", desirable), ("rejected", ~desirable)):
            metrics[f"logits/{side}"] = mean(outputs.mean_logits, learnt & rows[:, None])
            metrics[f"rewards/{side}"] = mean(self.beta * ratios, rows)
            metrics[f"logps/{side}"] = mean(scores, rows)
        self._defer(inputs, outputs, metrics)

        gain = self.beta * (ratios - kl if self.loss_type == "kto" else ratios)
        losses = self.desirable_weight * (-gain).sigmoid(), self.undesirable_weight * gain.sigmoid()
        return torch.where(desirable, *losses).nanmean() + _router_loss(self, outputs)

    def _as_logged(self, means: dict[str, float | None]) -> dict[str, float]:
        """A batch may have rows of one kind only."""
        logged = {name: value for name, value in means.items() if value is not None}
        if {"rewards/chosen", "rewards/rejected"} <= logged.keys():
            logged["rewards/margins"] = logged["rewards/chosen"] - logged["rewards/rejected"]
        return {"entropy": 0.0, **logged}
