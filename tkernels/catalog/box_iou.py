import functools
import math
from collections.abc import Callable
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
from tkernels.nn import BoxIoULoss
from tkernels.ops.box_iou.api import KINDS, box_iou_loss, fused_box_iou_loss


def eager(
    input: Tensor,
    target: Tensor,
    kind: str = "giou",
    weight: Tensor | None = None,
    eps: float = 1e-7,
    reduction: str = "mean",
    normalizer: float | Tensor | None = None,
) -> Tensor:
    """Without boolean indexing, which would wait for the device and break a graph."""
    x1, y1, x2, y2 = input.unbind(-1)
    left, top, right, bottom = target.unbind(-1)
    across, down = x2.minimum(right) - x1.maximum(left), y2.minimum(bottom) - y1.maximum(top)
    intersection = torch.where((across > 0) & (down > 0), across * down, 0)
    union = (x2 - x1) * (y2 - y1) + (right - left) * (bottom - top) - intersection
    losses = miss = 1 - intersection / (union + eps)
    width, height = x2.maximum(right) - x1.minimum(left), y2.maximum(bottom) - y1.minimum(top)
    if kind == "giou":
        losses = miss + (width * height - union) / (width * height + eps)
    if kind in ("diou", "ciou"):
        distance = ((x1 + x2) - (left + right)) ** 2 + ((y1 + y2) - (top + bottom)) ** 2
        losses = miss + distance / 4 / (width**2 + height**2 + eps)
    if kind == "ciou":
        v = (2 / math.pi * (torch.atan2(x2 - x1, y2 - y1) - torch.atan2(right - left, bottom - top))) ** 2
        losses = losses + (v / (miss + v + eps)).detach() * v
    return reduced(losses if weight is None else losses * weight, reduction, normalizer)


def _torchvision() -> Callable[..., Any]:
    from torchvision import ops

    losses = {"giou": ops.generalized_box_iou_loss, "ciou": ops.complete_box_iou_loss}
    return lambda input, target, kind="giou": losses[kind](input, target, reduction="mean")


def _pairs(draw: Sampler, shape: Shape, **options: Any) -> Arguments:
    """About three quarters of them overlap."""

    def boxes() -> Tensor:
        corner = draw.uniform((*shape, 2), 0, 6)
        return torch.cat([corner, corner + draw.uniform((*shape, 2), 1, 8)], -1)

    return {"input": boxes(), "target": boxes(), **options}


def _padded(draw: Sampler, shape: Shape) -> Arguments:
    return _pairs(draw, shape, kind="diou", weight=draw.uniform(shape, -1, 2).relu(), reduction="none")


def _workload(case: str, dtype: torch.dtype) -> Workload:
    return Workload(case, dtype, lambda elements: (elements // 4,))


BOX_IOU_LOSS = Op(
    box_iou_loss,
    eager,
    fused=fused_box_iou_loss,
    module=BoxIoULoss,
    cases={
        "giou": Case((3, 701), _pairs),
        "ciou": Case((301,), functools.partial(_pairs, kind="ciou")),
        "diou, padded, unreduced": Case((7, 33), _padded),
        "iou": Case((3, 5, 7), functools.partial(_pairs, kind="iou", normalizer=77.0)),
    },
    workloads=[_workload("giou", torch.float32), _workload("ciou", torch.float32)],
    min_traffic=functools.partial(streaming_bytes, width=4),
    axes="the shape of the boxes without their last axis",
    ranks=range(64),
    shape_of=lambda arguments: arguments["input"].shape[:-1],
    options={"kind": KINDS, "eps": [0.0, 2**-10]},
    flops=lambda arguments: 25 * arguments["input"].numel(),
    traits=("cancels",),
    baselines={"torchvision": _torchvision},
    goals=[
        Goal("giou", "copy", 0.9, range(LARGE.start // 4, LARGE.stop), "fused"),
        Goal("giou", "torch.compile", 1.0, range(LARGE.start // 4, LARGE.stop)),
        Goal("giou", "torchvision", 10.0, SMALL, clock="wall"),
        Goal("ciou", "torchvision", 10.0, SMALL, clock="wall"),
    ],
)
