"""The three matrix products, which stay in cuBLAS."""

from typing import NamedTuple

import torch
from torch import Tensor

from tkernels.ops.linear_cross_entropy.planner import Tile, padded

CPU_BLOCK = 512


class Gradients(NamedTuple):
    input: Tensor | None
    weight: Tensor | None
    bias: Tensor | None


class Layer(NamedTuple):
    input: Tensor
    weight: Tensor
    bias: Tensor | None

    def empty_logits(self, rows: int, classes: int) -> Tensor:
        return self.input.new_empty_strided((rows, classes), (padded(classes), 1))

    def logits(self, tile: Tile, workspace: Tensor) -> Tensor:
        input, weight = self.input[tile.rows], self.weight[tile.classes]
        out = workspace[: len(input), : len(weight)]
        if self.bias is None:
            return torch.mm(input, weight.T, out=out)
        return torch.addmm(self.bias[tile.classes], input, weight.T, out=out)

    def pull_back(self, slopes: Tensor, tile: Tile, into: Gradients, ones: Tensor | None = None) -> None:
        """Add a tile's share to each gradient. The bias is the weight of one more input, `ones`."""
        rows, classes = tile
        if into.input is not None:
            _add_product(into.input[rows], slopes, self.weight[classes], first=classes.start == 0)
        if into.weight is not None:
            _add_product(into.weight[classes], slopes.T, self.input[rows], first=rows.start == 0)
        if into.bias is not None:
            ones = slopes.new_ones((len(slopes), 1)) if ones is None else ones
            _add_product(into.bias[classes, None], slopes.T, ones, first=rows.start == 0)


def _add_product(total: Tensor, left: Tensor, right: Tensor, first: bool) -> None:
    """total += left @ right, where `total` may be float32 beside 16-bit factors. If `first`, it is only written."""
    beta = 0 if first else 1
    if total.dtype == left.dtype:
        torch.addmm(total, left, right, beta=beta, out=total)
    elif total.is_cuda or total.is_meta:
        torch.addmm(total, left, right, total.dtype, beta=beta, out=total)
    else:
        # Only CUDA has a product that is wider than its factors. Blocks keep the widened copies small.
        if first:
            total.zero_()
        for start in range(0, len(right), CPU_BLOCK):
            inner = slice(start, start + CPU_BLOCK)
            widened = right[inner].to(total.dtype)
            for part, block in zip(total.split(CPU_BLOCK), left[:, inner].split(CPU_BLOCK), strict=True):
                part.addmm_(block.to(total.dtype), widened)
