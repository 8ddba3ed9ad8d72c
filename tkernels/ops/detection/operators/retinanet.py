from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tkernels.launcher.layout import operand
from tkernels.ops.detection.kernels.focal import FOCAL_GRADIENTS, FOCAL_LOSSES
from tkernels.ops.detection.operators import stages
from tkernels.ops.detection.options import RetinaNetOptions
from tkernels.ops.registration import Differentiable, Operator, Outputs


@Operator
def retinanet_loss(
    logits: Tensor,
    deltas: Tensor,
    matches: Tensor,
    boxes: Tensor,
    labels: Tensor,
    offsets: Tensor,
    anchors: Tensor,
    options: RetinaNetOptions,
) -> Outputs:
    batch = stages.Batch(logits, deltas, matches, boxes, labels, offsets, anchors)
    totals = stages.empty_totals(batch, options.reduction)
    yield [*totals]

    box_partials, positives = stages.sum_box_losses(batch, totals, options, smooth=False)
    plan, common = stages.sweep_classes(FOCAL_LOSSES, logits, matches, labels, offsets)
    partials = stages.partials_for(plan, totals)
    FOCAL_LOSSES.launch(plan, logits.device, logits=operand(logits), partials=partials, **_focus(options), **common)
    reduction = "image" if options.reduction == "mean" else options.reduction
    stages.finish(totals, partials, None, box_partials, positives, reduction)


@Operator
def focal_loss_backward(
    logits: Tensor,
    matches: Tensor,
    labels: Tensor,
    offsets: Tensor,
    divisors: Tensor,
    upstream: Tensor,
    options: RetinaNetOptions,
) -> Outputs:
    grad = torch.empty_like(logits)
    yield [grad]

    plan, common = stages.sweep_classes(FOCAL_GRADIENTS, grad, matches, labels, offsets)
    FOCAL_GRADIENTS.launch(
        plan,
        logits.device,
        logits=stages.beside(logits, grad),
        divisors=divisors,
        upstream=stages.per_image(upstream),
        grads=operand(grad),
        **_focus(options),
        **common,
    )


def _focus(options: RetinaNetOptions) -> dict[str, object]:
    return {"alpha": options.alpha, "gamma": options.gamma, "SQUARE": options.gamma == 2}


def _gradients(upstreams: Sequence[Tensor | None], kept: Sequence[Any], state: Any) -> list[Tensor | None]:
    (*tensors, divisors), (options, for_logits, for_deltas) = kept, state
    batch, (of_classes, of_boxes) = stages.Batch(*tensors), upstreams
    grads: list[Tensor | None] = [None, None]
    if for_logits and of_classes is not None:
        inputs = batch.logits, batch.matches, batch.labels, batch.offsets
        (grads[0],) = focal_loss_backward(*inputs, divisors, of_classes, options)
    if for_deltas and of_boxes is not None:
        grads[1] = stages.box_gradient(batch, divisors, of_boxes, options, smooth=False)
    return grads


LOSS = Differentiable(retinanet_loss, stages.keep, _gradients, values=2)
