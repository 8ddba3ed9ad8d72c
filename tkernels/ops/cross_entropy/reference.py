import torch
from torch import Tensor

from tkernels.host.labels import weights_of
from tkernels.ops.cross_entropy.options import Options


def terms(z: Tensor, target: Tensor, weight: Tensor, options: Options) -> tuple[Tensor, Tensor | None]:
    """Each row's cross entropy, and its z-loss."""
    z_loss, on_target, spread, soft = options
    log_p = log_softmax(z)
    if soft:
        losses = -weigh(weight * (on_target * target + (0.0 if spread is None else spread)), log_p).sum(-1)
    else:
        losses = -weigh(on_target * weights_of(target, weight), log_p.gather(-1, target[..., None])[..., 0])
        if spread is not None:
            losses = losses - weigh(spread * weight, log_p).sum(-1)
    if z_loss is None:
        return losses, None
    # torch.compile cannot trace logsumexp for a row count that depends on the data.
    row_max = z.detach().amax(-1, keepdim=True)
    return losses, z_loss * (row_max[..., 0] + (z - row_max).exp().sum(-1).log()).square()


def target_slopes(z: Tensor, weight: Tensor | None, options: Options) -> Tensor:
    slopes = -options.on_target * log_softmax(z)
    return slopes if weight is None else slopes * weight


def log_softmax(z: Tensor) -> Tensor:
    """Torch's adds the other classes to the largest one's 1, which rounds away a confident row's loss and slope."""
    if z.shape[-1] == 0:
        return z.log_softmax(-1)
    row_max, position = z.max(-1, keepdim=True)
    on_max = position == torch.arange(z.shape[-1], device=z.device)
    # The maximum's own gap is a constant, so its slope is minus the sum of the others'. That sum cancels in other rows.
    gaps = torch.where(on_max, 0.0, z - row_max)
    rest = torch.where(on_max, 0.0, gaps.exp()).sum(-1, keepdim=True)
    return torch.where((rest < 1) & row_max.isfinite(), gaps - rest.log1p(), z.log_softmax(-1))


def weigh(target: Tensor, gap: Tensor) -> Tensor:
    """A class that the target leaves out costs nothing, even if its logit is -inf."""
    return target * torch.where((target == 0) & gap.isinf(), 0.0, gap)
