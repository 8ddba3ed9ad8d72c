import torch
from torch import Tensor

from tkernels.host.operator import Operator, Outputs
from tkernels.launcher.choose import plan_on
from tkernels.launcher.execute import launch_kernel
from tkernels.launcher.layout import operand
from tkernels.launcher.plan import Problem
from tkernels.ops.detection.kernels.cross_entropy import ANCHOR_ENTROPIES, ENTROPY_GRADIENTS
from tkernels.ops.detection.kernels.mining import MINE_NEGATIVES
from tkernels.ops.detection.operators import stages
from tkernels.ops.detection.options import Batch, SSDOptions


@Operator
def ssd_loss(
    logits: Tensor,
    deltas: Tensor,
    matches: Tensor,
    boxes: Tensor,
    labels: Tensor,
    offsets: Tensor,
    anchors: Tensor,
    options: SSDOptions,
) -> Outputs:
    """The losses and divisors, then each anchor's largest logit and rest, and whether it is a mined negative."""
    batch = Batch(logits, deltas, matches, boxes, labels, offsets, anchors)
    results = stages.empty_totals(batch, options.reduction)
    maxima, rests = (results.divisors.new_empty(matches.shape) for _ in range(2))
    mined = torch.empty_like(maxima, dtype=torch.int8)
    yield [*results, maxima, rests, mined]

    (images, count), device = matches.shape, logits.device
    box_partials, positives = stages.sum_box_losses(batch, results, options)
    plan, common = stages.class_pass(ANCHOR_ENTROPIES, logits, matches, labels, offsets)
    partials, hardness = stages.partials_for(plan, results), torch.empty_like(maxima)
    launch_kernel(
        ANCHOR_ENTROPIES,
        plan,
        device,
        logits=operand(logits),
        maxima=maxima,
        rests=rests,
        hardness=hardness,
        partials=partials,
        background=options.background,
        **common,
    )
    mined_totals = torch.empty_like(results.divisors)
    launch_kernel(
        MINE_NEGATIVES,
        plan_on(MINE_NEGATIVES, Problem((images, count), hardness.dtype), device),
        device,
        hardness=hardness,
        positives=positives,
        mined=mined,
        totals=mined_totals,
        count=count,
        parts=positives.shape[1],
        ratio=options.negative_ratio,
        least=options.min_negatives,
        CEIL=options.ceil_mode,
    )
    reduction = "batch" if options.reduction == "mean" else options.reduction
    stages.finish(results, partials, mined_totals, box_partials, positives, reduction)


@Operator
def mined_entropy_backward(
    logits: Tensor,
    matches: Tensor,
    labels: Tensor,
    offsets: Tensor,
    divisors: Tensor,
    maxima: Tensor,
    rests: Tensor,
    mined: Tensor,
    grad_output: Tensor,
    options: SSDOptions,
) -> Outputs:
    grad = torch.empty_like(logits)
    yield [grad]

    plan, common = stages.class_pass(ENTROPY_GRADIENTS, grad, matches, labels, offsets)
    launch_kernel(
        ENTROPY_GRADIENTS,
        plan,
        logits.device,
        logits=stages.second_matrix(logits, grad),
        maxima=maxima,
        rests=rests,
        mined=mined,
        divisors=divisors,
        grad_output=stages.per_image(grad_output),
        grads=operand(grad),
        background=options.background,
        **common,
    )


LOSS = stages.differentiable(ssd_loss, mined_entropy_backward)
