import math
from typing import Any

import torch
from torch import Tensor

from tkernels.ops.arguments import wide
from tkernels.ops.cross_entropy.options import Batch, Options
from tkernels.ops.labels import classify
from tkernels.ops.reduction import reduce


def cross_entropy(batch: Batch) -> Tensor:
    input, target, weight, divisor_tensor, options = batch
    dtype, dim = wide(input.dtype), options.dim
    _, _, z_loss, on_target, spread = options.current
    logits = input.movedim(dim, -1).to(dtype)
    weights = logits.new_ones(batch.classes) if weight is None else weight.to(dtype)
    if batch.labels is None:
        z = adjusted(logits, options)
        log_softmax = z.log_softmax(-1)
        masses = weights * (on_target * target.movedim(dim, -1).to(dtype) + spread)
        losses = -weigh(masses, log_softmax).sum(-1)
        counts, row_weight = torch.ones_like(losses, dtype=torch.bool), losses
    else:
        counts, bad = classify(target, batch.classes, options.ignore_index)
        # An ignored row may hold anything, and a bad one is marked in its whole gradient.
        logits = torch.where((counts | bad)[..., None], logits, 0.0) * torch.where(bad, math.nan, 1.0)[..., None].to(
            dtype
        )
        z = adjusted(logits, options)
        log_softmax = z.log_softmax(-1)
        label = torch.where(counts, target.long(), 0)
        row_weight = torch.where(counts, weights.take(label), 0.0)
        losses = -weigh(on_target * row_weight, log_softmax.gather(-1, label[..., None])[..., 0])
        if options.spread is not None:
            losses = losses - weigh(spread * weights * counts[..., None], log_softmax).sum(-1)
    if options.z_loss is not None:
        losses = losses + z_loss * z.logsumexp(-1).square() * counts
    return reduce(losses.to(dtype), options.reduction, row_weight.sum(), options.divisor, divisor_tensor)


def target_gradient(batch: Batch, upstream: Tensor) -> Tensor:
    """For probabilities that require one. That is rare enough for the kernels to leave it to torch."""
    input, target, weight, divisor_tensor, options = batch
    dtype = wide(input.dtype)
    factor = reduce(upstream.new_ones(()) * options.current[3], "sum", 0, options.divisor, divisor_tensor) * upstream
    grad = -adjusted(input.movedim(options.dim, -1).to(dtype), options).log_softmax(-1) * factor[..., None]
    return (grad if weight is None else grad * weight).movedim(-1, options.dim).to(target.dtype)


def adjusted(logits: Tensor, options: Options) -> Tensor:
    logit_scale, softcap, *_ = options.current
    z = logits * logit_scale
    return z if options.softcap is None else softcap * torch.tanh(z / softcap)


def weigh(mass: Tensor, gap: Tensor) -> Tensor:
    """A class without mass costs nothing, even if its logit is -inf."""
    return mass * torch.where((mass == 0) & gap.isinf(), 0.0, gap)


class Overwritten(torch.autograd.Function):
    """The identity, whose gradient then overwrites its input, so that `inplace` does the same on each backend."""

    @staticmethod
    def forward(ctx: Any, input: Tensor) -> Tensor:
        ctx.save_for_backward(input)
        return input.view_as(input)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (input,) = ctx.saved_tensors
        return grad if torch.is_grad_enabled() else input.detach().copy_(grad)
