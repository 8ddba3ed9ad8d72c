"""RetinaNet's class term. A logit's target comes from comparing its column with the label, not from a one-hot.

Nearly all tiles of anchors are all background, and need no labels. With FLAT, such a tile's contiguous 16-bit logits
are taken as one run, with no idle lane.
"""

from tkernels._triton import tl, triton
from tkernels.blocks.focal import background_terms, focal_terms
from tkernels.blocks.matrix import body_tile, ends_tile
from tkernels.blocks.strided import count_tiles
from tkernels.launcher.kernel import Kernel
from tkernels.ops.detection.kernels.targets import addresses_in, class_tile, gradient_factor, own_anchors, read_classes
from tkernels.ops.detection.kernels.tilings import CLASSIFICATION

NO_CLASS = tl.constexpr(-1)
FLAT_VECTOR = tl.constexpr(8)


@triton.jit
def all_background(live, negative):
    return tl.min((negative | ~live).to(tl.int32)) > 0


@triton.jit
def flat_run(primary, image, anchor, live, classes):
    """As a matrix of one row: its first offset, that it exists, and its columns."""
    first = image * primary[1] + tl.min(anchor) * classes
    length = tl.sum(live.to(tl.int32)) * classes
    return tl.broadcast_to(first, (1,)), tl.full((1,), True, tl.int1), (length, (length,), (1,))


@triton.jit
def terms_at(logits, place):
    return background_terms(tl.load(logits + place[0], place[2], other=float("-inf")).to(tl.float32))


@triton.jit
def background_loss(logits, image, anchor, live, classes, LANES: tl.constexpr):
    first, exists, columns = flat_run(logits, image, anchor, live, classes)
    totals = tl.zeros((1, LANES), tl.float32)
    for tile in range(count_tiles(columns[0], LANES)):
        totals += terms_at(logits[0], body_tile(first, exists, columns, tile, LANES, FLAT_VECTOR, "peeled"))[0]
    ends = terms_at(logits[0], ends_tile(first, exists, columns, FLAT_VECTOR))[0]
    return tl.sum(totals) + tl.sum(tl.fma(ends, 1.0, 0.0))


@triton.jit
def background_gradient(logits, grads, image, anchor, live, classes, factor, LANES: tl.constexpr):
    first, exists, columns = flat_run(grads, image, anchor, live, classes)
    for tile in range(count_tiles(columns[0], LANES)):
        place = body_tile(first, exists, columns, tile, LANES, FLAT_VECTOR, "peeled")
        tl.store(grads[0] + place[0], factor * terms_at(logits[0], place)[1], place[2])
    ends = ends_tile(first, exists, columns, FLAT_VECTOR)
    tl.store(grads[0] + ends[0], factor * terms_at(logits[0], ends)[1], ends[2])


@triton.jit
def focal_losses(
    logits,  # [N, M, C]
    targets,
    partials,  # [N, tiles]
    alpha: tl.float64,
    gamma: tl.float64,
    SQUARE: tl.constexpr,
    FLAT: tl.constexpr,
    VECTOR: tl.constexpr,
    ACCESS: tl.constexpr,
    ANCHORS: tl.constexpr,
    CLASSES: tl.constexpr,
):
    classes = targets.classes
    image, anchor, live = own_anchors(targets.count, ANCHORS)
    label, positive, negative = read_classes(targets, image, anchor, live, NO_CLASS)
    if FLAT and all_background(live, negative):
        total = background_loss(logits, image, anchor, live, classes, 2 * ANCHORS * CLASSES)
        total = (total * (1 - alpha).to(tl.float32)).to(partials.dtype.element_ty)
    else:
        totals = tl.zeros((ANCHORS,), partials.dtype.element_ty)
        for ENDS in tl.static_range(2 if ACCESS == "peeled" else 1):
            for tile in range(1 if ENDS else count_tiles(classes, CLASSES)):
                offset, column, mask = class_tile(
                    logits, image, anchor, live, classes, tile, ENDS, CLASSES, VECTOR, ACCESS
                )
                logit = tl.load(logits[0] + offset, mask).to(totals.dtype)
                loss, _ = focal_terms(logit, column == label[:, None], alpha, 1 - alpha, gamma, SQUARE)
                totals += tl.sum(tl.where(mask, loss, 0.0), 1)
        total = tl.sum(tl.where(positive | negative, totals, 0.0))
    tl.store(partials + tl.program_id(0), total)


@triton.jit
def focal_gradients(
    logits,  # [N, M, C], without strides if it has those of `grads`
    targets,
    divisors,  # [N]
    grad_output,  # [N]
    grads,  # [N, M, C]
    alpha: tl.float64,
    gamma: tl.float64,
    SQUARE: tl.constexpr,
    FLAT: tl.constexpr,
    VECTOR: tl.constexpr,
    ACCESS: tl.constexpr,
    ANCHORS: tl.constexpr,
    CLASSES: tl.constexpr,
):
    classes = targets.classes
    image, anchor, live = own_anchors(targets.count, ANCHORS)
    label, positive, negative = read_classes(targets, image, anchor, live, NO_CLASS)
    factor = gradient_factor(grad_output, divisors, image)
    if FLAT and all_background(live, negative):
        weighted = (factor * (1 - alpha)).to(tl.float32)
        background_gradient(logits, grads, image, anchor, live, classes, weighted, 2 * ANCHORS * CLASSES)
    else:
        for ENDS in tl.static_range(2 if ACCESS == "peeled" else 1):
            for tile in range(1 if ENDS else count_tiles(classes, CLASSES)):
                offset, column, mask = class_tile(
                    grads, image, anchor, live, classes, tile, ENDS, CLASSES, VECTOR, ACCESS
                )
                logit = tl.load(addresses_in(logits, offset, image, anchor, column), mask).to(factor.dtype)
                _, grad = focal_terms(logit, column == label[:, None], alpha, 1 - alpha, gamma, SQUARE)
                tl.store(grads[0] + offset, tl.where((positive | negative)[:, None], factor * grad, 0.0), mask)


FOCAL_LOSSES = Kernel(focal_losses, CLASSIFICATION)
FOCAL_GRADIENTS = Kernel(focal_gradients, CLASSIFICATION)
