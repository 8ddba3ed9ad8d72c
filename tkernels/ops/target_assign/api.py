import math
from collections.abc import Sequence

import torch
from torch import Tensor

from tkernels._settings import uses_kernels
from tkernels.host import arguments
from tkernels.host.labels import parse_offsets
from tkernels.host.operator import Operator, Outputs
from tkernels.host.values import checks_in_torch, reject
from tkernels.launcher.choose import plan_on
from tkernels.launcher.execute import launch_kernel
from tkernels.launcher.layout import VECTOR_BYTES, operand
from tkernels.launcher.plan import Problem, ceil_div
from tkernels.ops.target_assign import reference
from tkernels.ops.target_assign.kernels import MATCHES, NEGATIVES, slice_width
from tkernels.ops.target_assign.reference import TargetAssignOptions, require_fit


def target_assign(
    input: Tensor,
    match_indices: Tensor,
    offsets: Tensor | Sequence[int],
    *,
    mismatch_value: float = 0,
    negative_indices: Tensor | None = None,
    negative_offsets: Tensor | Sequence[int] | None = None,
) -> tuple[Tensor, Tensor]:
    """Give each prior (anchor) of each image the target of the row that it is matched with.

    For i = match_indices[n, m] >= 0, out[n, m] = input[offsets[n] + i, m % P] and weight[n, m] = 1. Any other
    prior gets `mismatch_value` and weight 0. A prior listed as a negative gets `mismatch_value` and weight 1,
    even if it is matched. There is no gradient.

    A bad index or offset stops the step, with IndexError or ValueError if checks are on.

    Args:
        input: [R, P, K] of any real type: the rows of all images, stacked. P = 1 shares a row among all priors,
            as do [R, K] and [R], which are the shapes of a `GroundTruth`'s boxes and labels.
        match_indices: [N, M] integers that count from the image's own first row.
        offsets: N + 1 integers; image n owns rows offsets[n] up to offsets[n + 1]. To capture the call in a
            CUDA graph, pass a tensor that is already on the device.
        mismatch_value: A number that `input`'s type can hold.
        negative_indices: [L] or [L, 1] prior numbers, stacked by image. Repeats are harmless.
        negative_offsets: N + 1 integers that split `negative_indices` among the images.

    Returns:
        `out`, [N, M, K] in `input`'s type, and `weight`, [N, M, 1] in float32. For an input of [R], both are [N, M].

    Example:
        >>> labels = torch.tensor([7, 8, 9])
        >>> out, weight = tk.target_assign(labels, torch.tensor([[1, -1], [-1, 0]]), [0, 2, 3])
        >>> out.tolist(), weight.tolist()
        ([[8, 0], [0, 9]], [[1.0, 0.0], [0.0, 1.0]])
    """
    arguments.require_tensor("input", input, arguments.REALS)
    arguments.require_tensor("match_indices", match_indices, arguments.INTEGERS, input)
    if input.ndim not in (1, 2, 3):
        raise ValueError(f"input must have shape [rows, P, K], [rows, K] or [rows]; got {list(input.shape)}")
    table = input[:, None, None] if input.ndim == 1 else input[:, None] if input.ndim == 2 else input
    if match_indices.ndim != 2:
        raise ValueError(f"match_indices must have shape [images, priors]; got {list(match_indices.shape)}")
    images, priors = match_indices.shape
    if table.shape[1] == 0 and priors > 0:
        raise ValueError(f"input must have shape [rows, P, K] with P of at least 1; got {list(input.shape)}")
    options = _parse_mismatch_value(arguments.unboxed(mismatch_value), input.dtype)
    starts = parse_offsets("offsets", offsets, images, input.shape[0], input)
    if checks_in_torch(match_indices):
        owned = starts.long().diff()[:, None]
        rule = "a match is below its image's row count, {}"
        bad = arguments.signed(match_indices).long() >= owned
        match_indices = reject(match_indices, bad, "IndexError", "match_indices", rule, owned)
    negatives = _parse_negatives(negative_indices, negative_offsets, images, priors, input)

    assign = _ASSIGN if uses_kernels(input) else reference.target_assign
    out, weight = assign(table.detach(), arguments.signed(match_indices), starts, *negatives, options)
    return (out[..., 0], weight[..., 0]) if input.ndim == 1 else (out, weight)


def _parse_mismatch_value(value: float, dtype: torch.dtype) -> TargetAssignOptions:
    real = arguments.number("mismatch_value", value)
    if dtype.is_floating_point:
        require_fit(real, dtype)
        return TargetAssignOptions(0, real)
    low, high = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    if not low <= value <= high or value != int(value):
        raise ValueError(f"mismatch_value must be a whole number from {low} to {high} for {dtype}; got {value}")
    return TargetAssignOptions(arguments.integer("mismatch_value", int(value)), 0.0)


def _parse_negatives(
    indices: Tensor | None, offsets: Tensor | Sequence[int] | None, images: int, priors: int, input: Tensor
) -> tuple[Tensor | None, Tensor | None]:
    if indices is None and offsets is None:
        return None, None
    if indices is None or offsets is None:
        missing = "negative_indices" if indices is None else "negative_offsets"
        raise ValueError(f"negative_indices and negative_offsets go together; {missing} is None")
    arguments.require_tensor("negative_indices", indices, arguments.INTEGERS, input)
    if indices.ndim == 0 or indices.shape[1:] not in ((), (1,)):
        raise ValueError(f"negative_indices must have shape [L] or [L, 1]; got {list(indices.shape)}")
    indices = indices.flatten()
    starts = parse_offsets("negative_offsets", offsets, images, indices.shape[0], input)
    if checks_in_torch(indices):
        position = torch.arange(indices.shape[0], device=indices.device)
        listed = (starts[0].long() <= position) & (position < starts[-1].long())
        bad = listed & ((indices.long() < 0) | (indices.long() >= priors))
        rule = "a negative is from 0 to below the prior count, {}"
        indices = reject(indices, bad, "IndexError", "negative_indices", rule, torch.full((), priors, device="cpu"))
    return indices, starts


def _assign(
    input: Tensor,
    matches: Tensor,
    offsets: Tensor,
    negatives: Tensor | None,
    negative_offsets: Tensor | None,
    options: TargetAssignOptions,
) -> Outputs:
    rows, period, width = input.shape
    images, priors = matches.shape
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


_ASSIGN = Operator(_assign, "target_assign")
