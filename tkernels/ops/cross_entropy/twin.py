"""The passes of `launches.py` in torch, for losses that the reference backend runs in chunks or in shards.

`kernels/formula.py` derives the maths. Rows go a block at a time, so the temporaries stay small beside the logits.
"""

import math
from collections.abc import Iterator
from types import EllipsisType

import torch
from torch import Tensor

from tkernels.ops.arguments import wide
from tkernels.ops.blockwise import row_blocks
from tkernels.ops.cross_entropy import sharding
from tkernels.ops.cross_entropy.options import Batch
from tkernels.ops.cross_entropy.reference import adjusted, weigh
from tkernels.ops.labels import classify
from tkernels.ops.reduction import reduce


def count(labels: Tensor, weight: Tensor | None, classes: int, ignore_index: int | None, counted: Tensor) -> None:
    counts, _ = classify(labels, classes, ignore_index)
    weights = counts if weight is None else torch.where(counts, weight.take(torch.where(counts, labels.long(), 0)), 0)
    counted.copy_(weights.sum(dtype=counted.dtype))


def forward(batch: Batch, loss: Tensor, kept: Tensor | None, counted: Tensor | None) -> None:
    """The divisor must be known, so `counted` is None."""
    options, lowest = batch.options, torch.finfo(loss.dtype).min
    shares = loss.new_empty((1, 4, *batch.rows))
    for rows, z, masses in _blocks(batch):
        peak = torch.nn.functional.pad(z, (0, 1), value=lowest).amax(-1, keepdim=True)
        fields = peak[..., 0], (z - peak).exp().sum(-1), masses.sum(-1), weigh(masses, peak - z).sum(-1)
        shares[0, :, rows] = torch.stack(fields)
    peaks, totals, masses, pulls = (shares if options.group is None else sharding.gather(shares, options.group)).unbind(
        1
    )

    peak, mass = peaks.amax(0), masses.sum(0)
    total = (totals * (peaks - peak).exp()).sum(0)
    logsumexp = peak + total.log()
    drift = options.current[2] * logsumexp
    losses = mass * total.log() + (pulls + weigh(masses, peak - peaks)).sum(0) + drift * logsumexp
    counts, bad = classify(batch.target, sharding.good_labels(batch), options.ignore_index)
    otherwise = torch.where(bad, math.nan, 0.0).to(loss.dtype)
    loss.copy_(
        reduce(torch.where(counts, losses, otherwise), options.reduction, 0, options.divisor, batch.divisor_tensor)
    )
    if kept is not None:
        rates = [torch.where(counts, part / total, otherwise) for part in (mass, 2 * drift)]
        kept.copy_(torch.stack([peak, *rates], -1))


def backward(batch: Batch, kept: Tensor, upstream: Tensor | None, scale: float, grad: Tensor) -> None:
    options = batch.options
    logit_scale, softcap, *_ = options.current
    factor = reduce(kept.new_full((), scale) * logit_scale, "sum", 0, options.divisor, batch.divisor_tensor)
    wanted = torch.logical_or(*classify(batch.target, batch.classes, options.ignore_index))
    factors = factor if upstream is None else factor * upstream.to(kept.dtype)
    for rows, z, masses in _blocks(batch):
        peak, rate, z_rate = kept[rows].split(1, -1)
        power = (z - peak).exp()
        slope = (rate * power - masses).addcmul_(z_rate, power)
        if options.softcap is not None:
            slope *= (softcap - z) * (softcap + z) / softcap**2
        slope *= factors.expand(batch.rows)[rows][..., None]
        grad.movedim(options.dim, -1)[rows] = torch.where(wanted[rows][..., None], slope, 0.0)


def fused(batch: Batch, loss: Tensor, upstream: Tensor | None, scale: float, grad: Tensor) -> None:
    kept = loss.new_empty((*batch.rows, 3))
    forward(batch, loss, kept, None)
    backward(batch, kept, upstream, scale, grad)


def _blocks(batch: Batch) -> Iterator[tuple[slice | EllipsisType, Tensor, Tensor]]:
    """Each block's place on the first axis of the rows, its adjusted logits, and its classes' masses."""
    options, dtype = batch.options, wide(batch.logits.dtype)
    *_, on_target, spread = options.current
    logits = batch.logits.movedim(options.dim, -1)
    classes = torch.arange(batch.classes, device=logits.device)
    places: list[slice | EllipsisType] = [*row_blocks(logits)] if batch.rows else [...]
    for rows in places:
        masses = (batch.target[rows].long()[..., None] == classes).to(dtype) * on_target + spread
        if batch.weight is not None:
            masses *= batch.weight.to(dtype)
        yield rows, adjusted(logits[rows].to(dtype), options), masses
