"""Several labels a token. The row kernels then see none, and these go before and after them.

`picked` holds the labels' own logits, since the gradient may overwrite the rest. It, like the other buffers here, is
[tokens, labels] and contiguous.
"""

from typing import Any, NamedTuple

from tkernels._triton import tl, triton
from tkernels.blocks.checks import BAD_LABEL, stop_if
from tkernels.blocks.numerics import acc_scalar, quotient, read_numbers
from tkernels.blocks.softmax import neg_log_prob
from tkernels.blocks.strided import addresses, count_tiles, load, positions
from tkernels.launcher.kernel import Kernel, Tiling
from tkernels.launcher.plan import ceil_div
from tkernels.launcher.tilings import config
from tkernels.ops.token_stats.loss_fn import logit_grads
from tkernels.templates.rows.kernels.tiles import read_logits

# What the row kernels get as a token's one label.
COUNTS, IGNORED = tl.constexpr(0), tl.constexpr(-1)


class Strided(NamedTuple):
    """A tensor with an axis after the tokens': an operand of `blocks.strided` for its first column, and that stride."""

    first: Any
    stride: Any
    end: None = None


class Labels(NamedTuple):
    target: Any
    tokens: Any
    sizes: Any
    each: Any
    classes: Any
    ignore_index: Any
    end: None = None


@triton.jit
def at(tensor, row, sizes, column):
    return addresses(tensor.first, row, sizes)[:, None] + column.to(tl.int64) * tensor.stride


@triton.jit
def read_block(labels, row, step, BLOCK: tl.constexpr):
    """The labels' places in a token and in a buffer, which exist, their values, and which count and which are bad."""
    place = positions(step, labels.each, BLOCK)[None, :]
    exists = (row < labels.tokens)[:, None] & (place < labels.each)
    label = tl.load(at(labels.target, row, labels.sizes, place), exists, other=0).to(tl.int64)
    wanted = exists if labels.ignore_index is None else exists & (label != labels.ignore_index)
    counts = wanted & (label >= 0) & (label < labels.classes)
    return place, row.to(tl.int64)[:, None] * labels.each + place, exists, label, counts, wanted & ~counts


@triton.jit
def read_saved(saved, row, live):
    start = saved + 3 * row.to(tl.int64)
    return tl.load(start, live, other=0.0), tl.load(start + 1, live, other=0.0), tl.load(start + 2, live, other=0.0)


@triton.jit
def pick_labels(labels, logits, first_class, width, picked, row_labels, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    """From a slice of the classes."""
    row = positions(tl.program_id(0), labels.tokens, ROWS)
    counted = tl.zeros((ROWS, BLOCK), tl.int32)
    for step in range(count_tiles(labels.each, BLOCK)):
        _, slot, exists, label, counts, bad = read_block(labels, row, step, BLOCK)
        stop_if(bad, BAD_LABEL)
        column = label - first_class
        mine = counts & (column >= 0) & (column < width)
        # An operator's outputs must be the same on each run, so a label that does not count gets 0.
        logit = tl.load(at(logits, row, labels.sizes, column), mine, other=0.0)
        tl.store(picked + slot, logit, mine | (exists & ~counts))
        counted |= counts.to(tl.int32)
    tl.store(row_labels + row, tl.where(tl.max(counted, 1) > 0, COUNTS, IGNORED), row < labels.tokens)


@triton.jit
def label_log_probs(
    labels, picked, saved, log_probs, scalar0: tl.float64, scalar1: tl.float64, on_device,
    LAYOUT: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = positions(tl.program_id(0), labels.tokens, ROWS)
    numbers = read_numbers((scalar0, scalar1), on_device, acc_scalar(0, picked).dtype, row, row < labels.tokens)
    row_max, rest = read_saved(saved, row, row < labels.tokens)[:2]
    for step in range(count_tiles(labels.each, BLOCK)):
        _, slot, exists, _, counts, _ = read_block(labels, row, step, BLOCK)
        z = read_logits(picked + slot, counts, numbers, LAYOUT, "")[0]
        log_prob = -neg_log_prob(z, row_max[:, None], rest[:, None])
        tl.store(log_probs + slot, tl.where(counts, log_prob, 0.0), exists)


@triton.jit
def sums_by_class(labels, grad_output, row, place, label, DTYPE: tl.constexpr, BLOCK: tl.constexpr):
    """For each label, the `grad_outputs` of its class and of the token's other classes, and if it is the first.

    A difference from the token's total would lose the second beside a large first.
    """
    own = tl.zeros((row.shape[0], BLOCK, BLOCK), DTYPE)
    of_others = tl.zeros_like(own)
    earlier = tl.zeros(own.shape, tl.int32)
    for step in range(count_tiles(labels.each, BLOCK)):
        other_place, _, _, other, counts, _ = read_block(labels, row, step, BLOCK)
        g = tl.load(at(grad_output, row, labels.sizes, other_place), counts, other=0.0).to(DTYPE)[:, None, :]
        same = label[:, :, None] == other[:, None, :]
        own, of_others = own + tl.where(same, g, 0.0), of_others + tl.where(same, 0.0, g)
        earlier |= (same & (other_place[:, None, :] < place[:, :, None])).to(tl.int32)
    return tl.sum(own, 2), tl.sum(of_others, 2), tl.max(earlier, 2) == 0


@triton.jit
def label_grads(
    labels, picked, saved, of_log_probs, of_entropy, of_logsumexp, columns, grads_at_labels, net,
    scalar0: tl.float64, scalar1: tl.float64, on_device,
    FLAGS: tl.constexpr, LAYOUT: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """The whole gradient at each label, whose column is -1 if it is a repeat or does not count.

    To every other class the labels are the same as a `grad_output` of the logsumexp, which goes to `net`.
    """
    DTYPE: tl.constexpr = saved.dtype.element_ty
    row = positions(tl.program_id(0), labels.tokens, ROWS)
    live = row < labels.tokens
    numbers = read_numbers((scalar0, scalar1), on_device, DTYPE, row, live)
    total = tl.zeros((ROWS, BLOCK), DTYPE)
    stats = read_saved(saved, row, live)
    h = tl.zeros((ROWS,), DTYPE) if of_entropy is None else load(of_entropy, row, labels.sizes, live).to(DTYPE)
    s = tl.zeros((ROWS,), DTYPE) if of_logsumexp is None else load(of_logsumexp, row, labels.sizes, live).to(DTYPE)
    factor = quotient(tl.broadcast_to(numbers[0], (ROWS,)), 1 + stats[1])[:, None]
    for step in range(count_tiles(labels.each, BLOCK)):
        place, slot, exists, label, counts, _ = read_block(labels, row, step, BLOCK)
        own, of_others, is_first = sums_by_class(labels, of_log_probs, row, place, label, DTYPE, BLOCK)
        z, cap_grad = read_logits(picked + slot, counts, numbers, LAYOUT, "")
        grad = logit_grads(z, 1.0, stats, own * factor, h[:, None] * factor, (s[:, None] - of_others) * factor, FLAGS)
        tl.store(grads_at_labels + slot, grad * cap_grad, exists)
        tl.store(columns + slot, tl.where(counts & is_first, label, -1), exists)
        total += tl.load(at(of_log_probs, row, labels.sizes, place), counts, other=0.0).to(DTYPE)
    tl.store(net + row, s - tl.sum(total, 1), live)


@triton.jit
def place_grads(
    columns, grads_at_labels, grads, tokens, sizes, each, first_class, width, ROWS: tl.constexpr, BLOCK: tl.constexpr
):
    """Into a slice of the classes, over what the row kernel has written there."""
    row = positions(tl.program_id(0), tokens, ROWS)
    for step in range(count_tiles(each, BLOCK)):
        place = positions(step, each, BLOCK)[None, :]
        slot, exists = row.to(tl.int64)[:, None] * each + place, (row < tokens)[:, None] & (place < each)
        column = tl.load(columns + slot, exists, other=-1) - first_class
        mine = (column >= 0) & (column < width)
        tl.store(at(grads, row, sizes, column), tl.load(grads_at_labels + slot, mine), mine)


def _tiling(*tiles: tuple[int, int]) -> Tiling:
    """For a problem of shape (tokens, labels)."""
    space = [config(4, ROWS=rows, BLOCK=block) for rows, block in tiles]
    return Tiling(
        space,
        lambda problem, gpu: space[problem.shape[1] > tiles[0][1]],
        lambda problem, config, gpu: (ceil_div(problem.shape[0], config.kwargs["ROWS"]),),
    )


FLAT, _PAIRS = _tiling((32, 8), (4, 64)), _tiling((32, 4), (4, 16))
PICK_LABELS = Kernel(pick_labels, FLAT, lambda given: {"logits.first": given["picked"].numel()})
LABEL_LOG_PROBS = Kernel(label_log_probs, FLAT)
LABEL_GRADS = Kernel(label_grads, _PAIRS)
PLACE_GRADS = Kernel(place_grads, FLAT, lambda given: {"grads.first": given["grads_at_labels"].numel()})
