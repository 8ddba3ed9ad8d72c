"""Executors: what becomes of a planned launch."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from tkernels._triton import triton
from tkernels.launcher.gpu import run_on_gpu
from tkernels.launcher.kernel import Kernel, Launch
from tkernels.launcher.plan import Plan

Executor = Callable[[Launch], None]


def run_on_device(launch: Launch) -> None:
    kind = launch.device.type
    # With TRITON_INTERPRET set, @triton.jit gives no JITFunction and nothing can be compiled.
    if kind == "cuda" and isinstance(launch.kernel.function, triton.JITFunction):
        run_on_gpu(launch)
    elif kind in ("cpu", "cuda"):
        from tkernels.launcher.interpreter.run import interpret

        interpret(launch.kernel.function, launch.plan.grid, launch.keywords)
    elif kind != "meta":
        raise ValueError(f"the 'triton' backend takes GPU or CPU tensors; got a tensor on {launch.device}")


# Each with the one thread that it serves, or None for all: autograd runs a GPU backward on a thread of its own.
_executors: list[tuple[int | None, Executor]] = [(None, run_on_device)]


def reaches_gpu(device: torch.device) -> bool:
    """Whether a launch on `device` would go straight to its binary, with nothing that watches or redirects it."""
    executor = _executors[-1][1]
    is_direct = executor is run_on_gpu or (executor is run_on_device and device.type == "cuda")
    return is_direct and device.index == torch.cuda.current_device()


def launch_kernel(kernel: Kernel, plan: Plan, device: torch.device, /, **arguments: Any) -> None:
    if 0 not in plan.grid:
        execute(Launch(kernel, plan, device, arguments))


def execute(launch: Launch) -> None:
    _current_executor()(launch)


@contextmanager
def executing_with(executor: Executor, *, this_thread_only: bool = False) -> Iterator[Executor]:
    """Send launches to `executor`, and yield the one that it replaces."""
    entry = (threading.get_ident() if this_thread_only else None, executor)
    replaced = _current_executor()
    _executors.append(entry)
    try:
        yield replaced
    finally:
        _executors.remove(entry)


@contextmanager
def recording(*, this_thread_only: bool = False) -> Iterator[list[Launch]]:
    """Collect launches without running them, which leaves their outputs unwritten."""
    launches: list[Launch] = []
    with executing_with(launches.append, this_thread_only=this_thread_only):
        yield launches


def _current_executor() -> Executor:
    for thread, executor in _executors[::-1]:
        if thread is None or thread == threading.get_ident():
            return executor
    raise AssertionError("the first executor serves every thread")
