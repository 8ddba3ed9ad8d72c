"""The same matching and losses in plain torch. Unlike the kernels, matching solves each problem on the host."""

import itertools
import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from tkernels.host import blockwise
from tkernels.host.blockwise import Result
from tkernels.launcher.layout import Number
from tkernels.ops.box_iou import api as overlap
from tkernels.ops.detection.options import BACKGROUND, loss_dtype
from tkernels.ops.detection.reference import area, cross_entropies, focal_losses, l1_losses
from tkernels.ops.detr.options import AREA_EPSILON, FAILED, LOG_EPSILON, Batch, CostOptions, DETROptions
from tkernels.ops.sigmoid import api as sigmoid

# Their loops depend on values, which torch.compile cannot trace, so the two matchers are one node each.
_ON_THE_HOST = (torch.Tag.cudagraph_unsafe,)


@torch.library.custom_op("tkernels::linear_assignment_reference", mutates_args=(), tags=_ON_THE_HOST)
def linear_assignment(cost: Tensor, offsets: Tensor | None) -> Tensor:
    if offsets is None:
        return _solve(cost)
    matches: Tensor = _empty_matches(cost, offsets)
    for image, rows in enumerate(_spans(offsets)):
        matches[..., image, :] = _solve(cost[..., rows, :])
    return matches


@linear_assignment.register_fake
def _empty_matches(cost: Tensor, offsets: Tensor | None) -> Tensor:
    images = () if offsets is None else (offsets.shape[0] - 1,)
    return cost.new_empty((*cost.shape[:-2], *images, cost.shape[-1]), dtype=torch.int32)


@torch.library.custom_op(
    "tkernels::match_queries_reference",
    mutates_args=(),
    tags=_ON_THE_HOST,
    schema="(Tensor logits, Tensor pred_boxes, Tensor boxes, Tensor labels, Tensor offsets, str box_format, "
    "str class_cost, Scalar class_weight, Scalar l1_weight, Scalar giou_weight, Scalar alpha, Scalar gamma) -> Tensor",
)
def match_queries(
    logits: Tensor, pred_boxes: Tensor, boxes: Tensor, labels: Tensor, offsets: Tensor, *options: Any
) -> Tensor:
    dtype = loss_dtype(logits, pred_boxes)
    matches = logits.new_empty(logits.shape[:-1], dtype=torch.int32)
    for image, rows in enumerate(_spans(offsets)):
        own_logits, own_boxes = (tensor[..., image, :, :].to(dtype) for tensor in (logits, pred_boxes))
        cost = _costs(own_logits, own_boxes, boxes[rows].to(dtype), labels[rows].long(), CostOptions(*options))
        matches[..., image, :] = _solve(cost)
    return matches


match_queries.register_fake(lambda logits, *others: logits.new_empty(logits.shape[:-1], dtype=torch.int32))


def _spans(offsets: Tensor) -> list[slice]:
    return [slice(first, end) for first, end in itertools.pairwise(offsets.long().tolist())]


def _solve(cost: Tensor) -> Tensor:
    """[..., K, Q] to [..., Q]."""
    costs = cost.to("cpu", torch.float64).resolve_neg().numpy()
    matches = np.full((*costs.shape[:-2], costs.shape[-1]), BACKGROUND, np.int32)
    for problem in np.ndindex(costs.shape[:-2]):
        if (costs[problem] > -math.inf).all():
            rows, columns = _pairs(costs[problem])
            matches[problem][columns] = rows
        else:
            matches[problem] = FAILED
    return torch.from_numpy(matches).to(cost.device)


def _pairs(cost: NDArray[np.float64]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """SciPy raises if forbidden pairs leave a row out. So each such row gets a spare column, which costs nothing."""
    from scipy.optimize import linear_sum_assignment

    forbidden = np.isinf(cost)
    if not forbidden.any():
        rows, columns = linear_sum_assignment(cost)
        return rows, columns
    most_pairs = int(np.count_nonzero(~forbidden[linear_sum_assignment(forbidden)]))
    rows, columns = linear_sum_assignment(np.pad(cost, ((0, 0), (0, len(cost) - most_pairs))))
    is_real = columns < cost.shape[1]
    return rows[is_real], columns[is_real]


def _costs(logits: Tensor, pred_boxes: Tensor, boxes: Tensor, labels: Tensor, options: CostOptions) -> Tensor:
    """One image's [..., K, Q]."""
    if options.class_cost == "softmax":
        class_cost = -logits.softmax(-1)[..., labels].mT
    else:
        logit = logits[..., labels].mT
        yes, no = logit.sigmoid(), (-logit).sigmoid()
        as_right = no**options.gamma * (yes + LOG_EPSILON).log()
        as_wrong = yes**options.gamma * (no + LOG_EPSILON).log()
        class_cost = (1 - options.alpha) * as_wrong - options.alpha * as_right
    pred, target = pred_boxes.unsqueeze(-3), boxes[:, None]
    distance = _l1_distances(pred, target, options.box_format)
    giou = 1 - _iou_losses(pred, target, options.box_format, "giou")
    return options.class_weight * class_cost + options.l1_weight * distance - options.giou_weight * giou


def detr_loss(batch: Batch, normalizer: Number | None, options: DETROptions) -> tuple[Tensor, Tensor, Tensor]:
    dtype = loss_dtype(batch.logits, batch.pred_boxes)
    boxes, labels, offsets = batch.truth
    match = batch.matches.long()
    failed = match == FAILED
    positive = (match >= 0) & ~failed
    counts = (match >= BACKGROUND)[..., None]
    # Times this, a prediction makes its losses and its gradient NaN.
    poison = torch.where(failed, math.nan, 1.0).to(dtype)[..., None]

    # Queries without a box read one more row.
    row = torch.where(positive, offsets.long()[:-1, None] + match, -1)
    target = functional.pad(boxes.to(dtype), (0, 0, 0, 1))[row]
    background = batch.logits.shape[-1] - 1 if options.class_loss == "softmax" else -1
    label = functional.pad(labels.long(), (0, 1), value=background)[row][..., None]
    pred = torch.where((match >= 0)[..., None], batch.pred_boxes.to(dtype), 0.0) * poison
    l1 = torch.where(match >= 0, _l1_distances(pred, target, options.box_format), 0.0)
    giou = torch.where(match >= 0, _iou_losses(pred, target, options.box_format, "giou"), 0.0)

    if normalizer is None:
        normalizer = (offsets[-1].long() - offsets[0].long()).clamp(min=1)
    class_divisor = normalizer
    if options.class_loss == "softmax":
        weight = torch.where(match == BACKGROUND, poison.new_ones(()) * options.background_weight, counts[..., 0])
        class_divisor = weight.sum((-2, -1))
    elif options.class_loss == "varifocal":
        weight = 1 - _iou_losses(pred.detach(), target, options.box_format, "iou")
    else:
        weight = poison[..., 0]

    def class_losses(logits: Tensor, label: Tensor, weight: Tensor, counts: Tensor, poison: Tensor) -> Tensor:
        logits = torch.where(counts, logits.to(dtype), 0.0) * poison
        return torch.where(counts, _class_losses(logits, label, weight, options), 0.0)

    tensors = [batch.logits, label, weight[..., None], counts, poison]
    classification = blockwise.differentiable(class_losses, tensors, Result((*match.shape, 1), dtype), by_rows=True)
    return _mean(classification[..., 0], class_divisor), _mean(l1, normalizer), _mean(giou, normalizer)


def _class_losses(logits: Tensor, label: Tensor, weight: Tensor, options: DETROptions) -> Tensor:
    """Each query's, as [..., 1]. `weight` is its class's in a softmax, and its IoU in the varifocal loss."""
    if options.class_loss == "softmax":
        return weight * cross_entropies(logits, label)
    if options.class_loss == "focal":
        return focal_losses(logits, label, options.alpha, options.gamma)
    is_label = label == torch.arange(logits.shape[-1], device=logits.device)
    target = torch.where(is_label, weight, 0.0)
    weight = torch.where(is_label, weight, options.alpha * logits.detach().sigmoid() ** options.gamma)
    return (weight * sigmoid.losses(logits, target, sigmoid.SigmoidOptions())).sum(-1, keepdim=True)


def _l1_distances(pred: Tensor, target: Tensor, box_format: str) -> Tensor:
    return l1_losses((pred if box_format == "cxcywh" else _centred(pred)) - _centred(target)).sum(-1)


def _iou_losses(pred: Tensor, target: Tensor, box_format: str, kind: str) -> Tensor:
    box = _corners(pred) if box_format == "cxcywh" else pred
    # Between two boxes without area, the gradient could be 1 / AREA_EPSILON.
    box = torch.where((area(box) == 0)[..., None] & (area(target) == 0)[..., None], box.detach(), box)
    return overlap.losses(box, target, overlap.BoxIoUOptions(kind, AREA_EPSILON))


def _centred(boxes: Tensor) -> Tensor:
    low, high = boxes.chunk(2, -1)
    return torch.cat([0.5 * (low + high), high - low], -1)


def _corners(boxes: Tensor) -> Tensor:
    centre, size = boxes.chunk(2, -1)
    return torch.cat([centre - 0.5 * size, centre + 0.5 * size], -1)


def _mean(losses: Tensor, divisor: Number) -> Tensor:
    """Each layer's. A mean over nothing lets a NaN in the losses through, and no gradient back."""
    total = losses.sum((-2, -1))
    count = divisor.to(total.dtype) if isinstance(divisor, Tensor) else total.new_ones(()) * divisor
    return torch.where(count == 0, total.detach() / math.inf, total / torch.where(count == 0, 1, count))
