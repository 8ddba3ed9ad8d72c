"""A Triton kernel with all that is needed to plan it, and one launch of it. Both are plain data."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton

from tkernels.launcher.fingerprint import fingerprint
from tkernels.launcher.layout import footprint
from tkernels.launcher.plan import Gpu, Grid, Plan, Problem


@dataclass(frozen=True)
class Tiling:
    """A search space, the choice to make in it when nothing is tuned, and the grid that a choice needs.

    Every configuration in `space` must be correct for every problem.
    """

    space: Sequence[triton.Config]
    heuristic: Callable[[Problem, Gpu], triton.Config]
    grid: Callable[[Problem, triton.Config, Gpu], Grid]


@dataclass(frozen=True, eq=False)
class Kernel:
    """`sparse` maps a launch's arguments to the elements it touches in tensors that it gathers or scatters."""

    function: Any
    tiling: Tiling
    sparse: Callable[[Mapping[str, Any]], Mapping[str, int]] | None = None

    @property
    def name(self) -> str:
        return str(self.function.fn.__name__)

    @functools.cached_property
    def fingerprint(self) -> str:
        return fingerprint(self.function.fn)


class Launch(NamedTuple):
    kernel: Kernel
    plan: Plan
    device: torch.device
    arguments: dict[str, Any]

    @property
    def keywords(self) -> dict[str, Any]:
        """All that Triton is given. Its own default for fusing a product with a sum changes between releases."""
        return {"enable_fp_fusion": True, **self.arguments, **self.plan.keywords}

    @property
    def tensors(self) -> dict[str, torch.Tensor]:
        leading = {name: value[0] if isinstance(value, tuple) else value for name, value in self.arguments.items()}
        return {name: value for name, value in leading.items() if isinstance(value, torch.Tensor)}

    @property
    def least_bytes(self) -> int:
        """The traffic if each element that the launch needs moves once."""
        touched = self.kernel.sparse(self.arguments) if self.kernel.sparse else {}
        return sum(
            min(footprint(tensor), touched.get(name, tensor.numel()) * tensor.itemsize)
            for name, tensor in self.tensors.items()
        )
