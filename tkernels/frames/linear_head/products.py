"""The three matrix products, which stay in cuBLAS."""

from typing import NamedTuple

import torch
from torch import Tensor

from tkernels.frames.linear_head.planner import Sizes, padded
from tkernels.host.arguments import wide

CPU_BLOCK = 512


class Gradients(NamedTuple):
    input: Tensor | None
    weight: Tensor | None
    bias: Tensor | None


class Layer(NamedTuple):
    input: Tensor
    weight: Tensor
    bias: Tensor | None

    @property
    def sizes(self) -> Sizes:
        return Sizes(self.input.shape[0], self.weight.shape[1], self.weight.shape[0], self.input.dtype)

    def sliced(self, classes: slice) -> "Layer":
        return Layer(self.input, self.weight[classes], None if self.bias is None else self.bias[classes])

    def empty_logits(self, rows: int, is_wide: bool = False) -> Tensor:
        classes, dtype = self.weight.shape[0], wide(self.input.dtype) if is_wide else self.input.dtype
        return self.input.new_empty_strided((rows, classes), (padded(classes), 1), dtype=dtype)

    def unread_logits(self, is_wide: bool = False) -> Tensor:
        """With the shape and the type of all the logits, and no memory."""
        return self.empty_logits(0, is_wide).new_empty(()).expand(self.input.shape[0], self.weight.shape[0])

    def logits(self, rows: slice, workspace: Tensor) -> Tensor:
        input = self.input[rows]
        if workspace.dtype != input.dtype:
            logits = workspace[: len(input)] if self.bias is None else workspace[: len(input)].copy_(self.bias)
            _add_product(logits, input, self.weight.T, first=self.bias is None)
            return logits
        if self.bias is None:
            return torch.mm(input, self.weight.T, out=workspace[: len(input)])
        return torch.addmm(self.bias, input, self.weight.T, out=workspace[: len(input)])

    def pull_back(
        self,
        slopes: Tensor,
        rows: slice,
        into: Gradients,
        ignored: Tensor | None,
        factors: Tensor | None = None,
        adds_to_input: bool = False,
    ) -> None:
        """Add a chunk's share to each gradient. The head's take the tokens' `factors`, and the input's does not."""
        if into.input is not None:
            _add_product(into.input[rows], slopes, self.weight, first=not adds_to_input)
        input = self.input[rows]
        if into.weight is not None:
            if factors is not None:
                input = scale_rows(input, factors, torch.empty_like(input))
            # An ignored token's slopes are 0, but 0 times a NaN in its hidden state would reach the whole head.
            if ignored is not None:
                input = (
                    torch.where(ignored[rows], 0, input) if factors is None else input.masked_fill_(ignored[rows], 0)
                )
            _add_product(into.weight, slopes.T, input, first=rows.start == 0)
        if into.bias is not None:
            # The bias is the weight of one more input.
            ones = input.new_ones((len(input), 1)) if factors is None else factors.to(input.dtype).expand(len(input), 1)
            _add_product(into.bias[:, None], slopes.T, ones.contiguous(), first=rows.start == 0)


def ignored_rows(target: Tensor | None, ignore_index: int | None) -> Tensor | None:
    """A column that marks the ignored tokens, if there can be any. A token may have several labels."""
    if target is None or ignore_index is None:
        return None
    ignored = target.long() == ignore_index
    return ignored[:, None] if target.ndim == 1 else ignored.all(1, keepdim=True)


def scale_rows(values: Tensor, factors: Tensor, out: Tensor) -> Tensor:
    """values * factors, rounded once into `out`. A CPU would first make a wide copy of it all, so goes by blocks."""
    step = CPU_BLOCK if values.is_cpu else max(len(values), 1)
    for start in range(0, len(values), step):
        rows = slice(start, start + step)
        torch.mul(values[rows], factors if len(factors) == 1 else factors[rows], out=out[rows])
    return out


def _add_product(total: Tensor, left: Tensor, right: Tensor, first: bool) -> None:
    """total += left @ right, where `total` may be float32 beside 16-bit factors. If `first`, it is only written."""
    beta = 0 if first else 1
    if total.is_cuda and total.dtype != left.dtype:
        torch.addmm(total, left, right, out_dtype=total.dtype, beta=beta, out=total)
    elif total.dtype == left.dtype or total.is_meta:
        total.addmm_(left, right, beta=beta)
    else:
        # Only CUDA has a product that is wider than its factors. Blocks keep the widened copies small.
        if first:
            total.zero_()
        for start in range(0, len(right), CPU_BLOCK):
            inner = slice(start, start + CPU_BLOCK)
            widened = right[inner].to(total.dtype)
            for part, block in zip(total.split(CPU_BLOCK), left[:, inner].split(CPU_BLOCK), strict=True):
                part.addmm_(block.to(total.dtype), widened)
