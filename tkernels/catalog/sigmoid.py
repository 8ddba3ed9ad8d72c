import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tkernels.catalog.spec import LARGE, Arguments, Case, Goal, Op, Sampler, Shape, Workload, reduced, streaming_bytes
from tkernels.nn import BCEWithLogitsLoss, SigmoidFocalLoss
from tkernels.ops.sigmoid import api

COCO_CLASSES = 91


def eager_binary(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    pos_weight: Tensor | None = None,
    reduction: str = "mean",
    normalizer: float | Tensor | None = None,
) -> Tensor:
    loss = torch.nn.functional.binary_cross_entropy_with_logits(
        input,
        target.to(input.dtype),
        weight,
        pos_weight=pos_weight,
        reduction=reduction if normalizer is None else "sum",
    )
    return loss if normalizer is None else loss / normalizer


def eager_focal(
    input: Tensor,
    target: Tensor,
    alpha: float | None = 0.25,
    gamma: float = 2.0,
    weight: Tensor | None = None,
    ignore_index: int | None = -100,
    reduction: str = "mean",
    normalizer: float | Tensor | None = None,
) -> Tensor:
    has_labels = target.ndim < input.ndim
    t = _one_hot(input, target) if has_labels else target.to(input.dtype)
    log_yes, log_no = torch.nn.functional.logsigmoid(input), torch.nn.functional.logsigmoid(-input)
    losses = -((t * log_no.exp() + (1 - t) * log_yes.exp()) ** gamma) * (t * log_yes + (1 - t) * log_no)
    losses = losses if alpha is None else losses * (alpha * t + (1 - alpha) * (1 - t))
    losses = losses if weight is None else losses * weight
    if has_labels and ignore_index is not None:
        counts = (target.long() != ignore_index)[..., None]
        if normalizer is None and reduction == "mean":
            normalizer = counts.sum() * input.shape[-1]
        losses = losses * counts
    return reduced(losses, reduction, normalizer)


def _one_hot(input: Tensor, labels: Tensor) -> Tensor:
    return (labels.long()[..., None] == torch.arange(input.shape[-1], device=input.device)).to(input.dtype)


def _torchvision() -> Callable[..., Any]:
    from torchvision.ops import sigmoid_focal_loss

    return lambda input, target: sigmoid_focal_loss(
        input, _one_hot(input, target) if target.ndim < input.ndim else target, reduction="mean"
    )


def _soft(draw: Sampler, shape: Shape, **options: Any) -> Arguments:
    return {"input": 2 * draw.normal(shape), "target": draw.uniform(shape, -0.5, 1.5).clamp(0, 1), **options}


def _hard(draw: Sampler, shape: Shape, **options: Any) -> Arguments:
    return {"input": 2 * draw.normal(shape), "target": draw.integers(shape, 0, 2).bool(), **options}


def _weighted(draw: Sampler, shape: Shape) -> Arguments:
    weight, pos_weight = draw.uniform((*shape[:-1], 1), 0.5, 2), draw.uniform(shape[-1:], 0.5, 4)
    return _soft(draw, shape, weight=weight, pos_weight=pos_weight, reduction="none")


def _labelled(draw: Sampler, shape: Shape) -> Arguments:
    return {"input": 2 * draw.normal(shape), "target": draw.integers(shape[:-1], -1, shape[-1])}


def _with_ignored(draw: Sampler, shape: Shape) -> Arguments:
    arguments = _labelled(draw, shape)
    # Some row must count, or torch's mean is NaN.
    arguments["target"].view(-1)[:1] = 0
    return arguments | {"weight": draw.uniform(shape[-1:], 0.5, 2), "ignore_index": 1, "alpha": None, "gamma": 1.5}


def _soft_with_options(draw: Sampler, shape: Shape) -> Arguments:
    return _soft(draw, shape, weight=draw.uniform(shape, 0.5, 2), alpha=0.75, gamma=0.5, reduction="none")


def _flat(elements: int) -> Shape:
    return (elements,)


def _anchors(elements: int) -> Shape:
    return max(elements // COCO_CLASSES, 1), COCO_CLASSES


BINARY_CROSS_ENTROPY = Op(
    api.binary_cross_entropy_with_logits,
    eager_binary,
    fused=api.fused_binary_cross_entropy_with_logits,
    module=BCEWithLogitsLoss,
    cases={
        "probabilities": Case((9, 1009), _soft),
        "bool targets": Case((301,), functools.partial(_hard, normalizer=77.0)),
        "weighted, unreduced": Case((7, 33), _weighted),
    },
    workloads=[Workload("probabilities", torch.float32, _flat), Workload("bool targets", torch.bfloat16, _flat)],
    min_traffic=streaming_bytes,
    axes="the shape of the logits",
    ranks=range(65),
    labels=(("target", 2),),
    traits=("cancels",),
    flops=lambda arguments: 30 * arguments["input"].numel(),
    goals=[
        Goal("probabilities", "copy", 0.9, LARGE, "fused"),
        Goal("probabilities", "torch.compile", 0.95, LARGE),
        Goal("probabilities", "eager", 1.8, LARGE),
    ],
)

SIGMOID_FOCAL_LOSS = Op(
    api.sigmoid_focal_loss,
    eager_focal,
    fused=api.fused_sigmoid_focal_loss,
    module=SigmoidFocalLoss,
    cases={
        "labels": Case((101, COCO_CLASSES), _labelled),
        "ignored labels": Case((3, 5, 7), _with_ignored),
        "probabilities": Case((301,), _soft),
        "soft, unreduced": Case((7, 33), _soft_with_options),
    },
    workloads=[
        Workload("labels", torch.float32, _anchors, real=(8 * 120087, COCO_CLASSES)),
        Workload("probabilities", torch.float32, _flat),
    ],
    min_traffic=streaming_bytes,
    axes="the shape of the logits",
    ranks=range(1, 65),
    shape_of=lambda arguments: arguments["input"].shape,
    labels=(("target", -(10**9)),),
    options={"alpha": [None, 0.0, 0.5], "gamma": [0.0, 0.5, 2.0, 3.0]},
    flops=lambda arguments: 40 * arguments["input"].numel(),
    baselines={"torchvision": _torchvision},
    goals=[
        Goal("labels", "copy", 0.9, LARGE, "fused"),
        Goal("labels", "torchvision", 10.0, LARGE),
        Goal("probabilities", "torch.compile", 0.95, LARGE),
    ],
)
