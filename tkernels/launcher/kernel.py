"""A Triton kernel with all that is needed to plan it, and one launch of it. Both are plain data."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from tkernels._triton import triton
from tkernels.launcher.fingerprint import fingerprint
from tkernels.launcher.layout import footprint
from tkernels.launcher.plan import Gpu, Grid, Plan, Problem

# Triton's default for fusing a product with a sum changes between releases. Without `debug` it drops a kernel's
# assertions, and with it, it would also test every 32-bit sum for overflow.
_OPTIONS = {"enable_fp_fusion": True, "debug": True, "sanitize_overflow": False}


@dataclass(frozen=True)
class Tiling:
    """A search space, the choice to make in it when nothing is tuned, and the grid that a choice needs.

    Every configuration in `space` must be correct for every problem. `unproven` gives further ones for a problem, whose
    programs wait for each other. Only a sweep tries those, since it alone survives a hang. `own_space` replaces
    the space for a problem that needs smaller tiles.
    """

    space: Sequence[triton.Config]
    heuristic: Callable[[Problem, Gpu], triton.Config]
    grid: Callable[[Problem, triton.Config, Gpu], Grid]
    unproven: Callable[[Problem], Sequence[triton.Config]] = lambda problem: ()
    own_space: Callable[[Problem], Sequence[triton.Config]] = lambda problem: ()

    def space_for(self, problem: Problem) -> Sequence[triton.Config]:
        return self.own_space(problem) or self.space

    def candidates(self, problem: Problem) -> list[triton.Config]:
        return [*self.space_for(problem), *self.unproven(problem)]


@dataclass(frozen=True, eq=False)
class Kernel:
    """
    Attributes:
        sparse: Maps a launch's arguments to the elements that it touches in tensors that it gathers or scatters.
        loss_fn: The device functions that a template's kernel is given.
    """

    function: Any
    tiling: Tiling
    sparse: Callable[[Mapping[str, Any]], Mapping[str, int]] | None = None
    loss_fn: tuple[Any, ...] = ()
    title: str | None = None

    @property
    def name(self) -> str:
        return self.title or str(self.function.fn.__name__)

    @functools.cached_property
    def fingerprint(self) -> str:
        return fingerprint(self.function.fn, *(function.fn for function in self.loss_fn))


def specialised(function: Any, tiling: Tiling, name: str, loss_fn: tuple[Any, ...]) -> Kernel:
    """A template's kernel for one loss. Its binaries have `name`, which is what a profiler shows."""
    return Kernel(triton.jit(function.fn, repr=lambda _: name), tiling, loss_fn=loss_fn, title=name)


class Launch(NamedTuple):
    kernel: Kernel
    plan: Plan
    device: torch.device
    arguments: dict[str, Any]

    @property
    def keywords(self) -> dict[str, Any]:
        """All that Triton is given."""
        return {**_OPTIONS, **self.arguments, **self.plan.keywords}

    @property
    def tensors(self) -> dict[str, torch.Tensor]:
        """By name. One inside a record has a name such as "reads.input"."""
        return {path: tensor for name, value in self.arguments.items() for path, tensor in _tensors(name, value)}

    @property
    def min_bytes(self) -> int:
        """The traffic if each element that the launch needs moves once."""
        touched = self.kernel.sparse(self.arguments) if self.kernel.sparse else {}
        return sum(
            min(footprint(tensor), touched.get(name, tensor.numel()) * tensor.itemsize)
            for name, tensor in self.tensors.items()
        )


def _tensors(path: str, value: Any) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield path, value
    elif isinstance(value, tuple):
        # An operand, which is a tensor and its strides, goes by its own name.
        names = getattr(value, "_fields", None) or ["", *map(str, range(1, len(value)))]
        for name, item in zip(names, value, strict=False):
            yield from _tensors(f"{path}.{name}" if name else path, item)
