"""The twin of `detection/scale.py`, for one program. A valid batch costs it the boxes, and a tile or two of anchors."""

from tkernels._triton import tl, triton
from tkernels.blocks.boxes import load_boxes
from tkernels.blocks.checks import stop_if
from tkernels.blocks.dense import any_lane
from tkernels.blocks.strided import count_tiles, positions
from tkernels.ops.detection import options

MAX_FRACTION = tl.constexpr(options.MAX_FRACTION)
MIN_PIXELS = tl.constexpr(options.MIN_PIXELS)
LANES = tl.constexpr(options.SAMPLED_ANCHORS)


@triton.jit
def reach(box):
    return tl.maximum(tl.maximum(tl.abs(box[0]), tl.abs(box[1])), tl.maximum(tl.abs(box[2]), tl.abs(box[3])))


@triton.jit
def reach_of_anchors(anchors, step, count, DTYPE: tl.constexpr):
    """Of one tile. `step` counts the tiles of all images."""
    tiles = count_tiles(count, LANES)
    anchor = positions(step % tiles, count, LANES)
    pointers = anchors[0] + step // tiles * anchors[1] + anchor * anchors[2]
    return tl.max(reach(load_boxes(pointers, anchors[3], anchor < count, DTYPE)[0]))


@triton.jit
def check_scale(boxes, offsets, anchors, images, rows, count, DTYPE: tl.constexpr):
    step = tl.zeros((), tl.int64)
    first = tl.maximum(tl.load(offsets[0]).to(tl.int64), 0)
    owned = tl.minimum(tl.load(offsets[0] + (step + images) * offsets[1]).to(tl.int64), rows) - first
    is_large, is_far, is_inside = tl.zeros((LANES,), tl.int1), tl.zeros((LANES,), tl.int1), tl.zeros((LANES,), tl.int1)
    for tile in range(count_tiles(tl.maximum(owned, 0), LANES)):
        row = positions(tile, owned, LANES)
        box = load_boxes(boxes[0] + (first + row) * boxes[1], boxes[2], row < owned, DTYPE)[0]
        width, height = box[2] - box[0], box[3] - box[1]
        is_large |= tl.maximum(width, height) >= MIN_PIXELS
        is_far |= reach(box) > MAX_FRACTION
        is_inside |= (tl.minimum(box[0], box[1]) > 0) & (tl.minimum(width, height) > 0) & (reach(box) <= 1)

    farthest = reach_of_anchors(anchors, step, count, DTYPE)
    stop_if(
        any_lane(is_inside) & ~any_lane(is_far) & (farthest >= MIN_PIXELS),
        "tkernels: the anchors are in pixels, and the boxes are not",
    )
    if any_lane(is_large):
        while (farthest <= MAX_FRACTION) & (step + 1 < (0 * step + images) * count_tiles(count, LANES)):
            step += 1
            farthest = tl.maximum(farthest, reach_of_anchors(anchors, step, count, DTYPE))
        stop_if(
            (farthest > 0) & (farthest <= MAX_FRACTION), "tkernels: the boxes are in pixels, and the anchors are not"
        )
