"""What planning takes and gives. Nothing here holds a tensor."""

import functools
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
import triton

Grid = tuple[int, ...]
Source = Literal["override", "user cache", "shipped table", "heuristic"]

GRID_LIMITS = (2**31 - 1, 65535, 65535)


class Gpu(NamedTuple):
    name: str
    multiprocessors: int


H100 = Gpu("NVIDIA H100 80GB HBM3", 132)


class Problem(NamedTuple):
    """The work of one launch. `variant` tells apart uses of a kernel that want other configurations."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    variant: str = ""

    @property
    def bucket(self) -> tuple[int, ...]:
        """Sizes rounded up to powers of two, so that a new batch length finds its neighbours' entry."""
        return tuple(map(next_power_of_2, self.shape))


@dataclass(frozen=True)
class Plan:
    grid: Grid
    config: triton.Config
    source: Source

    @functools.cached_property
    def keywords(self) -> dict[str, int]:
        return dict(self.config.all_kwargs())


@functools.cache
def gpu_for(device: torch.device) -> Gpu:
    """CPU tensors get an H100's plans, so the kernel that is interpreted is one that ships.

    Meta tensors stand for this machine's GPU, if it has one.
    """
    if device.type == "cuda" or (device.type == "meta" and torch.cuda.is_available()):
        properties = torch.cuda.get_device_properties(device.index)
        return Gpu(properties.name, properties.multi_processor_count)
    return H100


# Triton's own two cost microseconds on the host, because they also serve inside kernels.
def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def next_power_of_2(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


def clamp(value: int, low: int, high: int) -> int:
    return max(low, min(value, high))
