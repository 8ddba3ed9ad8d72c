import math
from typing import NamedTuple

import torch
from torch import Tensor

from tkernels.host.arguments import surely

# Values move as bits: autocast would recast floats, and torch's indexing lacks the wider unsigned types.
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class TargetAssignOptions(NamedTuple):
    """The mismatch value, in the field for the input's kind: no one type holds both every int64 and 0.5."""

    integer_fill: int
    float_fill: float


def require_fit(fill: float, dtype: torch.dtype) -> None:
    if dtype.is_floating_point and surely(abs(fill) > torch.finfo(dtype).max) and abs(fill) < math.inf:
        raise ValueError(f"mismatch_value must fit input's type, {dtype}; got {fill}")


def target_assign(
    input: Tensor,
    matches: Tensor,
    offsets: Tensor,
    negatives: Tensor | None,
    negative_offsets: Tensor | None,
    options: TargetAssignOptions,
) -> list[Tensor]:
    rows, period, width = input.shape
    priors = matches.shape[1]
    match = matches.long()
    found = match >= 0
    weight = found.float()
    if negatives is not None and negative_offsets is not None and matches.numel() > 0:
        negative = _negative_mask(negatives.long(), negative_offsets.long(), priors)
        weight = (found | negative).float()
        found = found & ~negative

    # Unmatched priors read one more row, which holds the mismatch value.
    fill = options.float_fill if input.is_floating_point() else options.integer_fill
    bits = _BITS[input.itemsize]
    table = torch.cat([input.resolve_neg().view(bits), input.new_full((1, period, width), fill).view(bits)])
    prior = torch.arange(priors, device=input.device)
    out = table[torch.where(found, offsets.long()[:-1, None] + match, rows), prior % max(period, 1)]
    return [out.contiguous().view(input.dtype), weight.unsqueeze(2).contiguous()]


def _negative_mask(negatives: Tensor, offsets: Tensor, priors: int) -> Tensor:
    """[N, M]: the listed priors."""
    images = offsets.shape[0] - 1
    entry = torch.arange(negatives.shape[0], device=negatives.device)
    image = (torch.searchsorted(offsets.contiguous(), entry, right=True) - 1).clamp(0, images - 1)
    is_listed = (offsets[0] <= entry) & (entry < offsets[-1])
    places = image, torch.where(is_listed, negatives, 0)
    return negatives.new_zeros((images, priors)).index_put(places, is_listed.long(), accumulate=True) > 0
