"""Each op's value and its two gradients, element by element, for arguments of one shape and type."""

import math

import torch
from torch import Tensor

from tkernels.ops.gamma import borders
from tkernels.ops.gamma.reference.method import Prefactor, Tail, choose, for_type, only_where, prefactor, smaller_tail

INF = math.inf


def terms(inputs: list[Tensor], formula: str, with_grad_a: bool) -> list[Tensor]:
    """`formula` is "P", "Q", "log P", "log Q", "loss", or "weighted loss", whose last input is the weight.

    Unless `with_grad_a`, the first gradient means nothing.
    """
    if formula == "weighted loss":
        return [_weigh(term, inputs[-1]) for term in terms(inputs[:-1], "loss", with_grad_a)]
    if formula == "loss":
        return _loss_terms(inputs[0], inputs[1], inputs[2], inputs[3] if len(inputs) > 3 else None, with_grad_a)
    return _tail_terms(inputs[0], inputs[1], formula.endswith("Q"), formula.startswith("log"), with_grad_a)


def _tail_terms(a: Tensor, x: Tensor, upper: bool, log: bool, with_grad_a: bool) -> list[Tensor]:
    interior = (a >= 0) & (a < INF) & (x > 0) & (x < INF)
    outside = _or_nan((a >= 0) & (x >= 0) & (a != x), _tail_limits(a, x, upper, log))
    a, x = only_where(interior, a, x)
    shape = a.clamp(min=borders.MIN_SHAPE)
    factors = prefactor(shape, x, x - a, x.log())
    tail = smaller_tail(shape, x, x - a, factors, with_grad_a)
    own = tail.upper == upper
    T, T_a = _tail_value(a, tail)
    density = torch.where(a < 0.5, factors.y, factors.y_density).exp() * _density_factor(a, factors)
    density = density / torch.where(a < 0.5, x, 1.0)
    if log:
        value, by_a = _log_tail(a, tail, own)
        by_x = torch.where(own, tail.elasticity, density) / torch.where(own, x, 1 - T)
    else:
        value = torch.where(own, T, 1 - T)
        by_a = torch.where(own, T_a, -T_a)
        by_x = density
    return choose(interior, (value, by_a, -by_x if upper else by_x), outside)


def _tail_limits(a: Tensor, x: Tensor, upper: bool, log: bool) -> list[Tensor]:
    empty = (x == INF) == upper
    side = 1 if upper else -1
    zero = torch.zeros_like(a)
    by_x = zero.masked_fill((x == 0) & (a < 1), -side * INF).masked_fill((x == 0) & (a == 1), -side)
    if not log:
        return [zero.masked_fill(~empty, 1), zero, by_x]
    return [
        zero.masked_fill(empty, -INF),
        zero.masked_fill(empty, side * INF),
        by_x.masked_fill(empty, -1 if upper else INF),
    ]


def _loss_terms(a: Tensor, rate: Tensor, time: Tensor, event: Tensor | None, with_grad_a: bool) -> list[Tensor]:
    censored = torch.zeros_like(a, dtype=torch.bool) if event is None else event == 0
    valid = (a > 0) & (rate > 0) & (time >= 0)
    valid = valid if event is None else valid & (censored | (event == 1))
    x = rate * time
    interior = valid & (a < INF) & (time > 0) & (x < INF)
    edge = valid & ~interior & ((x < INF) | ((x == INF) & (a < INF)))
    outside = _or_nan(edge, _loss_limits(*only_where(edge, a, rate, time), censored=censored))

    a, rate, time = only_where(interior, a, rate, time)
    shape = a.clamp(min=borders.MIN_SHAPE)
    x = rate * time
    gap = _product_minus(rate, time, a)
    log_rate = rate.log()
    factors = prefactor(shape, x, gap, log_rate + time.log())
    inside = [-(log_rate + _density_factor(a, factors).log() + factors.y_density), -(factors.k + 1 / a), gap / rate]
    if event is not None:
        tail = smaller_tail(shape, x, gap, factors, with_grad_a)
        log_Q, by_a = _log_tail(a, tail, tail.upper)
        T, _ = _tail_value(a, tail)
        by_rate = torch.where(tail.upper, 1.0, T / (1 - T)) * tail.elasticity / rate
        inside = choose(censored, (-log_Q, -by_a, by_rate), inside)
    return choose(interior, inside, outside)


def _loss_limits(*inputs: Tensor, censored: Tensor) -> list[Tensor]:
    a, rate, time = inputs
    late = rate * time == INF
    infinite = torch.full_like(a, INF)
    loss = torch.where((time == 0) & (a <= 1), torch.where(a == 1, -rate.log(), -INF), INF)
    limits = loss, torch.where(late, -infinite, infinite), time - a / rate
    return [limit.masked_fill(censored & ~late, 0) for limit in limits]


def _weigh(term: Tensor, weight: Tensor) -> Tensor:
    return torch.where(weight == 0, 0.0, weight * term)


def _or_nan(defined: Tensor, values: list[Tensor]) -> list[Tensor]:
    return [torch.where(defined, value, math.nan) for value in values]


def _density_factor(a: Tensor, factors: Prefactor) -> Tensor:
    return factors.h * torch.where(a < 1, a, 1.0)


def _shape_ratio(a: Tensor) -> Tensor:
    return torch.where(a < borders.MIN_SHAPE, a / borders.MIN_SHAPE, 1.0)


def _tail_value(a: Tensor, tail: Tail) -> tuple[Tensor, Tensor]:
    scale = tail.y.exp()
    return scale * tail.G * _shape_ratio(a), scale * (tail.G * tail.grad)


def _log_tail(a: Tensor, tail: Tail, own: Tensor) -> list[Tensor]:
    T, T_a = _tail_value(a, tail)
    ratio = _shape_ratio(a)
    log_T = tail.y + tail.G.clamp(min=for_type(borders.SMALLEST_NORMAL, a)).log() + ratio.log()
    return choose(own, (log_T, tail.grad / ratio), ((-T).log1p(), -T_a / (1 - T)))


def _product_minus(u: Tensor, v: Tensor, w: Tensor) -> Tensor:
    bits = for_type((torch.int32, torch.int64), u)
    u_high, v_high = ((x.detach().view(bits) & for_type(borders.HIGH_HALF, x)).view(x.dtype) for x in (u, v))
    return (u_high * v_high - w) + (u_high * (v - v_high) + (u - u_high) * v)
