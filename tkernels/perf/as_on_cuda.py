"""Send the baselines down their path for CUDA, on tensors that are not there."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch

from tkernels._torch import TorchDispatchMode
from tkernels.offline.torch_model import name_of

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
        # A baseline asks the device whether its labels are good, how many count, and whether its upstream gradient is
        # 1.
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
    def device(tensor: torch.Tensor) -> object:
        asking = sys._getframe(1).f_globals.get("__name__", "")
        real = super(torch.Tensor, tensor).device
        is_baseline = asking.startswith(LIGER_AND_TORCH) or (tensor.is_meta and asking.startswith(TRL))
        return _CudaByName(real.type) if is_baseline else real

    with (
        mock.patch.object(torch.Tensor, "device", property(device)),
        mock.patch.object(torch.cuda, "is_available", return_value=True),
        mock.patch.object(torch.cuda, "get_device_capability", return_value=(9, 0)),
        _LikeCuda(),  # type: ignore[no-untyped-call]
    ):
        yield
