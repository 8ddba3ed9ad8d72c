"""The kernels' passes in torch, for the reference backend. `loss_fn.py` derives the maths.

Rows go a block at a time, so the temporaries stay in a CPU's cache and small beside the logits. Nothing here can be
differentiated or transformed: `reference.py` is for that. A row's own numbers keep a class axis of length 1.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tkernels.host.arguments import acc_dtype
from tkernels.host.blockwise import places
from tkernels.host.labels import classify
from tkernels.host.reduction import grad_scale, reduce
from tkernels.ops.cross_entropy.reference import weigh
from tkernels.templates.rows import sharding
from tkernels.templates.rows.autograd_backend import adjusted
from tkernels.templates.rows.backend import Backend
from tkernels.templates.rows.batch import Batch, balanced

# An index into the axes of the rows.
Place = tuple[slice, ...]
# A CPU's vectors run along the axis that is contiguous, and fewer classes than this would leave them idle.
FEW_CLASSES = 32


class Labels(NamedTuple):
    """`column` is safe to gather with. `target` is 0 unless the label is one of these classes."""

    column: Tensor
    target: Tensor
    counts: Tensor


class TorchBackend(Backend):
    saved_count = 3
    passes = 1

    def forward(self, batch: Batch, loss: Tensor, saved: Tensor | None, counted: Tensor | None) -> None:
        if counted is not None:
            self.count(batch.target, batch.weight, batch.classes, batch.common.ignore_index, counted)
            batch = batch._replace(divisor=counted)
        batch, common = _plain(batch), batch.common
        losses = loss if common.reduction == "none" else loss.new_empty(batch.rows)
        for place, part in _parts(batch):
            labels = _read_labels(part)
            stats = _row_stats(part, labels)
            if common.group is not None:
                stats = _merge(sharding.gather(stats[None], common.group))
            _finish(part, labels, stats, losses[place], None if saved is None else saved[place])
        if losses is not loss:
            loss.copy_(reduce(losses, common.reduction, batch.divisor))

    def empty_stats(self, batch: Batch) -> list[Tensor]:
        return [batch.logits.new_empty((1, 4, *batch.rows, 1), dtype=acc_dtype(batch.logits.dtype))]

    def add_stats(self, tile: Batch, stats: Sequence[Tensor]) -> None:
        tile = _plain(tile)
        found = _row_stats(tile, _read_labels(tile))[None]
        is_first = tile.window is None or tile.window.is_first
        stats[0].copy_(found if is_first else _merge(torch.cat([stats[0], found])))

    def merge(
        self, batch: Batch, stats: Sequence[Tensor], loss: Tensor, saved: Tensor | None, counted: Tensor | None
    ) -> None:
        """Only a linear head calls this, for the loss of each row."""
        batch = _plain(batch)
        _finish(batch, _read_labels(batch), _merge(stats[0]), loss, saved)

    def backward(self, batch: Batch, saved: Tensor, grad_output: Tensor | None, scale: float, grad: Tensor) -> None:
        batch, common, grad = _plain(batch), batch.common, grad.movedim(batch.common.dim, -1)
        factor = grad_scale(saved.new_full((), scale) * common.logit_scale, batch.divisor, grad_output)
        factors = factor.expand(batch.rows)[..., None]
        for place, part in _parts(batch) if batch.classes else ():
            _differentiate(part, _read_labels(part), saved[place], factors[place], grad[place])


def _row_stats(batch: Batch, labels: Labels | None) -> Tensor:
    """The stats of `loss_fn.py`, with the label's share in both sums."""
    stats = batch.logits.new_zeros((4, *batch.rows, 1), dtype=acc_dtype(batch.logits.dtype))
    row_max, rest, target_sum, gap_sum = stats.unbind()
    # A finite maximum lets a rank whose classes are all -inf, or that has none, add 0 rather than NaN.
    lowest = torch.finfo(stats.dtype).min
    spread = _spread(batch)
    if batch.classes == 0:
        row_max.fill_(lowest)
        rest.fill_(-1)
        return stats
    sum_exp, label_gap = torch.empty_like(rest), torch.empty_like(rest)
    for place in places(batch.logits):
        z = adjusted(_block(batch, place), batch.common)
        gaps = z - torch.clamp(z.amax(-1, True), min=lowest, out=row_max[place])
        if labels is None:
            targets = _soft_targets(batch, place, spread)
            target_sum[place] = targets.sum(-1, True)
            gap_sum[place] = _weighted_sum(gaps, targets)
        else:
            torch.gather(gaps, -1, labels.column[place], out=label_gap[place])
            if spread is not None:
                gap_sum[place] = _weighted_sum(gaps, spread)
        powers = _exp_(gaps)
        torch.sum(powers, -1, True, out=sum_exp[place])
        # The fraction of a maximum's 1 is 0, and of any other term the term itself.
        torch.sum(powers.frac_(), -1, True, out=rest[place])
    # What the fractions lack of the sum is the number of maxima, and all but one of those belong to the rest.
    rest += sum_exp.sub_(rest).round_().sub_(1)
    if labels is not None:
        target_sum += labels.target if spread is None else labels.target + spread.expand(batch.classes).sum()
        gap_sum += _weighted_sum(label_gap, labels.target)
    gap_sum.neg_()
    return stats


def _merge(partial_stats: Tensor) -> Tensor:
    """The stats of whole rows, from those of their parts."""
    maxima, rests, targets, gap_sums = partial_stats.unbind(1)
    row_max = maxima.amax(0)
    powers = (maxima - row_max).exp()
    rest = (powers * rests + powers.frac()).sum(0) + (powers.floor().sum(0) - 1)
    return torch.stack([row_max, rest, targets.sum(0), (gap_sums + weigh(targets, row_max - maxima)).sum(0)])


def _finish(batch: Batch, labels: Labels | None, stats: Tensor, losses: Tensor, saved: Tensor | None) -> None:
    row_max, rest, target_sum, gap_sum = stats.unbind()
    log_sum = rest.log1p()
    found = gap_sum.addcmul_(target_sum, log_sum)
    if batch.options.z_loss is not None:
        found += batch.options.z_loss * (row_max + log_sum).square()
    losses.copy_((found if labels is None else _keep_only(found, labels.counts))[..., 0])
    if saved is not None:
        torch.cat([row_max, rest, target_sum], -1, out=saved)


def _differentiate(batch: Batch, labels: Labels | None, saved: Tensor, factors: Tensor, grad: Tensor) -> None:
    common = batch.common
    z_loss = batch.options.z_loss
    spread = _spread(batch)
    row_max, rest, target_sum = saved[..., None].movedim(-2, 0).contiguous().unbind()
    softmax_scale = factors / (1 + rest)
    z_term = None if z_loss is None else 2 * z_loss * (row_max + rest.log1p())

    def grads(powers: Tensor, targets: Tensor, place: Place) -> Tensor:
        """Where a maximum has all the target, the first difference is exactly 0, and the small terms survive."""
        excess = (powers * target_sum[place]).sub_(targets).addcmul_(targets, rest[place], value=-1)
        return (excess if z_term is None else excess.addcmul_(powers, z_term[place])).mul_(softmax_scale[place])

    if labels is not None:
        off_label_scale = softmax_scale * (target_sum if z_term is None else target_sum + z_term)
        label_target = (
            labels.target if spread is None else labels.target + spread.expand(batch.classes).take(labels.column)
        )
    for place in places(batch.logits):
        logits = _block(batch, place)
        powers = _exp_(adjusted(logits, common) - row_max[place])
        if labels is None:
            dz = grads(powers, _soft_targets(batch, place, spread), place)
        else:
            column = labels.column[place]
            on_label = grads(powers.gather(-1, column), label_target[place], place)
            dz = powers.mul_(off_label_scale[place])
            if spread is not None:
                dz -= spread * factors[place]
            dz.scatter_(-1, column, on_label)
        if common.softcap is not None:
            # 1 - tanh^2 would be all rounding error near the cap.
            dz /= (logits * common.logit_scale / common.softcap).cosh_().square_()
        grad[place] = dz if labels is None else _keep_only(dz, labels.counts[place])


def _plain(batch: Batch) -> Batch:
    """The same loss with the classes last, one divisor, and class weights in the type of the arithmetic."""
    logits, target, weight, divisor, common, options, _, window = batch
    assert target is not None
    if weight is not None and isinstance(divisor, Tensor) and batch.has_two_divisors:
        weight, divisor = balanced(weight, divisor)
    return Batch(
        logits.movedim(common.dim, -1),
        target[..., None] if batch.probabilities is None else target.movedim(common.dim, -1),
        None if weight is None else weight.to(acc_dtype(logits.dtype)),
        divisor,
        common._replace(dim=logits.ndim - 1),
        options,
        window=window,
    )


def _read_labels(batch: Batch) -> Labels | None:
    if batch.labels is None:
        return None
    label = batch.labels.long()
    on_target = batch.options.on_target
    # A label that is not among these classes is in another tile, or on another rank.
    counts = torch.logical_or(*classify(label, 0, batch.common.ignore_index))
    label = label if batch.window is None else label - batch.window.first_class
    mine = counts & (label >= 0) & (label < batch.classes)
    column = label * mine
    if batch.weight is None or batch.classes == 0:
        return Labels(column, mine.to(acc_dtype(batch.logits.dtype)).mul_(on_target), counts)
    return Labels(column, _keep_only(batch.weight.take(column).mul_(on_target), mine), counts)


def _spread(batch: Batch) -> Tensor | None:
    """The target that smoothing gives each class, or every class."""
    if batch.options.spread is None:
        return None
    weights = batch.logits.new_ones((), dtype=acc_dtype(batch.logits.dtype)) if batch.weight is None else batch.weight
    spread: Tensor = weights * batch.options.spread
    return spread


def _soft_targets(batch: Batch, place: Place, spread: Tensor | None) -> Tensor:
    assert batch.target is not None
    targets: Tensor = batch.target[place].to(acc_dtype(batch.logits.dtype)) * batch.options.on_target
    if batch.weight is not None:
        targets *= batch.weight
    return targets if spread is None else targets.add_(spread)


def _weighted_sum(gaps: Tensor, targets: Tensor) -> Tensor:
    """A class with no target costs nothing, even if its logit is -inf. Any other NaN is in another stat too."""
    if targets.ndim == 0:
        return gaps.sum(-1, True).mul_(targets)
    return (gaps * targets).nan_to_num_(0.0, math.inf, -math.inf).sum(-1, True)


def _exp_(gaps: Tensor) -> Tensor:
    """As in the kernels. On AMD's CPUs, torch's float32 `exp` takes twice as long as its `exp2`."""
    return gaps.exp_() if gaps.dtype == torch.float64 else gaps.mul_(math.log2(math.e)).exp2_()


def _keep_only(values: Tensor, rows: Tensor) -> Tensor:
    """Zero the other rows in place. A product would keep their NaN, and `masked_fill_` takes longer than `exp_`."""
    bits = values.view(torch.int64 if values.dtype == torch.float64 else torch.int32)
    bits &= rows.to(bits.dtype).neg_()
    return values


def _block(batch: Batch, place: Place) -> Tensor:
    logits = batch.logits[place]
    dtype = acc_dtype(batch.logits.dtype)
    if batch.classes < FEW_CLASSES and logits.stride(-1) == 1:
        return logits.new_empty((batch.classes, *logits.shape[:-1]), dtype=dtype).movedim(0, -1).copy_(logits)
    return logits.to(dtype)


def _parts(batch: Batch) -> Iterator[tuple[Place, Batch]]:
    """Blocks by the count of rows, since with few classes a row's own numbers take as much room as its logits."""
    stats = batch.logits.new_zeros(()).expand(*batch.rows, 4)
    # Ranks exchange theirs only once.
    for place in places(stats) if batch.common.group is None else [()]:
        yield place, batch.part(place)
