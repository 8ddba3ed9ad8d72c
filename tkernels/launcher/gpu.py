"""The one executor that needs a GPU."""

import functools
import inspect
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
import triton.language as tl
from torch import Tensor

if TYPE_CHECKING:
    from tkernels.launcher.execute import Launch

MOST_BINARIES_PER_PLAN = 64
# AMD's backend also compiles for the size of each tensor's storage, which `_traits` leaves out.
REMEMBERS = torch.version.hip is None

Getter = Callable[[dict[str, Any]], Sequence[Any]]


def run_on_gpu(launch: "Launch") -> None:
    """Triton takes longer to find a binary than a small kernel takes to run, so a plan remembers what it found."""
    kernel, plan, device, arguments = launch
    # Triton takes the current device and its current stream, wherever the tensors are.
    if device.index != torch.cuda.current_device():
        with torch.cuda.device(device.index):
            return run_on_gpu(launch)
    named = arguments | plan.keywords
    in_order, specialized = _getters(kernel)
    values = specialized(named)
    key = (kernel, device.index, *map(type, values), *_traits(values))
    if run := plan.binaries.get(key):
        run(*in_order(named))
        return
    binary = kernel.function.run(grid=plan.grid, warmup=False, **named)
    if REMEMBERS and len(plan.binaries) < MOST_BINARIES_PER_PLAN:
        plan.binaries[key] = binary[(*plan.grid, 1, 1)[:3]]


def _traits(values: Sequence[Any]) -> list[Any]:
    """At least all that Triton compiles for: a tensor's type and alignment, and any other value whole."""
    traits = []
    for value in values:
        if type(value) is tuple:
            traits += (len(value), *_traits(value))
        elif value is None or type(value) is int or not isinstance(value, Tensor):
            traits.append(value)
        else:
            traits += (value.dtype, value.data_ptr() % 16)
    return traits


@functools.cache
def _getters(kernel: Any) -> tuple[Getter, Getter]:
    """Of all the arguments in order, and of those that a binary depends on, which run-time floats are not."""
    names, annotations = kernel.function.arg_names, inspect.get_annotations(kernel.function.fn)
    fixed = [name for name in names if annotations.get(name) is not tl.float64]
    return operator.itemgetter(*names), operator.itemgetter(*fixed)
