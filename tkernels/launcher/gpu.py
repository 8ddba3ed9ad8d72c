"""The one executor that needs a GPU."""

import functools
import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tkernels._triton import tl, triton
from tkernels.launcher.kernel import Launch

# `_traits` must know all that Triton compiles for. It has been tested against these releases' rules, and leaves out the
# size of each tensor's storage, for which AMD's backend compiles too. Anywhere else, each launch is Triton's own call.
TESTED_RELEASES = ("3.6", "3.7", "3.8", "3.9")
REMEMBERS = torch.version.hip is None and ".".join(triton.__version__.split(".")[:2]) in TESTED_RELEASES

Getter = Callable[[dict[str, Any]], Sequence[Any]]


def run_on_gpu(launch: Launch) -> None:
    """Triton takes longer to find a binary than a small kernel takes to run, so a plan remembers what it found."""
    kernel, plan, device, _ = launch
    # Triton takes the current device and its current stream, wherever the tensors are.
    if device.index != torch.cuda.current_device():
        with torch.cuda.device(device.index):
            return run_on_gpu(launch)
    named = launch.keywords
    if run := plan.binaries.get(key := _key(launch, named)):
        run(*_getters(kernel)[0](named))
        return
    binary = kernel.function.run(grid=plan.grid, warmup=False, **named)
    if REMEMBERS:
        plan.binaries[key] = binary[(*plan.grid, 1, 1)[:3]]


def bound(launch: Launch) -> tuple[Callable[..., None], tuple[Any, ...]]:
    """The binary of a launch that has run, and its arguments in order. KeyError if it is not remembered."""
    named = launch.keywords
    return launch.plan.binaries[_key(launch, named)], tuple(_getters(launch.kernel)[0](named))


def _key(launch: Launch, named: dict[str, Any]) -> tuple[Any, ...]:
    _, constants, variables = _getters(launch.kernel)
    return launch.kernel, launch.device.index, constants(named), *_traits(variables(named))


def _traits(values: Sequence[Any]) -> list[Any]:
    """At least all that Triton compiles for, of values that are not constexpr."""
    traits: list[Any] = []
    # A tuple's items join the end of the queue, which is quicker than a call for each tuple.
    queue = [*values]
    for value in queue:
        kind = type(value)
        if kind is int:
            traits.append(_integer_traits(value))
        elif value is None or kind is float or kind is bool:
            traits.append(kind)
        elif isinstance(value, tuple):
            traits += (kind, len(value))
            queue += value
        elif isinstance(value, Tensor):
            traits += (value.dtype, value.data_ptr() % 16 == 0)
        else:
            # A string or a device function is compiled in.
            traits.append(value)
    return traits


@functools.lru_cache(maxsize=4096)
def _integer_traits(value: int) -> str:
    return f"{value == 1} {value % 16 == 0} {-(2**31) <= value < 2**31} {value < 2**63}"


@functools.cache
def _getters(kernel: Any) -> tuple[Getter, Getter, Getter]:
    """Of all the arguments in order, of the constexprs, and of the others but floats, which shape no binary."""
    names = kernel.function.arg_names
    annotations = inspect.get_annotations(kernel.function.fn)
    constants = [name for name in names if annotations.get(name) is tl.constexpr]
    variables = [name for name in names if name not in constants and annotations.get(name) is not tl.float64]
    return _getter(names), _getter(constants), _getter(variables)


def _getter(names: Sequence[str]) -> Getter:
    """`itemgetter` is quicker, but gives a tuple only for two names or more."""
    return operator.itemgetter(*names) if len(names) > 1 else lambda named: tuple([named[name] for name in names])
