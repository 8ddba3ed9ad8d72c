"""A tiling for kernels that are bound by arithmetic. It is reasoned from the hardware, not tuned on it."""

import torch
import triton

from tkernels.launcher.kernel import Tiling
from tkernels.launcher.plan import Gpu, Problem
from tkernels.launcher.tilings import WARP, block_grid, config


def _arithmetic_block(problem: Problem, gpu: Gpu) -> triton.Config:
    """Four elements a thread overlap their chains of dependent steps. Slopes in a and float64 have registers for fewer.

    ptxas spills a few registers if that fits one more block on a multiprocessor, so these choices keep each
    variant clear of such a threshold.
    """
    formula, has_slope_in_a = problem.variant.formula, problem.variant.rich
    if problem.dtype == torch.float64:
        return config(8, BLOCK=512 if has_slope_in_a and formula in ("value", "log") else 256)
    # 64-bit positions take the registers of the other two elements.
    if problem.shape[0] >= 2**31:
        return config(8, BLOCK=512)
    return config(4, BLOCK=256) if has_slope_in_a else config(8, BLOCK=1024)


# A small block skips more branches, and a single warp votes without a barrier. A large one has fewer partial sums.
ARITHMETIC = Tiling(
    [config(warps, BLOCK=warps * WARP * each) for warps, each in ((1, 4), (4, 2), (4, 4), (8, 1), (8, 2), (8, 4))],
    _arithmetic_block,
    block_grid,
)
