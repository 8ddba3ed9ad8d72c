"""The stats of parts of rows, in memory. They are [parts, stats + 2, rows].

The last two fields are the label's logit and weight in one part, and 0 in the others.
"""

import triton
import triton.language as tl


@triton.jit
def store_part(partial_stats, stats, label, slot, live, part, count):
    mine = (part == 0) & (label.column >= 0)
    fields = stats + (tl.where(mine, label.logit, 0.0), tl.where(mine, label.weight, 0.0))
    for field in tl.static_range(len(fields)):
        tl.store(partial_stats + slot + (len(fields) * part.to(tl.int64) + field) * count, fields[field], live)


@triton.jit
def merged_parts(formula, partial_stats, slot, live, parts, count, numbers, FLAGS: tl.constexpr, PARTS: tl.constexpr):
    """The stats of whole rows, and their labels' logits and weights. PARTS is at least `parts`."""
    empty, part = formula.empty(slot.shape[0], partial_stats.dtype.element_ty), tl.arange(0, PARTS).to(tl.int64)
    STATS: tl.constexpr = len(empty)
    start = partial_stats + slot[:, None] + (STATS + 2) * part[None, :] * count
    mask, others = live[:, None] & (part < parts)[None, :], ()
    for field in tl.static_range(STATS):
        others += (tl.load(start + field * count, mask, other=empty[field][:, None]),)
    logit = tl.sum(tl.load(start + STATS * count, mask, other=0.0), 1)
    weight = tl.sum(tl.load(start + (STATS + 1) * count, mask, other=0.0), 1)
    return formula.merge(empty, others, numbers[2:], FLAGS), logit, weight


@triton.jit
def with_earlier(formula, earlier, label, slot, live, count, numbers, FLAGS: tl.constexpr):
    """The numbers, and after them what `formula.before` makes of its stats of whole rows."""
    stats = merged_parts(formula.before, earlier, slot, live, 1, count, numbers, FLAGS, 1)[0]
    return numbers + formula.before.finish(stats, label, numbers[2:], FLAGS)
