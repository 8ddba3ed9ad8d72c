"""The passes over a batch, by the kernels. Each fills tensors that it is given; `twin.py` has the same in torch."""

import functools
from typing import Any

import torch
from torch import Tensor

from tkernels.blocks.reduction import finish, partials_for
from tkernels.host.arguments import wide
from tkernels.launcher.choose import plan_on
from tkernels.launcher.execute import launch_kernel
from tkernels.launcher.layout import VECTOR_BYTES, Matrix, as_matrix, flatten, operand
from tkernels.launcher.plan import Plan, Problem, gpu_for
from tkernels.ops.cross_entropy import sharding
from tkernels.ops.cross_entropy.kernels.tilings import (
    BACKWARD,
    COUNT,
    MERGE,
    ROWS,
    SHARES,
    TWO_MEANS,
    most_few,
    should_split,
)
from tkernels.ops.cross_entropy.options import Batch


def count(labels: Tensor, weight: Tensor | None, classes: int, ignore_index: int | None, counted: Tensor) -> None:
    """`counted` takes the summed weights and, if it has two elements, the number of rows."""
    walk, (walked,) = flatten(labels, labels)
    two_means = counted.ndim == 1
    plan = plan_on(COUNT, Problem((walk.total,), counted.dtype), labels.device)
    partials = counted.new_empty((2, *plan.grid)) if two_means else partials_for(counted, plan)
    launch_kernel(
        COUNT,
        plan,
        labels.device,
        labels=walked,
        weights=operand(weight),
        partials=partials,
        count=walk.total,
        sizes=walk.sizes,
        classes=classes,
        ignore_index=ignore_index,
        TWO_MEANS=two_means,
    )
    if two_means:
        _finish_two_means(None, partials, None, counted)
    else:
        finish(partials, counted, 1.0, None)


def forward(batch: Batch, loss: Tensor, kept: Tensor | None, counted: Tensor | None) -> None:
    matrix, arguments = _describe(batch)
    if _is_split(batch, matrix):
        _merge(batch, _shares(batch, matrix, arguments), loss, kept, counted)
    else:
        _whole_rows(batch, matrix, {**arguments, "upstream": None, "grads": None, "scale": 1.0}, loss, kept, counted)


def backward(batch: Batch, kept: Tensor, upstream: Tensor | None, scale: float, grad: Tensor) -> None:
    matrix, arguments = _describe(batch, grad, upstream)
    variant, constants = _variant(batch, matrix)
    plan = plan_on(BACKWARD, Problem(matrix.shape, grad.dtype, variant), grad.device)
    launch_kernel(BACKWARD, plan, grad.device, **arguments, **_divisor(batch), kept=kept, scale=scale, **constants)


def fused(batch: Batch, loss: Tensor, upstream: Tensor | None, scale: float, grad: Tensor) -> None:
    matrix, arguments = _describe(batch, grad, upstream)
    counted = batch.empty_counted()
    divided = batch if counted is None else batch._replace(divisor_tensor=counted)
    if _is_split(batch, matrix):
        kept = loss.new_empty((*batch.rows, 3))
        forward(batch, loss, kept, counted)
        backward(divided, kept, upstream, scale, grad)
        return
    if counted is not None:
        count(batch.target, batch.weight, batch.classes, batch.options.ignore_index, counted)
    _whole_rows(divided, matrix, {**arguments, "scale": scale}, loss, None, counted if batch.two_means else None)


def _is_split(batch: Batch, matrix: Matrix) -> bool:
    return batch.options.group is not None or should_split(matrix.shape, matrix.direction, gpu_for(batch.logits.device))


def _variant(batch: Batch, matrix: Matrix) -> tuple[str, dict[str, Any]]:
    """A plan's variant, and its constants. A thread takes a whole row if that is short and not whole vectors."""
    vectors = matrix.direction == "across" and matrix.vector * batch.logits.itemsize == VECTOR_BYTES
    few = batch.classes if 0 < batch.classes <= most_few(batch.logits.dtype) and not vectors else None
    return "few" if few else matrix.direction, {"FEW": few, "Z_LOSS": batch.options.z_loss is not None}


def _whole_rows(
    batch: Batch, matrix: Matrix, arguments: dict[str, Any], loss: Tensor, kept: Tensor | None, counted: Tensor | None
) -> None:
    logits, (variant, constants) = batch.logits, _variant(batch, matrix)
    if arguments["grads"] is not None:
        options = batch.options
        rich = any(x is not None for x in (options.softcap, options.spread, options.z_loss, batch.probabilities))
        variant += " gradient rich" if rich or len(arguments["grads"]) > 1 else " gradient"
    plan = plan_on(ROWS, Problem(matrix.shape, logits.dtype, variant), logits.device)
    outputs = _loss_outputs(batch, plan, loss, counted)
    constants["ONE_TILE"] = batch.classes <= plan.config.kwargs["COLUMNS"]
    launch_kernel(ROWS, plan, logits.device, **arguments, **outputs, **_divisor(batch), kept=kept, **constants)
    _finish(batch, outputs, loss, counted)


def _shares(batch: Batch, matrix: Matrix, arguments: dict[str, Any]) -> Tensor:
    logits, group = batch.logits, batch.options.group
    # Ranks must send equally many shares, whatever their class counts, so each sends one.
    variant = matrix.direction if group is None else f"{matrix.direction} unsplit"
    plan = plan_on(SHARES, Problem((matrix.rows.total, max(batch.classes, 1)), logits.dtype, variant), logits.device)
    shares = logits.new_empty((plan.grid[1], 4, *batch.rows), dtype=wide(logits.dtype))
    launch_kernel(SHARES, plan, logits.device, **arguments, shares=shares)
    return shares if group is None else sharding.gather(shares, group)


def _merge(batch: Batch, shares: Tensor, loss: Tensor, kept: Tensor | None, counted: Tensor | None) -> None:
    options = batch.options
    walk, (labels,) = flatten(_contiguous(batch.rows), batch.labels)
    plan = plan_on(MERGE, Problem((walk.total, len(shares)), shares.dtype), shares.device)
    outputs = _loss_outputs(batch, plan, loss, counted)
    launch_kernel(
        MERGE,
        plan,
        shares.device,
        shares=shares,
        labels=labels,
        weights=None if counted is None else operand(batch.weight),
        kept=kept,
        count=walk.total,
        sizes=walk.sizes,
        parts=len(shares),
        PARTS=plan.problem.bucket[1],
        classes=sharding.good_labels(batch),
        ignore_index=options.ignore_index,
        z_loss=options.z_loss or 0.0,
        z_loss_pointer=None if options.dials is None else options.dials[2],
        **outputs,
        **_divisor(batch),
    )
    _finish(batch, outputs, loss, counted)


def _describe(
    batch: Batch, grad: Tensor | None = None, upstream: Tensor | None = None
) -> tuple[Matrix, dict[str, Any]]:
    """The arguments of every kernel that reads logits."""
    logits, options = batch.logits, batch.options
    matrix, (labels, factors, slots, probabilities, grads) = as_matrix(
        logits, (options.dim,), batch.labels, upstream, _contiguous(batch.rows), batch.probabilities, grad
    )

    def beside(by_row: Any) -> Any:
        tensor, *strides = by_row
        if tensor.stride() == logits.stride():
            return (tensor,)
        return tensor, tensor.stride(options.dim), *(strides or [0])

    assert slots is not None
    unscaled = options.dials is None and options.logit_scale == 1
    arguments = {
        "logits": logits,
        "labels": labels,
        "probabilities": probabilities and beside(probabilities),
        "weights": None if batch.weight is None else (batch.weight, batch.weight.stride(0), batch.classes),
        "slots": slots[1:] or (0,),
        "ignore_index": options.ignore_index,
        "logit_scale": options.logit_scale,
        "softcap": options.softcap or 1.0,
        "z_loss": options.z_loss or 0.0,
        "on_target": options.on_target,
        "spread": options.spread or 0.0,
        "dials_pointer": options.dials,
        "FORM": "capped" if options.softcap is not None else "raw" if unscaled else "scaled",
        "SMOOTHED": options.spread is not None,
        **matrix.arguments,
        # Down a matrix, a vector would give each thread the state of several rows, and each row to several threads.
        "VECTOR": 1 if matrix.direction == "down" else matrix.vector,
    }
    return matrix, arguments if grads is None else {**arguments, "grads": beside(grads), "upstream": factors}


@functools.lru_cache(maxsize=256)
def _contiguous(shape: tuple[int, ...]) -> Tensor:
    return torch.empty(shape, device="meta")


def _divisor(batch: Batch) -> dict[str, Any]:
    return {
        "divisor": batch.options.divisor or 0.0,
        "divisor_pointer": batch.divisor_tensor,
        "TWO_MEANS": batch.two_means,
    }


def _loss_outputs(batch: Batch, plan: Plan, loss: Tensor, counted: Tensor | None) -> dict[str, Tensor | None]:
    if batch.two_means:
        partials, partial_counts = (loss.new_empty((2, *plan.grid)) for _ in range(2))
        return {"losses": None, "partials": partials, "partial_counts": partial_counts}
    losses, total = (loss, None) if batch.options.reduction == "none" else (None, loss)
    return {"losses": losses, "partials": partials_for(total, plan), "partial_counts": partials_for(counted, plan)}


def _finish(batch: Batch, outputs: dict[str, Tensor | None], loss: Tensor, counted: Tensor | None) -> None:
    partials, partial_counts = outputs["partials"], outputs["partial_counts"]
    if batch.two_means:
        _finish_two_means(partials, partial_counts, loss, counted)
    else:
        finish(partials, loss, batch.options.divisor or 0.0, batch.divisor_tensor, partial_counts, counted)


def _finish_two_means(
    partials: Tensor | None, partial_counts: Tensor | None, loss: Tensor | None, counted: Tensor | None
) -> None:
    assert partial_counts is not None
    count, device = partial_counts.shape[1], partial_counts.device
    plan = plan_on(TWO_MEANS, Problem((max(count, 1),), partial_counts.dtype), device)
    launch_kernel(
        TWO_MEANS,
        plan,
        device,
        partials=partials,
        partial_counts=partial_counts,
        loss=loss,
        counted=counted,
        count=count,
    )
