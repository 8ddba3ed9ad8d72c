"""The box term of both losses.

TERMS is `encoded_terms`, a distance between each positive's deltas and its encoded box, or `decoded_terms`, an overlap
of its decoded deltas with its box. KIND names the distance or the overlap.
"""

from tkernels._triton import tl, triton
from tkernels.blocks.boxes import load_boxes
from tkernels.blocks.checks import stop_if
from tkernels.blocks.numerics import divide, precise_exp, quotient
from tkernels.blocks.strided import count_tiles
from tkernels.launcher.kernel import Kernel
from tkernels.ops.box_iou.loss_fn import overlap_terms
from tkernels.ops.detection import options
from tkernels.ops.detection.kernels.targets import BAD_ANCHOR, check_truth, gradient_factor, own_anchors, read_matches
from tkernels.ops.detection.kernels.tilings import REGRESSION

MAX_GROWTH = tl.constexpr(options.MAX_GROWTH)
OVERLAP_EPSILON = tl.constexpr(options.OVERLAP_EPSILON)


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
def delta_errors(deltas, targets, image, anchor, row, positive, weights, DTYPE: tl.constexpr):
    """deltas - weights * (shift of the centre / anchor size, log(size / anchor size)), or 0 off the positives."""
    errors = tl.zeros((anchor.shape[0], 4), DTYPE)
    # Most tiles have no positive, and the encoding is most of the kernel's instructions.
    if tl.max(positive.to(tl.int32)) > 0:
        boxes, anchors = targets.boxes, targets.anchors
        k = coordinates()
        mask = positive[:, None]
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
    """The loss and its gradient. NaN fails every comparison, and so passes into both."""
    KNEE: tl.constexpr = 1.0 if SMOOTH else 0.0
    loss = tl.abs(error)
    if SMOOTH:
        loss = tl.where(loss < 1, 0.5 * error * error, loss - 0.5)
    return loss, tl.where(error > KNEE, 1.0, tl.where(error < -KNEE, -1.0, error))


@triton.jit
def encoded_terms(deltas, targets, image, anchor, row, positive, weights, DTYPE: tl.constexpr, KIND: tl.constexpr):
    """[anchors, 4] tiles of distances, which are 0 off the positives, and of their gradients."""
    error = delta_errors(deltas, targets, image, anchor, row, positive, weights, DTYPE)
    return distance_terms(error, KIND == "smooth_l1")


@triton.jit
def decode(own_deltas, step, positive, anchor_box, weights, AXIS: tl.constexpr):
    """The two edges along one axis, from the anchor's first, and the second edge's gradients in both deltas."""
    size = anchor_box[AXIS + 2] - anchor_box[AXIS]
    move = divide(tl.load(own_deltas, positive, other=0.0).to(size.dtype), weights[AXIS])
    growth = divide(tl.load(own_deltas + step + step, positive, other=0.0).to(size.dtype), weights[AXIS + 2])
    cap = tl.full((), MAX_GROWTH, size.dtype)
    # tl.minimum would drop a NaN.
    centre = 0.5 + move
    half = 0.5 * precise_exp(tl.where(growth > cap, cap, growth))
    per_growth = tl.where(growth > cap, 0.0, divide(half * size, weights[AXIS + 2]))
    return (centre - half) * size, (centre + half) * size, divide(size, weights[AXIS]), per_growth


@triton.jit
def decoded_terms(deltas, targets, image, anchor, row, positive, weights, DTYPE: tl.constexpr, KIND: tl.constexpr):
    """Each anchor's overlap loss, which is 0 off the positives, and an [anchors, 4] tile of gradients.

    Measured from the anchor's corner, a small box far from the origin keeps its digits.
    """
    boxes, anchors = targets.boxes, targets.anchors
    loss = tl.zeros(anchor.shape, DTYPE)
    grad = tl.zeros((anchor.shape[0], 4), DTYPE)
    if tl.max(positive.to(tl.int32)) > 0:
        own, _bad = load_boxes(anchors[0] + image * anchors[1] + anchor * anchors[2], anchors[3], positive, DTYPE)
        box, _bad = load_boxes(boxes[0] + row * boxes[1], boxes[2], positive, DTYPE)
        own_deltas = deltas[0] + image * deltas[1] + anchor * deltas[2]
        x1, x2, per_x, per_width = decode(own_deltas, deltas[3], positive, own, weights, 0)
        y1, y2, per_y, per_height = decode(own_deltas + deltas[3], deltas[3], positive, own, weights, 1)
        wanted = (box[0] - own[0], box[1] - own[1], box[2] - own[0], box[3] - own[1])
        miss, edges = overlap_terms((x1, y1, x2, y2), wanted, tl.full((), OVERLAP_EPSILON, DTYPE), KIND)
        loss = tl.where(positive, miss, 0.0)
        k = coordinates()
        moves = tl.where(k == 0, ((edges[2] + edges[0]) * per_x)[:, None], ((edges[3] + edges[1]) * per_y)[:, None])
        width, height = (edges[2] - edges[0]) * per_width, (edges[3] - edges[1]) * per_height
        grad = tl.where(k < 2, moves, tl.where(k == 2, width[:, None], height[:, None]))
    return loss, grad


@triton.jit
def box_losses(
    deltas,  # [N, M, 4]
    targets,
    labels,  # [rows]
    partials,  # [N, tiles]
    positives,  # [N, tiles]
    classes,
    x_weight: tl.float64,
    y_weight: tl.float64,
    width_weight: tl.float64,
    height_weight: tl.float64,
    TERMS: tl.constexpr,
    KIND: tl.constexpr,
    ANCHORS: tl.constexpr,
):
    """Each tile's loss and its count of positives.

    An image's first tile also vets all its boxes and labels, since one that no anchor matches would pass unseen.
    """
    DTYPE: tl.constexpr = partials.dtype.element_ty
    image, anchor, live = own_anchors(targets.count, ANCHORS)
    row, positive, _, bad = read_matches(targets, image, anchor, live)
    weights = (x_weight, y_weight, width_weight, height_weight)
    loss, _grad = TERMS(deltas, targets, image, anchor, row, positive, weights, DTYPE, KIND)
    tl.store(partials + tl.program_id(0), tl.sum(loss))

    anchors = targets.anchors
    own = anchors[0] + image * anchors[1] + anchor * anchors[2]
    _corners, bad_anchor = load_boxes(own, anchors[3], positive, DTYPE)
    tl.store(positives + tl.program_id(0), tl.sum(positive.to(DTYPE)))
    if tl.program_id(0) % count_tiles(targets.count, ANCHORS) == 0:
        check_truth(targets.boxes, labels, targets.offsets, targets.rows, image, classes, DTYPE, ANCHORS)
    stop_if(bad, "tkernels: a match is not from -2 to below its image's box count")
    stop_if(bad_anchor, BAD_ANCHOR)


@triton.jit
def box_gradients(
    deltas,  # [N, M, 4]
    targets,
    divisors,  # [N]
    grad_output,  # [N]
    grads,  # [N, M, 4]
    x_weight: tl.float64,
    y_weight: tl.float64,
    width_weight: tl.float64,
    height_weight: tl.float64,
    TERMS: tl.constexpr,
    KIND: tl.constexpr,
    PACKED: tl.constexpr,
    ANCHORS: tl.constexpr,
):
    """PACKED says that `grads` is contiguous. Its strides would not tell Triton that an anchor's four are aligned."""
    image, anchor, live = own_anchors(targets.count, ANCHORS)
    row, positive, _, _bad = read_matches(targets, image, anchor, live)
    factor = gradient_factor(grad_output, divisors, image)
    weights = (x_weight, y_weight, width_weight, height_weight)
    _loss, grad = TERMS(deltas, targets, image, anchor, row, positive, weights, factor.dtype, KIND)
    if PACKED:
        pointers = grads[0] + 4 * (image * targets.count + anchor)[:, None] + coordinates()
    else:
        pointers = anchor_values(grads, image, anchor)
    tl.store(pointers, tl.where(positive[:, None], factor * grad, 0.0), live[:, None])


def _only_positives(launch):
    """How many there are depends on the data. Each box has about one at the least."""
    return dict.fromkeys(("deltas", "targets.anchors"), 4 * launch["targets"].rows)


BOX_LOSSES = Kernel(box_losses, REGRESSION, sparse=_only_positives)
BOX_GRADIENTS = Kernel(box_gradients, REGRESSION, sparse=_only_positives)
