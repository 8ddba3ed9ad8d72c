"""Count a call that is too large to interpret.

Meta tensors of its shape give the launches, syncs, matmuls, peak memory and the bytes of torch's ops. The bytes of its
kernels come from a few rows of the real length.
"""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import torch

from tkernels._torch import TorchDispatchMode
from tkernels.catalog.spec import Op, Shape
from tkernels.launcher.execute import executing_with
from tkernels.launcher.kernel import Launch
from tkernels.launcher.plan import H100, Gpu
from tkernels.offline.meter import Meter
from tkernels.offline.torch_model import name_of
from tkernels.perf.results import Counts

# Off CUDA, these take a path with wide temporaries, which would triple Liger's peak, and with other roundings.
LIGER_AND_TORCH = ("liger_kernel.", "torch.nn.modules.linear_cross_entropy", "torch.nn.functional")
# The interpreter cannot run the kernels of its heads, so it takes that path only on meta tensors.
TRL = "trl.kernels.chunked"


class _CudaByName(str):
    """torch takes it for the device that it spells, and a baseline that reads its type for a GPU."""

    type = "cuda"


class _LikeCuda(TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace == "torch_nn":
            # Registered as one op, but written in Python as many.
            with self:
                return op.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **kwargs)
        # A baseline asks the device whether its labels are good, how many count, and whether its
        # `grad_output` is 1.
        if op in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.equal.default) and args[0].is_meta:
            return True if args[0].dtype == torch.bool or len(args) > 1 else 1
        if name_of(op) in ("mm", "addmm", "addmm_") and args[1].itemsize == 2:
            return _product(name_of(op), args, kwargs)
        return op(*args, **kwargs)


def _product(name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """As cuBLAS at its most accurate: summed in float32 and rounded once, to the factors' type or to a wider one."""
    out = args[0] if name == "addmm_" else kwargs.get("out")
    if out is not None and out.is_meta:
        return out
    terms = [arg.float() for arg in args if isinstance(arg, torch.Tensor)]
    scales = {key: value for key, value in kwargs.items() if key in ("alpha", "beta")}
    sums = torch.mm(*terms) if name == "mm" else torch.addmm(*terms, **scales)
    return sums.to(args[-1] if isinstance(args[-1], torch.dtype) else args[1].dtype) if out is None else out.copy_(sums)


@contextmanager
def as_on_cuda() -> Iterator[None]:
    """Send the baselines down their path for CUDA, on tensors that are not there."""

    def device(tensor: torch.Tensor) -> object:
        asking = sys._getframe(1).f_globals.get("__name__", "")
        real = super(torch.Tensor, tensor).device
        is_baseline = asking.startswith(LIGER_AND_TORCH) or (tensor.is_meta and asking.startswith(TRL))
        return _CudaByName(real.type) if is_baseline else real

    def device_module(device: Any = None, stock: Any = torch.get_device_module) -> object:
        """TRL makes its tensors' device the current one around a launch."""
        return SimpleNamespace(device=nullcontext) if isinstance(device, _CudaByName) else stock(device)

    with (
        mock.patch.object(torch.Tensor, "device", property(device)),
        mock.patch.object(torch, "get_device_module", device_module),
        mock.patch.object(torch.cuda, "is_available", return_value=True),
        mock.patch.object(torch.cuda, "get_device_capability", return_value=(9, 0)),
        _LikeCuda(),  # type: ignore[no-untyped-call]
    ):
        yield


MAX_INTERPRETED = 2**19
# Two rows are to this GPU what thousands are to an H100: enough not to be split.
SMALL_GPU = Gpu(H100.name, 1)


class Metered(NamedTuple):
    """`min_bytes` has, for each kernel, what its launches would move if each operand moved once."""

    meter: Meter
    min_bytes: Counter[str]


def small_shape(op: Op, shape: Shape) -> Shape:
    """A few rows. If those are still too many elements, the further axes of an image are cut, and then the rows."""
    sizes = list(op.few_rows(shape))
    while op.elements(sizes) > MAX_INTERPRETED:
        further = [axis for axis in range(2, len(sizes)) if sizes[axis] > 16]
        longest = max(further or range(len(sizes)), key=sizes.__getitem__)
        sizes[longest] = -(-sizes[longest] // 2)
    return tuple(sizes)


@contextmanager
def metering() -> Iterator[Metered]:
    def add_up(launch: Launch) -> None:
        min_bytes[launch.kernel.name] += launch.min_bytes
        execute(launch)

    min_bytes = Counter[str]()
    with Meter() as meter, executing_with(add_up) as execute:
        yield Metered(meter, min_bytes)


def meter_whole(prepare: Callable[[], Callable[[], object]]) -> Metered:
    with as_on_cuda():
        step = prepare()
        with metering() as metered:
            step()
    return metered


def counts(whole: Metered, few: Metered, scale: float | None) -> Counts:
    """`scale` is how many times as large the whole is. If both are one, this is what was counted.

    A linear head has none, since a few rows take another schedule. Each of its kernels is scaled by its own operands,
    and one that the few rows did not launch is taken to move each operand once.
    """
    parts = [(event, 1.0) for event in whole.meter.events if not event.is_kernel]
    parts += [
        (event, scale or whole.min_bytes[event.name] / few.min_bytes[event.name])
        for event in few.meter.events
        if event.is_kernel
    ]
    unseen = 0 if scale else sum(size for name, size in whole.min_bytes.items() if name not in few.min_bytes)
    moved = unseen + sum((event.read + event.written) * factor for event, factor in parts)
    distinct = unseen + sum(event.distinct * factor for event, factor in parts)
    return Counts(round(moved), round(distinct), whole.meter.launches, whole.meter.syncs, whole.meter.matmul_flops)
