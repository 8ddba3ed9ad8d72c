"""Compile a recorded launch for a GPU that need not be present."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any, NamedTuple

import triton
from triton.backends.compiler import GPUTarget

from tkernels.launcher.interpreter.run import LANGUAGE_LOCK
from tkernels.launcher.kernel import Launch
from tkernels.offline.machine_code import AmdBinary, Binary, NvidiaBinary


class Target(NamedTuple):
    """`shared_bytes` is the most that one program may use, which Triton checks only on loading."""

    name: str
    gpu: GPUTarget
    shared_bytes: int

    @property
    def has_bfloat16(self) -> bool:
        """Older cards only emulate it, so their users train in float16."""
        return bool(self.gpu.backend != "cuda" or self.gpu.arch >= 80)


# KiB of shared memory for a program, by compute capability.
_SHARED = {75: 64, 80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 103: 227, 110: 227, 120: 99, 121: 99}
ARCHITECTURES = {f"sm_{sm}": Target(f"sm_{sm}", GPUTarget("cuda", sm, 32), size * 1024) for sm, size in _SHARED.items()}
ARCHITECTURES["gfx942"] = Target("gfx942", GPUTarget("hip", "gfx942", 64), 64 * 1024)
# Those that the tests compile every kernel for.
TARGETS = {name: ARCHITECTURES[name] for name in ("sm_75", "sm_80", "sm_89", "sm_90", "sm_100", "gfx942")}
MAX_THREADS = 1024


class TooLargeError(ValueError):
    """The kernel compiled, but its target could not load it."""


def find_target(name: str) -> Target:
    key = re.sub(r"^(?:sm)?_?(\d+)\.?(\d)a?$", r"sm_\1\2", name.strip().lower())
    if key not in ARCHITECTURES:
        raise ValueError(f"target must be one of {', '.join(ARCHITECTURES)}; got {name!r}")
    return ARCHITECTURES[key]


def require_compiler() -> None:
    if triton.knobs.runtime.interpret:
        raise ValueError("Triton cannot compile while TRITON_INTERPRET is set; unset it")


def compile_launch(launch: Launch, target: str | Target) -> Binary:
    """Compile with the specialisation of a real launch: alignment, integer widths, ones and Nones."""
    name, gpu, shared_limit = find_target(target) if isinstance(target, str) else target
    require_compiler()
    function = launch.kernel.function
    # Triton keeps binaries by device, so a name in that place keeps these apart from a real GPU's.
    driver = SimpleNamespace(
        get_current_device=lambda: name, get_current_stream=lambda device: 0, get_current_target=lambda: gpu
    )
    # The driver is one for all threads, so it is left alone where the launch's own GPU can answer.
    with LANGUAGE_LOCK, nullcontext() if launch.device.type == "cuda" else active_driver(driver):
        compiled = function.run(grid=launch.plan.grid, warmup=True, **launch.keywords)
    binary = NvidiaBinary(compiled) if gpu.backend == "cuda" else AmdBinary(compiled)
    threads = compiled.metadata.num_warps * gpu.warp_size
    if binary.shared_bytes > shared_limit or threads > MAX_THREADS:
        raise TooLargeError(
            f"{launch.kernel.name} needs {threads} threads and {binary.shared_bytes} bytes of shared memory; "
            f"{name} allows {MAX_THREADS} and {shared_limit}"
        )
    return binary


@contextmanager
def active_driver(driver: Any) -> Iterator[None]:
    # Reading the public `active` would start the real driver, which fails without a GPU.
    previous = triton.runtime.driver._active
    triton.runtime.driver.set_active(driver)
    try:
        yield
    finally:
        triton.runtime.driver.set_active(previous)
