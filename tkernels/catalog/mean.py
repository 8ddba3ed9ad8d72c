from typing import Any

import torch
from torch import Tensor

from tkernels.catalog.spec import LARGE, Arguments, Case, Goal, Op, Shape, Workload
from tkernels.launcher.layout import footprint
from tkernels.ops.mean.api import fused_mean, mean


def eager(input: Tensor, dim: int | tuple[int, ...] | None = None, keepdim: bool = False) -> Tensor:
    return input.mean(dim, keepdim)


def _case(shape: Shape, **options: Any) -> Case:
    # Away from 0, where a mean cancels and its relative error says nothing.
    return Case(shape, lambda draw, shape: {"input": draw.normal(shape, mean=1.0), **options})


def _min_traffic(arguments: Arguments) -> int:
    """Read the input and write its gradient. Unless it is a scalar, write the result and read its gradient."""
    result = eager(**arguments)
    return 2 * footprint(arguments["input"]) + (2 * footprint(result) if result.ndim else 0)


MEAN = Op(
    mean,
    eager,
    fused=fused_mean,
    cases={
        "whole": _case((9, 1009)),
        "last axis": _case((5, 131), dim=-1),
        "first axis": _case((701, 12), dim=0, keepdim=True),
        "outer axes": _case((3, 5, 7), dim=(0, -1)),
    },
    workloads=[
        Workload("whole", torch.float32, lambda elements: (elements,)),
        Workload("last axis", torch.bfloat16, lambda elements: (max(elements // 4099, 1), 4099)),
        Workload("first axis", torch.float32, lambda elements: (elements // 256, 256)),
    ],
    min_traffic=_min_traffic,
    axes="the shape of the input",
    ranks=range(65),
    options={"keepdim": [False, True]},
    flops=lambda arguments: arguments["input"].numel(),
    goals=[
        Goal(case, against, speedup, LARGE)
        for case in ("whole", "first axis")
        for against, speedup in (("copy", 0.9), ("eager", 0.95))
    ],
)
