"""What planning takes and gives. Nothing here holds a tensor."""

import functools
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch

from tkernels._triton import triton

Grid = tuple[int, ...]
Pressure = Literal["low", "medium", "high"]
Source = Literal["override", "user cache", "shipped table", "heuristic"]

GRID_LIMITS = (2**31 - 1, 65535, 65535)


class Gpu(NamedTuple):
    name: str
    multiprocessors: int

    @property
    def slug(self) -> str:
        """The name as it appears in file names."""
        return re.sub(r"[^a-z0-9]+", "-", self.name.lower()).strip("-")


H100 = Gpu("NVIDIA H100 80GB HBM3", 132)


class Variant(NamedTuple):
    """Tells apart uses of a kernel that want other configurations.

    Attributes:
        direction: A matrix's memory order, "row_major" or "column_major", or "row_per_thread" for very short rows.
        mode: Which of a kernel's computations it is.
        gradient: Whether the launch also writes a gradient.
        register_pressure: How many registers it needs for each element, and so how few a thread should take.
        unsplit: Whether each row must stay within one program.
    """

    direction: str = ""
    mode: str = ""
    gradient: bool = False
    register_pressure: Pressure = "low"
    unsplit: bool = False

    def __str__(self) -> str:
        """As a table's key has it."""
        words = [
            self.direction,
            self.mode,
            "gradient" if self.gradient else "",
            "" if self.register_pressure == "low" else f"{self.register_pressure}_pressure",
            "unsplit" if self.unsplit else "",
        ]
        return " ".join(filter(None, words))


class Problem(NamedTuple):
    """The work of one launch."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    variant: Variant = Variant()

    @property
    def bucket(self) -> tuple[int, ...]:
        """Sizes rounded up to powers of two, so that a new batch length finds its neighbours' entry."""
        return tuple(map(next_power_of_2, self.shape))


@dataclass(frozen=True)
class Plan:
    """`borrowed` says how the table's entry differs from the problem's own key, if it does."""

    grid: Grid
    config: triton.Config
    source: Source
    problem: Problem
    borrowed: str = ""

    @property
    def origin(self) -> str:
        return f"{self.source} ({self.borrowed})" if self.borrowed else self.source

    @functools.cached_property
    def keywords(self) -> dict[str, int]:
        return dict(self.config.all_kwargs())

    @functools.cached_property
    def binaries(self) -> dict[object, Callable[..., None]]:
        """What `launcher.gpu` has launched for this plan."""
        return {}


_pretended = [H100]


def gpu_for(device: torch.device) -> Gpu:
    """Tensors that are not on a GPU get an H100's plans, so the kernel that is interpreted is one that ships."""
    return _installed_gpu(device.index) if device.type == "cuda" else _pretended[-1]


@contextmanager
def planning_for(gpu: Gpu) -> Iterator[None]:
    """Plan CPU and meta tensors for `gpu` instead."""
    _pretended.append(gpu)
    try:
        yield
    finally:
        _pretended.pop()


@functools.cache
def _installed_gpu(index: int | None) -> Gpu:
    properties = torch.cuda.get_device_properties(index)
    return Gpu(properties.name, properties.multi_processor_count)


# Triton's own two cost microseconds on the host, because they also serve inside kernels.
def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def next_power_of_2(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


def clamp(value: int, low: int, high: int) -> int:
    return max(low, min(value, high))
