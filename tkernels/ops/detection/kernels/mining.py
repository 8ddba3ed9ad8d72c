"""Hard negative mining by selection, without a sort.

A cross entropy is never negative, so its bits order as integers. The cut between the kept negatives and the rest is
found four bits at a time, from the top: each pass counts the losses that reach each of 16 candidates.
"""

from tkernels._triton import tl, triton
from tkernels.blocks.reduction import sum_all
from tkernels.blocks.strided import count_tiles, positions
from tkernels.launcher.kernel import Kernel
from tkernels.ops.detection.kernels.tilings import MINING

# The hardness of an anchor that is no negative. Its bits are below every cut.
NOT_A_NEGATIVE = tl.constexpr(-1.0)


@triton.jit
def negative_quota(positives, ratio, least, count, CEIL: tl.constexpr):
    """In float32, as in torchvision and Paddle: there 7/3 times 3 is 7, whichever way it is then rounded."""
    share = tl.where(positives > 0, positives, 0.0).to(tl.float32) * ratio.to(tl.float32)
    share = tl.minimum(tl.ceil(share) if CEIL else tl.floor(share), 2.0**62)
    return tl.minimum(tl.maximum(share.to(tl.int64), least), count).to((tl.program_id(0) + count).dtype)


@triton.jit
def find_cut(hardness, count, quota, KEY: tl.constexpr, ANCHORS: tl.constexpr):
    """The highest key that `quota` negatives reach, or 0 if they are fewer, and how many are above it."""
    BITS: tl.constexpr = KEY.primitive_bitwidth
    cut, above = tl.zeros((), KEY), 0 * quota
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
    hardness,
    positives,
    mined,
    totals,
    count,
    parts,
    ratio: tl.float64,
    least: tl.int64,
    CEIL: tl.constexpr,
    ANCHORS: tl.constexpr,
):
    """Mark an image's hardest negatives, the lowest anchors first among equals, and sum their losses."""
    DTYPE: tl.constexpr = hardness.dtype.element_ty
    KEY: tl.constexpr = tl.int64 if DTYPE == tl.float64 else tl.int32
    image = tl.program_id(0).to(tl.int64)
    quota = negative_quota(sum_all(positives + image * parts, parts, ANCHORS), ratio, least, count, CEIL)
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


MINE_NEGATIVES = Kernel(mine_negatives, MINING)
