import torch
from torch import Tensor

from tkernels.catalog.spec import Arguments, Case, Op, Sampler, Shape, Workload
from tkernels.launcher.layout import footprint
from tkernels.ops.target_assign.api import target_assign

ROWS_PER_IMAGE = 5


def eager(
    input: Tensor,
    match_indices: Tensor,
    offsets: Tensor,
    mismatch_value: float = 0,
    negative_indices: Tensor | None = None,
    negative_offsets: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    matched = (match_indices >= 0).unsqueeze(2)
    prior = torch.arange(match_indices.shape[1], device=input.device)
    rows = input[offsets[:-1, None] + match_indices.clamp(min=0), prior % input.shape[1]]
    out, weight = torch.where(matched, rows, mismatch_value), matched.float()
    if negative_indices is not None and negative_offsets is not None:
        image = torch.repeat_interleave(negative_offsets.diff(), output_size=len(negative_indices))
        out[image, negative_indices] = mismatch_value
        weight[image, negative_indices] = 1.0
    return out, weight


def _assignment(draw: Sampler, shape: Shape, period: int = 1) -> Arguments:
    images, priors, width = shape
    return {
        "input": draw.normal((images * ROWS_PER_IMAGE, period, width)),
        "match_indices": draw.integers((images, priors), -2, ROWS_PER_IMAGE).int(),
        "offsets": torch.arange(images + 1, device=draw.device) * ROWS_PER_IMAGE,
    }


def _with_negatives(draw: Sampler, shape: Shape) -> Arguments:
    images, priors, _ = shape
    chosen = torch.arange(0, priors, 7, device=draw.device)
    return {
        **_assignment(draw, shape, period=3),
        "mismatch_value": -3,
        "negative_indices": chosen.repeat(images),
        "negative_offsets": torch.arange(images + 1, device=draw.device) * len(chosen),
    }


def _labels(draw: Sampler, shape: Shape) -> Arguments:
    arguments = _with_negatives(draw, shape)
    return {**arguments, "input": draw.integers(arguments["input"].shape, 1, 81).int()}


def _min_traffic(arguments: Arguments) -> int:
    """Read the matches and the rows, and write the targets and their weights."""
    input: Tensor = arguments["input"]
    matches: Tensor = arguments["match_indices"]
    out = matches.numel() * input.shape[2] * input.itemsize
    return footprint(matches) + min(footprint(input), out) + out + 4 * matches.numel()


TARGET_ASSIGN = Op(
    target_assign,
    eager,
    cases={
        "shared rows": Case((3, 533, 4), _assignment),
        "negatives": Case((2, 37, 67), _with_negatives),
        "labels": Case((3, 75, 1), _labels),
    },
    # 8732 priors, as in SSD300.
    workloads=[
        Workload(
            "shared rows",
            torch.float32,
            lambda elements: (max(elements // 34928, 1), min(elements // 4, 8732), 4),
        )
    ],
    min_traffic=_min_traffic,
    options={"mismatch_value": [-3, 7]},
    shape_of=lambda arguments: (*arguments["match_indices"].shape, arguments["input"].shape[-1]),
    axes="images, priors and values per prior",
    ranks=range(3, 4),
    differentiable=(),
    labels=(("match_indices", ROWS_PER_IMAGE), ("negative_indices", -1)),
)
