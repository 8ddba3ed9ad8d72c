"""Bring the formula its operands. A tile is the (offset, column, mask) of `blocks.matrix`."""

import triton
import triton.language as tl

from tkernels.blocks.labels import read_labels
from tkernels.blocks.matrix import body_tile
from tkernels.blocks.numerics import widen
from tkernels.blocks.reduction import averaged, store_partial
from tkernels.blocks.strided import offsets, times
from tkernels.ops.cross_entropy.kernels.formula import Dials, Targets, gradient, pullback_of, soft_capped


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
    """Their logits and masses. One gather for a row is cheaper than a comparison for every logit."""
    found = mine & (targets.label >= 0)
    logit, _ = read_logits(first_logits + targets.label * class_stride, found, dials, FORM, "")
    return logit, tl.where(found, targets.weight * dials.on_target, 0.0)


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
def read_pullback(
    kept, targets, upstream, scale, divisor, divisor_pointer, row, sizes, dials,
    Z_LOSS: tl.constexpr, TWO_MEANS: tl.constexpr,
):  # fmt: skip
    """With TWO_MEANS, the z-loss's divisor follows the other."""
    factor = read_factors(upstream, scale, divisor, divisor_pointer, row, sizes, targets.wanted, dials)
    z_factor = factor
    if TWO_MEANS:
        z_factor = read_factors(upstream, scale, divisor, divisor_pointer + 1, row, sizes, targets.wanted, dials)
    return pullback_of(kept, factor, z_factor, dials.z_loss, Z_LOSS)


@triton.jit
def with_label_mass(masses, column, label, mass, RUN: tl.constexpr):
    """The masses with that of each row's label. A thread's columns come in aligned runs of RUN.

    Comparing the run apart from the place in it takes a few registers, where columns would take one for each logit.
    """
    # Checked in 64 bits, a label can be compared in the columns' type, which is usually 32.
    label = label.to(column.dtype)[:, None]
    LAST: tl.constexpr = RUN - 1
    in_place = tl.where((column & LAST) == (label & LAST), masses + mass[:, None], masses)
    return tl.where((column | LAST) == (label | LAST), in_place, masses)


@triton.jit
def read_gradient(
    logits,
    probabilities,
    weights,
    row,
    sizes,
    tile,
    targets,
    pullback,
    dials,
    FORM: tl.constexpr,
    SMOOTHED: tl.constexpr,
):
    """The gradient of a tile that is read for the last time."""
    offset, column, mask = tile
    z, cap_slope = read_logits(logits + offset, mask, dials, FORM, "evict_first")
    masses = read_masses(probabilities, weights, row, sizes, tile, dials, SMOOTHED)
    masses = with_label_mass(masses, column, targets.label, targets.weight * dials.on_target, 1)
    return gradient(z, cap_slope, masses, pullback)


@triton.jit
def store_tile(grads, values, row, sizes, tile):
    tl.store(beside(grads, row, sizes, tile), values, tile[2])


@triton.jit
def store_losses(
    losses, partials, partial_counts, entropy, z_term, targets, slot, live, divisor, divisor_pointer,
    TWO_MEANS: tl.constexpr,
):  # fmt: skip
    """With TWO_MEANS, the z-loss and its divisor have partial sums of their own, after the others."""
    loss = entropy if TWO_MEANS else entropy + z_term
    if losses is not None:
        tl.store(losses + slot, loss, live)
    elif TWO_MEANS:
        store_counts(partial_counts, targets.weight, targets.wanted & ~targets.bad, True)
        tl.store(partials + tl.program_id(0), tl.sum(loss))
        tl.store(partials + tl.num_programs(0) + tl.program_id(0), tl.sum(z_term))
    elif partial_counts is not None:
        store_partial(partials, tl.sum(loss), store_counts(partial_counts, targets.weight, live, False), None)
    else:
        store_partial(partials, tl.sum(loss), divisor, divisor_pointer)


@triton.jit
def store_counts(partial_counts, weight, counts, TWO_MEANS: tl.constexpr):
    """An error in the divisor is one in every gradient, so its sum is rounded only once."""
    counted = tl.sum(weight.to(tl.float64)).to(partial_counts.dtype.element_ty)
    tl.store(partial_counts + tl.program_id(0), counted)
    if TWO_MEANS:
        tl.store(partial_counts + tl.num_programs(0) + tl.program_id(0), tl.sum(counts.to(counted.dtype)))
    return counted


@triton.jit
def store_kept(kept, numbers, slot, live):
    if kept is not None:
        for field in tl.static_range(3):
            tl.store(kept + 3 * slot + field, numbers[field], live)
