"""SSD's class term: every anchor's cross entropy, for mining to choose from, and the gradients of the chosen."""

from tkernels._triton import tl, triton
from tkernels.blocks.numerics import quotient
from tkernels.blocks.softmax import absorb, excess, exp_below, neg_log_prob, no_logits
from tkernels.blocks.strided import count_tiles
from tkernels.launcher.kernel import Kernel
from tkernels.ops.detection.kernels.classes import addresses_in, class_tile
from tkernels.ops.detection.kernels.mining import NOT_A_NEGATIVE
from tkernels.ops.detection.kernels.targets import gradient_factor, own_anchors, read_classes
from tkernels.ops.detection.kernels.tilings import CLASSIFICATION


@triton.jit
def anchor_entropies(
    logits,
    matches,
    labels,
    offsets,
    maxima,
    rests,
    hardness,
    partials,
    rows,
    count,
    classes,
    background,
    VECTOR: tl.constexpr,
    ACCESS: tl.constexpr,
    ANCHORS: tl.constexpr,
    CLASSES: tl.constexpr,
):
    """Sum the positives' losses, and leave each negative's as its hardness. `rests` takes the softmax's rests."""
    DTYPE: tl.constexpr = partials.dtype.element_ty
    image, anchor, live = own_anchors(count, ANCHORS)
    label, positive, negative = read_classes(matches, labels, offsets, rows, image, anchor, live, classes, background)
    row_max, rest = no_logits(ANCHORS, DTYPE)
    for ENDS in tl.static_range(2 if ACCESS == "peeled" else 1):
        for tile in range(1 if ENDS else count_tiles(classes, CLASSES)):
            offset, _, mask = class_tile(logits, image, anchor, live, classes, tile, ENDS, CLASSES, VECTOR, ACCESS)
            z = tl.load(logits[0] + offset, mask, other=float("-inf")).to(DTYPE)
            row_max, rest = absorb(row_max, rest, z, tl.zeros((), DTYPE))
    at_label = logits[0] + image * logits[1] + anchor * logits[2] + label.to(tl.int64) * logits[3]
    loss = neg_log_prob(tl.load(at_label, live).to(DTYPE), row_max, rest)

    # A NaN is the hardest negative, and counts even in an image that mines none: it must not pass unseen.
    diverged = negative & (loss != loss)
    tl.store(partials + tl.program_id(0), tl.sum(tl.where(positive | diverged, loss, 0.0)))
    at = image * count + anchor
    tl.store(hardness + at, tl.where(diverged, float("inf"), tl.where(negative, tl.abs(loss), NOT_A_NEGATIVE)), live)
    tl.store(maxima + at, row_max, live)
    tl.store(rests + at, rest, live)


@triton.jit
def entropy_gradients(
    logits,
    matches,
    labels,
    offsets,
    maxima,
    rests,
    mined,
    divisors,
    grad_output,
    grads,
    rows,
    count,
    classes,
    background,
    VECTOR: tl.constexpr,
    ACCESS: tl.constexpr,
    ANCHORS: tl.constexpr,
    CLASSES: tl.constexpr,
):
    """softmax - one-hot for the positives and the mined negatives. No other anchor's logits are read."""
    image, anchor, live = own_anchors(count, ANCHORS)
    label, positive, negative = read_classes(matches, labels, offsets, rows, image, anchor, live, classes, background)
    factor = gradient_factor(grad_output, divisors, image)
    at = image * count + anchor
    chosen = positive | (tl.load(mined + at, live, other=0) != 0)
    # Masking these by `chosen` would make them wait for it, and Triton 3.6 fails to compile that in float64.
    row_max, rest = tl.load(maxima + at, live, other=0.0), tl.load(rests + at, live, other=0.0)
    # A NaN went into the loss whether it was mined or not, and a loss scaler must find it in the gradient too.
    chosen |= negative & (rest != rest)
    softmax_scale = quotient(tl.full((ANCHORS,), 1, rest.dtype), 1 + rest)
    for ENDS in tl.static_range(2 if ACCESS == "peeled" else 1):
        for tile in range(1 if ENDS else count_tiles(classes, CLASSES)):
            offset, column, mask = class_tile(grads, image, anchor, live, classes, tile, ENDS, CLASSES, VECTOR, ACCESS)
            logit = tl.load(addresses_in(logits, offset, image, anchor, column), mask & chosen[:, None]).to(
                factor.dtype
            )
            one_hot = (column == label[:, None]).to(factor.dtype)
            grad = excess(exp_below(logit, row_max[:, None]), rest[:, None], 1, one_hot) * softmax_scale[:, None]
            tl.store(grads[0] + offset, tl.where(chosen[:, None], factor * grad, 0.0), mask)


def _only_chosen(launch):
    """How many there are depends on the data. Each box has about one at the least."""
    return {"logits": launch["rows"] * launch["classes"]}


ANCHOR_ENTROPIES = Kernel(anchor_entropies, CLASSIFICATION)
ENTROPY_GRADIENTS = Kernel(entropy_gradients, CLASSIFICATION, sparse=_only_chosen)
