"""Small kernels, some wrong on purpose, and a way to launch them through the launcher."""

import torch
import triton
import triton.language as tl

from tkernels.launcher.execute import launch_kernel
from tkernels.launcher.kernel import Kernel
from tkernels.launcher.plan import Plan


def launch(function, programs=1, num_warps=4, **arguments):
    plan = Plan((programs,), triton.Config({}, num_warps=num_warps), "override", problem=None)
    launch_kernel(Kernel(function, tiling=None), plan, torch.device("cpu"), **arguments)


@triton.jit
def copy(source, destination, count, read_step, write_step, BLOCK: tl.constexpr):
    """Program p copies the block at p * read_step to p * write_step."""
    lane = tl.arange(0, BLOCK)
    values = tl.load(source + tl.program_id(0) * read_step + lane, lane < count)
    tl.store(destination + tl.program_id(0) * write_step + lane, values, lane < count)


def launch_copy(source, destination, programs=1, count=16, read_step=16, write_step=16, block=16, **options):
    steps = {"read_step": read_step, "write_step": write_step}
    launch(copy, programs, source=source, destination=destination, count=count, BLOCK=block, **steps, **options)


@triton.jit
def apply(left, right, out, FUNCTION: tl.constexpr, COUNT: tl.constexpr):
    lane = tl.arange(0, COUNT)
    tl.store(out + lane, FUNCTION(tl.load(left + lane), tl.load(right + lane)))


@triton.jit
def add_atomically(values, COUNT: tl.constexpr):
    lane = tl.arange(0, COUNT)
    tl.atomic_add(values + lane, lane.to(values.dtype.element_ty))
