"""The options, and the loss in differentiable torch."""

from typing import NamedTuple

import torch
from torch import Tensor

from tkernels.host import arguments
from tkernels.host.labels import weights_of
from tkernels.launcher.layout import Number
from tkernels.templates.rows.template import OptionsFor


class CrossEntropyOptions(NamedTuple):
    """A class gets the target weight * (on_target * y + spread). y is one-hot, or a probability if `soft`."""

    z_loss: Number | None
    on_target: Number
    spread: Number | None
    soft: bool


def options_for(label_smoothing: float, z_loss: float, input: Tensor, target: object) -> OptionsFor:
    smoothing = arguments.finite_number("label_smoothing", label_smoothing)
    if not arguments.holds(smoothing >= 0, smoothing <= 1):
        raise ValueError(f"label_smoothing must be from 0 to 1; got {smoothing}")
    z_loss = arguments.finite_number("z_loss", z_loss)
    if not arguments.holds(z_loss >= 0):
        raise ValueError(f"z_loss must not be negative; got {z_loss}")
    soft = isinstance(target, Tensor) and target.is_floating_point()

    def options(classes: int | Tensor) -> CrossEntropyOptions:
        # torch 2.11 would fix the value of a symbolic float that met any arithmetic before it became a tensor.
        share = arguments.as_number(smoothing, input)
        count = classes if isinstance(classes, Tensor) else max(classes, 1)
        spread = None if arguments.surely(smoothing == 0) else share / count
        return CrossEntropyOptions(None if arguments.surely(z_loss == 0) else z_loss, 1 - share, spread, soft)

    return options


def terms(z: Tensor, target: Tensor, weight: Tensor, options: CrossEntropyOptions) -> tuple[Tensor, Tensor | None]:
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


def target_grads(z: Tensor, weight: Tensor | None, options: CrossEntropyOptions) -> Tensor:
    grads = -options.on_target * log_softmax(z)
    return grads if weight is None else grads * weight


def log_softmax(z: Tensor) -> Tensor:
    """Torch's adds the other classes to the largest one's 1, which rounds away a confident row's loss and gradient."""
    if z.shape[-1] == 0:
        return z.log_softmax(-1)
    row_max, position = z.max(-1, keepdim=True)
    on_max = position == torch.arange(z.shape[-1], device=z.device)
    # The maximum's own gap is a constant, so its gradient is minus the sum of the others'. That sum cancels in other
    # rows.
    gaps = torch.where(on_max, 0.0, z - row_max)
    rest = torch.where(on_max, 0.0, gaps.exp()).sum(-1, keepdim=True)
    return torch.where((rest < 1) & row_max.isfinite(), gaps - rest.log1p(), z.log_softmax(-1))


def weigh(target: Tensor, gap: Tensor) -> Tensor:
    """A class that the target leaves out costs nothing, even if its logit is -inf."""
    return target * torch.where((target == 0) & gap.isinf(), 0.0, gap)
