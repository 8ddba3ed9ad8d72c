"""The cost of pairing each query with each box of its own image."""

from tkernels._triton import tl, triton
from tkernels.blocks.boxes import load_boxes
from tkernels.blocks.checks import stop_if
from tkernels.blocks.dense import any_lane
from tkernels.blocks.focal import focus_of, sigmoid_parts
from tkernels.blocks.ragged import checked_span
from tkernels.blocks.softmax import exp_below
from tkernels.blocks.strided import count_tiles, positions
from tkernels.launcher.kernel import Kernel, Tiling
from tkernels.launcher.tilings import config
from tkernels.ops.detection.kernels.matching import MIN_PIXELS
from tkernels.ops.detection.kernels.targets import BAD_BOX
from tkernels.ops.detr import options
from tkernels.ops.detr.kernels.layout import own_tile, plain, query_rows, tiles_of_each_problem
from tkernels.ops.detr.kernels.terms import iou_terms, l1_terms, load_predictions, softmax_stats

LOG_EPSILON = tl.constexpr(options.LOG_EPSILON)
SAMPLED_QUERIES = tl.constexpr(options.SAMPLED_QUERIES)


@triton.jit
def focal_cost(logit, alpha, gamma):
    """The focal loss of calling this class right, less that of calling it wrong."""
    odds, likelier, tail = sigmoid_parts(logit)
    yes, no = tl.where(logit > 0, likelier, odds * likelier), tl.where(logit > 0, odds * likelier, likelier)
    as_right = focus_of(gamma, tl.minimum(-logit, 0.0), tail) * tl.log(yes + LOG_EPSILON)
    as_wrong = focus_of(gamma, tl.minimum(logit, 0.0), tail) * tl.log(no + LOG_EPSILON)
    return (1 - alpha) * as_wrong - alpha * as_right


@triton.jit
def look_like_fractions(pred, tile):
    """Whether this is a problem's first tile, and its first predictions all lie above 0 and up to 1."""
    inside = tile.live
    for axis in tl.static_range(4):
        inside &= (pred[axis] > 0) & (pred[axis] <= 1)
    return tile.is_first & ~any_lane(tile.live & (tile.query < SAMPLED_QUERIES) & ~inside)


@triton.jit(do_not_specialize=["logits", "pred_boxes"])
def detr_costs(
    logits,  # [..., N, Q, C]
    pred_boxes,  # [..., N, Q, 4]
    layout,
    truth,
    cost,  # [..., R, Q], contiguous. Rows of padding stay unwritten
    class_weight: tl.float64,
    l1_weight: tl.float64,
    giou_weight: tl.float64,
    alpha: tl.float64,
    gamma: tl.float64,
    CLASS_COST: tl.constexpr,
    FORMAT: tl.constexpr,
    QUERIES: tl.constexpr,
    BOXES: tl.constexpr,
    CLASSES: tl.constexpr,
):
    DTYPE: tl.constexpr = cost.dtype.element_ty
    tile = own_tile(layout, QUERIES)
    rows, classes = plain(truth.rows), plain(layout.classes)
    first, owned = checked_span(truth.offsets, tile.image, rows)
    cost += tile.layer * rows * plain(layout.queries) + tile.query[None, :]

    pred = load_predictions(pred_boxes, layout, tile, tile.live, DTYPE)
    in_fractions = look_like_fractions(pred, tile)
    pred = [coordinate[None, :] for coordinate in pred]
    own_logits, step = query_rows(logits, layout.logit_strides, layout, tile)
    if CLASS_COST == "softmax":
        row_max, rest = softmax_stats(own_logits, step, tile.live, classes, DTYPE, CLASSES)

    for index in range(count_tiles(owned, BOXES)):
        box = positions(index, owned, BOXES)[:, None]
        row, exists = first + box, box < owned
        target, bad_box = load_boxes(truth.boxes[0] + row * truth.boxes[1], truth.boxes[2], exists, DTYPE)
        label = tl.load(truth.labels[0] + row * truth.labels[1], exists, other=0).to(tl.int64)
        is_class = (label >= 0) & (label < classes)
        stop_if(bad_box, BAD_BOX)
        stop_if(~is_class, "tkernels: a label of the truth is outside the classes")
        in_pixels = tl.maximum(target[2] - target[0], target[3] - target[1]) >= MIN_PIXELS
        stop_if(in_pixels & in_fractions, "tkernels: the true boxes are in pixels, and the predicted ones are not")

        mask = exists & is_class & tile.live[None, :]
        logit = tl.load(own_logits[None, :] + label * step, mask, other=0.0).to(DTYPE)
        if CLASS_COST == "softmax":
            class_cost = -exp_below(logit, row_max[None, :]) / (1 + rest[None, :])
        else:
            class_cost = focal_cost(logit, alpha.to(DTYPE), gamma.to(DTYPE))
        distance = l1_terms(pred, target, FORMAT)[0]
        giou = 1 - iou_terms(pred, target, FORMAT, "giou")[0]
        total = class_weight.to(DTYPE) * class_cost + l1_weight.to(DTYPE) * distance - giou_weight.to(DTYPE) * giou
        tl.store(cost + row * plain(layout.queries), total, exists & tile.live[None, :])


def _only_labels(launch):
    return {} if launch["CLASS_COST"] == "softmax" else {"logits": launch["cost"].numel()}


# Most images have under ten boxes, and the rest of a tile is wasted. A tile holds all the SAMPLED_QUERIES.
_TILES = [config(4, QUERIES=32, BOXES=8, CLASSES=16), config(4, QUERIES=64, BOXES=4, CLASSES=16)]
DETR_COSTS = Kernel(detr_costs, Tiling(_TILES, lambda problem, gpu: _TILES[0], tiles_of_each_problem), _only_labels)
