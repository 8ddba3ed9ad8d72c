"""The class, L1 and GIoU terms of all layers at once, and their gradients."""

from typing import NamedTuple

from tkernels._triton import tl, triton
from tkernels.blocks.boxes import load_boxes
from tkernels.blocks.checks import stop_if
from tkernels.blocks.focal import focal_terms, focus_of, sigmoid_parts
from tkernels.blocks.numerics import given, quotient
from tkernels.blocks.ragged import image_span, matched_rows
from tkernels.blocks.reduction import grad_scale
from tkernels.blocks.softmax import excess, exp_below, neg_log_prob
from tkernels.blocks.strided import count_tiles, positions
from tkernels.launcher.kernel import Kernel, Tiling
from tkernels.launcher.plan import Gpu, Problem
from tkernels.launcher.tilings import config
from tkernels.ops.detection.kernels.targets import BACKGROUND, IGNORED, check_truth
from tkernels.ops.detection.kernels.totals import row_sums
from tkernels.ops.detr import options
from tkernels.ops.detr.kernels.layout import offset_of, own_tile, plain, query_rows, tiles_of_each_problem
from tkernels.ops.detr.kernels.terms import class_tile, iou_terms, l1_terms, load_predictions, softmax_stats

FAILED = tl.constexpr(options.FAILED)


class Pairs(NamedTuple):
    """What a tile's matches say of each query."""

    positive: tl.tensor
    counts: tl.tensor  # It is a positive or background
    poison: tl.tensor  # NaN where the matching failed, and else 0
    bad: tl.tensor
    row: tl.tensor  # of the truth, for a positive


@triton.jit
def read_pairs(matches, layout, truth, tile, DTYPE: tl.constexpr):
    first, owned, _ = image_span(truth.offsets, tile.image, plain(truth.rows))
    own_matches = query_rows(matches[0], matches[1:], layout, tile)[0]
    match = tl.load(own_matches, tile.live, other=0).to(tl.int64)
    row, positive, too_high = matched_rows(match, tile.live, first, owned)
    failed = match == FAILED
    counts = positive | (tile.live & (match == BACKGROUND))
    poison = tl.where(failed, float("nan"), 0.0).to(DTYPE)
    return Pairs(positive, counts, poison, (too_high & ~failed) | (match < IGNORED), row)


@triton.jit
def read_boxes(pred_boxes, layout, truth, tile, pairs):
    """A positive's prediction and its target. Other queries get two points."""
    DTYPE: tl.constexpr = pairs.poison.dtype
    target, _ = load_boxes(truth.boxes[0] + pairs.row * truth.boxes[1], truth.boxes[2], pairs.positive, DTYPE)
    return load_predictions(pred_boxes, layout, tile, pairs.positive, DTYPE), target


@triton.jit
def read_labels(truth, pairs, classes, CLASS_LOSS: tl.constexpr):
    """Background is the last class of a softmax, and else no class. A bad label stops the step elsewhere."""
    label = tl.load(truth.labels[0] + pairs.row * truth.labels[1], pairs.positive, other=-1).to(tl.int64)
    is_class = pairs.positive & (label >= 0) & (label < classes)
    return tl.where(is_class, label, classes - 1 if CLASS_LOSS == "softmax" else -1).to(classes.dtype)


@triton.jit
def softmax_weights(pairs, background_weight):
    DTYPE: tl.constexpr = pairs.poison.dtype
    return tl.where(pairs.positive, 1.0, tl.where(pairs.counts, background_weight.to(DTYPE), 0.0))


@triton.jit
def varifocal_terms(logit, is_label, iou, alpha, gamma, SQUARE: tl.constexpr):
    """Binary cross entropy and its gradient, under a weight that is held constant.

    At the label, the target and the weight are the IoU. Elsewhere the target is 0, and the weight is alpha p^gamma.
    """
    odds, likelier, tail = sigmoid_parts(logit)
    if SQUARE:
        p = tl.where(logit > 0, likelier, odds * likelier)
        focus = p * p
    else:
        focus = focus_of(gamma.to(logit.dtype), tl.minimum(logit, 0.0), tail)
    weight = tl.where(is_label, iou, alpha.to(logit.dtype) * focus)
    target = tl.where(is_label, iou, 0.0)
    # The target's share of the answer that the logit does not favour.
    against = tl.where(logit > 0, 1 - target, target)
    loss = tail + tl.where(against == 0, 0.0, against * tl.abs(logit))
    grad = against - odds * likelier
    return weight * loss, weight * tl.where(logit > 0, grad, -grad)


@triton.jit
def sigmoid_terms(logit, is_label, iou, alpha, gamma, CLASS_LOSS: tl.constexpr, SQUARE: tl.constexpr):
    if CLASS_LOSS == "varifocal":
        loss, grad = varifocal_terms(logit, is_label, iou[:, None], alpha, gamma, SQUARE)
    else:
        loss, grad = focal_terms(logit, is_label, alpha, 1 - alpha, gamma, SQUARE)
    return loss, grad


@triton.jit
def store_sum(partials, TERM: tl.constexpr, values):
    tl.store(partials + TERM * tl.num_programs(0).to(tl.int64) + tl.program_id(0), tl.sum(values))


@triton.jit(do_not_specialize=["logits", "pred_boxes"])
def detr_losses(
    logits,  # [..., N, Q, C]
    pred_boxes,  # [..., N, Q, 4]
    matches,  # [..., N, Q], with opaque strides
    layout,
    truth,
    partials,  # [4, programs]: the three terms, and a softmax's weights
    stats,  # [..., N, Q, 2], contiguous: a softmax's row_max and rest
    alpha: tl.float64,
    gamma: tl.float64,
    background_weight: tl.float64,
    CLASS_LOSS: tl.constexpr,
    SQUARE: tl.constexpr,
    FORMAT: tl.constexpr,
    QUERIES: tl.constexpr,
    CLASSES: tl.constexpr,
):
    DTYPE: tl.constexpr = partials.dtype.element_ty
    tile = own_tile(layout, QUERIES)
    classes = plain(layout.classes)
    pairs = read_pairs(matches, layout, truth, tile, DTYPE)
    stop_if(pairs.bad, "tkernels: a match is not from -2 to below its image's box count")
    # A box that no query has would otherwise pass unseen.
    if tile.is_first & (tile.layer == 0):
        objects = classes - 1 if CLASS_LOSS == "softmax" else classes
        check_truth(truth.boxes, truth.labels, truth.offsets, plain(truth.rows), tile.image, objects, DTYPE, 128)

    pred, target = read_boxes(pred_boxes, layout, truth, tile, pairs)
    store_sum(partials, 1, tl.where(pairs.positive, l1_terms(pred, target, FORMAT)[0], pairs.poison))
    store_sum(partials, 2, tl.where(pairs.positive, iou_terms(pred, target, FORMAT, "giou")[0], pairs.poison))

    label = read_labels(truth, pairs, classes, CLASS_LOSS)
    own_logits, step = query_rows(logits, layout.logit_strides, layout, tile)
    if CLASS_LOSS == "softmax":
        row_max, rest = softmax_stats(own_logits, step, pairs.counts, classes, DTYPE, CLASSES)
        at_label = tl.load(own_logits + label * step, pairs.counts, other=0.0).to(DTYPE)
        weight = softmax_weights(pairs, background_weight)
        losses = weight * neg_log_prob(at_label, row_max, rest)
        store_sum(partials, 3, weight)
        tl.store(stats + 2 * tile.position, row_max, tile.live)
        tl.store(stats + 2 * tile.position + 1, rest, tile.live)
    else:
        iou = 1 - iou_terms(pred, target, FORMAT, "iou")[0] if CLASS_LOSS == "varifocal" else None
        totals = tl.zeros((QUERIES, CLASSES), DTYPE)
        for index in range(count_tiles(classes, CLASSES)):
            column, mask = class_tile(pairs.counts, classes, index, CLASSES)
            logit = tl.load(own_logits[:, None] + column * step, mask, other=0.0).to(DTYPE)
            loss, _grad = sigmoid_terms(logit, column == label[:, None], iou, alpha, gamma, CLASS_LOSS, SQUARE)
            totals += tl.where(mask, loss, 0.0)
        losses = tl.sum(totals, 1)
    store_sum(partials, 0, tl.where(pairs.counts, losses, pairs.poison))


@triton.jit(do_not_specialize=["layers", "images", "parts"])
def detr_totals(
    partials,  # [4, layers, parts]
    offsets,  # [N + 1]
    losses,  # three of [layers]
    divisors,  # [layers, 2]: of the class term, and of the box terms
    layers,
    images,
    parts,
    normalizer: tl.float64,
    normalizer_pointer,
    COUNT_BOXES: tl.constexpr,
    SOFTMAX: tl.constexpr,
    LAYERS: tl.constexpr,
    PARTS: tl.constexpr,
):
    """One program adds the partial sums in a fixed order."""
    DTYPE: tl.constexpr = divisors.dtype.element_ty
    if COUNT_BOXES:
        first, end = tl.load(offsets[0]), tl.load(offsets[0] + tl.full((), images, tl.int64) * offsets[1])
        count = tl.maximum(end.to(tl.int64) - first.to(tl.int64), 1).to(DTYPE)
    else:
        count = given(normalizer, normalizer_pointer, DTYPE)
    box_divisor = tl.broadcast_to(count, (LAYERS,))
    for index in range(count_tiles(layers, LAYERS)):
        layer = positions(index, layers, LAYERS).to(tl.int64)
        live = layer < layers
        class_divisor = row_sums(partials, parts, layer + 3 * layers, live, PARTS) if SOFTMAX else box_divisor
        for term in tl.static_range(3):
            total = row_sums(partials, parts, layer + layers * term, live, PARTS)
            divisor = class_divisor if term == 0 else box_divisor
            # A mean over nothing is 0. Dividing by infinity still lets a NaN through.
            tl.store(losses[term] + layer, quotient(total, tl.where(divisor == 0, float("inf"), divisor)), live)
        tl.store(divisors + 2 * layer, class_divisor, live)
        tl.store(divisors + 2 * layer + 1, box_divisor, live)


@triton.jit
def term_scale(grad_output, divisor, layout, tile):
    """What a term's gradients in the tile's layer are multiplied by."""
    offset = offset_of(tile.layer, layout.problems, grad_output[1:], len(layout.problems) - 1)
    return grad_scale(tl.load(grad_output[0] + offset).to(divisor.dtype), divisor, None)


@triton.jit(do_not_specialize=["logits", "pred_boxes"])
def detr_class_grads(
    logits,  # [..., N, Q, C]
    pred_boxes,  # [..., N, Q, 4]
    matches,  # [..., N, Q], with opaque strides
    layout,
    truth,
    stats,  # [..., N, Q, 2]
    divisors,  # [layers, 2]
    grad_output,  # [...], with opaque strides
    grads,  # [..., N, Q, C], with opaque strides
    alpha: tl.float64,
    gamma: tl.float64,
    background_weight: tl.float64,
    CLASS_LOSS: tl.constexpr,
    SQUARE: tl.constexpr,
    FORMAT: tl.constexpr,
    QUERIES: tl.constexpr,
    CLASSES: tl.constexpr,
):
    DTYPE: tl.constexpr = divisors.dtype.element_ty
    tile = own_tile(layout, QUERIES)
    classes = plain(layout.classes)
    pairs = read_pairs(matches, layout, truth, tile, DTYPE)
    label = read_labels(truth, pairs, classes, CLASS_LOSS)
    scale = tl.broadcast_to(term_scale(grad_output, tl.load(divisors + 2 * tile.layer), layout, tile), (QUERIES,))
    iou = None
    if CLASS_LOSS == "softmax":
        row_max = tl.load(stats + 2 * tile.position, tile.live, other=0.0)[:, None]
        rest = tl.load(stats + 2 * tile.position + 1, tile.live, other=0.0)
        scale = quotient(scale * softmax_weights(pairs, background_weight), 1 + rest)
    elif CLASS_LOSS == "varifocal":
        pred, target = read_boxes(pred_boxes, layout, truth, tile, pairs)
        iou = 1 - iou_terms(pred, target, FORMAT, "iou")[0]

    own_logits, step = query_rows(logits, layout.logit_strides, layout, tile)
    own_grads, grad_step = query_rows(grads[0], grads[1:], layout, tile)
    for index in range(count_tiles(classes, CLASSES)):
        column, mask = class_tile(tile.live, classes, index, CLASSES)
        logit = tl.load(own_logits[:, None] + column * step, mask, other=0.0).to(DTYPE)
        is_label = column == label[:, None]
        if CLASS_LOSS == "softmax":
            grad = excess(exp_below(logit, row_max), rest[:, None], 1, is_label.to(DTYPE))
        else:
            _loss, grad = sigmoid_terms(logit, is_label, iou, alpha, gamma, CLASS_LOSS, SQUARE)
        grad = tl.where(pairs.counts[:, None], scale[:, None] * grad, pairs.poison[:, None])
        tl.store(own_grads[:, None] + column * grad_step, grad, mask)


@triton.jit(do_not_specialize=["pred_boxes"])
def detr_box_grads(
    pred_boxes,  # [..., N, Q, 4]
    matches,  # [..., N, Q], with opaque strides
    layout,
    truth,
    divisors,  # [layers, 2]
    l1_grad_output,  # [...] with opaque strides, or None if the term is not used
    giou_grad_output,  # the same
    grads,  # [..., N, Q, 4], with opaque strides
    FORMAT: tl.constexpr,
    QUERIES: tl.constexpr,
):
    DTYPE: tl.constexpr = divisors.dtype.element_ty
    tile = own_tile(layout, QUERIES)
    pairs = read_pairs(matches, layout, truth, tile, DTYPE)
    pred, target = read_boxes(pred_boxes, layout, truth, tile, pairs)
    divisor = tl.load(divisors + 2 * tile.layer + 1)
    if l1_grad_output is not None:
        l1_scale, l1_grad = term_scale(l1_grad_output, divisor, layout, tile), l1_terms(pred, target, FORMAT)[1]
    if giou_grad_output is not None:
        giou_scale = term_scale(giou_grad_output, divisor, layout, tile)
        giou_grad = iou_terms(pred, target, FORMAT, "giou")[1]

    own_grads, step = query_rows(grads[0], grads[1:], layout, tile)
    for axis in tl.static_range(4):
        grad = tl.zeros((QUERIES,), DTYPE)
        if l1_grad_output is not None:
            grad += l1_scale * l1_grad[axis]
        if giou_grad_output is not None:
            grad += giou_scale * giou_grad[axis]
        tl.store(own_grads + axis * step, tl.where(pairs.positive, grad, pairs.poison), tile.live)


def _only_positives(launch):
    """How many there are depends on the data. Each box has about one in each layer."""
    layers = launch["pred_boxes"].shape[:-3].numel()
    return {"pred_boxes": 4 * layers * len(launch["truth"].boxes[0])}


def _class_tile(problem: Problem, gpu: Gpu) -> triton.Config:
    """Narrow tiles, several to a row, so that 80, 81 or 91 classes leave few lanes idle."""
    _, queries, classes = problem.shape
    # With 64-bit positions, the narrower tiles spill.
    if classes > 256 or queries >= 2**30:
        return config(4, QUERIES=8, CLASSES=64)
    return config(4, QUERIES=128, CLASSES=4) if classes <= 8 else config(4, QUERIES=32, CLASSES=16)


_CLASS_TILES = Tiling(
    [config(4, QUERIES=queries, CLASSES=classes) for queries, classes in ((128, 4), (32, 16), (8, 64))],
    _class_tile,
    tiles_of_each_problem,
)
_BOX_TILES = Tiling(
    [config(2, QUERIES=64), config(4, QUERIES=128)], lambda problem, gpu: config(4, QUERIES=128), tiles_of_each_problem
)
_ALL_LAYERS = Tiling(
    [config(4, LAYERS=8, PARTS=64), config(8, LAYERS=8, PARTS=256)],
    lambda problem, gpu: config(8, LAYERS=8, PARTS=256),
    lambda problem, config, gpu: (1,),
)

DETR_LOSSES = Kernel(detr_losses, _CLASS_TILES, _only_positives)
DETR_TOTALS = Kernel(detr_totals, _ALL_LAYERS)
DETR_CLASS_GRADS = Kernel(detr_class_grads, _CLASS_TILES, _only_positives)
DETR_BOX_GRADS = Kernel(detr_box_grads, _BOX_TILES, _only_positives)
