from typing import Any, NamedTuple

import triton
import triton.language as tl

from tkernels.blocks.flat import has_part, part_lanes
from tkernels.blocks.numerics import read_numbers, wide_scalar, widen
from tkernels.blocks.reduction import averaged, store_partial
from tkernels.blocks.strided import load, times
from tkernels.launcher.kernel import Kernel
from tkernels.launcher.tilings import STREAMING


class Reads(NamedTuple):
    """Operands of `blocks.strided`, and the tensors that replace numbers."""

    input: Any
    target: Any
    weight: Any
    upstream: Any
    numbers: Any
    divisor: Any
    # In a branch, Triton 3.6 forgets a stride of 1 unless a constant follows it.
    end: None = None


class Writes(NamedTuple):
    losses: Any
    partials: Any
    slopes: Any
    grads: Any


@triton.jit
def pack_slope(slope):
    """-1, 0, 1 and NaN all survive in the high byte of a float16."""
    return (slope.to(tl.float16).to(tl.uint16, bitcast=True) >> 8).to(tl.uint8)


@triton.jit
def unpack_slope(byte):
    return (byte.to(tl.uint16) << 8).to(tl.float16, bitcast=True)


@triton.jit
def elementwise(
    reads,
    writes,
    count,
    sizes,
    n0: tl.float64,
    n1: tl.float64,
    n2: tl.float64,
    n3: tl.float64,
    n4: tl.float64,
    scale: tl.float64,
    divisor: tl.float64,
    TERMS: tl.constexpr,
    FLAGS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """One pass that stores whichever of the `writes` it is given."""
    total = wide_scalar(0, reads.input[0])
    numbers = read_numbers((n0, n1, n2, n3, n4), reads.numbers, total.dtype)
    for EDGE in tl.static_range(2):
        if has_part(count, BLOCK, EDGE):
            position, mask = part_lanes(count, BLOCK, EDGE)
            input = widen(load(reads.input, position, sizes, mask))
            loss, slope = TERMS(input, widen(load(reads.target, position, sizes, mask)), *numbers, FLAGS)
            if writes.slopes is not None:
                tl.store(writes.slopes + position, pack_slope(slope), mask)
            if reads.weight is not None:
                weight = load(reads.weight, position, sizes, mask).to(input.dtype)
                loss, slope = weight * loss, weight * slope
            if writes.grads is not None:
                factor = averaged(scale.to(input.dtype), divisor, reads.divisor)
                tl.store(writes.grads + position, times(slope * factor, reads.upstream, position, sizes, mask), mask)
            if writes.losses is not None:
                tl.store(writes.losses + position, loss, mask)
            total += tl.sum(tl.where(mask, loss, 0.0))
    if writes.partials is not None:
        store_partial(writes.partials, total, divisor, reads.divisor)


@triton.jit
def from_byte_slopes(
    slopes, weights, upstream, grads, count, sizes, divisor: tl.float64, divisor_pointer, BLOCK: tl.constexpr
):
    """The backward reads one saved byte in place of the input and the target."""
    factor = averaged(wide_scalar(1, grads), divisor, divisor_pointer)
    for EDGE in tl.static_range(2):
        if has_part(count, BLOCK, EDGE):
            position, mask = part_lanes(count, BLOCK, EDGE)
            slope = unpack_slope(tl.load(slopes + position, mask)).to(factor.dtype)
            slope = times(slope, weights, position, sizes, mask)
            tl.store(grads + position, times(slope * factor, upstream, position, sizes, mask), mask)


FROM_BYTE_SLOPES = Kernel(from_byte_slopes, STREAMING)
