"""torch's ops off the GPU: what each would cost there, and memory in which a write that is missing shows."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from tkernels._torch import TorchDispatchMode
from tkernels.launcher.layout import footprint
from tkernels.launcher.replay import ALLOCATIONS

_RESHAPES = {"_unsafe_view", "lift_fresh"}
# These take only a shape from their first argument, or overwrite it.
_FILLS = {
    "copy_",
    "fill_",
    "zero_",
    "full_like",
    "ones_like",
    "zeros_like",
    "new_full",
    "new_ones",
    "new_zeros",
}
_GATHERS = {"gather", "index", "index_select"}
_SCATTERS = {"index_add_", "index_put_", "scatter_", "scatter_add_"}


def name_of(op: Any) -> str:
    return str(op.overloadpacket.__name__)


def waits_for_device(op: Any, inputs: Sequence[Tensor]) -> bool:
    """Whether the host needs a value to go on: to return it, or to size an output."""
    if name_of(op) in ("index", "index_put", "index_put_"):
        return any(index.dtype == torch.bool for index in inputs[1:])
    return torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags


def matmul_flops(op: Any, inputs: Sequence[Tensor]) -> int:
    return 2 * inputs[-2].numel() * inputs[-1].shape[1] if name_of(op) in ("mm", "addmm", "addmm_") else 0


def traffic(
    op: Any, inputs: Sequence[Tensor], outputs: Sequence[Tensor], options: Mapping[str, Any]
) -> tuple[int, int] | None:
    """Bytes read and written, or None if the op launches nothing."""
    name = name_of(op)
    written = sum(map(footprint, outputs))
    if op.is_view or torch.Tag.inplace_view in op.tags or name in ALLOCATIONS | _RESHAPES or not written:
        return None
    sizes = [footprint(tensor) for tensor in inputs]
    if name in _FILLS or (name in ("addmm", "addmm_") and options.get("beta") == 0):
        sizes[0] = 0
    elif name in _GATHERS:
        sizes[0] = written
    elif name in _SCATTERS:
        sizes[0] = 0
        written = max(tensor.numel() for tensor in inputs[1:]) * inputs[0].itemsize
    elif name in ("nll_loss_forward", "nll_loss2d_forward"):
        sizes[0] = inputs[1].numel() * inputs[0].itemsize
    elif name in ("nll_loss_backward", "nll_loss2d_backward"):
        sizes[1] = 0
    return sum(sizes), written


class PoisonedMemory(TorchDispatchMode):
    """Fills what `torch.empty` gives. A caching allocator often hands out the right answer of an earlier call."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if name_of(op) in ALLOCATIONS:
            result.fill_(math.nan if result.is_floating_point() else 0x55)
        return result
