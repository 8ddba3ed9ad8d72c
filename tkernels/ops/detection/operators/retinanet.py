import torch
from torch import Tensor

from tkernels.host.operator import Operator, Outputs
from tkernels.launcher.execute import launch_kernel
from tkernels.launcher.layout import operand
from tkernels.ops.detection.kernels.focal import FOCAL_GRADIENTS, FOCAL_LOSSES
from tkernels.ops.detection.operators import stages
from tkernels.ops.detection.options import Batch, RetinaNetOptions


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
    batch = Batch(logits, deltas, matches, boxes, labels, offsets, anchors)
    totals = stages.empty_totals(batch, options.reduction)
    yield [*totals]

    box_partials, positives = stages.sum_box_losses(batch, totals, options)
    plan, common = stages.class_pass(FOCAL_LOSSES, logits, matches, labels, offsets)
    partials = stages.partials_for(plan, totals)
    launch_kernel(
        FOCAL_LOSSES,
        plan,
        logits.device,
        logits=operand(logits),
        partials=partials,
        **_focus(logits, options),
        **common,
    )
    reduction = "image" if options.reduction == "mean" else options.reduction
    stages.finish(totals, partials, None, box_partials, positives, reduction)


@Operator
def focal_loss_backward(
    logits: Tensor,
    matches: Tensor,
    labels: Tensor,
    offsets: Tensor,
    divisors: Tensor,
    grad_output: Tensor,
    options: RetinaNetOptions,
) -> Outputs:
    grad = torch.empty_like(logits)
    yield [grad]

    plan, common = stages.class_pass(FOCAL_GRADIENTS, grad, matches, labels, offsets)
    launch_kernel(
        FOCAL_GRADIENTS,
        plan,
        logits.device,
        logits=stages.second_matrix(logits, grad),
        divisors=divisors,
        grad_output=stages.per_image(grad_output),
        grads=operand(grad),
        **_focus(logits, options),
        **common,
    )


def _focus(logits: Tensor, options: RetinaNetOptions) -> dict[str, object]:
    # A tile's run of fewer classes would leave lanes idle, and one of more could pass 2^31.
    is_flat = logits.itemsize == 2 and logits.is_contiguous() and 16 <= logits.shape[2] < 2**22
    square = options.gamma == 2
    return {"alpha": options.alpha, "gamma": options.gamma, "SQUARE": square, "FLAT": square and is_flat}


LOSS = stages.differentiable(retinanet_loss, focal_loss_backward)
