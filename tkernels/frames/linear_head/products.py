"""The matrix products, which stay in cuBLAS."""

import itertools

import torch
from torch import Tensor

from tkernels.frames.linear_head.plan import parts
from tkernels.host.arguments import wide

# The side of the blocks in which factors are widened, where torch has no product that is wider than its factors.
CPU_BLOCK, DEVICE_BLOCK = 512, 2048


def add_product(total: Tensor, left: Tensor, right: Tensor, first: bool) -> None:
    """total += left @ right, where `total` may be float32 beside 16-bit factors. If `first`, it is only written."""
    beta = 0 if first else 1
    # torch's counter of FLOPs does not see `addmm_`, but a meta tensor has no other product of mixed types.
    if total.dtype == left.dtype and first:
        torch.mm(left, right, out=total)
    elif total.dtype == left.dtype:
        torch.addmm(total, left, right, out=total)
    elif total.is_meta:
        total.addmm_(left, right, beta=beta)
    elif total.dtype == torch.float32 and len(right) and _has_wide_product(left):
        torch.addmm(total, left, right, out_dtype=total.dtype, beta=beta, out=total)
    else:
        _add_widened(total, left, right, first)


def _has_wide_product(factor: Tensor) -> bool:
    if not factor.is_cuda:
        return False
    if factor.dtype == torch.float16:
        return not torch.backends.cuda.matmul.allow_fp16_accumulation
    return torch.cuda.get_device_capability(factor.device) >= (8, 0)


def _add_widened(total: Tensor, left: Tensor, right: Tensor, first: bool) -> None:
    side, dtype = CPU_BLOCK if total.is_cpu else DEVICE_BLOCK, wide(left.dtype)
    for rows, columns in itertools.product(*[parts(size, side) for size in total.shape]):
        block = total[rows, columns]
        sums = (block.zero_() if first else block).to(dtype)
        for inner in parts(len(right), side):
            sums.addmm_(left[rows, inner].to(dtype), right[inner, columns].to(dtype))
        if sums is not block:
            block.copy_(sums)
