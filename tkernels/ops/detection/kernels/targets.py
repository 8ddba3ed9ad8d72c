"""What every loss kernel starts with: its tile of one image's anchors, and the boxes that they are matched with."""

from tkernels._triton import tl, triton
from tkernels.blocks.numerics import quotient
from tkernels.blocks.ragged import image_span, matched_rows
from tkernels.blocks.strided import count_tiles, positions
from tkernels.ops.detection import options

BACKGROUND = tl.constexpr(options.BACKGROUND)
IGNORED = tl.constexpr(options.IGNORED)
BAD_BOX = tl.constexpr("tkernels: a box is not (x1, y1, x2, y2) with x1 <= x2, y1 <= y2 and a finite area")
BAD_ANCHOR = tl.constexpr("tkernels: an anchor is not (x1, y1, x2, y2) with x1 <= x2, y1 <= y2 and a finite area")


@triton.jit
def own_anchors(count, ANCHORS: tl.constexpr):
    """This program's image, its anchors, and which of them exist."""
    tiles = count_tiles(count, ANCHORS)
    anchor = positions(tl.program_id(0) % tiles, count, ANCHORS)
    return (tl.program_id(0) // tiles).to(tl.int64), anchor.to(tl.int64), anchor < count


@triton.jit
def read_matches(matches, offsets, rows, image, anchor, live):
    """Each anchor's row of the truth, and whether it is a positive, a negative or bad. Only a positive has a row."""
    first, owned, _ = image_span(offsets, image, rows)
    match = tl.load(matches[0] + image * matches[1] + anchor * matches[2], live).to(tl.int64)
    row, positive, bad = matched_rows(match, live, first, owned)
    return row, positive, live & (match == BACKGROUND), bad | (live & (match < IGNORED))


@triton.jit
def read_classes(matches, labels, offsets, rows, image, anchor, live, classes, background):
    """Each anchor's class, and whether it is a positive or a negative. With a bad label it is neither."""
    row, positive, negative, _ = read_matches(matches, offsets, rows, image, anchor, live)
    label = tl.load(labels[0] + row * labels[1], positive, other=0).to(tl.int64)
    positive &= (label >= 0) & (label < classes)
    return tl.where(positive, label, background).to((tl.program_id(0) + classes).dtype), positive, negative


@triton.jit
def gradient_factor(grad_output, divisors, image):
    """What scales an image's gradients."""
    divisor = tl.load(divisors + image)
    return quotient(tl.load(grad_output[0] + image * grad_output[1]).to(divisor.dtype), divisor)
