"""Stacked rows that offsets split among the images of a batch."""

import triton
import triton.language as tl


@triton.jit
def image_span(offsets, image, rows):
    """The image's first row and row count, and whether its offsets are sound. If not, it has no rows."""
    address = offsets[0] + image * offsets[1]
    first = tl.load(address).to(tl.int64)
    end = tl.load(address + offsets[1]).to(tl.int64)
    sound = (first >= 0) & (first <= end) & (end <= rows)
    return first, tl.where(sound, end - first, 0), sound
