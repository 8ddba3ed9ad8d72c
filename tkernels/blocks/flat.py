"""Cover `count` positions, one block to a program, with 128-bit accesses whatever `count` is.

Triton vectorises an access only if its mask cannot change within a vector, so `position < count` makes every
access narrow unless `count` is a multiple of 16. The body therefore stops at the last multiple, and the last
program takes what is left as an edge. A kernel states its work once and is compiled for both parts:

    for EDGE in tl.static_range(2):
        if has_part(count, BLOCK, EDGE):
            position, mask = part_lanes(count, BLOCK, EDGE)
"""

from tkernels._triton import tl, triton
from tkernels.blocks.strided import positions


@triton.jit
def has_part(count, BLOCK: tl.constexpr, EDGE: tl.constexpr):
    if EDGE:
        found = (tl.program_id(0) == tl.num_programs(0) - 1) & (count % 16 != 0)
    else:
        found = tl.program_id(0).to(tl.int64) * BLOCK < count // 16 * 16
    return found


@triton.jit
def part_lanes(count, BLOCK: tl.constexpr, EDGE: tl.constexpr, GROUP: tl.constexpr = 1):
    """With a GROUP, a lane stands for that many neighbouring positions."""
    if EDGE:
        position = positions(count // 16, count, 16 // GROUP)
        mask = position < count // GROUP
    else:
        position = positions(tl.program_id(0), count, BLOCK // GROUP)
        mask = position < count // 16 * (16 // GROUP)
    return position, mask
