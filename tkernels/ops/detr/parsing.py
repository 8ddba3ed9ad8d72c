"""Validate the arguments. The kernels look at values themselves if checks are off."""

import math
from collections.abc import Sequence, Sized

import torch
from torch import Tensor

from tkernels._settings import checks_values
from tkernels.host import arguments
from tkernels.host.labels import parse_offsets
from tkernels.host.values import checks_in_torch, reject
from tkernels.ops.detection.options import IGNORED, MIN_PIXELS
from tkernels.ops.detection.parsing import checked_labels, owned_rows, parse_truth
from tkernels.ops.detr.options import FAILED, MAX_BOXES, MAX_QUERIES, SAMPLED_QUERIES, Batch, CostOptions, DETROptions
from tkernels.records import GroundTruth

BOX_FORMATS = ("cxcywh", "xyxy")


def cost_options(
    box_format: str,
    class_cost: str,
    weights: Sequence[float],
    alpha: float | None,
    gamma: float | None,
    prefix: str = "",
) -> CostOptions:
    """A module names the last three with a `prefix`."""
    _require_choice("box_format", box_format, BOX_FORMATS)
    _require_choice("class_cost", class_cost, ("focal", "softmax"))
    name = f"{prefix}weights"
    if not isinstance(weights, (tuple, list)):
        raise TypeError(f"{name} must be a tuple of three numbers; got {type(weights).__name__}")
    if len(weights) != 3:
        raise ValueError(f"{name} must be three numbers, for the class, L1 and GIoU; got {len(weights)}")
    class_weight, l1_weight, giou_weight = [_not_negative(name, weight) for weight in weights]
    if not arguments.holds(class_weight + l1_weight + giou_weight > 0):
        raise ValueError(f"{name} must not all be 0; got {weights}")
    alpha, gamma = _focus(alpha, gamma, "class_cost", class_cost, prefix)
    return CostOptions(box_format, class_cost, class_weight, l1_weight, giou_weight, alpha, gamma)


def loss_options(
    box_format: str, class_loss: str, alpha: float | None, gamma: float | None, background_weight: float | None
) -> DETROptions:
    _require_choice("box_format", box_format, BOX_FORMATS)
    _require_choice("class_loss", class_loss, ("focal", "varifocal", "softmax"))
    alpha, gamma = _focus(alpha, gamma, "class_loss", class_loss)
    if background_weight is None:
        return DETROptions(box_format, class_loss, alpha, gamma, 0.1)
    if class_loss != "softmax":
        raise ValueError(f"background_weight must be None for class_loss={class_loss!r}; got {background_weight!r}")
    return DETROptions(box_format, class_loss, alpha, gamma, _not_negative("background_weight", background_weight))


def assignment_inputs(cost: Tensor, offsets: Tensor | Sequence[int] | None) -> tuple[Tensor, Tensor | None]:
    arguments.require_tensor("cost", cost, arguments.FLOATS)
    if cost.ndim < 2:
        raise ValueError(f"cost must have shape [..., rows, columns]; got {list(cost.shape)}")
    _require_few_queries("cost", "columns", cost.shape[-1])
    _require_few_rows("cost", cost.shape[-2])
    cost = cost.detach()
    if offsets is not None:
        if isinstance(offsets, Tensor):
            arguments.require_tensor("offsets", offsets, arguments.INTEGERS)
        offsets = parse_offsets("offsets", offsets, _images_of(offsets), cost.shape[-2], cost, "cost")
    # A diverged model is no bad data, so the device does not assert this. It marks the problem's matches.
    if checks_values(cost):
        bad = ~(cost > -math.inf)
        if offsets is not None:
            bad = bad & owned_rows(offsets, cost.shape[-2])[:, None]
        cost = reject(cost, bad, "ValueError", "cost", "a cost is a finite number, or +inf to forbid a pair")
    return cost, offsets


def match_inputs(class_logits: Tensor, pred_boxes: Tensor, truth: GroundTruth, box_format: str) -> GroundTruth:
    _require_predictions(class_logits, pred_boxes, box_format)
    *_, images, queries, classes = class_logits.shape
    boxes, labels, offsets = parse_truth(truth, images, class_logits, "class_logits")
    _require_few_queries("class_logits", "queries", queries)
    _require_few_rows("truth.boxes", boxes.shape[0])
    if checks_in_torch(boxes):
        labels = checked_labels(labels, offsets, classes)
        boxes = _checked_scale(boxes, offsets, pred_boxes.detach())
    return GroundTruth(boxes, labels, offsets)


def loss_inputs(
    class_logits: Tensor, pred_boxes: Tensor, matches: Tensor, truth: GroundTruth, options: DETROptions
) -> Batch:
    _require_predictions(class_logits, pred_boxes, options.box_format)
    *_, images, _, classes = class_logits.shape
    boxes, labels, offsets = parse_truth(truth, images, class_logits, "class_logits")
    arguments.require_constant("truth.boxes", truth.boxes)
    arguments.require_tensor("matches", matches, arguments.INTEGERS, class_logits, "class_logits")
    if not arguments.same_shape(matches.shape, class_logits.shape[:-1]):
        raise ValueError(
            f"matches must have shape {list(class_logits.shape[:-1])}, as class_logits has; got {list(matches.shape)}"
        )
    if checks_in_torch(matches):
        labels = checked_labels(labels, offsets, classes - 1 if options.class_loss == "softmax" else classes)
        owned = offsets.long().diff()[:, None]
        match = arguments.signed(matches).long()
        bad = (match < IGNORED) | ((match >= owned) & (match != FAILED))
        rule = "a match is from -2 to below its image's box count, {}"
        matches = reject(matches, bad, "IndexError", "matches", rule, owned)
    return Batch(class_logits, pred_boxes, arguments.signed(matches), GroundTruth(boxes, labels, offsets))


def _require_predictions(class_logits: Tensor, pred_boxes: Tensor, box_format: str) -> None:
    arguments.require_tensor("class_logits", class_logits, arguments.FLOATS)
    arguments.require_tensor("pred_boxes", pred_boxes, arguments.FLOATS, class_logits, "class_logits")
    arguments.require_box_format("pred_boxes", pred_boxes, box_format)
    shape = list(class_logits.shape)
    if len(shape) < 3 or shape[-1] == 0:
        raise ValueError(f"class_logits must have shape [..., images, queries, classes], with a class; got {shape}")
    if not arguments.same_shape(pred_boxes.shape, [*shape[:-1], 4]):
        raise ValueError(
            f"pred_boxes must have shape {[*shape[:-1], 4]}, to go with class_logits; got {list(pred_boxes.shape)}"
        )


def _require_few_queries(name: str, what: str, count: int) -> None:
    if not arguments.holds(count <= MAX_QUERIES):
        raise ValueError(
            f"{name} must have at most {MAX_QUERIES} {what}, which the solver keeps in registers; got {count}. "
            "Give groups that are matched apart a leading axis of their own"
        )


def _require_few_rows(name: str, rows: int) -> None:
    if not arguments.holds(rows <= MAX_BOXES):
        raise ValueError(f"{name} must have at most {MAX_BOXES} rows; got {rows}")


def _images_of(offsets: Tensor | Sequence[int]) -> int:
    if isinstance(offsets, Tensor) and offsets.ndim != 1:
        raise ValueError(f"offsets must have shape [images + 1]; got {list(offsets.shape)}")
    # `parse_offsets` refuses the rest.
    return max(len(offsets) - 1, 0) if isinstance(offsets, Sized) else 0


def _checked_scale(boxes: Tensor, offsets: Tensor, pred_boxes: Tensor) -> Tensor:
    """The twin of the check in `kernels.costs`. Use the result in place of `boxes`."""
    sample = pred_boxes[..., :SAMPLED_QUERIES, :]
    in_fractions = ((sample > 0) & (sample <= 1)).flatten(-2).all(-1) & (sample.shape[-2] > 0)
    # Rows of padding fall in the images before the first and after the last.
    in_any_layer = torch.nn.functional.pad(in_fractions[None].flatten(0, -2).any(0), (1, 1))
    row = torch.arange(boxes.shape[0], device=boxes.device)
    image = torch.searchsorted(offsets.long().contiguous(), row, right=True)
    corners = boxes.to(arguments.acc_dtype(boxes.dtype))
    bad = in_any_layer[image] & (corners[:, 2:] - corners[:, :2] >= MIN_PIXELS).any(1)
    rule = "the predicted boxes lie from 0 to 1: the true boxes are in pixels, and the predicted ones are not"
    return reject(boxes, bad, "ValueError", "truth.boxes", rule)


def _focus(alpha: float | None, gamma: float | None, option: str, kind: str, prefix: str = "") -> tuple[float, float]:
    for name, value in (("alpha", alpha), ("gamma", gamma)):
        if kind == "softmax" and value is not None:
            raise ValueError(f"{prefix}{name} must be None for {option}='softmax'; got {value!r}")
    if alpha is None:
        alpha = 0.75 if kind == "varifocal" else 0.25
    alpha = _not_negative(f"{prefix}alpha", alpha)
    if kind == "focal" and not arguments.holds(alpha <= 1):
        raise ValueError(f"{prefix}alpha must be from 0 to 1; got {alpha}")
    return alpha, 2.0 if gamma is None else _not_negative(f"{prefix}gamma", gamma)


def _not_negative(name: str, value: float) -> float:
    number = arguments.finite_number(name, value)
    if not arguments.holds(number >= 0):
        raise ValueError(f"{name} must not be negative; got {number}")
    return number


def _require_choice(name: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")
