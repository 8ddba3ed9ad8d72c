"""What every loss kernel starts with: its tile of one image's anchors, their targets, and tiles of their classes.

Classes are covered with `blocks.matrix`, so that 81 or 91 still move 128 bits at a time. A kernel states its work once,
and is compiled for the bodies of the rows and for their ragged ends:

    for ENDS in tl.static_range(2 if ACCESS == "peeled" else 1):
        for tile in range(1 if ENDS else count_tiles(classes, CLASSES)):
            offset, column, mask = class_tile(...)
"""

from typing import NamedTuple

from tkernels._triton import tl, triton
from tkernels.blocks.boxes import load_boxes
from tkernels.blocks.checks import stop_if
from tkernels.blocks.matrix import body_tile, ends_tile
from tkernels.blocks.numerics import quotient
from tkernels.blocks.ragged import checked_span, image_span, matched_rows
from tkernels.blocks.strided import count_tiles, positions
from tkernels.launcher.layout import Operand
from tkernels.ops.detection import options

BACKGROUND = tl.constexpr(options.BACKGROUND)
IGNORED = tl.constexpr(options.IGNORED)
BAD_BOX = tl.constexpr("tkernels: a box is not (x1, y1, x2, y2) with x1 <= x2, y1 <= y2 and a finite area")
BAD_ANCHOR = tl.constexpr("tkernels: an anchor is not (x1, y1, x2, y2) with x1 <= x2, y1 <= y2 and a finite area")


class ClassTargets(NamedTuple):
    """Where each anchor's class is found. Without an `end`, Triton 3.6 would forget a stride of 1 in a loop."""

    matches: Operand  # [N, count]
    labels: Operand  # [rows]
    offsets: Operand  # [N + 1]
    rows: int
    count: int
    classes: int
    end: None = None


class BoxTargets(NamedTuple):
    """Where each anchor and its box are found."""

    matches: Operand  # [N, count]
    boxes: Operand  # [rows, 4]
    offsets: Operand  # [N + 1]
    anchors: Operand  # [N, count, 4]
    rows: int
    count: int
    end: None = None


@triton.jit
def own_anchors(count, ANCHORS: tl.constexpr):
    """This program's image, its anchors, and which of them exist."""
    tiles = count_tiles(count, ANCHORS)
    anchor = positions(tl.program_id(0) % tiles, count, ANCHORS)
    return (tl.program_id(0) // tiles).to(tl.int64), anchor.to(tl.int64), anchor < count


@triton.jit
def read_matches(targets, image, anchor, live):
    """Each anchor's row of the truth, and whether it is a positive, a negative or bad. Only a positive has a row."""
    first, owned, _ = image_span(targets.offsets, image, targets.rows)
    matches = targets.matches
    match = tl.load(matches[0] + image * matches[1] + anchor * matches[2], live).to(tl.int64)
    row, positive, bad = matched_rows(match, live, first, owned)
    return row, positive, live & (match == BACKGROUND), bad | (live & (match < IGNORED))


@triton.jit
def read_classes(targets, image, anchor, live, background):
    """Each anchor's class, and whether it is a positive or a negative. With a bad label it is neither."""
    row, positive, negative, _ = read_matches(targets, image, anchor, live)
    label = tl.load(targets.labels[0] + row * targets.labels[1], positive, other=0).to(tl.int64)
    positive &= (label >= 0) & (label < targets.classes)
    return tl.where(positive, label, background).to((tl.program_id(0) + targets.classes).dtype), positive, negative


@triton.jit
def check_truth(boxes, labels, offsets, rows, image, classes, DTYPE: tl.constexpr, BOXES: tl.constexpr):
    first, owned = checked_span(offsets, image, rows)
    for tile in range(count_tiles(owned, BOXES)):
        box = positions(tile, owned, BOXES)
        _corners, bad = load_boxes(boxes[0] + (first + box) * boxes[1], boxes[2], box < owned, DTYPE)
        label = tl.load(labels[0] + (first + box) * labels[1], box < owned, other=0).to(tl.int64)
        stop_if(bad, BAD_BOX)
        stop_if((label < 0) | (label >= classes), "tkernels: a label of the truth is outside the classes")


@triton.jit
def gradient_factor(grad_output, divisors, image):
    """What scales an image's gradients."""
    divisor = tl.load(divisors + image)
    return quotient(tl.load(grad_output[0] + image * grad_output[1]).to(divisor.dtype), divisor)


@triton.jit
def class_tile(
    primary,
    image,
    anchor,
    live,
    classes,
    tile,
    ENDS: tl.constexpr,
    CLASSES: tl.constexpr,
    VECTOR: tl.constexpr,
    ACCESS: tl.constexpr,
):
    """Offsets into `primary`, class numbers and the mask of an [anchors, classes] tile."""
    first = image * primary[1] + anchor * primary[2]
    columns = (classes, (classes,), (primary[3],))
    if ENDS:
        offset, column, mask = ends_tile(first, live, columns, VECTOR)
    else:
        offset, column, mask = body_tile(first, live, columns, tile, CLASSES, VECTOR, ACCESS)
    return offset, column, mask


@triton.jit
def addresses_in(logits, offset, image, anchor, column):
    """Where the logits of a tile of gradients are. They come without strides if they have the gradient's."""
    if len(logits) > 1:
        offset = (image * logits[1] + anchor * logits[2])[:, None] + column.to(tl.int64) * logits[3]
    return logits[0] + offset
