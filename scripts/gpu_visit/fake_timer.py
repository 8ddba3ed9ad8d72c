"""A GPU for rehearsals. It replaces only what GpuTimer calls, so every line of GpuTimer runs. Its times are made up."""

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any
from unittest.mock import create_autospec

import torch
import triton.testing

from tkernels.launcher.execute import execute, recording
from tkernels.launcher.kernel import Launch
from tkernels.launcher.plan import Gpu, planning_for
from tkernels.offline.compiler import TARGETS
from tkernels.perf.timer import GpuTimer

FAKE_GPU = Gpu("a stand-in clock (no GPU)", 132)


class _Graph:
    """Like a CUDA graph, it holds launches with the very tensors that they had."""

    launches: Sequence[Launch] = ()

    def replay(self) -> None:
        for launch in self.launches:
            execute(launch)


@contextmanager
def _capture(graph: _Graph) -> Iterator[None]:
    with recording() as graph.launches:
        yield


def _checked(original: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """`fake`, but only for calls that `original` would accept."""
    return create_autospec(original, side_effect=fake)


def _cuda(**fakes: Callable[..., Any]) -> SimpleNamespace:
    return SimpleNamespace(**{name: _checked(getattr(torch.cuda, name), fake) for name, fake in fakes.items()})


class FakeGpuTimer(GpuTimer):
    cuda = _cuda(
        device=lambda device: planning_for(FAKE_GPU),
        empty_cache=lambda: None,
        mem_get_info=lambda: (2**30, 2**30),
        is_current_stream_capturing=lambda: False,
        set_sync_debug_mode=lambda mode: None,
        Stream=lambda: None,
        stream=lambda stream: nullcontext(),
        _sleep=lambda cycles: None,
        CUDAGraph=_Graph,
        graph=_capture,
        synchronize=lambda: None,
        reset_peak_memory_stats=lambda: None,
        memory_allocated=lambda: 0,
        max_memory_allocated=lambda: 2**14,
    )
    driver = SimpleNamespace(
        active=SimpleNamespace(
            get_current_target=lambda: TARGETS["sm_90"].gpu,
            utils=SimpleNamespace(
                get_device_properties=lambda index: {"max_shared_mem": TARGETS["sm_90"].shared_bytes}
            ),
        )
    )
    compiler = "aot_eager"
    copy_bytes = 2**22
    matrix_size = 256
    wall_repeats = 1

    def __init__(self) -> None:
        self.device = torch.device("cpu")
        self.gpu = FAKE_GPU

    def made_up_us(self, launch: Launch) -> float:
        """Depends on the configuration, so that a sweep has something to choose."""
        return 0.1 * math.prod(launch.plan.grid) + 8 / launch.plan.keywords["num_warps"]

    def do_bench(self, *arguments: Any, **options: Any) -> list[float]:
        inspect.signature(triton.testing.do_bench).bind(*arguments, **options)
        with recording() as launches:
            arguments[0]()
        milliseconds = (3 + sum(map(self.made_up_us, launches))) / 1e3
        # As many samples as Triton would take, up to a number that is enough for quantiles.
        count = min(max(int(options["rep"] / milliseconds), 1), 21)
        return [milliseconds * (0.99 + 0.001 * index) for index in range(count)]
