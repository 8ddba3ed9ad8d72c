import math

import torch
from torch import Tensor

from tkernels.host.offsets import spans
from tkernels.ops.target_assign.options import Options

# Values move as bits: autocast would recast floats, and torch's indexing lacks the wider unsigned types.
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def target_assign(
    input: Tensor,
    matches: Tensor,
    offsets: Tensor,
    negatives: Tensor | None,
    negative_offsets: Tensor | None,
    options: Options,
) -> list[Tensor]:
    rows, period, width = input.shape
    match, priors = matches.long(), matches.shape[1]
    first, owned, sound = (values[:, None] for values in spans(offsets, rows))
    found = (match >= 0) & (match < owned)
    weight = torch.where(sound & (match < owned), found.float(), math.nan)
    if negatives is not None and negative_offsets is not None and matches.numel() > 0:
        negative, bad = _negative_masks(negatives.long(), negative_offsets, priors)
        found = found & ~negative
        weight = torch.where(bad, math.nan, torch.maximum(weight, negative.float()))

    # Unmatched priors read one more row, which holds the mismatch value.
    fill = options.float_fill if input.is_floating_point() else options.integer_fill
    bits = _BITS[input.itemsize]
    table = torch.cat([input.resolve_neg().view(bits), input.new_full((1, period, width), fill).view(bits)])
    prior = torch.arange(priors, device=input.device)
    out = table[torch.where(found, first + match, rows), prior % max(period, 1)]
    return [out.contiguous().view(input.dtype), weight.unsqueeze(2).contiguous()]


def _negative_masks(negatives: Tensor, offsets: Tensor, priors: int) -> tuple[Tensor, Tensor]:
    """[N, M] masks of the listed priors, and of those that must show a bad index or offset."""
    first, listed, sound = spans(offsets, negatives.shape[0])
    entry = torch.arange(negatives.shape[0], device=negatives.device)
    image = (torch.searchsorted(offsets.long().contiguous(), entry, right=True) - 1).clamp(0, first.shape[0] - 1)
    belongs = (first[image] <= entry) & (entry < first[image] + listed[image])
    prior = negatives.clamp(0, priors - 1)

    def mark(chosen: Tensor) -> Tensor:
        counts = negatives.new_zeros((first.shape[0], priors))
        return counts.index_put((image, prior), chosen.long(), accumulate=True) > 0

    is_first = torch.arange(priors, device=negatives.device) == 0
    in_range = prior == negatives
    return mark(belongs & in_range), mark(belongs & ~in_range) | (~sound[:, None] & is_first)
