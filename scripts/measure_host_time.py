"""Time the host's share of one small call, forward plus backward, behind a stub driver. No kernel runs.

The yardstick is a bare autograd.Function that allocates the same tensors and makes the same launches, with every
argument worked out beforehand. The two take turns in short batches, so that a busy machine slows both alike.
"""

import functools
import time
import timeit
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import torch
import triton
from tabulate import tabulate
from torch import Tensor

import tkernels as tk
from scripts.gpu_visit.stub_driver import StubDriver
from tkernels.catalog import OPS
from tkernels.catalog.spec import Arguments, Op, Sampler
from tkernels.launcher.execute import executing_with
from tkernels.launcher.gpu import run_on_gpu
from tkernels.launcher.kernel import Launch
from tkernels.offline.compiler import active_driver
from tkernels.perf.steps import launches_of

CALLS = {"hinge_loss": (4096,), "mean": (4096,), "nll_loss": (64, 64), "cross_entropy": (64, 64)}
BATCHES, BATCH = 201, 10


def bare(op: Op, arguments: Arguments) -> Callable[..., Tensor]:
    found = launches_of(op, arguments)
    known = {tensor.data_ptr() for tensor in arguments.values()}
    value = op.eager(**arguments)

    def prepared(passes: str) -> Callable[[], None]:
        launches = [launch for name, launch in found if name == passes]
        made = {x.data_ptr(): x for launch in launches for name, x in launch.tensors.items() if name != "grad_output"}
        # The pass's own result is allocated by the Function.
        scratch = [tensor for address, tensor in made.items() if address not in known][1:]
        known.update(made)
        return functools.partial(replay, launches, scratch)

    forward, backward = prepared("forward"), prepared("backward")

    class Bare(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *tensors: Tensor) -> Tensor:
            ctx.save_for_backward(*tensors)
            forward()
            return torch.empty_like(value)

        @staticmethod
        def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
            input, *others = ctx.saved_tensors
            backward()
            return torch.empty_like(input), *[None] * len(others)

    return lambda **tensors: Bare.apply(*tensors.values())


def replay(launches: Sequence[Launch], scratch: Sequence[Tensor]) -> None:
    for tensor in scratch:
        torch.empty_like(tensor)
    for launch in launches:
        launch.kernel.function[launch.plan.grid](**launch.keywords)


def measure(op: Op, shape: tuple[int, ...], driver: StubDriver) -> tuple[float, float]:
    """Microseconds a call: ours and the yardstick's, from the turn with the median ratio."""
    arguments = next(iter(op.cases.values())).make(Sampler(torch.float32, "cpu"), shape)
    steps = [functools.partial(op.step, way, arguments, torch.ones(())) for way in (op.function, bare(op, arguments))]
    launched = []
    for step in steps:
        driver.launched.clear()
        step()
        launched.append([launch[:2] for launch in driver.launched])
    if not launched[0] or launched[0] != launched[1]:
        raise RuntimeError(f"the yardstick of {op.name} makes other launches: {launched}")
    batches = [
        [timeit.timeit(step, driver.launched.clear, time.thread_time, BATCH) for step in steps] for _ in range(BATCHES)
    ]
    ours, theirs = sorted(batches, key=lambda pair: pair[0] / pair[1])[BATCHES // 2]
    return 1e6 * ours / BATCH, 1e6 * theirs / BATCH


def main() -> None:
    driver = StubDriver()
    # A CPU tensor's device has no index, so this makes it the current one.
    current = mock.patch.object(torch.cuda, "current_device", type(None))
    with active_driver(driver), current, executing_with(run_on_gpu), tk.configure(backend="triton", check=False):
        times = {name: measure(OPS[name], shape, driver) for name, shape in CALLS.items()}
    print(f"Host time behind a stub driver, with torch {torch.__version__} and Triton {triton.__version__}\n")
    rows = [[name, ours, theirs, ours / theirs] for name, (ours, theirs) in times.items()]
    print(tabulate(rows, ["op", "tkernels, us", "bare Function, us", "ratio"], floatfmt=["", ".0f", ".0f", ".2f"]))


if __name__ == "__main__":
    main()
