"""What the costs and the losses share. A box is a tuple of four tensors, in `corners` or `centred` form."""

from tkernels._triton import tl, triton
from tkernels.blocks.boxes import area
from tkernels.blocks.softmax import absorb, no_logits
from tkernels.blocks.strided import count_tiles, positions
from tkernels.ops.box_iou.loss_fn import overlap_terms
from tkernels.ops.detr import options
from tkernels.ops.detr.kernels.layout import query_rows

AREA_EPSILON = tl.constexpr(options.AREA_EPSILON)


@triton.jit
def corners(box):
    """(cx, cy, w, h) as (x1, y1, x2, y2)."""
    return box[0] - 0.5 * box[2], box[1] - 0.5 * box[3], box[0] + 0.5 * box[2], box[1] + 0.5 * box[3]


@triton.jit
def centred(box):
    """(x1, y1, x2, y2) as (cx, cy, w, h)."""
    return 0.5 * (box[0] + box[2]), 0.5 * (box[1] + box[3]), box[2] - box[0], box[3] - box[1]


@triton.jit
def load_predictions(pred_boxes, layout, tile, mask, DTYPE: tl.constexpr):
    """As they are. An inverted or NaN prediction is no bad data, and must reach the loss."""
    first, step = query_rows(pred_boxes, layout.box_strides, layout, tile)
    return [tl.load(first + axis * step, mask, other=0.0).to(DTYPE) for axis in (0, 1, 2, 3)]


@triton.jit
def l1_terms(pred, target, FORMAT: tl.constexpr):
    """The L1 distance in (cx, cy, w, h) from a target's corners, and its gradient in the prediction's own FORMAT."""
    own, wanted = pred if FORMAT == "cxcywh" else centred(pred), centred(target)
    errors = own[0] - wanted[0], own[1] - wanted[1], own[2] - wanted[2], own[3] - wanted[3]
    distance = tl.abs(errors[0]) + tl.abs(errors[1]) + tl.abs(errors[2]) + tl.abs(errors[3])
    # NaN fails both comparisons, and so passes into the gradient.
    x, y, w, h = [tl.where(error > 0, 1.0, tl.where(error < 0, -1.0, error)) for error in errors]
    return distance, (x, y, w, h) if FORMAT == "cxcywh" else (0.5 * x - w, 0.5 * y - h, 0.5 * x + w, 0.5 * y + h)


@triton.jit
def iou_terms(pred, target, FORMAT: tl.constexpr, KIND: tl.constexpr):
    """1 - IoU or 1 - GIoU with a target's corners, and its gradient in the prediction's own FORMAT."""
    box = corners(pred) if FORMAT == "cxcywh" else pred
    loss, grad = overlap_terms(box, target, tl.full((), AREA_EPSILON, box[0].dtype), KIND)
    # Between two boxes without area, the gradient could be 1 / AREA_EPSILON.
    x1, y1, x2, y2 = [tl.where((area(box) == 0) & (area(target) == 0), 0.0, edge) for edge in grad]
    return loss, (x1 + x2, y1 + y2, 0.5 * (x2 - x1), 0.5 * (y2 - y1)) if FORMAT == "cxcywh" else (x1, y1, x2, y2)


@triton.jit
def class_tile(live, classes, index, CLASSES: tl.constexpr):
    """The class numbers of a [QUERIES, CLASSES] tile, and its mask."""
    column = positions(index, classes, CLASSES)[None, :]
    return column, live[:, None] & (column < classes)


@triton.jit
def softmax_stats(logits, step, live, classes, DTYPE: tl.constexpr, CLASSES: tl.constexpr):
    """Each query's `row_max` and `rest`, from pointers to its first logit."""
    row_max, rest = no_logits(live.shape[0], DTYPE)
    for index in range(count_tiles(classes, CLASSES)):
        column, mask = class_tile(live, classes, index, CLASSES)
        logit = tl.load(logits[:, None] + column * step, mask, other=float("-inf")).to(DTYPE)
        row_max, rest = absorb(row_max, rest, logit, tl.zeros((), DTYPE))
    return row_max, rest
