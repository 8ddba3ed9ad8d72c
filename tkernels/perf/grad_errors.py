"""Measure a linear head's gradients against float64, on real values.

What a sum in 16 bits loses grows with the number of its chunks. The baselines take that number from the ratios of the
tokens, the hidden size and the classes, so a head with every size divided alike has as many chunks as the real one.
"""

import contextlib
from collections.abc import Callable
from typing import Any

from torch import Tensor

from tkernels._settings import configure
from tkernels.catalog.spec import Arguments, Op, Shape
from tkernels.perf.sketch import as_on_cuda
from tkernels.templates.linear_head.plan import DEFAULT_BUDGET

SHRINK = 32
# A mean for the hidden states, whose spread is 1. With one, the chunks' shares of a sum no longer cancel, so it
# outgrows them and rounds more of them away.
MEANS = {"centred states": 0.0, "states of mean 0.5": 0.5}


def small_shape(shape: Shape) -> Shape:
    return tuple(-(-size // SHRINK) for size in shape)


def measure(op: Op, function: Callable[..., Any], arguments: Arguments) -> dict[str, dict[str, float]]:
    """For each of MEANS. `function` is the op's own or a baseline's, and `arguments` have the small shape."""
    moved = {title: arguments | {op.primary: arguments[op.primary] + mean} for title, mean in MEANS.items()}
    return {title: _errors(op, given, _grads_as_on_a_gpu(op, function, given)) for title, given in moved.items()}


def _grads_as_on_a_gpu(op: Op, function: Callable[..., Any], arguments: Arguments) -> tuple[Tensor, ...]:
    is_cuda = arguments[op.primary].is_cuda
    if function is not op.function:
        with contextlib.nullcontext() if is_cuda else as_on_cuda():
            return _grads(op, function, arguments)
    # The budget shrinks with the logits. The reference has the kernels' schedules, and the interpreter is too slow.
    budget = arguments.get("memory_budget", DEFAULT_BUDGET) // SHRINK**2
    with configure(backend="triton" if is_cuda else "reference"):
        return _grads(op, function, arguments | {"memory_budget": budget})


def _grads(op: Op, function: Callable[..., Any], arguments: Arguments) -> tuple[Tensor, ...]:
    return op.step(lambda **given: function(**given).sum(), arguments, None)[1:]


def _errors(op: Op, arguments: Arguments, grads: tuple[Tensor, ...]) -> dict[str, float]:
    """For each gradient, the norm of its error as a share of its own."""
    exact = {name: x.double() for name, x in arguments.items() if isinstance(x, Tensor) and x.is_floating_point()}
    pairs = zip(op.differentiable, grads, _grads(op, op.eager, arguments | exact), strict=True)
    return {name: float((grad - wanted).norm() / wanted.norm()) for name, grad, wanted in pairs}
