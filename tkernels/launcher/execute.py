"""Executors: what becomes of a planned launch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import triton

from tkernels.launcher.layout import footprint
from tkernels.launcher.plan import Plan

if TYPE_CHECKING:
    from tkernels.launcher.kernel import Kernel


class Launch(NamedTuple):
    kernel: "Kernel"
    plan: Plan
    device: torch.device
    arguments: dict[str, Any]

    @property
    def tensors(self) -> dict[str, torch.Tensor]:
        leading = {name: value[0] if isinstance(value, tuple) else value for name, value in self.arguments.items()}
        return {name: value for name, value in leading.items() if isinstance(value, torch.Tensor)}

    @property
    def least_bytes(self) -> int:
        """The traffic if each element that the launch needs moves once."""
        touched = self.kernel.sparse(self.arguments) if self.kernel.sparse else {}
        return sum(
            min(footprint(tensor), touched.get(name, tensor.numel()) * tensor.itemsize)
            for name, tensor in self.tensors.items()
        )


Executor = Callable[[Launch], None]


def run_on_gpu(launch: Launch) -> None:
    # Triton takes the current device and its current stream, wherever the tensors are.
    with torch.cuda.device(launch.device.index):
        launch.kernel.function[launch.plan.grid](**launch.arguments, **launch.plan.keywords)


def run_on_device(launch: Launch) -> None:
    kind = launch.device.type
    # With TRITON_INTERPRET set, @triton.jit gives no JITFunction and nothing can be compiled.
    if kind == "cuda" and isinstance(launch.kernel.function, triton.JITFunction):
        run_on_gpu(launch)
    elif kind in ("cpu", "cuda"):
        from tkernels.offline.interpreter import interpret

        interpret(launch.kernel.function, launch.plan.grid, {**launch.arguments, **launch.plan.keywords})
    elif kind != "meta":
        raise ValueError(f"the 'triton' backend takes GPU or CPU tensors; got a tensor on {launch.device}")


# Not thread-local: autograd runs a GPU backward on a thread of its own.
_executors: list[Executor] = [run_on_device]


def execute(launch: Launch) -> None:
    _executors[-1](launch)


@contextmanager
def executing_with(executor: Executor) -> Iterator[Executor]:
    """Send every launch to `executor`, and yield the one that it replaces."""
    _executors.append(executor)
    try:
        yield _executors[-2]
    finally:
        _executors.pop()


@contextmanager
def recording() -> Iterator[list[Launch]]:
    """Collect launches without running them, which leaves their outputs unwritten."""
    launches: list[Launch] = []
    with executing_with(launches.append):
        yield launches
