"""The passes of `launches.py` in torch, for the reference backend. `kernels/formula.py` derives the maths.

Rows go a block at a time, so the temporaries stay in a CPU's cache and small beside the logits. Nothing here can be
differentiated or transformed: `reference.py` is for that. A row's own numbers keep a class axis of length 1.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from tkernels.host.arguments import wide
from tkernels.host.blockwise import row_blocks
from tkernels.host.labels import classify
from tkernels.host.reduction import reduce
from tkernels.ops.cross_entropy import sharding
from tkernels.ops.cross_entropy.options import Batch, balanced
from tkernels.ops.cross_entropy.reference import adjusted, weigh

# An index into the axes of the rows.
Place = tuple[slice, ...]
# A CPU's vectors run along the axis that is contiguous, and fewer classes than this would leave them idle.
FEW_CLASSES = 32


class Labels(NamedTuple):
    """`column` is safe to gather with. `mass` is 0 unless the label is one of these classes."""

    column: Tensor
    mass: Tensor
    counts: Tensor
    bad: Tensor


def count(labels: Tensor, weight: Tensor | None, classes: int, ignore_index: int | None, counted: Tensor) -> None:
    """`counted` takes the summed weights and, if it has two elements, the number of rows."""
    counts, _ = classify(labels, classes, ignore_index)
    summed = rows = counts.count_nonzero()
    if weight is not None:
        summed = torch.where(counts, weight.take(labels.long() * counts), 0).sum(dtype=counted.dtype)
    counted.copy_(torch.stack([summed, rows]) if counted.ndim else summed)


def forward(batch: Batch, loss: Tensor, kept: Tensor | None, counted: Tensor | None) -> None:
    if counted is not None:
        count(batch.target, batch.weight, batch.classes, batch.options.ignore_index, counted)
        batch = batch._replace(divisor_tensor=counted)
    batch, options = _plain(batch), batch.options
    losses = loss if options.reduction == "none" else loss.new_empty(batch.rows)
    for place, part in _parts(batch):
        labels = _read_labels(part)
        summary = _summarise(part, labels)
        if options.group is not None:
            summary = _merge(sharding.gather(summary[None], options.group))
        peak, rest, mass, pull = summary.unbind()
        if labels is not None:
            mass.masked_fill_(labels.bad, math.nan)
        log_total = rest.log1p()
        found = pull.addcmul_(mass, log_total)
        if options.z_loss is not None:
            found += options.current[2] * (peak + log_total).square()
        if labels is not None:
            _keep_only(found, labels.counts | labels.bad)
        losses[place] = found[..., 0]
        if kept is not None:
            torch.cat([peak, rest, mass], -1, out=kept[place])
    if losses is not loss:
        loss.copy_(reduce(losses, options.reduction, 0, options.divisor, batch.divisor_tensor))


def backward(batch: Batch, kept: Tensor, upstream: Tensor | None, scale: float, grad: Tensor) -> None:
    batch, options, grad = _plain(batch), batch.options, grad.movedim(batch.options.dim, -1)
    factor = reduce(kept.new_full((), scale) * options.current[0], "sum", 0, options.divisor, batch.divisor_tensor)
    factors = (factor if upstream is None else factor * upstream.to(kept.dtype)).expand(batch.rows)[..., None]
    for place, part in _parts(batch) if batch.classes else ():
        _differentiate(part, _read_labels(part), kept[place], factors[place], grad[place])


def fused(batch: Batch, loss: Tensor, upstream: Tensor | None, scale: float, grad: Tensor) -> None:
    kept, counted = loss.new_empty((*batch.rows, 3)), batch.empty_counted()
    forward(batch, loss, kept, counted)
    backward(batch if counted is None else batch._replace(divisor_tensor=counted), kept, upstream, scale, grad)


def _summarise(batch: Batch, labels: Labels | None) -> Tensor:
    """Each row's peak, rest, mass and pull."""
    summary = batch.logits.new_zeros((4, *batch.rows, 1), dtype=wide(batch.logits.dtype))
    peak, rest, mass, pull = summary.unbind()
    # A finite peak lets a rank whose classes are all -inf, or that has none, add 0 rather than NaN.
    lowest, spread = torch.finfo(summary.dtype).min, _spread(batch)
    if batch.classes == 0:
        peak.fill_(lowest)
        rest.fill_(-1)
        return summary
    total, label_gap = torch.empty_like(rest), torch.empty_like(rest)
    for place in _places(batch.logits):
        z = adjusted(_block(batch, place), batch.options)
        gaps = z - torch.clamp(z.amax(-1, True), min=lowest, out=peak[place])
        if labels is None:
            masses = _soft_masses(batch, place, spread)
            mass[place], pull[place] = masses.sum(-1, True), _weighted_sum(gaps, masses)
        else:
            torch.gather(gaps, -1, labels.column[place], out=label_gap[place])
            if spread is not None:
                pull[place] = _weighted_sum(gaps, spread)
        powers = _exp_(gaps)
        torch.sum(powers, -1, True, out=total[place])
        # The fraction of a peak's 1 is 0, and of any other term the term itself.
        torch.sum(powers.frac_(), -1, True, out=rest[place])
    # What the fractions lack of the total is the number of peaks, and all but one of those belong to the rest.
    rest += total.sub_(rest).round_().sub_(1)
    if labels is not None:
        mass += labels.mass if spread is None else labels.mass + spread.expand(batch.classes).sum()
        pull += _weighted_sum(label_gap, labels.mass)
    pull.neg_()
    return summary


def _merge(shares: Tensor) -> Tensor:
    """One summary from those of the ranks."""
    peaks, rests, masses, pulls = shares.unbind(1)
    peak = peaks.amax(0)
    powers = (peaks - peak).exp()
    rest = (powers * rests + powers.frac()).sum(0) + (powers.floor().sum(0) - 1)
    return torch.stack([peak, rest, masses.sum(0), (pulls + weigh(masses, peak - peaks)).sum(0)])


def _differentiate(batch: Batch, labels: Labels | None, kept: Tensor, factors: Tensor, grad: Tensor) -> None:
    options, spread = batch.options, _spread(batch)
    logit_scale, softcap, z_loss, *_ = options.current
    peak, rest, mass = kept[..., None].movedim(-2, 0).contiguous().unbind()
    rate = factors / (1 + rest)
    drift = None if options.z_loss is None else 2 * z_loss * (peak + rest.log1p())

    def slopes(powers: Tensor, masses: Tensor, place: Place) -> Tensor:
        """Where a peak has all the mass, the first difference is exactly 0, and the small terms survive."""
        excess = (powers * mass[place]).sub_(masses).addcmul_(masses, rest[place], value=-1)
        return (excess if drift is None else excess.addcmul_(powers, drift[place])).mul_(rate[place])

    if labels is not None:
        wanted, off_label_rate = labels.counts | labels.bad, rate * (mass if drift is None else mass + drift)
        label_mass = labels.mass if spread is None else labels.mass + spread.expand(batch.classes).take(labels.column)
    for place in _places(batch.logits):
        logits = _block(batch, place)
        powers = _exp_(adjusted(logits, options) - peak[place])
        if labels is None:
            slope = slopes(powers, _soft_masses(batch, place, spread), place)
        else:
            column = labels.column[place]
            on_label = slopes(powers.gather(-1, column), label_mass[place], place)
            slope = powers.mul_(off_label_rate[place])
            if spread is not None:
                slope -= spread * factors[place]
            slope.scatter_(-1, column, on_label)
        if options.softcap is not None:
            # 1 - tanh^2 would be all rounding error near the cap.
            slope /= (logits * logit_scale / softcap).cosh_().square_()
        grad[place] = slope if labels is None else _keep_only(slope, wanted[place])


def _plain(batch: Batch) -> Batch:
    """The same loss with the classes last, one divisor, and class weights in the type of the arithmetic."""
    logits, target, weight, divisor, options = batch
    if weight is not None and divisor is not None and batch.two_means:
        weight, divisor = balanced(weight, divisor)
    return Batch(
        logits.movedim(options.dim, -1),
        target[..., None] if batch.probabilities is None else target.movedim(options.dim, -1),
        None if weight is None else weight.to(wide(logits.dtype)),
        divisor,
        options._replace(dim=logits.ndim - 1),
    )


def _read_labels(batch: Batch) -> Labels | None:
    if batch.labels is None:
        return None
    label, on_target = batch.labels.long(), batch.options.current[3]
    counts, bad = classify(label, sharding.good_labels(batch), batch.options.ignore_index)
    mine = counts if batch.options.group is None else counts & (label < batch.classes)
    column = label * mine
    if batch.weight is None or batch.classes == 0:
        return Labels(column, mine.to(wide(batch.logits.dtype)).mul_(on_target), counts, bad)
    return Labels(column, _keep_only(batch.weight.take(column).mul_(on_target), mine), counts, bad)


def _spread(batch: Batch) -> Tensor | None:
    """The mass that smoothing gives each class, or every class."""
    if batch.options.spread is None:
        return None
    weights = batch.logits.new_ones((), dtype=wide(batch.logits.dtype)) if batch.weight is None else batch.weight
    return weights * batch.options.current[4]


def _soft_masses(batch: Batch, place: Place, spread: Tensor | None) -> Tensor:
    masses = batch.target[place].to(wide(batch.logits.dtype)) * batch.options.current[3]
    if batch.weight is not None:
        masses *= batch.weight
    return masses if spread is None else masses.add_(spread)


def _weighted_sum(gaps: Tensor, masses: Tensor) -> Tensor:
    """A class without mass costs nothing, even if its logit is -inf. Any other NaN is in the rest or the mass too."""
    if masses.ndim == 0:
        return gaps.sum(-1, True).mul_(masses)
    return (gaps * masses).nan_to_num_(0.0, math.inf, -math.inf).sum(-1, True)


def _exp_(gaps: Tensor) -> Tensor:
    """As in the kernels. On AMD's CPUs, torch's float32 `exp` takes twice as long as its `exp2`."""
    return gaps.exp_() if gaps.dtype == torch.float64 else gaps.mul_(math.log2(math.e)).exp2_()


def _keep_only(values: Tensor, rows: Tensor) -> Tensor:
    """Zero the other rows in place. A product would keep their NaN, and `masked_fill_` takes longer than `exp_`."""
    bits = values.view(torch.int64 if values.dtype == torch.float64 else torch.int32)
    bits &= rows.to(bits.dtype).neg_()
    return values


def _block(batch: Batch, place: Place) -> Tensor:
    logits, dtype = batch.logits[place], wide(batch.logits.dtype)
    if batch.classes < FEW_CLASSES and logits.stride(-1) == 1:
        return logits.new_empty((batch.classes, *logits.shape[:-1]), dtype=dtype).movedim(0, -1).copy_(logits)
    return logits.to(dtype)


def _parts(batch: Batch) -> Iterator[tuple[Place, Batch]]:
    """Blocks by the count of rows, since with few classes a row's own numbers take as much room as its logits."""
    summaries = batch.logits.new_zeros(()).expand(*batch.rows, 4)
    # Ranks exchange theirs only once.
    for place in _places(summaries) if batch.options.group is None else [()]:
        yield place, batch._replace(logits=batch.logits[place], target=batch.target[place])


def _places(rows: Tensor) -> Iterator[Place]:
    """Blocks that cover every axis but the last. An image that fills a block by itself is split in its turn."""
    blocks = row_blocks(rows) if rows.ndim > 1 else []
    if rows.ndim > 2 and blocks and blocks[0].stop == 1:
        yield from ((block, *inner) for block in blocks for inner in _places(rows[block.start]))
    else:
        yield from [(block,) for block in blocks] if len(blocks) > 1 else [()]
