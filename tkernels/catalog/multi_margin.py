import functools
import math
from typing import Any

import torch
from torch import Tensor

from tkernels.catalog.spec import LARGE, Arguments, Case, Goal, Op, Sampler, Shape, Workload, reduced
from tkernels.launcher.layout import footprint
from tkernels.nn import MultiMarginLoss
from tkernels.ops.multi_margin.api import fused_multi_margin_loss, multi_margin_loss


def eager(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    rule: str = "sum",
    margin: float = 1.0,
    squared: bool = False,
    ignore_index: int | None = -100,
    reduction: str = "mean",
    normalizer: float | Tensor | None = None,
) -> Tensor:
    counts = target.long() != (-100 if ignore_index is None else ignore_index)
    label = (target.long() * counts)[..., None]
    rivals = input.scatter(-1, label, -math.inf)
    rivals = rivals if rule == "sum" else rivals.max(-1, keepdim=True).values
    gaps = torch.relu(margin - input.gather(-1, label) + rivals)
    losses = (gaps.square() if squared else gaps).mean(-1) * counts
    losses = losses if weight is None else losses * weight[label[..., 0]]
    return reduced(losses, reduction, counts.sum() if normalizer is None and reduction == "mean" else normalizer)


def _torch_op(input: Tensor, target: Tensor, rule: str = "sum") -> Tensor:
    if rule != "sum":
        raise NotImplementedError("torch has only the sum")
    return torch.nn.functional.multi_margin_loss(input, target)


def _scores(draw: Sampler, shape: Shape, **options: Any) -> Arguments:
    return {"input": draw.normal(shape), "target": draw.integers(shape[:-1], 0, max(shape[-1], 1)), **options}


def _weighted(draw: Sampler, shape: Shape, **options: Any) -> Arguments:
    arguments = _scores(draw, shape, weight=draw.uniform(shape[-1:], 0.5, 2), margin=0.5, squared=True, **options)
    # Some row must count, or torch's mean is NaN.
    arguments["target"].view(-1)[:1] = 0
    return arguments


def _workload(case: str) -> Workload:
    return Workload(case, torch.float32, lambda elements: (max(elements // 1000, 1), 1000))


MULTI_MARGIN_LOSS = Op(
    multi_margin_loss,
    eager,
    fused=fused_multi_margin_loss,
    module=MultiMarginLoss,
    cases={
        "sum": Case((19, 101), _scores),
        "max": Case((19, 101), functools.partial(_scores, rule="max")),
        "weighted sum": Case((3, 5, 67), functools.partial(_weighted, ignore_index=1)),
        "weighted max, unreduced": Case((33, 10), functools.partial(_weighted, rule="max", reduction="none")),
    },
    workloads=[_workload("sum"), _workload("max")],
    min_traffic=lambda arguments: 2 * footprint(arguments["input"]) + footprint(arguments["target"]),
    axes="any rows and classes",
    ranks=range(1, 65),
    shape_of=lambda arguments: arguments["input"].shape,
    labels=(("target", -(10**9)),),
    options={"rule": ["sum", "max"], "margin": [0.0, 0.5, 2.0], "squared": [False, True]},
    flops=lambda arguments: 6 * arguments["input"].numel(),
    baselines={"torch op": lambda: _torch_op},
    goals=[
        Goal("sum", "copy", 0.9, LARGE, "fused"),
        Goal("sum", "torch op", 1.0, LARGE),
        Goal("max", "copy", 0.9, LARGE),
        Goal("max", "torch.compile", 1.0, LARGE),
    ],
)
