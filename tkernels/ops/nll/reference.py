import math

import torch
from torch import Tensor

from tkernels.host.arguments import wide
from tkernels.host.labels import classify, weights_of
from tkernels.host.reduction import reduce
from tkernels.launcher.layout import Number
from tkernels.ops.nll.options import Options, probability_floors


def nll_loss(input: Tensor, target: Tensor, weight: Tensor | None, divisor: Number | None, options: Options) -> Tensor:
    dtype, dim = wide(input.dtype), options.dim
    counts, _ = classify(target, input.shape[dim], options.ignore_index)
    label = torch.where(counts, target.long(), 0)
    likelihood = torch.where(counts, input.gather(dim, label.unsqueeze(dim)).squeeze(dim).to(dtype), 1.0)
    if not options.log_input:
        likelihood = _floored_log(likelihood, *probability_floors(input.dtype))
    row_weight = counts.to(dtype) if weight is None else torch.where(counts, weights_of(label, weight.to(dtype)), 0.0)
    losses = torch.where(counts, -row_weight * likelihood, 0.0)
    return reduce(losses, options.reduction, divisor, row_weight.sum())


def _floored_log(probability: Tensor, loss_floor: float, slope_floor: float) -> Tensor:
    """log(max(p, loss_floor)), with a slope of 1 / max(p, slope_floor) that does not vanish under the floors."""
    raised = torch.where(probability < slope_floor, slope_floor + (probability - probability.detach()), probability)
    log = raised.log()
    return torch.where(probability < loss_floor, math.log(loss_floor) + (log - log.detach()), log)
