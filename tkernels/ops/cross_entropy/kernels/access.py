"""Bring the formula its operands. A tile is the (offset, column, mask) of `blocks.matrix`."""

import triton
import triton.language as tl

from tkernels.blocks.labels import read_labels
from tkernels.blocks.matrix import body_tile
from tkernels.blocks.numerics import widen
from tkernels.blocks.reduction import averaged, store_partial
from tkernels.blocks.strided import offsets, times
from tkernels.ops.cross_entropy.kernels.formula import Dials, Targets, gradient, label_alone, soft_capped


@triton.jit
def read_dials(numbers, pointer, DTYPE: tl.constexpr):
    """The dials come as numbers, unless only the device knows them."""
    if pointer is not None:
        values = [tl.load(pointer + index) for index in (0, 1, 2, 3, 4)]
    else:
        values = numbers
    return Dials(*[value.to(DTYPE) for value in values])


@triton.jit
def read_targets(labels, weights, row, sizes, live, classes, ignore_index, DTYPE: tl.constexpr):
    if labels is not None:
        label, weight, counts, bad = read_labels(labels, weights, row, sizes, live, classes, ignore_index)
        targets = Targets(tl.where(counts, label, -1), weight.to(DTYPE), counts | bad, bad)
    else:
        targets = Targets(tl.full(row.shape, -1, tl.int64), tl.zeros(row.shape, DTYPE), live, live & ~live)
    return targets


@triton.jit
def tile_to_read(
    first, wanted, columns, step, COLUMNS: tl.constexpr, VECTOR: tl.constexpr, ACCESS: tl.constexpr, FEW: tl.constexpr
):
    """With FEW classes a thread reads a row of its own, so a row's label and logarithm cost one thread, not many."""
    return body_tile(
        first, wanted, columns, step, COLUMNS, VECTOR if FEW is None else 1, ACCESS if FEW is None else "down"
    )


@triton.jit
def read_logits(addresses, mask, dials, FORM: tl.constexpr, EVICT: tl.constexpr):
    """The logits z and the cap's slope at them. FORM is "raw", "scaled" or "capped".

    Raw logits take their -inf from the load, a vector at a time.
    """
    cap_slope = tl.full((), 1, dials.softcap.dtype)
    if FORM == "raw":
        z = widen(tl.load(addresses, mask, other=float("-inf"), eviction_policy=EVICT))
    else:
        z = widen(tl.load(addresses, mask, other=0.0, eviction_policy=EVICT)) * dials.logit_scale
        if FORM == "capped":
            z, cap_slope = soft_capped(z, dials.softcap)
        z = tl.where(mask, z, float("-inf"))
    return z, cap_slope


@triton.jit
def read_label_logits(first_logits, class_stride, targets, mine, dials, FORM: tl.constexpr):
    """Start the rows' summaries. One gather for a row is cheaper than a comparison for every logit."""
    found = mine & (targets.label >= 0)
    logit, _ = read_logits(first_logits + targets.label * class_stride, found, dials, FORM, "")
    return label_alone(logit, tl.where(found, targets.weight * dials.on_target, 0.0))


@triton.jit
def beside(operand, row, sizes, tile):
    """A tile's addresses in another tensor: (pointer,) if laid out as the logits, else (pointer, class stride, ...)."""
    offset, column, _ = tile
    if len(operand) > 1:
        offset = offsets(row, sizes, operand[2:])[:, None] + column.to(tl.int64) * operand[1]
    return operand[0] + offset


@triton.jit
def read_masses(probabilities, weights, row, sizes, tile, dials, SMOOTHED: tl.constexpr):
    """The mass of each class apart from any label's, or a scalar 0 if there is none. `weights` ends in its length."""
    _, column, mask = tile
    if probabilities is not None or SMOOTHED:
        masses = tl.broadcast_to(dials.spread, mask.shape)
        if probabilities is not None:
            masses += dials.on_target * tl.load(beside(probabilities, row, sizes, tile), mask).to(masses.dtype)
        if weights is not None:
            masses *= tl.load(weights[0] + column.to(tl.int64) * weights[1], column < weights[2]).to(masses.dtype)
        masses = tl.where(mask, masses, 0.0)
    else:
        masses = tl.zeros((), dials.spread.dtype)
    return masses


@triton.jit
def read_factors(upstream, scale, divisor, divisor_pointer, row, sizes, wanted, dials):
    factor = averaged(scale.to(dials.logit_scale.dtype) * dials.logit_scale, divisor, divisor_pointer)
    return tl.where(wanted, times(factor, upstream, row, sizes, wanted), 0.0)


@triton.jit
def is_at(column, label):
    """Checked in 64 bits, a label can be compared in the columns' type, which is usually 32."""
    return column == label.to(column.dtype)[:, None]


@triton.jit
def read_gradient(
    logits, probabilities, weights, row, sizes, tile, pullback, dials, FORM: tl.constexpr, SMOOTHED: tl.constexpr
):
    """The gradient of a tile that is read for the last time."""
    offset, column, mask = tile
    z, cap_slope = read_logits(logits + offset, mask, dials, FORM, "evict_first")
    masses = read_masses(probabilities, weights, row, sizes, tile, dials, SMOOTHED)
    return gradient(z, cap_slope, masses, is_at(column, pullback.targets.label), pullback, dials)


@triton.jit
def store_tile(grads, values, row, sizes, tile):
    tl.store(beside(grads, row, sizes, tile), values, tile[2])


@triton.jit
def store_losses(losses, partials, partial_counts, loss, weight, slot, live, divisor, divisor_pointer):
    if losses is not None:
        tl.store(losses + slot, loss, live)
    elif partial_counts is not None:
        # An error in the divisor is one in every gradient, so its sum is rounded only once.
        counted = tl.sum(weight.to(tl.float64)).to(weight.dtype)
        tl.store(partial_counts + tl.program_id(0), counted)
        store_partial(partials, tl.sum(loss), counted, None)
    else:
        store_partial(partials, tl.sum(loss), divisor, divisor_pointer)


@triton.jit
def store_kept(kept, peak, rate, z_rate, slot, live):
    """The three numbers from which the backward rebuilds a row's gradient."""
    if kept is not None:
        tl.store(kept + 3 * slot, peak, live)
        tl.store(kept + 3 * slot + 1, rate, live)
        tl.store(kept + 3 * slot + 2, z_rate, live)
