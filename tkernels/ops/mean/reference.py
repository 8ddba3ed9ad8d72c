from torch import Tensor

from tkernels.host.arguments import wide
from tkernels.ops.mean.options import Options


def wide_mean(input: Tensor, options: Options) -> Tensor:
    """The mean before it is rounded to `input`'s type, in which a loss scale of 65536 would not fit."""
    return input.to(wide(input.dtype)).mean(options.dims, options.keepdim).contiguous()
