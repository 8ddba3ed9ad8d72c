"""Allocation, launches, and the wiring of the gradients."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tkernels.host.arguments import acc_dtype
from tkernels.host.operator import Differentiable, Operator, Outputs
from tkernels.launcher.choose import plan_on
from tkernels.launcher.execute import launch_kernel
from tkernels.launcher.kernel import Kernel
from tkernels.launcher.layout import Number, Operand, operand, scalar
from tkernels.launcher.plan import Plan, Problem, Variant
from tkernels.ops.detection.options import loss_dtype
from tkernels.ops.detr.kernels.costs import DETR_COSTS
from tkernels.ops.detr.kernels.layout import Layout, Truth, opaque
from tkernels.ops.detr.kernels.losses import DETR_BOX_GRADS, DETR_CLASS_GRADS, DETR_LOSSES, DETR_TOTALS
from tkernels.ops.detr.kernels.solver import SOLVE_ASSIGNMENTS, lanes_for
from tkernels.ops.detr.options import Batch, CostOptions, DETROptions
from tkernels.records import GroundTruth


@Operator
def linear_assignment(cost: Tensor, offsets: Tensor | None) -> Outputs:
    images = () if offsets is None else (offsets.shape[0] - 1,)
    matches = cost.new_empty((*cost.shape[:-2], *images, cost.shape[-1]), dtype=torch.int32)
    yield [matches]
    _solve(cost, offsets, matches)


@Operator
def match_queries(logits: Tensor, pred_boxes: Tensor, truth: GroundTruth, options: CostOptions) -> Outputs:
    matches = logits.new_empty(logits.shape[:-1], dtype=torch.int32)
    yield [matches]

    *layers, _, queries, _ = logits.shape
    cost = logits.new_empty((*layers, truth.boxes.shape[0], queries), dtype=loss_dtype(logits, pred_boxes))
    launch_kernel(
        DETR_COSTS,
        _plan(DETR_COSTS, logits, cost.dtype, options.class_cost),
        logits.device,
        logits=logits,
        pred_boxes=pred_boxes,
        layout=_layout(logits, pred_boxes),
        truth=_truth(truth),
        cost=cost,
        class_weight=options.class_weight,
        l1_weight=options.l1_weight,
        giou_weight=options.giou_weight,
        alpha=options.alpha,
        gamma=options.gamma,
        CLASS_COST=options.class_cost,
        FORMAT=options.box_format,
    )
    _solve(cost, truth.offsets, matches)


def _solve(cost: Tensor, offsets: Tensor | None, matches: Tensor) -> None:
    if matches.numel() == 0:
        return
    *layers, rows, queries = cost.shape
    *layer_strides, row_stride, query_stride = cost.stride()
    images = 1 if offsets is None else offsets.shape[0] - 1
    launch_kernel(
        SOLVE_ASSIGNMENTS,
        plan_on(SOLVE_ASSIGNMENTS, Problem((math.prod(layers) * images, queries), acc_dtype(cost.dtype)), cost.device),
        cost.device,
        cost=cost,
        strides=opaque((*layer_strides, 0, row_stride, query_stride)),
        problems=opaque((*layers, images)),
        offsets=operand(offsets),
        matches=matches,
        rows=rows,
        queries=queries,
        LANES=lanes_for(queries),
    )


@Operator
def detr_loss(batch: Batch, normalizer: Number | None, options: DETROptions) -> Outputs:
    """The three terms, and then what the backward needs: their divisors, and a softmax's stats."""
    logits = batch.logits
    layers = logits.shape[:-3]
    dtype = loss_dtype(logits, batch.pred_boxes)
    is_softmax = options.class_loss == "softmax"
    losses = tuple(logits.new_empty(layers, dtype=dtype) for _ in range(3))
    divisors = logits.new_empty((*layers, 2), dtype=dtype)
    stats = logits.new_empty((*batch.matches.shape, 2 if is_softmax else 0), dtype=dtype)
    yield [*losses, divisors, stats]

    if batch.matches.numel() == 0:
        for output in (*losses, divisors):
            output.zero_()
        return
    device = logits.device
    plan = _plan(DETR_LOSSES, logits, dtype, options.class_loss)
    partials = divisors.new_empty((4, *plan.grid))
    launch_kernel(
        DETR_LOSSES,
        plan,
        device,
        partials=partials,
        **_box_inputs(batch, options),
        **_class_inputs(batch, stats, options),
    )
    number, pointer = scalar(normalizer)
    launch_kernel(
        DETR_TOTALS,
        plan_on(DETR_TOTALS, Problem(plan.grid, dtype), device),
        device,
        partials=partials,
        offsets=operand(batch.truth.offsets),
        losses=losses,
        divisors=divisors,
        layers=layers.numel(),
        images=logits.shape[-3],
        parts=plan.grid[0] // layers.numel(),
        normalizer=number,
        normalizer_pointer=pointer,
        COUNT_BOXES=normalizer is None,
        SOFTMAX=is_softmax,
    )


@Operator
def detr_class_backward(
    batch: Batch, divisors: Tensor, stats: Tensor, grad_output: Tensor, options: DETROptions
) -> Outputs:
    grads = torch.empty_like(batch.logits)
    yield [grads]

    launch_kernel(
        DETR_CLASS_GRADS,
        _plan(DETR_CLASS_GRADS, grads, divisors.dtype, options.class_loss),
        grads.device,
        divisors=divisors,
        grad_output=_opaque_operand(grad_output),
        grads=_opaque_operand(grads),
        **_box_inputs(batch, options),
        **_class_inputs(batch, stats, options),
    )


@Operator
def detr_box_backward(
    batch: Batch,
    divisors: Tensor,
    l1_grad_output: Tensor | None,
    giou_grad_output: Tensor | None,
    options: DETROptions,
) -> Outputs:
    grads = torch.empty_like(batch.pred_boxes)
    yield [grads]

    launch_kernel(
        DETR_BOX_GRADS,
        _plan(DETR_BOX_GRADS, grads, divisors.dtype),
        grads.device,
        divisors=divisors,
        l1_grad_output=_opaque_operand(l1_grad_output),
        giou_grad_output=_opaque_operand(giou_grad_output),
        grads=_opaque_operand(grads),
        **_box_inputs(batch, options),
    )


def _plan(kernel: Kernel, predictions: Tensor, dtype: torch.dtype, mode: str = "") -> Plan:
    shape = (predictions.shape[:-2].numel(), *predictions.shape[-2:])
    return plan_on(kernel, Problem(shape, dtype, Variant(mode=mode)), predictions.device)


def _layout(logits: Tensor, pred_boxes: Tensor) -> Layout:
    *problems, queries, classes = opaque(logits.shape)
    return Layout(tuple(problems), queries, classes, opaque(logits.stride()), opaque(pred_boxes.stride()))


def _truth(truth: GroundTruth) -> Truth:
    (rows,) = opaque(truth.labels.shape)
    return Truth(operand(truth.boxes), operand(truth.labels), operand(truth.offsets), rows)


def _opaque_operand(tensor: Tensor | None) -> Operand | None:
    return None if tensor is None else (tensor, *opaque(tensor.stride()))


def _box_inputs(batch: Batch, options: DETROptions) -> dict[str, object]:
    return {
        "pred_boxes": batch.pred_boxes,
        "matches": _opaque_operand(batch.matches),
        "layout": _layout(batch.logits, batch.pred_boxes),
        "truth": _truth(batch.truth),
        "FORMAT": options.box_format,
    }


def _class_inputs(batch: Batch, stats: Tensor, options: DETROptions) -> dict[str, object]:
    return {
        "logits": batch.logits,
        "stats": stats if options.class_loss == "softmax" else None,
        "alpha": options.alpha,
        "gamma": options.gamma,
        "background_weight": options.background_weight,
        "CLASS_LOSS": options.class_loss,
        "SQUARE": options.gamma == 2,
    }


class _Saved(NamedTuple):
    batch: Batch
    divisors: Tensor
    stats: Tensor
    options: DETROptions
    trains_logits: bool
    trains_boxes: bool


def _save(outputs: Sequence[Tensor], batch: Batch, normalizer: Number | None, options: DETROptions) -> _Saved:
    *_, divisors, stats = outputs
    return _Saved(batch, divisors, stats, options, batch.logits.requires_grad, batch.pred_boxes.requires_grad)


def _gradients(grad_outputs: Sequence[Tensor | None], saved: _Saved) -> list[Tensor | None]:
    of_classes, of_l1, of_giou = grad_outputs
    logit_grads = box_grads = None
    if saved.trains_logits and of_classes is not None:
        (logit_grads,) = detr_class_backward(saved.batch, saved.divisors, saved.stats, of_classes, saved.options)
    if saved.trains_boxes and (of_l1 is not None or of_giou is not None):
        (box_grads,) = detr_box_backward(saved.batch, saved.divisors, of_l1, of_giou, saved.options)
    return [logit_grads, box_grads]


DETR_LOSS = Differentiable(detr_loss, _save, _gradients, values=3)
