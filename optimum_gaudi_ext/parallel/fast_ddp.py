"""`--distribution_strategy fast_ddp`: one all-reduce per optimizer step."""

import torch
import torch.distributed as dist


def average_gradients(model: torch.nn.Module) -> None:
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    device = weights[0].device
    # A weight that no rank used must keep no gradient, or weight decay and momentum would move it.
    used = torch.tensor([float(weight.grad is not None) for weight in weights]).to(device)
    gradients = [
        torch.zeros(w.numel(), device=device) if w.grad is None else w.grad.reshape(-1).float()
        for w in weights
    ]
    flat = torch.cat([*gradients, used])
    dist.all_reduce(flat)  # A sum: hccl has no average.
    *means, used = flat.div_(dist.get_world_size()).split([*map(len, gradients), len(weights)])

    # Only a rank that lacks a gradient has to read from the device.
    lacks_some = any(weight.grad is None for weight in weights)
    used_anywhere = used.tolist() if lacks_some else [True] * len(weights)
    for weight, mean, anywhere in zip(weights, means, used_anywhere, strict=True):
        if weight.grad is not None:
            weight.grad.copy_(mean.view_as(weight))
        elif anywhere:
            weight.grad = mean.view_as(weight).to(weight.dtype, copy=True)
