"""Times on a GPU."""

import time
from collections.abc import Callable

import torch
import triton.testing

from tkernels.perf.results import Times

WALL_REPEATS = 100
# Many times any L2 cache.
COPY_BYTES = 2**29


def time_step(step: Callable[[], object]) -> Times:
    """do_bench warms up, and flushes L2 before each run. The wall time also shows what the host adds."""
    median, low, high = triton.testing.do_bench(step, quantiles=[0.5, 0.2, 0.8])
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(WALL_REPEATS):
        step()
    torch.cuda.synchronize()
    return Times(1e3 * median, 1e3 * low, 1e3 * high, 1e6 * (time.perf_counter() - start) / WALL_REPEATS)


def copy_gigabytes_per_second(device: torch.device) -> float:
    """The ceiling of a memory-bound kernel, counting bytes read and bytes written."""
    source = torch.rand(COPY_BYTES // 4, device=device)
    destination = torch.empty_like(source)
    return 2 * COPY_BYTES / time_step(lambda: destination.copy_(source)).device_us / 1e3
