"""The GPU that is measured on. Every line of the sweep and the benchmark that needs one is here."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
import torch
import triton
import triton.testing

from tkernels import _torch
from tkernels.catalog.spec import dtype_name
from tkernels.launcher.plan import gpu_for
from tkernels.offline.compiler import Target
from tkernels.perf.results import Peaks, Spread

Step = Callable[[], object]

MIN_SAMPLES = 10
# About 20 ms, which is longer than the host takes to make a call.
DELAY_CYCLES = 2**25


class GpuTimer:
    """It holds no CUDA object, so it can be sent to a worker process. A rehearsal replaces the class attributes."""

    cuda: Any = torch.cuda
    do_bench: Any = staticmethod(triton.testing.do_bench)
    driver: Any = triton.runtime.driver
    compiler = "inductor"
    # Many times any L2 cache, and large enough to fill the matrix units.
    copy_bytes = 2**29
    matrix_size = 8192
    wall_repeats = 50

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.gpu = gpu_for(device)

    def session(self) -> AbstractContextManager[Any]:
        """Every other method is called inside this."""
        return self.cuda.device(self.device)  # type: ignore[no-any-return]

    def target(self) -> Target:
        gpu = self.driver.active.get_current_target()
        shared_bytes = self.driver.active.utils.get_device_properties(self.device.index)["max_shared_mem"]
        return Target(f"sm_{gpu.arch}" if gpu.backend == "cuda" else gpu.arch, gpu, shared_bytes)

    def half_type(self) -> torch.dtype:
        return torch.bfloat16 if self.target().has_bfloat16 else torch.float16

    def free_bytes(self) -> int:
        self.cuda.empty_cache()
        return int(self.cuda.mem_get_info()[0])

    def is_capturing(self) -> bool:
        return bool(self.cuda.is_current_stream_capturing())

    def syncs(self, step: Step) -> bool:
        """Whether `step` makes the host wait, in which case it cannot be captured."""
        self.cuda.set_sync_debug_mode("error")
        try:
            step()
        except RuntimeError as error:
            if "synchronizing" not in str(error):
                raise
            return True
        finally:
            self.cuda.set_sync_debug_mode("default")
        return False

    @contextmanager
    def side_stream(self) -> Iterator[None]:
        """It starts late, so that a launch that strays to another stream runs before the work that it needs."""
        self.cuda.synchronize()
        with self.cuda.stream(self.cuda.Stream()):
            _torch.gpu_sleep(self.cuda, DELAY_CYCLES)
            yield
        self.cuda.synchronize()

    def capture(self, step: Step) -> tuple[Step, Any]:
        """A replay of `step`, free of the host's share, and the results that each replay overwrites."""
        step()
        graph = self.cuda.CUDAGraph()
        with self.cuda.graph(graph):
            results = step()
        return graph.replay, results

    def device_us(self, step: Step, milliseconds: float = 60) -> Spread:
        """By CUDA events, over `milliseconds` of runs that each start from a flushed L2, or longer for a slow step."""
        samples: list[float] = []
        while missing := max(MIN_SAMPLES - len(samples), 0):
            span = (missing + 1) * max(samples) if samples else milliseconds
            samples += self.do_bench(step, warmup=milliseconds / 4, rep=span, return_mode="all")
        return Spread(*(1e3 * np.quantile(samples, [0.5, 0.2, 0.8])).tolist())

    def wall_us(self, step: Step) -> Spread:
        """By the host's clock, per call, over five batches of calls made back to back."""
        batches = []
        for _ in range(5):
            self.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(self.wall_repeats):
                step()
            self.cuda.synchronize()
            batches.append(1e6 * (time.perf_counter() - start) / self.wall_repeats)
        _, low, median, high, _ = sorted(batches)
        return Spread(median, low, high)

    def peak_bytes(self, step: Step) -> int:
        """The most that `step` holds beyond its arguments."""
        self.cuda.reset_peak_memory_stats()
        before = self.cuda.memory_allocated()
        step()
        return int(self.cuda.max_memory_allocated() - before)

    def peaks(self) -> Peaks:
        source = torch.rand(self.copy_bytes // 4, device=self.device)
        destination = torch.empty_like(source)
        matrix = torch.randn(self.matrix_size, self.matrix_size, dtype=self.half_type(), device=self.device)
        return Peaks(
            copy_gigabytes_per_second=2
            * self.copy_bytes
            / self.device_us(lambda: destination.copy_(source)).median
            / 1e3,
            matmul_teraflops=2 * self.matrix_size**3 / self.device_us(lambda: matrix @ matrix).median / 1e6,
            matmul_dtype=dtype_name(matrix.dtype),
        )


def local_timer() -> GpuTimer | None:
    return GpuTimer(torch.device("cuda", torch.cuda.current_device())) if torch.cuda.is_available() else None
