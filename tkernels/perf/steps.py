"""The ways to run an op, as calls that the benchmark and the sweep can repeat."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tkernels.launcher.execute import recording
from tkernels.ops.spec import Arguments, Op
from tkernels.perf.results import BOTH, FORWARD, FUSED

Step = Callable[[], Sequence[Tensor]]


def passes_of(op: Op) -> list[str]:
    """Training comes first: where passes share a tuned entry, that is the one that it should suit."""
    return [BOTH] * bool(op.differentiable) + [FUSED] * bool(op.fused) + [FORWARD]


def make_step(op: Op, function: Callable[..., Any], passes: str, arguments: Arguments, upstream: float) -> Step:
    """`function` is the op's own, or a peer's. The step returns values, then any gradients."""
    if passes == FUSED and op.fused:
        return functools.partial(op.fused, **arguments, grad_output=upstream)
    if passes == FORWARD:
        return lambda: values if isinstance(values := function(**arguments), tuple) else (values,)
    # The upstream gradient is made ahead, since in training it comes from the caller.
    with recording():
        seed = torch.full_like(function(**arguments), upstream)
    return functools.partial(op.step, function, arguments, seed)
