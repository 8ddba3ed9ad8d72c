from typing import Any

import torch
from torch import Tensor

from tkernels.catalog.spec import (
    LARGE,
    SMALL,
    Arguments,
    Case,
    Goal,
    Op,
    Sampler,
    Shape,
    Workload,
    reduced,
    streaming_bytes,
)
from tkernels.nn import HingeLoss
from tkernels.ops.hinge.api import fused_hinge_loss, hinge_loss


def eager(
    input: Tensor,
    target: Tensor,
    margin: float = 1.0,
    squared: bool = False,
    weight: Tensor | None = None,
    reduction: str = "mean",
    normalizer: float | Tensor | None = None,
) -> Tensor:
    sign = 2 * target.to(input.dtype) - 1
    # Of the cases, only those with int64 labels may hold -1.
    sign = sign.clamp(min=-1) if target.dtype == torch.int64 else sign
    losses = torch.relu(margin - sign * input)
    losses = losses.square() if squared else losses
    return reduced(losses if weight is None else losses * weight, reduction, normalizer)


def _ranking_loss(input: Tensor, target: Tensor, normalizer: float | None = None) -> Tensor:
    """torch's nearest op, which ranks each score against 0."""
    sign = 2 * target.to(input.dtype) - 1
    zero = input.new_zeros(()).expand_as(input)
    loss = torch.nn.functional.margin_ranking_loss(input, zero, sign, 1.0, reduction="sum" if normalizer else "mean")
    return loss / normalizer if normalizer else loss


def _scores(draw: Sampler, shape: Shape, labels: torch.dtype, **options: Any) -> Arguments:
    return {"input": draw.normal(shape), "target": draw.integers(shape, 0, 2).to(labels), **options}


def _signed(draw: Sampler, shape: Shape) -> Arguments:
    signs = 2 * draw.integers(shape, 0, 2) - 1
    return {"input": draw.normal(shape), "target": signs, "margin": 0.3, "squared": True, "reduction": "sum"}


def _weighted(draw: Sampler, shape: Shape) -> Arguments:
    return _scores(draw, shape, torch.int8, weight=draw.uniform(shape[-1:], 0.5, 2), reduction="none")


def _squared_weighted(draw: Sampler, shape: Shape) -> Arguments:
    weight = draw.uniform(shape, 0.5, 2)
    normalizer = draw.integers((), 50, 100)
    return _scores(draw, shape, torch.uint8, squared=True, weight=weight, normalizer=normalizer)


HINGE_LOSS = Op(
    hinge_loss,
    eager,
    fused=fused_hinge_loss,
    module=HingeLoss,
    cases={
        "float labels": Case((9, 1009), lambda draw, shape: _scores(draw, shape, draw.dtype)),
        "bool labels": Case((301,), lambda draw, shape: _scores(draw, shape, torch.bool, normalizer=77.0)),
        "squared": Case((3, 5, 7), _signed),
        "weighted, unreduced": Case((7, 33), _weighted),
        "squared, weighted": Case((11, 19), _squared_weighted),
    },
    workloads=[
        Workload("float labels", torch.float32, lambda elements: (elements,)),
        Workload("bool labels", torch.bfloat16, lambda elements: (elements,)),
    ],
    min_traffic=streaming_bytes,
    axes="the shape of the scores",
    ranks=range(65),
    labels=(("target", 2),),
    # A product, a difference, a maximum and a sum, and the gradient's product.
    options={"margin": [0.0, 0.5, 2.0], "squared": [False, True]},
    flops=lambda arguments: 5 * arguments["input"].numel(),
    baselines={"torch op": lambda: _ranking_loss},
    goals=[
        Goal("float labels", "copy", 0.9, LARGE, "fused"),
        Goal("float labels", "copy", 0.9, LARGE, traffic=14 / 12),
        Goal("float labels", "torch.compile", 1.25, LARGE),
        Goal("float labels", "torch op", 0.95, LARGE),
        Goal("float labels", "eager", 1.0, SMALL, clock="wall"),
    ],
)
