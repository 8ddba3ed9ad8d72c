"""A schedule for kernels that are bound by arithmetic. It is reasoned from the hardware, not tuned on it."""

import torch
import triton

from tkernels.launcher.kernel import Schedule
from tkernels.launcher.plan import Gpu, Problem
from tkernels.launcher.schedules import WARP, block_grid, config


def _arithmetic_block(problem: Problem, gpu: Gpu) -> triton.Config:
    """Four elements a thread overlap their chains of dependent steps. In float64, even two would spill."""
    return config(8, BLOCK=256 if problem.dtype == torch.float64 else 1024)


# A small block skips more branches, and a single warp votes without a barrier. A large one has fewer partial sums.
ARITHMETIC = Schedule(
    [config(warps, BLOCK=warps * WARP * each) for warps, each in ((1, 4), (4, 2), (4, 4), (8, 1), (8, 2), (8, 4))],
    _arithmetic_block,
    block_grid,
)
