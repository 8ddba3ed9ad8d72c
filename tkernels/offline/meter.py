"""Count what a call would do on a GPU, and catch wild accesses and races on the way."""

import weakref
from contextlib import AbstractContextManager, ExitStack
from typing import Any, NamedTuple, Self
from unittest import mock

import torch
import triton
from torch import Tensor

from tkernels._torch import TorchDispatchMode, tree_leaves
from tkernels.launcher.execute import execute, executing_with
from tkernels.launcher.kernel import Kernel, Launch
from tkernels.launcher.plan import Plan, Problem
from tkernels.launcher.tilings import STREAMING
from tkernels.offline import torch_model
from tkernels.offline.accesses import Trace
from tkernels.offline.torch_model import PoisonedMemory


class Event(NamedTuple):
    """One launch. A kernel's bytes are counted lane by lane; a torch op's are modelled."""

    name: str
    is_kernel: bool
    read: int
    written: int
    distinct: int


class Meter:
    """A context manager for one thread's work. Kernels that run on a GPU are counted, but their bytes are not.

    An access outside the kernel's arguments raises OutOfBoundsError. Memory from `torch.empty` is poisoned, so
    an output that a kernel leaves unwritten shows in the result.
    """

    def __init__(self) -> None:
        self.events: list[Event] = []
        self.races: list[str] = []
        self.syncs = 0
        self.matmul_flops = 0
        self.peak_bytes = 0
        self._live: dict[int, int] = {}
        self._in_kernel = False

    @property
    def launches(self) -> int:
        return len(self.events)

    @property
    def kernel_launches(self) -> int:
        return sum(event.is_kernel for event in self.events)

    @property
    def bytes(self) -> int:
        return sum(event.read + event.written for event in self.events)

    @property
    def live_bytes(self) -> int:
        return sum(self._live.values())

    def __enter__(self) -> Self:
        self._hooks = ExitStack()
        self._execute = self._hooks.enter_context(executing_with(self._on_launch))
        self._hooks.enter_context(PoisonedMemory())  # type: ignore[no-untyped-call]
        self._hooks.enter_context(_TorchOps(self))
        return self

    def __exit__(self, *exception: object) -> None:
        self._hooks.close()

    def _on_launch(self, launch: Launch) -> None:
        trace = Trace(launch.kernel.name, launch.tensors)
        self._in_kernel = True
        try:
            with trace.watching():
                self._execute(launch)
        finally:
            self._in_kernel = False
        self.events.append(Event(launch.kernel.name, True, trace.read, trace.written, trace.distinct_bytes()))
        self.races += trace.races()

    def _on_torch_op(self, op: Any, args: Any, options: dict[str, Any], outputs: list[Tensor]) -> None:
        # The interpreter keeps its own books with torch.
        if self._in_kernel:
            return
        inputs = _tensors((args, {name: value for name, value in options.items() if name != "out"}))
        self.matmul_flops += torch_model.matmul_flops(op, inputs)
        self.syncs += torch_model.waits_for_device(op, inputs)
        if moved := torch_model.traffic(op, inputs, outputs, options):
            self.events.append(Event(torch_model.name_of(op), False, *moved, sum(moved)))
        # By identity rather than address, so that meta tensors are counted too.
        given = [tensor.untyped_storage() for tensor in _tensors((args, options))]
        for storage in (output.untyped_storage() for output in outputs):
            if not any(storage is other for other in given):
                self._live[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self._live.pop, id(storage), None)
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)


class _TorchOps(TorchDispatchMode):
    def __init__(self, meter: Meter) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._meter = meter

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace == "torch_nn":
            # Registered as one op, but written in Python as many, and those are what a GPU would launch.
            with self:
                return op.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **(kwargs or {}))
        result = op(*args, **(kwargs or {}))
        self._meter._on_torch_op(op, args, kwargs or {}, _tensors(result))
        return result


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def adopting_kernels() -> AbstractContextManager[Any]:
    """Send another library's Triton launches through the launcher, so that they are interpreted and metered too.

    For CPU and meta tensors only: on a GPU, the launcher itself would come back here.
    """
    return mock.patch.object(triton.JITFunction, "run", _adopt)


def _adopt(function: Any, *positional: Any, grid: Any, warmup: bool, **named: Any) -> None:
    arguments = {**dict(zip(function.arg_names, positional, strict=False)), **named}
    sizes = tuple(grid(arguments) if callable(grid) else grid)
    # The library has planned its own launch, so the tiling and the problem are never consulted.
    plan = Plan(sizes, triton.Config({}), "override", Problem((), torch.float32))
    device = next(value.device for value in arguments.values() if isinstance(value, torch.Tensor))
    execute(Launch(Kernel(function, STREAMING), plan, device, arguments))
