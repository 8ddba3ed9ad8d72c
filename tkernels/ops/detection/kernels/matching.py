"""Matching, with IoU tiles computed where they are needed and never stored.

`find_best_anchors` gives each box its best anchor, `match_anchors` gives each anchor its box, and Paddle's rules
end with `pair_greedily`. Up to PARTS programs share the anchors of an image in the first, so a box's best comes
as a row of that many `Candidates`. Its readers finish the reduction, which saves both a
launch and the zeroing that atomics would need.
"""

from typing import NamedTuple

from torch import Tensor

from tkernels._triton import tl, triton
from tkernels.blocks.boxes import load_boxes, pairwise_iou
from tkernels.blocks.checks import stop_if
from tkernels.blocks.dense import any_lane
from tkernels.blocks.ragged import checked_span
from tkernels.blocks.strided import count_tiles, positions
from tkernels.launcher.kernel import Kernel
from tkernels.launcher.layout import Operand
from tkernels.ops.detection import options
from tkernels.ops.detection.kernels import tilings
from tkernels.ops.detection.kernels.targets import BAD_ANCHOR, BAD_BOX

BACKGROUND = tl.constexpr(options.BACKGROUND)
IGNORED = tl.constexpr(options.IGNORED)
PADDLE_MIN_IOU = tl.constexpr(options.PADDLE_MIN_IOU)
PARTS = tl.constexpr(tilings.MAX_PARTS)
MAX_FRACTION = tl.constexpr(options.MAX_FRACTION)
MIN_PIXELS = tl.constexpr(options.MIN_PIXELS)
SAMPLED = tl.constexpr(options.SAMPLED_ANCHORS)


class Scene(NamedTuple):
    """Without an `end`, Triton 3.6 would forget a stride of 1 in a loop."""

    boxes: Operand  # [rows, 4]
    offsets: Operand  # [N + 1]
    anchors: Operand  # [N, count, 4]
    rows: int
    count: int
    end: None = None


class Candidates(NamedTuple):
    """Each box's highest IoU in each part of the anchors, and the lowest anchor that has it."""

    ious: Tensor  # [rows, parts]
    anchors: Tensor  # [rows, parts]


@triton.jit
def own_boxes(scene, image):
    first, owned = checked_span(scene.offsets, image, scene.rows)
    return first, owned.to(tl.int32)


@triton.jit
def boxes_at(scene, row, mask, DTYPE: tl.constexpr):
    return load_boxes(scene.boxes[0] + row * scene.boxes[1], scene.boxes[2], mask, DTYPE)


@triton.jit
def anchor_tile(anchors, image, tile, count, ANCHORS: tl.constexpr, DTYPE: tl.constexpr):
    anchor = positions(tile, count, ANCHORS)
    pointers = anchors[0] + image * anchors[1] + anchor.to(tl.int64) * anchors[2]
    corners, bad = load_boxes(pointers, anchors[3], anchor < count, DTYPE)
    return anchor, corners, bad


@triton.jit
def first_best(values, indices, bound, AXIS: tl.constexpr):
    """The highest value along an axis, and the lowest index that has it. Indices are below `bound`."""
    best = tl.max(values, AXIS)
    return best, tl.min(tl.where(values == tl.expand_dims(best, AXIS), indices, bound), AXIS)


@triton.jit
def search_anchors(box, scene, taken, image, part, parts, EPSILON: tl.constexpr, ANCHORS: tl.constexpr):
    """Each box's highest IoU and its lowest anchor with that, among a part of the anchors that are not `taken`."""
    anchors, count = scene.anchors, scene.count
    best_iou = tl.zeros((box[0].shape[0], ANCHORS), box[0].dtype)
    best_anchor = tl.zeros(best_iou.shape, tl.int32) + 0 * count
    for tile in range(part, count_tiles(count, ANCHORS), parts):
        anchor, corners, _ = anchor_tile(anchors, image, tile, count, ANCHORS, best_iou.dtype)
        iou = pairwise_iou(box, corners, EPSILON)
        better = iou > best_iou
        if taken is not None:
            better &= (tl.load(taken + image * count + anchor, anchor < count, other=1) == 0)[None, :]
        best_iou, best_anchor = tl.where(better, iou, best_iou), tl.where(better, anchor[None, :], best_anchor)
    return first_best(best_iou, best_anchor, count, 1)


@triton.jit
def read_best(candidates, row, live, parts, count):
    part = tl.arange(0, PARTS)[None, :]
    at = row[:, None] * parts + part
    mask = live[:, None] & (part < parts)
    ious = tl.load(candidates.ious + at, mask, other=0.0)
    return first_best(ious, tl.load(candidates.anchors + at, mask, other=0), count, 1)


@triton.jit
def find_best_anchors(scene, candidates, EPSILON: tl.constexpr, BOXES: tl.constexpr, ANCHORS: tl.constexpr):
    """Grid: images, by parts of the anchors, by parts of the boxes."""
    image = tl.program_id(0).to(tl.int64)
    part, parts = tl.program_id(1), tl.num_programs(1)
    first, owned = own_boxes(scene, image)
    for tile in range(tl.program_id(2), count_tiles(owned, BOXES), tl.num_programs(2)):
        box = positions(tile, owned, BOXES)
        row = first + box
        live = box < owned
        corners, _bad = boxes_at(scene, row, live, candidates.ious.dtype.element_ty)
        best_iou, best_anchor = search_anchors(corners, scene, None, image, part, parts, EPSILON, ANCHORS)
        tl.store(candidates.ious + row * parts + part, best_iou, live)
        tl.store(candidates.anchors + row * parts + part, best_anchor, live)


@triton.jit
def reach(box):
    return tl.maximum(tl.maximum(tl.abs(box[0]), tl.abs(box[1])), tl.maximum(tl.abs(box[2]), tl.abs(box[3])))


@triton.jit
def reach_of_anchors(anchors, step, count, DTYPE: tl.constexpr):
    """Of one tile. `step` counts the tiles of all images."""
    tiles = count_tiles(count, SAMPLED)
    anchor = positions(step % tiles, count, SAMPLED)
    pointers = anchors[0] + step // tiles * anchors[1] + anchor * anchors[2]
    return tl.max(reach(load_boxes(pointers, anchors[3], anchor < count, DTYPE)[0]))


@triton.jit
def check_scale(scene, images, DTYPE: tl.constexpr):
    """The twin of the check in `parsing`. A valid batch costs it the boxes, and a tile or two of anchors."""
    offsets, anchors, count = scene.offsets, scene.anchors, scene.count
    step = tl.zeros((), tl.int64)
    first = tl.maximum(tl.load(offsets[0]).to(tl.int64), 0)
    owned = tl.minimum(tl.load(offsets[0] + (step + images) * offsets[1]).to(tl.int64), scene.rows) - first
    is_large = tl.zeros((SAMPLED,), tl.int1)
    is_far = tl.zeros((SAMPLED,), tl.int1)
    is_inside = tl.zeros((SAMPLED,), tl.int1)
    for tile in range(count_tiles(tl.maximum(owned, 0), SAMPLED)):
        row = positions(tile, owned, SAMPLED)
        box = boxes_at(scene, first + row, row < owned, DTYPE)[0]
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
        while (farthest <= MAX_FRACTION) & (step + 1 < (0 * step + images) * count_tiles(count, SAMPLED)):
            step += 1
            farthest = tl.maximum(farthest, reach_of_anchors(anchors, step, count, DTYPE))
        stop_if(
            (farthest > 0) & (farthest <= MAX_FRACTION), "tkernels: the boxes are in pixels, and the anchors are not"
        )


@triton.jit
def match_anchors(
    scene,
    candidates,  # None for the rule "threshold"
    matches,  # [N, M]
    taken,  # [N, M], to be cleared for `pair_greedily`, or None
    images,
    parts,
    threshold: tl.float64,
    background_threshold: tl.float64,
    CLAIMS: tl.constexpr,
    EPSILON: tl.constexpr,
    DTYPE: tl.constexpr,
    BOXES: tl.constexpr,
    ANCHORS: tl.constexpr,
):
    """Give each anchor its best box if they overlap enough, and honour the boxes' CLAIMS: "low_quality" or "ssd"."""
    anchors, count = scene.anchors, scene.count
    tiles = count_tiles(count, ANCHORS)
    image = (tl.program_id(0) // tiles).to(tl.int64)
    anchor, anchor_corners, bad_anchor = anchor_tile(anchors, image, tl.program_id(0) % tiles, count, ANCHORS, DTYPE)
    stop_if(bad_anchor, BAD_ANCHOR)
    first, owned = own_boxes(scene, image)

    best = tl.full((ANCHORS,), -1, DTYPE)
    best_box = tl.zeros((ANCHORS,), tl.int32)
    claimant = tl.full((ANCHORS,), -1, tl.int32)
    bad_boxes = tl.zeros((BOXES,), tl.int32)
    for tile in range(count_tiles(owned, BOXES)):
        box = positions(tile, owned, BOXES)
        corners, bad = boxes_at(scene, first + box, box < owned, DTYPE)
        bad_boxes |= bad.to(tl.int32)
        iou = pairwise_iou(corners, anchor_corners, EPSILON)
        top, top_box = first_best(iou, box[:, None], owned, 0)
        best, best_box = tl.maximum(best, top), tl.where(top > best, top_box, best_box)
        if CLAIMS is not None:
            best_iou, best_anchor = read_best(candidates, first + box, box < owned, parts, count)
            claims = iou == best_iou[:, None] if CLAIMS == "low_quality" else anchor[None, :] == best_anchor[:, None]
            claimant = tl.maximum(claimant, tl.max(tl.where(claims, tl.where(best_iou > 0, box, -1)[:, None], -1), 0))

    match = tl.where(best >= tl.full((), background_threshold, DTYPE), IGNORED, BACKGROUND)
    match = tl.where(best >= tl.full((), threshold, DTYPE), best_box, match)
    if CLAIMS is not None:
        match = tl.where(claimant >= 0, best_box if CLAIMS == "low_quality" else claimant, match)
    stop_if(bad_boxes != 0, BAD_BOX)
    tl.store(matches + image * count + anchor, match, anchor < count)
    if taken is not None:
        tl.store(taken + image * count + anchor, 0, anchor < count)
    if tl.program_id(0) == 0:
        check_scale(scene, images, DTYPE)


@triton.jit
def best_pair(candidates, first, owned, parts, count, BOXES: tl.constexpr):
    """The highest IoU among an image's boxes, with its anchor and its box: the lowest of each, in that order."""
    best_iou = tl.zeros((BOXES,), candidates.ious.dtype.element_ty)
    best_anchor = tl.zeros((BOXES,), candidates.anchors.dtype.element_ty)
    owner = tl.zeros((BOXES,), tl.int32)
    for tile in range(count_tiles(owned, BOXES)):
        box = positions(tile, owned, BOXES)
        iou = tl.load(candidates.ious + (first + box) * parts, box < owned, other=0.0)
        anchor = tl.load(candidates.anchors + (first + box) * parts, box < owned, other=0)
        better = (iou > best_iou) | ((iou == best_iou) & (anchor < best_anchor))
        best_iou, best_anchor = tl.where(better, iou, best_iou), tl.where(better, anchor, best_anchor)
        owner = tl.where(better, box, owner)
    top, top_anchor = first_best(best_iou, best_anchor, count, 0)
    return top, top_anchor, tl.min(tl.where((best_iou == top) & (best_anchor == top_anchor), owner, owned))


@triton.jit
def pair_greedily(
    scene,
    candidates,
    matches,  # [N, M]
    taken,  # [N, M]
    parts,
    EPSILON: tl.constexpr,
    BOXES: tl.constexpr,
    ANCHORS: tl.constexpr,
):
    """Pair boxes and anchors from the highest IoU down. One program has an image, as each step needs the last.

    Losing its anchor can only lower a box's best IoU. So it searches again only when its stale one comes up.
    """
    DTYPE: tl.constexpr = candidates.ious.dtype.element_ty
    count = scene.count
    image = tl.program_id(0).to(tl.int64)
    first, owned = own_boxes(scene, image)
    for tile in range(count_tiles(owned, BOXES)):
        each = positions(tile, owned, BOXES)
        best_iou, best_anchor = read_best(candidates, first + each, each < owned, parts, count)
        tl.store(candidates.ious + (first + each) * parts, best_iou, each < owned)
        tl.store(candidates.anchors + (first + each) * parts, best_anchor, each < owned)

    # The threads talk through memory. Barriers keep any from reading a step ahead of the others, or behind.
    tl.debug_barrier()
    iou, anchor, box = best_pair(candidates, first, owned, parts, count, BOXES)
    while iou >= tl.full((), PADDLE_MIN_IOU, DTYPE):
        is_free = tl.load(taken + image * count + anchor) == 0
        tl.debug_barrier()
        row = first + box + tl.arange(0, 1)
        if is_free:
            tl.store(matches + image * count + anchor, box)
            tl.store(taken + image * count + anchor, 1)
            tl.store(candidates.ious + row * parts, 0.0)
        else:
            corners, _bad = boxes_at(scene, row, row < scene.rows, DTYPE)
            next_iou, next_anchor = search_anchors(corners, scene, taken, image, 0, 1, EPSILON, ANCHORS)
            tl.store(candidates.ious + row * parts, next_iou)
            tl.store(candidates.anchors + row * parts, next_anchor)
        tl.debug_barrier()
        iou, anchor, box = best_pair(candidates, first, owned, parts, count, BOXES)


BEST_ANCHORS = Kernel(find_best_anchors, tilings.BOX_SEARCH)
MATCH_ANCHORS = Kernel(match_anchors, tilings.ANCHOR_SEARCH)
PAIR_GREEDILY = Kernel(
    pair_greedily,
    tilings.GREEDY,
    sparse=lambda launch: {"matches": launch["scene"].rows, "taken": launch["scene"].rows, "scene.anchors": 0},
)
