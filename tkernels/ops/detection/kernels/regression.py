"""The box term of both losses: L1, or SMOOTH L1, between each positive's deltas and its encoded box."""

import triton
import triton.language as tl

from tkernels.blocks.boxes import load_boxes
from tkernels.blocks.numerics import quotient
from tkernels.blocks.ragged import image_span
from tkernels.blocks.strided import count_tiles, positions
from tkernels.launcher.kernel import Kernel
from tkernels.ops.detection.kernels.targets import gradient_factors, own_anchors, read_matches
from tkernels.ops.detection.kernels.tilings import REGRESSION


@triton.jit
def coordinates():
    return tl.arange(0, 4).to(tl.int64)[None, :]


@triton.jit
def anchor_values(operand, image, anchor):
    """Pointers to an [anchors, 4] tile."""
    return operand[0] + (image * operand[1] + anchor * operand[2])[:, None] + coordinates() * operand[3]


@triton.jit
def centre_and_size(pointers, step, mask, DTYPE: tl.constexpr):
    """[anchors, 4] tiles, along x, y, x and y."""
    axis = coordinates() % 2
    low = tl.load(pointers[:, None] + axis * step, mask, other=0.0).to(DTYPE)
    size = tl.load(pointers[:, None] + (axis + 2) * step, mask, other=1.0).to(DTYPE) - low
    return low + 0.5 * size, size


@triton.jit
def delta_errors(deltas, boxes, anchors, image, anchor, row, positive, weights, DTYPE: tl.constexpr):
    """deltas - weights * (shift of the centre / anchor size, log(size / anchor size)), or 0 off the positives."""
    errors = tl.zeros((anchor.shape[0], 4), DTYPE)
    # Most tiles have no positive, and the encoding is most of the kernel's instructions.
    if tl.max(positive.to(tl.int32)) > 0:
        k, mask = coordinates(), positive[:, None]
        weight = tl.where(k < 2, tl.where(k == 0, weights[0], weights[1]), tl.where(k == 2, weights[2], weights[3]))
        weight = weight.to(DTYPE)
        centre, size = centre_and_size(boxes[0] + row * boxes[1], boxes[2], mask, DTYPE)
        own = anchors[0] + image * anchors[1] + anchor * anchors[2]
        anchor_centre, anchor_size = centre_and_size(own, anchors[3], mask, DTYPE)
        ratio = quotient(tl.where(k < 2, weight * (centre - anchor_centre), size), anchor_size)
        target = tl.where(k < 2, ratio, weight * tl.log(ratio))
        errors = tl.load(anchor_values(deltas, image, anchor), mask, other=0.0).to(DTYPE) - target
    return errors


@triton.jit
def distance_terms(error, SMOOTH: tl.constexpr):
    """The loss and its slope. NaN fails every comparison, and so passes into both."""
    KNEE: tl.constexpr = 1.0 if SMOOTH else 0.0
    loss = tl.abs(error)
    if SMOOTH:
        loss = tl.where(loss < 1, 0.5 * error * error, loss - 0.5)
    return loss, tl.where(error > KNEE, 1.0, tl.where(error < -KNEE, -1.0, error))


@triton.jit
def count_bad_rows(boxes, labels, offsets, rows, image, classes, DTYPE: tl.constexpr, BOXES: tl.constexpr):
    first, owned, _ = image_span(offsets, image, rows)
    found = tl.zeros((BOXES,), tl.int32)
    for tile in range(count_tiles(owned, BOXES)):
        box = positions(tile, owned, BOXES)
        _corners, bad = load_boxes(boxes[0] + (first + box) * boxes[1], boxes[2], box < owned, DTYPE)
        label = tl.load(labels[0] + (first + box) * labels[1], box < owned, other=0).to(tl.int64)
        found += (bad | (label < 0) | (label >= classes)).to(tl.int32)
    return tl.sum(found)


@triton.jit
def box_losses(
    deltas,
    matches,
    boxes,
    labels,
    offsets,
    anchors,
    partials,
    positives,
    rows,
    count,
    classes,
    x_weight: tl.float64,
    y_weight: tl.float64,
    width_weight: tl.float64,
    height_weight: tl.float64,
    SMOOTH: tl.constexpr,
    ANCHORS: tl.constexpr,
):
    """Each tile's loss and its count of positives. A count of NaN tells the later kernels of bad input.

    An image's first tile also vets all its boxes and labels, since one that no anchor matches would pass unseen.
    """
    DTYPE: tl.constexpr = partials.dtype.element_ty
    image, anchor, live = own_anchors(count, ANCHORS)
    row, positive, _, bad = read_matches(matches, offsets, rows, image, anchor, live)
    weights = (x_weight, y_weight, width_weight, height_weight)
    error = delta_errors(deltas, boxes, anchors, image, anchor, row, positive, weights, DTYPE)
    loss, _slope = distance_terms(error, SMOOTH)
    tl.store(partials + tl.program_id(0), tl.sum(loss))

    _corners, bad_anchor = load_boxes(
        anchors[0] + image * anchors[1] + anchor * anchors[2], anchors[3], positive, DTYPE
    )
    found = tl.sum(tl.where(bad | bad_anchor, float("nan"), positive.to(DTYPE)))
    if tl.program_id(0) % count_tiles(count, ANCHORS) == 0:
        bad_rows = count_bad_rows(boxes, labels, offsets, rows, image, classes, DTYPE, ANCHORS)
        found = tl.where(bad_rows > 0, float("nan"), found)
    tl.store(positives + tl.program_id(0), found)


@triton.jit
def box_gradients(
    deltas,
    matches,
    boxes,
    offsets,
    anchors,
    divisors,
    upstream,
    grads,
    rows,
    count,
    x_weight: tl.float64,
    y_weight: tl.float64,
    width_weight: tl.float64,
    height_weight: tl.float64,
    SMOOTH: tl.constexpr,
    ANCHORS: tl.constexpr,
):
    image, anchor, live = own_anchors(count, ANCHORS)
    row, positive, _, _bad = read_matches(matches, offsets, rows, image, anchor, live)
    factor, elsewhere = gradient_factors(upstream, divisors, image)
    weights = (x_weight, y_weight, width_weight, height_weight)
    error = delta_errors(deltas, boxes, anchors, image, anchor, row, positive, weights, factor.dtype)
    _loss, slope = distance_terms(error, SMOOTH)
    tl.store(anchor_values(grads, image, anchor), tl.where(positive[:, None], factor * slope, elsewhere), live[:, None])


def _only_positives(launch):
    """How many there are depends on the data. Each box has about one at the least."""
    return {"deltas": 4 * launch["rows"], "anchors": 4 * launch["rows"]}


BOX_LOSSES = Kernel(box_losses, REGRESSION, sparse=_only_positives)
BOX_GRADIENTS = Kernel(box_gradients, REGRESSION, sparse=_only_positives)
