"""The focal loss of a tile of anchors that are all background, as nearly all tiles are.

Such a tile needs no labels, so its contiguous 16-bit logits are taken as one flat run, with no idle lane.
"""

from tkernels._triton import tl, triton
from tkernels.blocks.focal import background_terms
from tkernels.blocks.matrix import body_tile, ends_tile
from tkernels.blocks.strided import count_tiles

VECTOR = tl.constexpr(8)


@triton.jit
def all_background(live, negative):
    return tl.min((negative | ~live).to(tl.int32)) > 0


@triton.jit
def flat_run(primary, image, anchor, live, classes):
    """As a matrix of one row: its first offset, that it exists, and its columns."""
    first, length = image * primary[1] + tl.min(anchor) * classes, tl.sum(live.to(tl.int32)) * classes
    return tl.broadcast_to(first, (1,)), tl.full((1,), True, tl.int1), (length, (length,), (1,))


@triton.jit
def terms_at(logits, place):
    return background_terms(tl.load(logits + place[0], place[2], other=float("-inf")).to(tl.float32))


@triton.jit
def background_loss(logits, image, anchor, live, classes, LANES: tl.constexpr):
    first, exists, columns = flat_run(logits, image, anchor, live, classes)
    totals = tl.zeros((1, LANES), tl.float32)
    for tile in range(count_tiles(columns[0], LANES)):
        totals += terms_at(logits[0], body_tile(first, exists, columns, tile, LANES, VECTOR, "peeled"))[0]
    ends = terms_at(logits[0], ends_tile(first, exists, columns, VECTOR))[0]
    return tl.sum(totals) + tl.sum(tl.fma(ends, 1.0, 0.0))


@triton.jit
def background_gradient(logits, grads, image, anchor, live, classes, factor, LANES: tl.constexpr):
    first, exists, columns = flat_run(grads, image, anchor, live, classes)
    for tile in range(count_tiles(columns[0], LANES)):
        place = body_tile(first, exists, columns, tile, LANES, VECTOR, "peeled")
        tl.store(grads[0] + place[0], factor * terms_at(logits[0], place)[1], place[2])
    ends = ends_tile(first, exists, columns, VECTOR)
    tl.store(grads[0] + ends[0], factor * terms_at(logits[0], ends)[1], ends[2])
