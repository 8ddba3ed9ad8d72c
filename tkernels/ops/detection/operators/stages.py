"""The launches, and the parts of launches, that both losses share."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tkernels.host.arguments import acc_dtype
from tkernels.host.operator import Differentiable, Operator, Outputs
from tkernels.launcher.choose import plan_on
from tkernels.launcher.execute import launch_kernel
from tkernels.launcher.kernel import Kernel
from tkernels.launcher.layout import Operand, as_matrix, operand
from tkernels.launcher.plan import Plan, Problem, Variant
from tkernels.ops.box_iou.api import KINDS
from tkernels.ops.detection.kernels.regression import BOX_GRADIENTS, BOX_LOSSES, decoded_terms, encoded_terms
from tkernels.ops.detection.kernels.totals import TOTAL_LOSSES
from tkernels.ops.detection.options import Batch, LossOptions, box_weights


class Totals(NamedTuple):
    classification: Tensor
    regression: Tensor
    divisors: Tensor


class BoxOptions(NamedTuple):
    box_loss: str
    x_weight: float
    y_weight: float
    width_weight: float
    height_weight: float


def empty_totals(batch: Batch, reduction: str) -> Totals:
    dtype, images = acc_dtype(torch.promote_types(batch.logits.dtype, batch.deltas.dtype)), batch.logits.shape[:1]
    shape = images if reduction == "none" else ()
    return Totals(*(batch.logits.new_empty(size, dtype=dtype) for size in (shape, shape, images)))


def partials_for(plan: Plan, totals: Totals) -> Tensor:
    """One value for each program, as [images, tiles]."""
    images = totals.divisors.shape[0]
    return totals.divisors.new_empty((images, plan.grid[0] // max(images, 1)))


def class_pass(
    kernel: Kernel, primary: Tensor, matches: Tensor, labels: Tensor, offsets: Tensor
) -> tuple[Plan, dict[str, Any]]:
    """The plan and the common arguments of a kernel that follows the memory of `primary`: logits, or their gradient."""
    matrix, _ = as_matrix(primary, (2,))
    _, count, classes = primary.shape
    # Down the anchors, a vector could run into the next image. Across, the matrix overlooks a lone anchor's stride.
    vectors = {"column_major": 1, "row_major": math.gcd(matrix.vector, primary.stride(1)), "peeled": matrix.vector}
    return plan_on(kernel, Problem(tuple(primary.shape), primary.dtype, Variant(matrix.direction)), primary.device), {
        "matches": operand(matches),
        "labels": operand(labels),
        "offsets": operand(offsets),
        "rows": labels.shape[0],
        "count": count,
        "classes": classes,
        "VECTOR": vectors[matrix.access],
        "ACCESS": matrix.access,
    }


def second_matrix(logits: Tensor, grad: Tensor) -> Operand | None:
    return (logits,) if logits.stride() == grad.stride() else operand(logits)


def per_image(grad_output: Tensor) -> Operand:
    return grad_output, grad_output.stride(0) if grad_output.ndim else 0


def _box_loss_fn(box_loss: str) -> dict[str, object]:
    return {"TERMS": decoded_terms if box_loss in KINDS else encoded_terms, "KIND": box_loss}


def sum_box_losses(batch: Batch, totals: Totals, options: LossOptions) -> tuple[Tensor, Tensor]:
    """Partial sums of the box loss, and of the positives."""
    images, count, classes = batch.logits.shape
    device = batch.logits.device
    plan = plan_on(BOX_LOSSES, Problem((images, count), batch.deltas.dtype), device)
    partials, positives = partials_for(plan, totals), partials_for(plan, totals)
    launch_kernel(
        BOX_LOSSES,
        plan,
        device,
        deltas=operand(batch.deltas),
        matches=operand(batch.matches),
        boxes=operand(batch.boxes),
        labels=operand(batch.labels),
        offsets=operand(batch.offsets),
        anchors=operand(batch.anchors),
        partials=partials,
        positives=positives,
        rows=batch.boxes.shape[0],
        count=count,
        classes=classes,
        **_box_loss_fn(options.box_loss),
        **box_weights(options),
    )
    return partials, positives


def finish(
    totals: Totals,
    class_partials: Tensor,
    mined_totals: Tensor | None,
    box_partials: Tensor,
    positives: Tensor,
    reduction: str,
) -> None:
    (images, class_parts), device = class_partials.shape, class_partials.device
    if images == 0:
        totals.classification.zero_()
        totals.regression.zero_()
        return
    launch_kernel(
        TOTAL_LOSSES,
        plan_on(TOTAL_LOSSES, Problem((images, class_parts), class_partials.dtype), device),
        device,
        class_partials=class_partials,
        mined_totals=mined_totals,
        box_partials=box_partials,
        positives=positives,
        images=images,
        class_parts=class_parts,
        box_parts=box_partials.shape[1],
        REDUCTION=reduction,
        **totals._asdict(),
    )


@Operator
def box_loss_backward(
    deltas: Tensor,
    matches: Tensor,
    boxes: Tensor,
    offsets: Tensor,
    anchors: Tensor,
    divisors: Tensor,
    grad_output: Tensor,
    options: BoxOptions,
) -> Outputs:
    grad = torch.empty_like(deltas)
    yield [grad]

    images, count, _ = deltas.shape
    weights = options._asdict()
    launch_kernel(
        BOX_GRADIENTS,
        plan_on(BOX_GRADIENTS, Problem((images, count), deltas.dtype), deltas.device),
        deltas.device,
        deltas=operand(deltas),
        matches=operand(matches),
        boxes=operand(boxes),
        offsets=operand(offsets),
        anchors=operand(anchors),
        divisors=divisors,
        grad_output=per_image(grad_output),
        grads=operand(grad),
        rows=boxes.shape[0],
        count=count,
        PACKED=grad.is_contiguous(),
        **_box_loss_fn(weights.pop("box_loss")),
        **weights,
    )


def _save(outputs: Sequence[Tensor], *arguments: Any) -> tuple[Any, ...]:
    """The batch, then every output but the two losses; and the options, with which predictions need a gradient."""
    *batch, options = arguments
    return (*batch, *outputs[2:]), (options, batch[0].requires_grad, batch[1].requires_grad)


def differentiable(loss: Operator, class_backward: Operator) -> Differentiable:
    """`class_backward` takes the logits, matches, labels and offsets, what was saved, and its upstream gradient."""

    def gradients(grad_outputs: Sequence[Tensor | None], both: tuple[Any, ...]) -> list[Tensor | None]:
        saved, state = both
        logits, deltas, matches, boxes, labels, offsets, anchors, divisors, *per_anchor = saved
        (of_classes, of_boxes), (options, for_logits, for_deltas) = grad_outputs, state
        grads: list[Tensor | None] = [None, None]
        if for_logits and of_classes is not None:
            (grads[0],) = class_backward(logits, matches, labels, offsets, divisors, *per_anchor, of_classes, options)
        if for_deltas and of_boxes is not None:
            box_options = BoxOptions(options.box_loss, **box_weights(options))
            (grads[1],) = box_loss_backward(deltas, matches, boxes, offsets, anchors, divisors, of_boxes, box_options)
        return grads

    return Differentiable(loss, _save, gradients, values=2)
