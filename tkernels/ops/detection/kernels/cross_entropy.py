"""SSD's class term: every anchor's cross entropy, the hardest negatives among them, and the gradients of the chosen."""

from tkernels._triton import tl, triton
from tkernels.blocks.numerics import quotient
from tkernels.blocks.reduction import sum_all
from tkernels.blocks.softmax import absorb, excess, exp_below, neg_log_prob, no_logits
from tkernels.blocks.strided import count_tiles, positions
from tkernels.launcher.kernel import Kernel
from tkernels.ops.detection.kernels.targets import addresses_in, class_tile, gradient_factor, own_anchors, read_classes
from tkernels.ops.detection.kernels.tilings import CLASSIFICATION, MINING

# The hardness of an anchor that is no negative. Its bits are below every cut.
NOT_A_NEGATIVE = tl.constexpr(-1.0)


@triton.jit
def anchor_entropies(
    logits,  # [N, M, C]
    maxima,  # [N, M]
    rests,  # [N, M]
    hardness,  # [N, M]
    partials,  # [N, tiles]
    targets,
    background,
    VECTOR: tl.constexpr,
    ACCESS: tl.constexpr,
    ANCHORS: tl.constexpr,
    CLASSES: tl.constexpr,
):
    """Sum the positives' losses, and leave each negative's as its hardness. `rests` takes the softmax's rests."""
    DTYPE: tl.constexpr = partials.dtype.element_ty
    count, classes = targets.count, targets.classes
    image, anchor, live = own_anchors(count, ANCHORS)
    label, positive, negative = read_classes(targets, image, anchor, live, background)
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
def negative_quota(positives, ratio, min_negatives, count, CEIL: tl.constexpr):
    """In float32, as in torchvision and Paddle: there 7/3 times 3 is 7, whichever way it is then rounded."""
    share = tl.where(positives > 0, positives, 0.0).to(tl.float32) * ratio.to(tl.float32)
    share = tl.minimum(tl.ceil(share) if CEIL else tl.floor(share), 2.0**62)
    return tl.minimum(tl.maximum(share.to(tl.int64), min_negatives), count).to((tl.program_id(0) + count).dtype)


@triton.jit
def find_cut(hardness, count, quota, KEY: tl.constexpr, ANCHORS: tl.constexpr):
    """The highest key that `quota` negatives reach, or 0 if they are fewer, and how many are above it.

    A cross entropy is never negative, so its bits order as integers. The cut is found without a sort, four bits at a
    time from the top: each pass counts the losses that reach each of 16 candidates.
    """
    BITS: tl.constexpr = KEY.primitive_bitwidth
    cut = tl.zeros((), KEY)
    above = 0 * quota
    for done in range(4, BITS + 1, 4):
        candidate = cut | (tl.arange(0, 16).to(KEY) << (BITS - done))
        reach = tl.zeros((16, ANCHORS), quota.dtype)
        for tile in range(count_tiles(count, ANCHORS)):
            anchor = positions(tile, count, ANCHORS)
            key = tl.load(hardness + anchor, anchor < count, other=NOT_A_NEGATIVE).to(KEY, bitcast=True)
            reach += (key[None, :] >= candidate[:, None]).to(quota.dtype)
        # Half of the first pass's candidates have the sign bit. As negative numbers, they lose both maxima.
        reached = tl.where(candidate >= 0, tl.sum(reach, 1), 0)
        cut = tl.maximum(cut, tl.max(tl.where(reached >= quota, candidate, 0)))
        above = tl.maximum(above, tl.max(tl.where((reached < quota) & (candidate > 0), reached, 0)))
    return cut, above


@triton.jit
def mine_negatives(
    hardness,  # [N, count]
    positives,  # [N, parts]
    mined,  # [N, count]
    totals,  # [N]
    count,
    parts,
    ratio: tl.float64,
    min_negatives: tl.int64,
    CEIL: tl.constexpr,
    ANCHORS: tl.constexpr,
):
    """Mark an image's hardest negatives, the lowest anchors first among equals, and sum their losses."""
    DTYPE: tl.constexpr = hardness.dtype.element_ty
    KEY: tl.constexpr = tl.int64 if DTYPE == tl.float64 else tl.int32
    image = tl.program_id(0).to(tl.int64)
    quota = negative_quota(sum_all(positives + image * parts, parts, ANCHORS), ratio, min_negatives, count, CEIL)
    cut, above = find_cut(hardness + image * count, count, quota, KEY, ANCHORS)

    places = quota - above
    total = tl.zeros((ANCHORS,), DTYPE)
    for tile in range(count_tiles(count, ANCHORS)):
        anchor = positions(tile, count, ANCHORS)
        loss = tl.load(hardness + image * count + anchor, anchor < count, other=NOT_A_NEGATIVE)
        key = loss.to(KEY, bitcast=True)
        tied = (key == cut).to(tl.int32)
        chosen = (key > cut) | ((key == cut) & (tl.cumsum(tied) <= places))
        places -= tl.sum(tied)
        total += tl.where(chosen, loss, 0.0)
        tl.store(mined + image * count + anchor, chosen, anchor < count)
    tl.store(totals + image, tl.sum(total))


@triton.jit
def entropy_gradients(
    logits,  # [N, M, C], without strides if it has those of `grads`
    targets,
    maxima,  # [N, M]
    rests,  # [N, M]
    mined,  # [N, M]
    divisors,  # [N]
    grad_output,  # [N]
    grads,  # [N, M, C]
    background,
    VECTOR: tl.constexpr,
    ACCESS: tl.constexpr,
    ANCHORS: tl.constexpr,
    CLASSES: tl.constexpr,
):
    """softmax - one-hot for the positives and the mined negatives. No other anchor's logits are read."""
    count, classes = targets.count, targets.classes
    image, anchor, live = own_anchors(count, ANCHORS)
    label, positive, negative = read_classes(targets, image, anchor, live, background)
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
    return {"logits": launch["targets"].rows * launch["targets"].classes}


ANCHOR_ENTROPIES = Kernel(anchor_entropies, CLASSIFICATION)
MINE_NEGATIVES = Kernel(mine_negatives, MINING)
ENTROPY_GRADIENTS = Kernel(entropy_gradients, CLASSIFICATION, sparse=_only_chosen)
