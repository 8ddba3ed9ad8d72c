from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tkernels.catalog.spec import Arguments, Case, Goal, Op, Sampler, Shape, Workload
from tkernels.host.arguments import acc_dtype
from tkernels.launcher.layout import footprint
from tkernels.nn import GammaNLLLoss
from tkernels.ops.gamma import api


def eager_gammaincc(a: Tensor, x: Tensor) -> Tensor:
    """This is torch.special.gammaincc. As in all of these, torch's backward raises if `a` requires a gradient."""
    return torch.igammac(a, x)


def eager_gammainc(a: Tensor, x: Tensor) -> Tensor:
    return torch.igamma(a, x)


def eager_log_gammaincc(a: Tensor, x: Tensor) -> Tensor:
    return torch.igammac(a, x).log()


def eager_log_gammainc(a: Tensor, x: Tensor) -> Tensor:
    return torch.igamma(a, x).log()


def eager_loss(
    concentration: Tensor,
    rate: Tensor,
    time: Tensor,
    event: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    normalizer: float | Tensor | None = None,
) -> Tensor:
    losses: Tensor = -torch.distributions.Gamma(concentration, rate, validate_args=False).log_prob(time)
    if event is not None:
        losses = torch.where(event.bool(), losses, -torch.igammac(concentration, rate * time).log())
    if weight is not None:
        losses = losses * weight
    if reduction == "none":
        return losses
    divisor = normalizer if normalizer is not None else losses.numel() if reduction == "mean" else 1
    return losses.sum() / divisor


def _levels(draw: Sampler, shape: Shape, least: float, ratio: float, count: int) -> Tensor:
    """Draws from a geometric ladder, as the tests' oracle pays for each different point."""
    return least * ratio ** draw.integers(shape, 0, count).to(acc_dtype(draw.dtype))


def _mixed(draw: Sampler, shape: Shape) -> tuple[Tensor, Tensor]:
    """a from 0.3 to 150, and x from far below it to far above, so that every block needs every branch."""
    a = _levels(draw, shape, 0.3, 2, 10)
    spread = _levels(draw, shape, 1 / 8, 1.7, 9)
    # x keeps within a few standard deviations of a, where neither tail underflows.
    return a, a * spread ** (1 + a / 3).rsqrt()


def _points(draw: Sampler, a: Tensor, x: Tensor) -> Arguments:
    return {"a": a.to(draw.dtype), "x": x.to(draw.dtype)}


def _transition(draw: Sampler, shape: Shape) -> Arguments:
    """Temme's branch alone."""
    a = _levels(draw, shape, 30, 2, 8)
    return _points(draw, a, a + a.sqrt() * (draw.integers(shape, -4, 5) / 2))


def _upper_tail(draw: Sampler, shape: Shape) -> Arguments:
    """The continued fraction alone, which is the longest branch."""
    a = _levels(draw, shape, 0.5, 1.5, 6)
    return _points(draw, a, a + _levels(draw, shape, 1.5, 1.2, 6))


def _broadcast(draw: Sampler, shape: Shape) -> Arguments:
    """A shape for each row, and an x for each column."""
    rows = (*shape[:-1], 1) if shape else ()
    return _points(draw, _levels(draw, rows, 0.6, 1.7, 6), _levels(draw, shape[-1:], 0.7, 1.6, 6))


def _censored(draw: Sampler, shape: Shape) -> Arguments:
    concentration, x = _mixed(draw, shape)
    rate = _levels(draw, shape, 0.3, 2, 2)
    floats = {"concentration": concentration, "rate": rate, "time": x / rate}
    return {name: value.to(draw.dtype) for name, value in floats.items()} | {"event": draw.integers(shape, 0, 2).bool()}


def _shared(draw: Sampler, shape: Shape) -> Arguments:
    """Weights, no censoring, and shared parameters. They fit badly, so that their gradients' sums do not cancel."""
    concentration, rate = _levels(draw, shape[-1:], 0.4, 2, 4), _levels(draw, (), 2, 1.3, 4)
    floats = {"concentration": concentration, "rate": rate, "time": _levels(draw, shape, 3, 1.2, 9)}
    floats["weight"] = draw.uniform(shape, 0.5, 2)
    return {name: value.to(draw.dtype) for name, value in floats.items()} | {"reduction": "none"}


def _min_traffic(arguments: Arguments) -> int:
    """Read every tensor, write both gradients, and, if unreduced, write the values and read their gradient."""
    tensors = [value for value in arguments.values() if torch.is_tensor(value)]
    count = torch.broadcast_tensors(*tensors)[0].numel()
    itemsize = tensors[0].itemsize if "a" in arguments else max(tensors[0].itemsize, 4)
    unreduced = 2 * count * itemsize if "a" in arguments or arguments.get("reduction") == "none" else 0
    return unreduced + sum(map(footprint, [*tensors, *tensors[:2]]))


def _workloads(*cases: str) -> list[Workload]:
    # Counts per element are the same for every program, and interpreting one takes a quarter of a second.
    return [Workload(case, torch.float32, lambda elements: (elements,), max_counted=1024) for case in cases]


def _op(function: Callable[..., Tensor], eager: Callable[..., Tensor], **fields: Any) -> Op:
    """The defaults are for the three functions that differ from `gammaincc` only in their last few operations."""
    defaults: dict[str, Any] = {
        "cases": {"mixed": _MIXED},
        "workloads": _workloads("mixed"),
        "differentiable": ("a", "x"),
        "traits": ("variant",),
    }
    axes = "the shape to which the arguments broadcast"
    return Op(function, eager, min_traffic=_min_traffic, axes=axes, ranks=range(65), **(defaults | fields))


_MIXED = Case((11, 95), lambda draw, shape: _points(draw, *_mixed(draw, shape)))
_TIMED = range(2**24, 2**24 + 1)

GAMMAINCC = _op(
    api.gammaincc,
    eager_gammaincc,
    fused=api.fused_gammaincc,
    cases={
        "mixed": _MIXED,
        "broadcast": Case((5, 67), _broadcast),
        "transition": Case((3, 35), _transition),
        "upper tail": Case((3, 35), _upper_tail),
    },
    traits=(),
    workloads=_workloads("mixed", "transition", "upper tail"),
    goals=[
        goal
        for case in ("mixed", "transition", "upper tail")
        for goal in (Goal(case, "eager", 8, _TIMED, "forward"), Goal(case, "eager", 4, _TIMED, "fused", "forward"))
    ],
)
GAMMAINC = _op(api.gammainc, eager_gammainc)
LOG_GAMMAINCC = _op(api.log_gammaincc, eager_log_gammaincc)
LOG_GAMMAINC = _op(api.log_gammainc, eager_log_gammainc)
GAMMA_NLL_LOSS = _op(
    api.gamma_nll_loss,
    eager_loss,
    fused=api.fused_gamma_nll_loss,
    module=GammaNLLLoss,
    cases={"censored": Case((11, 95), _censored), "shared parameters": Case((5, 67), _shared)},
    traits=(),
    workloads=_workloads("censored"),
    differentiable=("concentration", "rate"),
    labels=(("event", 2),),
)
