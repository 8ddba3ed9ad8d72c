"""Stacked rows that offsets split among the images of a batch."""

from tkernels._triton import tl, triton
from tkernels.blocks.checks import stop_if


@triton.jit
def image_span(offsets, image, rows):
    """The image's first row and row count, and whether its offsets are sound. If not, it has no rows."""
    address = offsets[0] + image * offsets[1]
    first = tl.load(address).to(tl.int64)
    end = tl.load(address + offsets[1]).to(tl.int64)
    sound = (first >= 0) & (first <= end) & (end <= rows)
    return first, tl.where(sound, end - first, 0), sound


@triton.jit
def checked_span(offsets, image, rows):
    """The image's first row and row count. Offsets that are not sound stop the step."""
    first, owned, sound = image_span(offsets, image, rows)
    stop_if(~sound, "tkernels: offsets must never decrease, and must lie from 0 to the row count")
    return first, owned


@triton.jit
def matched_rows(match, live, first, owned):
    """The row that each match names in its image's span, whether it may be gathered, and whether it is past it."""
    return first + match, live & (match >= 0) & (match < owned), live & (match >= owned)
