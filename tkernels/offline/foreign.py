"""Send another library's Triton launches through the launcher, so that they are interpreted and metered like ours."""

from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch
import triton

from tkernels.launcher.execute import execute
from tkernels.launcher.kernel import Kernel, Launch
from tkernels.launcher.plan import Plan, Problem
from tkernels.launcher.tilings import STREAMING


def adopting_kernels() -> AbstractContextManager[Any]:
    """For CPU and meta tensors only: on a GPU, the launcher itself would come back here."""
    return mock.patch.object(triton.JITFunction, "run", _adopt)


def _adopt(function: Any, *positional: Any, grid: Any, warmup: bool, **named: Any) -> None:
    arguments = {**dict(zip(function.arg_names, positional, strict=False)), **named}
    sizes = tuple(grid(arguments) if callable(grid) else grid)
    # The library has planned its own launch, so the tiling and the problem are never consulted.
    plan = Plan(sizes, triton.Config({}), "override", Problem((), torch.float32))
    device = next(value.device for value in arguments.values() if isinstance(value, torch.Tensor))
    execute(Launch(Kernel(function, STREAMING), plan, device, arguments))
