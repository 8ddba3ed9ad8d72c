"""Time the default backend on CPU tensors against torch, forward plus backward, and count its scratch memory.

Times are the process's CPU time on one thread, so that other work on the machine matters little. Scratch is the peak
of the tensors that a step allocates, less the gradients that it returns, as a share of its largest input.
Give words to run only the rows whose title has one of them.
"""

import functools
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import tkernels as tk
from tkernels.offline.meter import Meter
from tkernels.perf.text import for_markdown

MIN_SECONDS, MIN_TURNS = 1.0, 5


class Row(NamedTuple):
    """`make` gives the arguments of both functions. Those that require a gradient get one."""

    title: str
    make: Callable[[], list[Tensor]]
    ours: Callable[..., Tensor]
    torchs: Callable[..., Tensor]


def cross_entropy(shape: tuple[int, ...], **options: float) -> Row:
    def make() -> list[Tensor]:
        return [torch.randn(shape, requires_grad=True), torch.randint(shape[1], shape[:1] + shape[2:])]

    title = " ".join(["cross_entropy", str(list(shape)), *(f"{name}={value}" for name, value in options.items())])
    return Row(title, make, *(functools.partial(module.cross_entropy, **options) for module in (tk, functional)))


ROWS = [
    cross_entropy((1000, 32000)),
    cross_entropy((1000, 32000), label_smoothing=0.1),
    cross_entropy((4096, 1000)),
    cross_entropy((4096, 1000), label_smoothing=0.1),
    cross_entropy((2**20, 10)),
    cross_entropy((2**20, 10), label_smoothing=0.1),
    cross_entropy((4, 21, 512, 512)),
    cross_entropy((64, 10)),
]


def step(function: Callable[..., Tensor], arguments: list[Tensor]) -> tuple[Tensor, ...]:
    return torch.autograd.grad(function(*arguments).sum(), [x for x in arguments if x.requires_grad])


def min_times(row: Row, arguments: list[Tensor]) -> list[float]:
    """The two functions take turns, so that both meet the same disturbances."""
    times: list[list[float]] = [[], []]
    while len(times[0]) < MIN_TURNS or sum(map(sum, times)) < MIN_SECONDS:
        for samples, function in zip(times, (row.ours, row.torchs), strict=True):
            start = time.process_time()
            step(function, arguments)
            samples.append(time.process_time() - start)
    return [min(samples) for samples in times]


def scratch(function: Callable[..., Tensor], arguments: list[Tensor]) -> float:
    with Meter() as meter:
        grads = step(function, arguments)
    return (meter.peak_bytes - sum(grad.nbytes for grad in grads)) / max(x.nbytes for x in arguments)


def measure(row: Row) -> list[str]:
    arguments = row.make()
    ours, torchs = min_times(row, arguments)
    shares = [f"{scratch(function, arguments):.2f}" for function in (row.ours, row.torchs)]
    return [row.title, f"{1e3 * ours:.2f}", f"{1e3 * torchs:.2f}", f"{ours / torchs:.2f}", *shares]


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    chosen = [row for row in ROWS if not sys.argv[1:] or any(word in row.title for word in sys.argv[1:])]
    headers = ["call", "ms", "torch's ms", "ratio", "scratch", "torch's scratch"]
    print(for_markdown((headers, [measure(row) for row in chosen])))
