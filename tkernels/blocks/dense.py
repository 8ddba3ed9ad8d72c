"""Cover `count` positions, one block to a program, for kernels that are bound by arithmetic.

`blocks.flat` compiles a kernel's work twice. Here only the accesses are doubled: a whole block needs no mask,
which lets them be 128 bits wide whatever `count` is.
"""

from tkernels._triton import tl, triton
from tkernels.blocks.strided import load


@triton.jit
def is_whole(position, count):
    return tl.program_id(0) < count // position.shape[0]


@triton.jit
def load_block(operand, position, count, sizes, dtype: tl.constexpr):
    """The operand's values as `dtype`, and NaN past the end, which fails every comparison."""
    if is_whole(position, count):
        values = load(operand, position, sizes, None).to(dtype)
    else:
        values = tl.where(position < count, load(operand, position, sizes, position < count).to(dtype), float("nan"))
    return values


@triton.jit
def store_block(pointer, values, position, count):
    if is_whole(position, count):
        tl.store(pointer + position, values)
    else:
        tl.store(pointer + position, values, position < count)


@triton.jit
def any_lane(condition):
    return tl.max(condition.to(tl.int32)) != 0
