"""Run the workloads: timed on a GPU, counted on the CPU. The two kinds of figure never share a report."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
import triton
from torch import Tensor

import tkernels
from tkernels.launcher.plan import gpu_for
from tkernels.offline.meter import Meter
from tkernels.ops.spec import Op, Sampler, Workload
from tkernels.perf import timing
from tkernels.perf.results import AUTOGRAD, COMPILED, EAGER, FUSED, Counts, Report, Result

Kind = Literal["counted", "timed"]
Step = Callable[[], tuple[Tensor, ...]]

# Elements. Timed sizes go from bound by the host to many times the L2; counts settle long before that.
QUICK_SIZES = {"counted": (2**12, 2**17), "timed": (2**12, 2**26)}
FULL_SIZES = {"counted": (2**12, 2**16, 2**20), "timed": (2**12, 2**16, 2**20, 2**24, 2**26, 2**28)}
# Not 1, which would let a backward skip its multiplication.
UPSTREAM = 0.75


class WrongResultError(RuntimeError):
    pass


def run(
    ops: Sequence[Op],
    kind: Kind,
    device: torch.device,
    sizes: Sequence[int],
    track: Callable[[list[Any]], Any] = iter,
) -> Report:
    """`track` wraps the list of jobs, as a progress bar does."""
    jobs = [(op, workload, size) for op in ops for workload in op.workloads for size in sizes]
    with tkernels.configure(backend="triton", check=False):
        results = [_measure(op, workload, size, kind, device) for op, workload, size in track(jobs)]
    versions = {
        "tkernels": tkernels.__version__,
        "torch": str(torch.__version__),
        "triton": triton.__version__,
    }
    ceiling = timing.copy_gigabytes_per_second(device) if kind == "timed" else None
    return Report(kind, gpu_for(device).name, versions, ceiling, results)


def _measure(op: Op, workload: Workload, size: int, kind: Kind, device: torch.device) -> Result:
    shape = workload.shape(size)
    arguments = op.cases[workload.case].make(Sampler(workload.dtype, device), shape)
    dtype = str(workload.dtype).removeprefix("torch.")
    result = Result(op.name, workload.case, dtype, shape, op.floor_bytes(arguments))

    def through_autograd(function: Callable[..., Any]) -> Step:
        # The upstream gradient is made ahead, since in training it comes from the caller.
        upstream = torch.full_like(function(**arguments), UPSTREAM) if op.differentiable else None
        return functools.partial(op.step, function, arguments, upstream)

    with tkernels.configure(backend="reference"):
        ours = through_autograd(op.function)
        expected = ours()
    steps = {AUTOGRAD: ours}
    if op.fused is not None:
        steps[FUSED] = functools.partial(op.fused, **arguments, grad_output=UPSTREAM)
    steps[EAGER] = through_autograd(op.eager)
    if kind == "timed":
        # Each size gets code of its own, which is torch.compile at its best.
        torch.compiler.reset()
        steps[COMPILED] = through_autograd(torch.compile(op.eager, dynamic=False))

    for name, step in steps.items():
        if kind == "timed":
            actual = step()
            result.timed[name] = timing.time_step(step)
        else:
            with Meter() as meter:
                actual = step()
            distinct = sum(event.distinct for event in meter.events)
            result.counted[name] = Counts(meter.bytes, distinct, meter.launches, meter.syncs, meter.peak_bytes)
        if name in (AUTOGRAD, FUSED):
            _require_agreement(f"{name} {result.workload} {list(shape)}", actual, expected)
    return result


def _require_agreement(what: str, actual: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
    """By relative norm: a mean's gradients are so small that any absolute tolerance would accept zeros."""
    for got, wanted in zip(actual, expected, strict=True):
        tolerance = max(torch.finfo(got.dtype).eps, 1e-5) if got.is_floating_point() else 0.0
        error, size = float((got.double() - wanted.double()).norm()), float(wanted.double().norm())
        if not error <= tolerance * size:
            raise WrongResultError(f"{what} differs from its reference by {error:.3g}, in a norm of {size:.3g}")
