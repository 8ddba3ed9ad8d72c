"""The ways to run an op, as calls that the benchmark and the sweep can repeat."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tkernels._settings import configure
from tkernels.catalog.spec import Arguments, Op
from tkernels.launcher.execute import recording
from tkernels.launcher.kernel import Launch
from tkernels.perf.results import BOTH, FORWARD, FUSED

Step = Callable[[], Sequence[Tensor]]


def passes_of(op: Op) -> list[str]:
    """Training comes first: where passes share a tuned entry, that is the one that it should suit."""
    has = {BOTH: op.differentiable, FUSED: op.fused, FORWARD: True}
    return list(filter(has.get, has))


def make_step(op: Op, function: Callable[..., Any], passes: str, arguments: Arguments, grad_output: float) -> Step:
    """`function` is the op's own, or a baseline's. The step returns values, then any gradients."""
    if passes == FUSED and op.fused:
        return functools.partial(op.fused, **arguments, grad_output=grad_output)
    if passes == FORWARD:
        return lambda: values if isinstance(values := function(**arguments), tuple) else (values,)
    # `grad_output` is made ahead, since in training it comes from the caller.
    with recording():
        seed = torch.full_like(function(**arguments), grad_output)
    return functools.partial(op.step, function, arguments, seed)


def launches_of(op: Op, arguments: Arguments) -> list[tuple[str, Launch]]:
    """Each launch with its pass: "forward", "backward" or "fused". None runs, so meta tensors will do."""
    leaves = {name: arguments[name].detach().requires_grad_() for name in op.differentiable}
    passes = {}
    with configure(backend="triton", check=False, autotune=False):
        with recording() as passes["forward"]:
            value = op.function(**{**arguments, **leaves})
        if leaves:
            with recording() as passes["backward"]:
                torch.autograd.grad(value, list(leaves.values()), torch.empty_like(value))
        if op.fused is not None:
            with recording() as passes["fused"]:
                op.fused(**arguments)
    return [(name, launch) for name, launches in passes.items() for launch in launches]
