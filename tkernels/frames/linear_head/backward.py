"""The backward of the schedules whose slopes are ready. They need no formula, so every loss shares them."""

import torch
from torch import Tensor

from tkernels.frames.linear_head.planner import Wanted
from tkernels.frames.linear_head.products import Gradients, Layer, ignored_rows
from tkernels.frames.linear_head.sums import empty_gradients, empty_sums, present, settle
from tkernels.frames.rows.batch import Common
from tkernels.host.operator import Operator, Outputs


@Operator
def linear_head_from_slopes(
    input: Tensor,
    linear_weight: Tensor,
    linear_bias: Tensor | None,
    target: Tensor | None,
    slopes: Tensor,
    factors: Tensor,
    wanted: Wanted,
    common: Common,
) -> Outputs:
    """The tokens' factors go into the input, which is small. The slopes stay as they are, for a second backward."""
    layer = Layer(input, linear_weight, linear_bias)
    grads = empty_gradients(layer, wanted, (input.dtype,) * 3)
    yield present(grads)

    # In float16, only factors of at most 1 are safe in a product. The rest comes after it, in float32.
    narrow = input.dtype == torch.float16
    largest = torch.nn.functional.pad(factors.abs(), (0, 0, 0, 1), value=2.0**-100).amax(0, True) if narrow else None
    relative = factors if largest is None else factors / largest
    sums = empty_sums(layer, wanted, narrow, narrow, common.group, unless=grads)
    layer.pull_back(slopes, slice(0, None), sums, ignored_rows(target, common.ignore_index), relative)
    settle(sums, grads, factors, largest, common.group)


@Operator
def linear_head_from_sums(
    input_sum: Tensor | None,
    weight_sum: Tensor | None,
    bias_sum: Tensor | None,
    factors: Tensor,
    head_factor: Tensor,
    dtype: torch.dtype,
    common: Common,
) -> Outputs:
    sums = Gradients(input_sum, weight_sum, bias_sum)
    grads = Gradients(*[None if total is None else torch.empty_like(total, dtype=dtype) for total in sums])
    yield present(grads)
    # The ranks add up in place, and a second backward needs this rank's share again.
    if common.group is not None and input_sum is not None:
        sums = sums._replace(input=input_sum.clone())
    settle(sums, grads, factors, head_factor, common.group)
