import torch
from torch import Tensor

from tkernels.ops.target_assign.options import TargetAssignOptions

# Values move as bits: autocast would recast floats, and torch's indexing lacks the wider unsigned types.
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def target_assign(
    input: Tensor,
    matches: Tensor,
    offsets: Tensor,
    negatives: Tensor | None,
    negative_offsets: Tensor | None,
    options: TargetAssignOptions,
) -> list[Tensor]:
    rows, period, width = input.shape
    match, priors = matches.long(), matches.shape[1]
    first, found = offsets.long()[:-1, None], match >= 0
    weight = found.float()
    if negatives is not None and negative_offsets is not None and matches.numel() > 0:
        negative = _negative_mask(negatives.long(), negative_offsets.long(), priors)
        found, weight = found & ~negative, (found | negative).float()

    # Unmatched priors read one more row, which holds the mismatch value.
    fill = options.float_fill if input.is_floating_point() else options.integer_fill
    bits = _BITS[input.itemsize]
    table = torch.cat([input.resolve_neg().view(bits), input.new_full((1, period, width), fill).view(bits)])
    prior = torch.arange(priors, device=input.device)
    out = table[torch.where(found, first + match, rows), prior % max(period, 1)]
    return [out.contiguous().view(input.dtype), weight.unsqueeze(2).contiguous()]


def _negative_mask(negatives: Tensor, offsets: Tensor, priors: int) -> Tensor:
    """[N, M]: the listed priors."""
    entry, images = torch.arange(negatives.shape[0], device=negatives.device), offsets.shape[0] - 1
    image = (torch.searchsorted(offsets.contiguous(), entry, right=True) - 1).clamp(0, images - 1)
    is_listed = (offsets[0] <= entry) & (entry < offsets[-1])
    places = image, torch.where(is_listed, negatives, 0)
    return negatives.new_zeros((images, priors)).index_put(places, is_listed.long(), accumulate=True) > 0
