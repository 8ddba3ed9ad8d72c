"""The loss as one expression that torch can differentiate again, transform and compile."""

import math

import torch
from torch import Tensor

from tkernels.host.arguments import wide
from tkernels.host.labels import classify
from tkernels.host.reduction import reduce
from tkernels.ops.cross_entropy.options import Batch, Options


def cross_entropy(batch: Batch) -> Tensor:
    input, target, weight, divisor_tensor, options = batch
    dtype, dim = wide(input.dtype), options.dim
    _, _, z_loss, on_target, spread = options.current
    logits = input.movedim(dim, -1).to(dtype)
    weights = logits.new_ones(batch.classes) if weight is None else weight.to(dtype)
    if batch.labels is None:
        z = adjusted(logits, options)
        log_p = log_softmax(z)
        masses = weights * (on_target * target.movedim(dim, -1).to(dtype) + spread)
        losses = -weigh(masses, log_p).sum(-1)
        counts, row_weight = torch.ones_like(losses, dtype=torch.bool), losses
    else:
        counts, bad = classify(target, batch.classes, options.ignore_index)
        # An ignored row may hold anything, and a bad one is marked in its whole gradient.
        logits = torch.where((counts | bad)[..., None], logits, 0.0) * torch.where(bad, math.nan, 1.0)[..., None].to(
            dtype
        )
        z = adjusted(logits, options)
        log_p = log_softmax(z)
        label = torch.where(counts, target.long(), 0)
        row_weight = torch.where(counts, weights.index_select(0, label.flatten()).view(label.shape), 0.0)
        losses = -weigh(on_target * row_weight, log_p.gather(-1, label[..., None])[..., 0])
        if options.spread is not None:
            losses = losses - weigh(spread * weights * counts[..., None], log_p).sum(-1)
    loss = reduce(losses.to(dtype), options.reduction, row_weight.sum(), options.divisor, divisor_tensor)
    if options.z_loss is None:
        return loss
    z_terms = z_loss * z.logsumexp(-1).square() * counts
    return loss + reduce(z_terms.to(dtype), options.reduction, counts.sum(), options.divisor, divisor_tensor)


def log_softmax(z: Tensor) -> Tensor:
    """Torch's adds the other classes to the peak's 1, which rounds away the loss and the slope of a confident row."""
    if z.numel() == 0:
        return z.log_softmax(-1)
    peak, position = z.max(-1, keepdim=True)
    on_peak = position == torch.arange(z.shape[-1], device=z.device)
    # The peak's own gap is a constant, so its slope is minus the sum of the others'. That sum cancels in other rows.
    gaps = torch.where(on_peak, 0.0, z - peak)
    rest = torch.where(on_peak, 0.0, gaps.exp()).sum(-1, keepdim=True)
    return torch.where((rest < 1) & peak.isfinite(), gaps - rest.log1p(), z.log_softmax(-1))


def target_gradient(batch: Batch, upstream: Tensor) -> Tensor:
    """For probabilities that require one. That is rare enough for the kernels to leave it to torch."""
    input, target, weight, divisor_tensor, options = batch
    dtype = wide(input.dtype)
    factor = reduce(upstream.new_ones(()) * options.current[3], "sum", 0, options.divisor, divisor_tensor) * upstream
    grad = -log_softmax(adjusted(input.movedim(options.dim, -1).to(dtype), options)) * factor[..., None]
    return (grad if weight is None else grad * weight).movedim(-1, options.dim).to(target.dtype)


def adjusted(logits: Tensor, options: Options) -> Tensor:
    logit_scale, softcap, *_ = options.current
    z = logits if options.dials is None and logit_scale == 1 else logits * logit_scale
    return z if options.softcap is None else softcap * torch.tanh(z / softcap)


def weigh(mass: Tensor, gap: Tensor) -> Tensor:
    """A class without mass costs nothing, even if its logit is -inf."""
    return mass * torch.where((mass == 0) & gap.isinf(), 0.0, gap)
