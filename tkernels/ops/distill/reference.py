"""The options, and the divergences in differentiable torch."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from tkernels.host import arguments
from tkernels.host.arguments import surely
from tkernels.launcher.layout import Number
from tkernels.ops.cross_entropy.reference import log_softmax
from tkernels.ops.token_stats.options import parse_temperature

DIVERGENCES = ("kl", "reverse_kl", "jsd", "tvd")


class DistillOptions(NamedTuple):
    """`odds` is beta / (1 - beta), from which float32 gets both with all their digits.

    A head's scale and cap belong to its model and never change, so the teacher's are constants. A cap of 0 is none.
    """

    inverse_temperature: Number
    odds: Number
    hard_weight: Number | None
    divergence: str
    teacher_scale: float = 1.0
    teacher_cap: float = 0.0


def parse_distill_options(
    divergence: str, beta: float | None, temperature: float, hard_weight: float, input: Tensor
) -> DistillOptions:
    if divergence not in DIVERGENCES:
        raise ValueError(f"divergence must be 'kl', 'reverse_kl', 'jsd' or 'tvd'; got {divergence!r}")
    beta = None if beta is None else arguments.finite_number("beta", beta)
    if beta is not None and divergence != "jsd":
        raise ValueError(f"beta needs divergence='jsd', whose mixture it sets; got {beta} with {divergence!r}")
    beta = 0.5 if beta is None else beta
    if not arguments.holds(beta > 0, beta < 1):
        raise ValueError(
            f"beta must lie strictly between 0 and 1, where the JSD is not 0; got {beta}. "
            f"For its limit there, up to a factor, use divergence={'kl' if beta <= 0 else 'reverse_kl'!r} and no beta"
        )
    hard = arguments.finite_number("hard_weight", hard_weight)
    if not arguments.holds(hard >= 0, hard <= 1):
        raise ValueError(f"hard_weight must be from 0 to 1; got {hard}")
    share = arguments.as_number(beta, input)
    hard_number = None if arguments.surely(hard == 0) else arguments.as_number(hard, input)
    return DistillOptions(parse_temperature(temperature, input), share / (1 - share), hard_number, divergence)


NEAR = 0.5
# Stands for an infinite log-ratio. Its exponential is 0 or infinite in any type.
FAR = 1e4


def terms(
    z: Tensor, target: Tensor | None, weight: Tensor, options: DistillOptions, teacher: Tensor
) -> tuple[Tensor, None]:
    t = teacher if surely(options.teacher_scale == 1) else teacher * options.teacher_scale
    t = t if surely(options.teacher_cap == 0) else options.teacher_cap * torch.tanh(t / options.teacher_cap)
    losses = _divergences(z, t, options).sum(-1)
    if options.hard_weight is None or target is None:
        return losses, None
    hard = -log_softmax(z).gather(-1, target[..., None])[..., 0]
    share = options.hard_weight
    if isinstance(share, Tensor):
        return torch.where(share == 1, 0.0, (1 - share) * losses) + share * hard, None
    return hard if share == 1 else (1 - share) * losses + share * hard, None


def _divergences(z: Tensor, t: Tensor, options: DistillOptions) -> Tensor:
    maxima = z.detach().amax(-1, keepdim=True), t.amax(-1, keepdim=True)
    log_p, log_q = (log_softmax((x - top) * options.inverse_temperature) for x, top in zip((z, t), maxima, strict=True))
    p = log_p.exp()
    q = log_q.exp()
    no_p = log_p == -math.inf
    no_q = log_q == -math.inf
    # The value of d comes from the difference of the logits, and its gradient from the log-probabilities.
    log_ratio = log_p.detach().amax(-1, keepdim=True) - log_q.amax(-1, keepdim=True)
    exact = ((z.detach() - t) - (maxima[0] - maxima[1])) * options.inverse_temperature + log_ratio
    exact = exact.clamp(torch.finfo(z.dtype).min, torch.finfo(z.dtype).max)
    d = torch.where(no_p, -FAR, torch.where(no_q, FAR, exact + (log_p - log_p.detach())))
    if options.divergence == "kl":
        return _kl_terms(q, p, d) + _forbidden(q, log_p, no_p & ~no_q)
    if options.divergence == "reverse_kl":
        return _kl_terms(p, q, -d) + _forbidden(p, log_q, no_q & ~no_p)
    if options.divergence == "tvd":
        return torch.where(d.abs() < NEAR, q * d.clamp(-1, 1).expm1(), p - q).abs() / 2

    beta, complement = (p.new_ones(()) * share / (1 + options.odds) for share in (options.odds, 1.0))
    own, other = torch.where(d > 0, complement, beta), torch.where(d > 0, beta, complement)
    gap = torch.where(d > 0, d, -d).clamp(max=FAR)
    power = (-gap).exp()
    step = other * torch.where(gap < NEAR, (-gap).expm1(), power - 1)
    over_larger = torch.where(step < -0.5, (own + other * power).clamp(min=1e-37).log(), step.clamp(min=-0.6).log1p())
    over_p, over_q = (over_larger + torch.where(is_larger, 0.0, gap) for is_larger in (d > 0, ~(d > 0)))
    mixture = beta * q + complement * p
    return beta * _kl_terms(q, mixture, over_q) + complement * _kl_terms(p, mixture, over_p)


def _kl_terms(a: Tensor, b: Tensor, d: Tensor) -> Tensor:
    """Of KL(a || b), for a finite d = log(b / a)."""
    near = d.clamp(-1, 1)
    series = torch.zeros_like(near)
    for order in range(15 if d.dtype == torch.float64 else 8, 1, -1):
        series = (series + 1 / math.factorial(order)) * near
    return torch.where(d.abs() < NEAR, a * series * near, b - a - a * d)


def _forbidden(a: Tensor, log_b: Tensor, where: Tensor) -> Tensor:
    """Infinity `where` only b is 0, with the gradient of -a * log b."""
    return -a.clamp(min=torch.finfo(a.dtype).tiny) * torch.where(where, log_b, 0.0)
