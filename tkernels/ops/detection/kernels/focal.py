"""RetinaNet's class term. A logit's target comes from comparing its column with the label, not from a one-hot."""

from tkernels._triton import tl, triton
from tkernels.blocks.focal import focal_terms
from tkernels.blocks.strided import count_tiles
from tkernels.launcher.kernel import Kernel
from tkernels.ops.detection.kernels.background import all_background, background_gradient, background_loss
from tkernels.ops.detection.kernels.classes import addresses_in, class_tile
from tkernels.ops.detection.kernels.targets import gradient_factor, own_anchors, read_classes
from tkernels.ops.detection.kernels.tilings import CLASSIFICATION

NO_CLASS = tl.constexpr(-1)


@triton.jit
def focal_losses(
    logits,
    matches,
    labels,
    offsets,
    partials,
    rows,
    count,
    classes,
    alpha: tl.float64,
    gamma: tl.float64,
    SQUARE: tl.constexpr,
    FLAT: tl.constexpr,
    VECTOR: tl.constexpr,
    ACCESS: tl.constexpr,
    ANCHORS: tl.constexpr,
    CLASSES: tl.constexpr,
):
    image, anchor, live = own_anchors(count, ANCHORS)
    label, positive, negative = read_classes(matches, labels, offsets, rows, image, anchor, live, classes, NO_CLASS)
    if FLAT and all_background(live, negative):
        total = background_loss(logits, image, anchor, live, classes, 2 * ANCHORS * CLASSES) * (1 - alpha).to(
            tl.float32
        )
        total = total.to(partials.dtype.element_ty)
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
    logits,
    matches,
    labels,
    offsets,
    divisors,
    grad_output,
    grads,
    rows,
    count,
    classes,
    alpha: tl.float64,
    gamma: tl.float64,
    SQUARE: tl.constexpr,
    FLAT: tl.constexpr,
    VECTOR: tl.constexpr,
    ACCESS: tl.constexpr,
    ANCHORS: tl.constexpr,
    CLASSES: tl.constexpr,
):
    image, anchor, live = own_anchors(count, ANCHORS)
    label, positive, negative = read_classes(matches, labels, offsets, rows, image, anchor, live, classes, NO_CLASS)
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
