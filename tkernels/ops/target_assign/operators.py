import math

import torch
from torch import Tensor

from tkernels.host.operator import Operator, Outputs
from tkernels.launcher.choose import plan_on
from tkernels.launcher.execute import launch_kernel
from tkernels.launcher.layout import VECTOR_BYTES, operand
from tkernels.launcher.plan import Problem, ceil_div
from tkernels.ops.target_assign.kernels import MATCHES, NEGATIVES, slice_width
from tkernels.ops.target_assign.options import TargetAssignOptions, require_fit


@Operator
def target_assign(
    input: Tensor,
    matches: Tensor,
    offsets: Tensor,
    negatives: Tensor | None,
    negative_offsets: Tensor | None,
    options: TargetAssignOptions,
) -> Outputs:
    (rows, period, width), (images, priors) = input.shape, matches.shape
    out = input.new_empty((images, priors, width))
    weights = input.new_empty((images, priors, 1), dtype=torch.float32)
    yield [out, weights]

    # Under torch.compile, a NumPy float32 is first known here.
    require_fit(options.float_fill, input.dtype)
    if images * priors == 0:
        return
    device = input.device
    common = {"out": out, "priors": priors, "WIDTH": width, "SLICE": slice_width(width), **options._asdict()}
    row_stride, prior_stride, value_stride = input.stride()
    vector = math.gcd(VECTOR_BYTES // input.itemsize, row_stride, prior_stride)
    launch_kernel(
        MATCHES,
        plan_on(MATCHES, Problem((images, priors, width), input.dtype), device),
        device,
        table=(input, row_stride // vector, prior_stride // vector, value_stride),
        matches=(matches,) if matches.is_contiguous() else operand(matches),
        offsets=operand(offsets),
        weights=weights,
        rows=rows,
        period=period,
        VECTOR=vector,
        **common,
    )
    if negatives is not None and negative_offsets is not None:
        entries = negatives.numel()
        launch_kernel(
            NEGATIVES,
            plan_on(NEGATIVES, Problem((images, ceil_div(entries, images), width), input.dtype), device),
            device,
            negatives=operand(negatives),
            offsets=operand(negative_offsets),
            weights=weights,
            entries=entries,
            **common,
        )
