"""From the stats of rows to the loss and its divisors. Parts of rows keep theirs as [parts, stats + 2, rows]."""

from tkernels._triton import tl, triton
from tkernels.blocks.checks import BAD_LABEL, stop_if
from tkernels.blocks.labels import read_labels
from tkernels.blocks.reduction import FINISH, averaged, store_partial, sum_all
from tkernels.blocks.strided import positions
from tkernels.launcher.kernel import Kernel, Tiling
from tkernels.launcher.tilings import block_grid, block_space, config


@triton.jit
def store_part(partial_stats, stats, label, slot, live, part, count):
    mine = (part == 0) & (label.column >= 0)
    fields = stats + (tl.where(mine, label.logit, 0.0), tl.where(mine, label.weight, 0.0))
    for field in tl.static_range(len(fields)):
        tl.store(partial_stats + slot + (len(fields) * part.to(tl.int64) + field) * count, fields[field], live)


@triton.jit
def merged_parts(loss_fn, partial_stats, slot, live, parts, count, numbers, FLAGS: tl.constexpr, PARTS: tl.constexpr):
    """The stats of whole rows, and their labels' logits and weights. PARTS is at least `parts`."""
    empty = loss_fn.empty(slot.shape[0], partial_stats.dtype.element_ty)
    part = tl.arange(0, PARTS).to(tl.int64)
    STATS: tl.constexpr = len(empty)
    start = partial_stats + slot[:, None] + (STATS + 2) * part[None, :] * count
    mask = live[:, None] & (part < parts)[None, :]
    others = ()
    for field in tl.static_range(STATS):
        others += (tl.load(start + field * count, mask, other=empty[field][:, None]),)
    logit = tl.sum(tl.load(start + STATS * count, mask, other=0.0), 1)
    weight = tl.sum(tl.load(start + (STATS + 1) * count, mask, other=0.0), 1)
    return loss_fn.merge(empty, others, numbers[2:], FLAGS), logit, weight


@triton.jit
def with_earlier(loss_fn, earlier, label, slot, live, count, numbers, FLAGS: tl.constexpr):
    """The numbers, and after them what `loss_fn.before` makes of its stats of whole rows."""
    stats = merged_parts(loss_fn.before, earlier, slot, live, 1, count, numbers, FLAGS, 1)[0]
    return numbers + loss_fn.before.finish(stats, label, numbers[2:], FLAGS)


@triton.jit
def finish_rows(
    loss_fn, reads, writes, stats, label, numbers, slot, live, divisor, FLAGS: tl.constexpr, MEAN: tl.constexpr
):
    """Store the losses or their sums, and give what the gradient needs. Ignored rows give 0."""
    counts = label.wanted
    # Masking the first, which is the row's maximum, would make a held tile compute its exponentials twice.
    masked = stats[:1]
    for field in tl.static_range(1, len(stats)):
        masked += (tl.where(counts, stats[field], 0.0),)
    terms, saved = loss_fn.finish(masked, label, numbers[2:], FLAGS)
    weighted, unweighted = tl.where(counts, terms[0], 0.0), tl.where(counts, terms[1], 0.0)
    if writes.losses is not None:
        tl.store(writes.losses + slot, weighted + unweighted, live)
    elif MEAN == "both":
        store_counts(writes.partial_counts, label.weight, counts, MEAN)
        tl.store(writes.partials + tl.program_id(0), tl.sum(weighted))
        tl.store(writes.partials + tl.num_programs(0) + tl.program_id(0), tl.sum(unweighted))
    elif writes.partial_counts is not None:
        total = tl.sum(weighted + unweighted)
        store_partial(writes.partials, total, store_counts(writes.partial_counts, label.weight, counts, MEAN), None)
    elif writes.partials is not None:
        store_partial(writes.partials, tl.sum(weighted + unweighted), divisor, reads.divisor)
    for index in tl.static_range(len(writes.extra_outputs)):
        if len(writes.extra_outputs[index]):
            tl.store(writes.extra_outputs[index][0] + slot, terms[2 + index], live)
    if writes.saved is not None:
        for field in tl.static_range(len(saved)):
            tl.store(writes.saved + len(saved) * slot + field, saved[field], live)
    return saved


@triton.jit
def store_counts(partial_counts, weight, counts, MEAN: tl.constexpr):
    """An error in the divisor is one in every gradient, so its sum is rounded only once."""
    counted = tl.sum((counts if MEAN == "rows" else weight).to(tl.float64)).to(partial_counts.dtype.element_ty)
    tl.store(partial_counts + tl.program_id(0), counted)
    if MEAN == "both":
        tl.store(partial_counts + tl.num_programs(0) + tl.program_id(0), tl.sum(counts.to(counted.dtype)))
    return counted


@triton.jit
def count_labels(
    labels, weights, partials, count, sizes, classes, ignore_index, MEAN: tl.constexpr, BLOCK: tl.constexpr
):
    """The divisor of a mean, which a gradient that is written in the forward needs beforehand."""
    row = positions(tl.program_id(0), count, BLOCK)
    _, weight, counts, bad = read_labels(labels, weights, row, sizes, row < count, classes, ignore_index)
    stop_if(bad, BAD_LABEL)
    store_counts(partials, weight, counts, MEAN)


@triton.jit
def finish_two_means(partials, partial_counts, loss, counted, count, BLOCK: tl.constexpr):
    """`finish_loss` for partial sums of [2, count]. Without a `loss`, it only adds up the two divisors."""
    total = tl.zeros((), counted.dtype.element_ty)
    for term in tl.static_range(2):
        divisor = sum_all(partial_counts + term * count, count, BLOCK)
        tl.store(counted + term, divisor)
        if loss is not None:
            total += averaged(sum_all(partials + term * count, count, BLOCK), divisor, None)
    if loss is not None:
        tl.store(loss, total)


COUNT = Kernel(count_labels, Tiling(block_space(8192), lambda problem, gpu: config(16, BLOCK=8192), block_grid))
TWO_MEANS = Kernel(finish_two_means, FINISH.tiling)
