"""Reach tensors of any layout. `launcher.layout` builds the sizes, and the operands: (pointer, *strides).

Positions have the type of the size that bounds them, so they and their divisions are 32 bits wide unless
that size needs more. Offsets always have 64 bits: the widening multiply is one instruction.
"""

from tkernels._triton import tl, triton


@triton.jit
def positions(tile, bound, LANES: tl.constexpr):
    """The positions in tile number `tile`, in a type that can hold `bound`."""
    return (tile + 0 * bound) * LANES + tl.arange(0, LANES)


@triton.jit
def count_tiles(size, LANES: tl.constexpr):
    """tl.cdiv, without its overflow just under 2^31."""
    return size // LANES + (size % LANES + LANES - 1) // LANES


@triton.jit
def offsets(position, sizes, strides):
    offset = tl.zeros(position.shape, tl.int64)
    for axis in tl.static_range(len(strides) - 1, 0, -1):
        offset += (position % sizes[axis]).to(tl.int64) * strides[axis]
        position //= sizes[axis]
    return offset + position.to(tl.int64) * strides[0]


@triton.jit
def addresses(operand, position, sizes):
    if len(operand) == 1:
        address = tl.broadcast_to(operand[0], position.shape)
    else:
        address = operand[0] + offsets(position, sizes, operand[1:])
    return address


@triton.jit
def load(operand, position, sizes, mask):
    """The operand's values. Lanes outside `mask` are undefined."""
    if len(operand) == 1:
        values = tl.broadcast_to(tl.load(operand[0]), position.shape)
    else:
        values = tl.load(addresses(operand, position, sizes), mask)
    return values


@triton.jit
def times(value, factors, position, sizes, mask):
    """`value` times an operand that may be absent, such as weights or a `grad_output`."""
    if factors is not None:
        value *= load(factors, position, sizes, mask).to(value.dtype)
    return value
