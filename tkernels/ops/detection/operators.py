"""Allocation, launches, and the wiring of the gradients."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tkernels._triton import tl
from tkernels.host.arguments import acc_dtype
from tkernels.host.operator import Differentiable, Operator, Outputs
from tkernels.launcher.choose import plan_on
from tkernels.launcher.execute import launch_kernel
from tkernels.launcher.kernel import Kernel
from tkernels.launcher.layout import Operand, as_matrix, operand
from tkernels.launcher.plan import Plan, Problem, Variant, ceil_div
from tkernels.ops.box_iou.api import KINDS
from tkernels.ops.detection.kernels.cross_entropy import ANCHOR_ENTROPIES, ENTROPY_GRADIENTS, MINE_NEGATIVES
from tkernels.ops.detection.kernels.focal import FOCAL_GRADIENTS, FOCAL_LOSSES
from tkernels.ops.detection.kernels.matching import BEST_ANCHORS, MATCH_ANCHORS, PAIR_GREEDILY, Candidates, Scene
from tkernels.ops.detection.kernels.regression import BOX_GRADIENTS, BOX_LOSSES, decoded_terms, encoded_terms
from tkernels.ops.detection.kernels.targets import BoxTargets, ClassTargets
from tkernels.ops.detection.kernels.totals import TOTAL_LOSSES
from tkernels.ops.detection.options import (
    PADDLE_EPSILON,
    PADDLE_MIN_IOU,
    PADDLE_RULES,
    Batch,
    BoxOptions,
    MatchOptions,
    RetinaNetOptions,
    SSDOptions,
    loss_dtype,
)


@Operator
def match_boxes(boxes: Tensor, offsets: Tensor, anchors: Tensor, options: MatchOptions) -> Outputs:
    images, count, _ = anchors.shape
    matches = anchors.new_empty((images, count), dtype=torch.int32)
    yield [matches]

    if matches.numel() == 0:
        return
    device = anchors.device
    rows = boxes.shape[0]
    is_paddle = options.rule in PADDLE_RULES
    dtype = acc_dtype(torch.promote_types(boxes.dtype, anchors.dtype))
    problem = Problem((images, count, ceil_div(rows, images)), dtype)
    common: dict[str, object] = {
        "scene": Scene(operand(boxes), operand(offsets), operand(anchors), rows, count),
        "EPSILON": PADDLE_EPSILON if is_paddle else 0,
        "enable_fp_fusion": False,
    }

    candidates = parts = None
    if options.rule != "threshold":
        plan = plan_on(BEST_ANCHORS, problem, device)
        parts = plan.grid[1]
        ious = boxes.new_empty((rows, parts), dtype=dtype)
        candidates = Candidates(ious, torch.empty_like(ious, dtype=torch.int32 if count < 2**31 else torch.int64))
        launch_kernel(BEST_ANCHORS, plan, device, candidates=candidates, **common)

    taken = torch.empty_like(matches, dtype=torch.int8) if is_paddle else None
    common |= {"candidates": candidates, "parts": parts, "matches": matches, "taken": taken}
    threshold, background_threshold = _thresholds(options)
    claims = None if is_paddle or options.rule == "threshold" else options.rule
    launch_kernel(
        MATCH_ANCHORS,
        plan_on(MATCH_ANCHORS, problem._replace(variant=Variant(mode=claims or "")), device),
        device,
        images=images,
        threshold=threshold,
        background_threshold=background_threshold,
        CLAIMS=claims,
        DTYPE=tl.float64 if dtype == torch.float64 else tl.float32,
        **common,
    )
    if is_paddle:
        launch_kernel(PAIR_GREEDILY, plan_on(PAIR_GREEDILY, problem, device), device, **common)


def _thresholds(options: MatchOptions) -> tuple[float, float]:
    if options.rule == "bipartite":
        return math.inf, math.inf
    min_iou = PADDLE_MIN_IOU if options.rule == "per_prediction" else 0.0
    return max(options.threshold, min_iou), options.background_threshold


class Totals(NamedTuple):
    """The first outputs of both losses."""

    classification: Tensor
    regression: Tensor
    divisors: Tensor  # [N]


class Mining(NamedTuple):
    """SSD's further outputs, each [N, M]: an anchor's largest logit, its rest, and whether it is a mined negative."""

    maxima: Tensor
    rests: Tensor
    mined: Tensor


class BoxSums(NamedTuple):
    """Of each program, as [N, tiles]."""

    partials: Tensor
    positives: Tensor


@Operator
def ssd_loss(batch: Batch, options: SSDOptions) -> Outputs:
    totals = _empty_totals(batch, options.reduction)
    maxima = totals.divisors.new_empty(batch.matches.shape)
    mining = Mining(maxima, torch.empty_like(maxima), torch.empty_like(maxima, dtype=torch.int8))
    yield [*totals, *mining]

    box_sums = _sum_box_losses(batch, totals, options.box)
    hardness = torch.empty_like(maxima)
    partials = _sum_class_losses(
        ANCHOR_ENTROPIES,
        batch,
        totals,
        maxima=maxima,
        rests=mining.rests,
        hardness=hardness,
        background=options.background,
    )
    mined_totals = torch.empty_like(totals.divisors)
    launch_kernel(
        MINE_NEGATIVES,
        plan_on(MINE_NEGATIVES, Problem(tuple(hardness.shape), hardness.dtype), hardness.device),
        hardness.device,
        hardness=hardness,
        positives=box_sums.positives,
        mined=mining.mined,
        totals=mined_totals,
        count=hardness.shape[1],
        parts=box_sums.positives.shape[1],
        ratio=options.negative_ratio,
        min_negatives=options.min_negatives,
        CEIL=options.ceil_mode,
    )
    _finish(totals, partials, mined_totals, box_sums, "batch" if options.reduction == "mean" else options.reduction)


@Operator
def retinanet_loss(batch: Batch, options: RetinaNetOptions) -> Outputs:
    totals = _empty_totals(batch, options.reduction)
    yield [*totals]

    box_sums = _sum_box_losses(batch, totals, options.box)
    partials = _sum_class_losses(FOCAL_LOSSES, batch, totals, **_focus(batch.logits, options))
    _finish(totals, partials, None, box_sums, "image" if options.reduction == "mean" else options.reduction)


def _empty_totals(batch: Batch, reduction: str) -> Totals:
    dtype = loss_dtype(batch.logits, batch.deltas)
    images = batch.logits.shape[:1]
    shape = images if reduction == "none" else ()
    return Totals(*(batch.logits.new_empty(size, dtype=dtype) for size in (shape, shape, images)))


def _empty_partials(plan: Plan, totals: Totals) -> Tensor:
    images = totals.divisors.shape[0]
    return totals.divisors.new_empty((images, plan.grid[0] // max(images, 1)))


def _sum_box_losses(batch: Batch, totals: Totals, options: BoxOptions) -> BoxSums:
    plan, common = _box_pass(BOX_LOSSES, batch, options)
    sums = BoxSums(_empty_partials(plan, totals), _empty_partials(plan, totals))
    launch_kernel(
        BOX_LOSSES,
        plan,
        batch.deltas.device,
        labels=operand(batch.truth.labels),
        classes=batch.logits.shape[2],
        **sums._asdict(),
        **common,
    )
    return sums


def _sum_class_losses(kernel: Kernel, batch: Batch, totals: Totals, **own: object) -> Tensor:
    plan, common = _class_pass(kernel, batch, batch.logits)
    partials = _empty_partials(plan, totals)
    launch_kernel(kernel, plan, partials.device, logits=operand(batch.logits), partials=partials, **common, **own)
    return partials


def _finish(totals: Totals, partials: Tensor, mined_totals: Tensor | None, box_sums: BoxSums, reduction: str) -> None:
    images, class_parts = partials.shape
    if images == 0:
        totals.classification.zero_()
        totals.regression.zero_()
        return
    launch_kernel(
        TOTAL_LOSSES,
        plan_on(TOTAL_LOSSES, Problem((images, class_parts), partials.dtype), partials.device),
        partials.device,
        class_partials=partials,
        mined_totals=mined_totals,
        box_partials=box_sums.partials,
        positives=box_sums.positives,
        images=images,
        class_parts=class_parts,
        box_parts=box_sums.partials.shape[1],
        REDUCTION=reduction,
        **totals._asdict(),
    )


def _box_pass(kernel: Kernel, batch: Batch, options: BoxOptions) -> tuple[Plan, dict[str, object]]:
    """The plan of a kernel over the deltas, and the arguments that the forward and the backward share."""
    images, count, _ = batch.deltas.shape
    boxes, _, offsets = batch.truth
    operands = operand(batch.matches), operand(boxes), operand(offsets), operand(batch.anchors)
    return plan_on(kernel, Problem((images, count), batch.deltas.dtype), batch.deltas.device), {
        "deltas": operand(batch.deltas),
        "targets": BoxTargets(*operands, boxes.shape[0], count),
        "TERMS": decoded_terms if options.loss in KINDS else encoded_terms,
        "KIND": options.loss,
        **options.weights._asdict(),
    }


def _class_pass(kernel: Kernel, batch: Batch, primary: Tensor) -> tuple[Plan, dict[str, object]]:
    """The same for a kernel that follows the memory of `primary`: the logits, or their gradient."""
    matrix, _ = as_matrix(primary, (2,))
    _, count, classes = primary.shape
    _, labels, offsets = batch.truth
    targets = ClassTargets(operand(batch.matches), operand(labels), operand(offsets), labels.shape[0], count, classes)
    # Down the anchors, a vector could run into the next image. Across, the matrix overlooks a lone anchor's stride.
    vectors = {"column_major": 1, "row_major": math.gcd(matrix.vector, primary.stride(1)), "peeled": matrix.vector}
    plan = plan_on(kernel, Problem(tuple(primary.shape), primary.dtype, Variant(matrix.direction)), primary.device)
    return plan, {"targets": targets, "VECTOR": vectors[matrix.access], "ACCESS": matrix.access}


def _focus(logits: Tensor, options: RetinaNetOptions) -> dict[str, object]:
    # A tile's run of fewer classes would leave lanes idle, and one of more could pass 2^31.
    is_flat = logits.itemsize == 2 and logits.is_contiguous() and 16 <= logits.shape[2] < 2**22
    square = options.gamma == 2
    return {"alpha": options.alpha, "gamma": options.gamma, "SQUARE": square, "FLAT": square and is_flat}


@Operator
def mined_entropy_backward(
    batch: Batch, divisors: Tensor, grad_output: Tensor, mining: Mining, options: SSDOptions
) -> Outputs:
    grads = torch.empty_like(batch.logits)
    yield [grads]
    own = {**mining._asdict(), "background": options.background}
    _write_class_grads(ENTROPY_GRADIENTS, batch, divisors, grad_output, grads, **own)


@Operator
def focal_loss_backward(batch: Batch, divisors: Tensor, grad_output: Tensor, options: RetinaNetOptions) -> Outputs:
    grads = torch.empty_like(batch.logits)
    yield [grads]
    _write_class_grads(FOCAL_GRADIENTS, batch, divisors, grad_output, grads, **_focus(batch.logits, options))


def _write_class_grads(
    kernel: Kernel, batch: Batch, divisors: Tensor, grad_output: Tensor, grads: Tensor, **own: object
) -> None:
    plan, common = _class_pass(kernel, batch, grads)
    launch_kernel(
        kernel,
        plan,
        grads.device,
        logits=(batch.logits,) if batch.logits.stride() == grads.stride() else operand(batch.logits),
        divisors=divisors,
        grad_output=_per_image(grad_output),
        grads=operand(grads),
        **common,
        **own,
    )


@Operator
def box_loss_backward(batch: Batch, divisors: Tensor, grad_output: Tensor, options: BoxOptions) -> Outputs:
    grads = torch.empty_like(batch.deltas)
    yield [grads]

    plan, common = _box_pass(BOX_GRADIENTS, batch, options)
    launch_kernel(
        BOX_GRADIENTS,
        plan,
        grads.device,
        divisors=divisors,
        grad_output=_per_image(grad_output),
        grads=operand(grads),
        PACKED=grads.is_contiguous(),
        **common,
    )


def _per_image(grad_output: Tensor) -> Operand:
    return grad_output, grad_output.stride(0) if grad_output.ndim else 0


class _Saved(NamedTuple):
    batch: Batch
    divisors: Tensor
    mining: Mining | None
    options: SSDOptions | RetinaNetOptions
    trains_logits: bool
    trains_deltas: bool


def _save(outputs: Sequence[Tensor], batch: Batch, options: SSDOptions | RetinaNetOptions) -> _Saved:
    _, _, divisors, *per_anchor = outputs
    mining = Mining(*per_anchor) if per_anchor else None
    return _Saved(batch, divisors, mining, options, batch.logits.requires_grad, batch.deltas.requires_grad)


def _gradients(grad_outputs: Sequence[Tensor | None], saved: _Saved) -> list[Tensor | None]:
    of_classes, of_boxes = grad_outputs
    logit_grads = delta_grads = None
    if saved.trains_logits and of_classes is not None:
        if saved.mining is None:
            (logit_grads,) = focal_loss_backward(saved.batch, saved.divisors, of_classes, saved.options)
        else:
            (logit_grads,) = mined_entropy_backward(
                saved.batch, saved.divisors, of_classes, saved.mining, saved.options
            )
    if saved.trains_deltas and of_boxes is not None:
        (delta_grads,) = box_loss_backward(saved.batch, saved.divisors, of_boxes, saved.options.box)
    return [logit_grads, delta_grads]


SSD_LOSS = Differentiable(ssd_loss, _save, _gradients, values=2)
RETINANET_LOSS = Differentiable(retinanet_loss, _save, _gradients, values=2)
