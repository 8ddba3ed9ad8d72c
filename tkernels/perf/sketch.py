"""Count a call that is too large to interpret.

Meta tensors of its shape give the launches, syncs, products, peak memory and the bytes of torch's ops. The bytes of its
kernels come from a few rows of the real length.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tkernels.launcher.plan import H100, Gpu
from tkernels.offline.meter import Meter
from tkernels.ops.spec import Op, Shape
from tkernels.perf.results import Counts

MOST_INTERPRETED = 2**19
# Two rows are to this GPU what thousands are to an H100: enough not to be split.
SMALL_GPU = Gpu(H100.name, 1)
# Off CUDA, these peers take a path with wide temporaries, which would triple Liger's peak.
_ASK_FOR_CUDA = ("liger_kernel.", "torch.nn.modules.linear_cross_entropy", "torch.nn.functional")


def small_shape(op: Op, shape: Shape) -> Shape:
    """A few rows. If those are still too many elements, the further axes of an image are cut, and then the rows."""
    sizes = list(op.few_rows(shape))
    while op.elements(sizes) > MOST_INTERPRETED:
        further = [axis for axis in range(2, len(sizes)) if sizes[axis] > 16]
        longest = max(further or range(len(sizes)), key=sizes.__getitem__)
        sizes[longest] = -(-sizes[longest] // 2)
    return tuple(sizes)


class _Answering(TorchDispatchMode):
    """A peer asks the device whether its labels are good, how many count, and whether its upstream gradient is 1."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.equal.default) and args[0].is_meta:
            return True if args[0].dtype == torch.bool or len(args) > 1 else 1
        return op(*args, **(kwargs or {}))


class _CudaByName(str):
    """torch takes it for the device that it spells, and a peer that reads its type for a GPU."""

    type = "cuda"


@contextmanager
def _peers_as_on_cuda() -> Iterator[None]:
    def device(tensor: torch.Tensor) -> object:
        is_peer = sys._getframe(1).f_globals.get("__name__", "").startswith(_ASK_FOR_CUDA)
        return _CudaByName("meta") if is_peer and tensor.is_meta else super(torch.Tensor, tensor).device

    with (
        mock.patch.object(torch.Tensor, "device", property(device)),
        mock.patch.object(torch.cuda, "is_available", return_value=True),
        mock.patch.object(torch.cuda, "get_device_capability", return_value=(9, 0)),
    ):
        yield


def meter_whole(prepare: Callable[[], Callable[[], object]]) -> Meter:
    with _peers_as_on_cuda(), _Answering():  # type: ignore[no-untyped-call]
        step = prepare()
        with Meter() as meter:
            step()
    return meter


def counts(whole: Meter, few: Meter, scale: float) -> Counts:
    """`scale` is how many times as large the whole is. If both meters are one, this is what it counted."""
    parts = [(event, 1.0) for event in whole.events if not event.is_kernel]
    parts += [(event, scale) for event in few.events if event.is_kernel]
    moved = sum((event.read + event.written) * factor for event, factor in parts)
    distinct = sum(event.distinct * factor for event, factor in parts)
    return Counts(round(moved), round(distinct), whole.launches, whole.syncs, whole.product_flops)
