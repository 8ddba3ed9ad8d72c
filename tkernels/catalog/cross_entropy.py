import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tkernels.catalog.spec import LARGE, SMALL, Arguments, Case, Goal, Op, Sampler, Shape, Workload, rows_and_classes
from tkernels.launcher.layout import footprint
from tkernels.nn import CrossEntropyLoss
from tkernels.ops.cross_entropy.api import cross_entropy, fused_cross_entropy

VOCABULARIES = (32000, 50257, 128256, 262144)
IN_PLACE, LIGER_SCALED = "tkernels in place", "Liger, scaled"


def eager(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    ignore_index: int | None = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    dim: int = 1,
    normalizer: float | Tensor | None = None,
) -> Tensor:
    z = (input if logit_scale == 1 else input * logit_scale).movedim(dim, 1)
    z = z if softcap is None else softcap * torch.tanh(z / softcap)
    target = target.movedim(dim, 1) if target.is_floating_point() else target.long()
    ignored = -100 if ignore_index is None else ignore_index
    whole = not z_loss and normalizer is None
    loss = torch.nn.functional.cross_entropy(
        z,
        target,
        weight,
        ignore_index=ignored,
        reduction=reduction if whole else "none",
        label_smoothing=label_smoothing,
    )
    if whole:
        return loss
    counts = torch.ones_like(loss, dtype=torch.bool) if target.is_floating_point() else target != ignored
    z_terms = z_loss * z.logsumexp(1).square() * counts
    if reduction == "none":
        return loss + z_terms
    if reduction == "mean" and normalizer is None and weight is not None and not target.is_floating_point():
        return loss.sum() / weight[target[counts]].sum() + z_terms.sum() / counts.sum()
    total = (loss + z_terms).sum()
    return total if reduction == "sum" else total / (counts.sum() if normalizer is None else normalizer)


def _liger() -> Callable[..., Any]:
    from liger_kernel.ops.cross_entropy import LigerCrossEntropyFunction as Function

    return lambda input, target, softcap=None: Function.apply(input, target, None, -100, 0.0, 0.0, "mean", softcap)[0]


def _liger_scaled() -> Callable[..., Any]:
    """As under gradient accumulation or a loss scale."""
    liger = _liger()
    return lambda input, target, softcap=None: 0.5 * liger(input, target, softcap)


def _plain(draw: Sampler, shape: Shape) -> Arguments:
    return {"input": 2 * draw.normal(shape), "target": draw.integers(shape[:1] + shape[2:], 0, max(shape[1], 1))}


def with_every_option(arguments: Arguments, draw: Sampler, classes: int) -> Arguments:
    # Some row must count, or torch's mean is NaN.
    arguments["target"].view(-1)[:1] = 0
    options = {"ignore_index": 1, "label_smoothing": 0.1, "logit_scale": 0.7, "softcap": 3.0, "z_loss": 0.01}
    return {**arguments, "weight": draw.uniform((classes,), 0.5, 2), **options}


def _probabilities(draw: Sampler, shape: Shape) -> Arguments:
    return {
        "input": 2 * draw.normal(shape),
        "target": draw.normal(shape).softmax(-1),
        "weight": draw.uniform(shape[-1:], 0.5, 2),
        "reduction": "none",
        "dim": -1,
    }


def _min_traffic(arguments: Arguments) -> int:
    """Read the logits and the targets, and write the gradient."""
    return 2 * footprint(arguments["input"]) + footprint(arguments["target"])


def _vocabulary(classes: int, softcap: float | None = None) -> Workload:
    """Twice the elements, which are half as wide. A quick count takes two rows of the smaller vocabularies."""
    return Workload(
        "rows",
        torch.bfloat16,
        lambda elements: (max(2 * elements // classes, 2), classes),
        max_counted=1 if classes < 2**16 else 0,
        title=f"{classes} classes, capped" if softcap else f"{classes} classes",
        real=(8192, classes),
        options=(("softcap", softcap),) if softcap else (),
    )


def _goals(title: str) -> list[Goal]:
    return [
        Goal(title, "copy", 0.9, LARGE, "forward"),
        Goal(title, "torch.compile", 1.0, LARGE),
        Goal(title, LIGER_SCALED, 1.5, LARGE),
        Goal(title, "torch.compile", 1.25, LARGE, "fused"),
        Goal(title, "Liger", 1.25, LARGE, "fused"),
    ]


CROSS_ENTROPY = Op(
    cross_entropy,
    eager,
    fused=fused_cross_entropy,
    module=CrossEntropyLoss,
    cases={
        "rows": Case((19, 101), _plain),
        "every option": Case((3, 5, 67), lambda draw, shape: with_every_option(_plain(draw, shape), draw, shape[1])),
        "probabilities, unreduced": Case((3, 5, 40), _probabilities),
    },
    workloads=[
        *map(_vocabulary, VOCABULARIES),
        _vocabulary(256000, softcap=30.0),
        Workload("rows", torch.float32, lambda elements: (elements // 10, 10), max_counted=1024, title="10 classes"),
    ],
    min_traffic=_min_traffic,
    shape_of=rows_and_classes,
    axes="rows, classes and any further axes",
    ranks=range(2, 65),
    labels=(("target", -(10**9)),),
    options={
        "label_smoothing": [0.25, 1.0],
        "logit_scale": [-0.5, 1.5],
        "softcap": [1.5, 30.0],
        "z_loss": [0.0, 0.125],
    },
    flops=lambda arguments: 6 * arguments["input"].numel(),
    baselines={
        IN_PLACE: lambda: functools.partial(cross_entropy, inplace=True),
        "Liger": _liger,
        LIGER_SCALED: _liger_scaled,
    },
    unchecked=(LIGER_SCALED,),
    traits=("softmax",),
    goals=[
        *(goal for classes in VOCABULARIES for goal in _goals(f"{classes} classes")),
        Goal("256000 classes, capped", "copy", 0.9, LARGE, "forward"),
        Goal("10 classes", "eager", 1 / 1.5, SMALL, clock="wall"),
    ],
)
