import torch
from torch import Tensor

from tkernels.catalog.spec import LARGE, SMALL, Arguments, Case, Goal, Op, Sampler, Shape, Workload, rows_and_classes
from tkernels.launcher.layout import footprint
from tkernels.nn import NLLLoss
from tkernels.ops.nll.api import fused_nll_loss, nll_loss


def eager(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    ignore_index: int | None = -100,
    reduction: str = "mean",
    log_input: bool = True,
    dim: int = 1,
    normalizer: float | Tensor | None = None,
) -> Tensor:
    loss = torch.nn.functional.nll_loss(
        (input if log_input else input.log()).movedim(dim, 1).contiguous(),
        target.long(),
        weight,
        ignore_index=-100 if ignore_index is None else ignore_index,
        reduction=reduction if normalizer is None else "sum",
    )
    return loss if normalizer is None else loss / normalizer


def _plain(draw: Sampler, shape: Shape) -> Arguments:
    return {
        "input": draw.uniform(shape, -9, -0.1),
        "target": draw.integers(shape[:1] + shape[2:], 0, max(shape[1], 1)),
    }


def _weighted(draw: Sampler, shape: Shape) -> Arguments:
    arguments = _plain(draw, shape)
    # Some row must count, or torch's mean is NaN.
    arguments["target"].view(-1)[:1] = 0
    return {**arguments, "weight": draw.uniform(shape[1:2], 0.5, 2), "ignore_index": 1}


def _probabilities(draw: Sampler, shape: Shape) -> Arguments:
    return {
        "input": draw.uniform(shape, 0.01, 0.9),
        "target": draw.integers(shape[:-1], 0, max(shape[-1], 1)).int(),
        "ignore_index": None,
        "reduction": "none",
        "log_input": False,
        "dim": -1,
    }


def _min_traffic(arguments: Arguments) -> int:
    """Read each label and the one value that it picks, and write the gradient."""
    input: Tensor = arguments["input"]
    target: Tensor = arguments["target"]
    return footprint(target) + target.numel() * input.itemsize + footprint(input)


NLL_LOSS = Op(
    nll_loss,
    eager,
    fused=fused_nll_loss,
    module=NLLLoss,
    cases={
        "rows": Case((13, 101), _plain),
        "weighted": Case((3, 4, 1372), _weighted),
        "probabilities, unreduced": Case((3, 7, 10), _probabilities),
        "normalized": Case((37, 8), lambda draw, shape: {**_weighted(draw, shape), "normalizer": 21.5}),
    },
    workloads=[
        Workload("rows", torch.float32, lambda elements: (elements // 1000, 1000)),
        # In bfloat16, torch's own CUDA kernel loses count of this many rows, and would be no baseline.
        Workload("weighted", torch.float32, lambda elements: (max(elements // 21504, 1), 21, 32, 32)),
    ],
    min_traffic=_min_traffic,
    shape_of=rows_and_classes,
    axes="rows, classes and any further axes",
    ranks=range(2, 65),
    labels=(("target", -(10**9)),),
    flops=lambda arguments: 3 * arguments["target"].numel(),
    goals=[
        Goal("rows", "copy", 0.9, LARGE),
        Goal("rows", "eager", 0.95, LARGE),
        Goal("rows", "eager", 1 / 1.5, SMALL, clock="wall"),
    ],
)
