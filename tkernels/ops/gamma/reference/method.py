"""The prefactor and the smaller tail, for a finite, positive a and x. Every element goes through every branch."""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from tkernels.ops.gamma import borders, coefficients

T = TypeVar("T")


class Prefactor(NamedTuple):
    """x^a e^-x / Gamma(a + 1) = exp(y) h, with L = log(x / max(a, 1)) and k = log x - psi(a + 1)."""

    L: Tensor
    y: Tensor
    y_density: Tensor
    h: Tensor
    k: Tensor


class Tail(NamedTuple):
    """T = exp(y) G, which is Q where `upper` and P elsewhere, with d log T / da and x f / T."""

    upper: Tensor
    y: Tensor
    G: Tensor
    grad: Tensor
    elasticity: Tensor


def for_type(pair: Sequence[T], like: Tensor) -> T:
    return pair[like.dtype == torch.float64]


def only_where(taken: Tensor, *values: Tensor) -> list[Tensor]:
    """The inputs of a formula that only some elements take. Its NaN for the others then reaches no derivative."""
    return [torch.where(taken, value, 0.5) for value in values]


def choose(taken: Tensor, new: Sequence[Tensor], old: Sequence[Tensor]) -> list[Tensor]:
    return [torch.where(taken, *pair) for pair in zip(new, old, strict=True)]


def polynomial(pair: Sequence[Sequence[float]], t: Tensor) -> Tensor:
    *lower, highest = for_type(pair, t)
    total = torch.full_like(t, highest)
    for coefficient in reversed(lower):
        total = total * t + coefficient
    return total


def atanh_excess(s: Tensor) -> Tensor:
    return s * polynomial(coefficients.ATANH, s * s)


def relative_gap(a: Tensor, x: Tensor, gap: Tensor) -> Tensor:
    return 0.5 * gap / (0.5 * x + 0.5 * a)


def reciprocal_gamma_excess(a: Tensor) -> Tensor:
    return a * (1 - a) * polynomial(coefficients.RECIPROCAL_GAMMA, a - 0.5)


def normal_peak(a: Tensor) -> Tensor:
    return a.rsqrt() / math.sqrt(2 * math.pi)


def prefactor(a: Tensor, x: Tensor, gap: Tensor, log_x: Tensor) -> Prefactor:
    below_one = a < 1
    little, large = torch.where(below_one, a, 0.5), torch.where(below_one, 1.0, a)
    ratio = x / large
    underflows = ratio < for_type(borders.SMALLEST_NORMAL, a)
    L = torch.where(underflows, log_x - large.log(), torch.where(underflows, 1.0, ratio).log())
    shift = torch.where(below_one, x, gap)

    s = relative_gap(a, x, gap)
    near = ~below_one & (s.abs() <= 0.5)
    excess = 2 * s * atanh_excess(s)
    near_L, near_y = 2 * s + s * excess, s * (a * excess - gap)
    L, y, y_density = choose(near, (near_L, near_y, near_y - near_L), (L, a * L - shift, (a - 1) * L - shift))

    v = 1 / (large + 1)
    h = normal_peak(large) * polynomial(coefficients.STIRLING, v)
    k = L + (polynomial(coefficients.DIGAMMA_FROM_ONE, v) - 1) / large
    little_k = L - polynomial(coefficients.DIGAMMA_BELOW_ONE, little - 0.5) / (little + 1)
    return Prefactor(L, y, y_density, *choose(below_one, (1 + reciprocal_gamma_excess(little), little_k), (h, k)))


def small_branch(a: Tensor, x: Tensor, gap: Tensor, factors: Prefactor, with_grad_a: bool) -> Tail:
    J = J_a = torch.zeros_like(a)
    for n in range(for_type(borders.SMALL_DEPTH, a), 0, -1):
        r = (a + n).reciprocal()
        step = x / -n
        J = step * (J + r)
        J_a = step * J_a.addcmul(r, r, value=-1) if with_grad_a else J_a
    log_power, bracket = a * factors.L, 1 + a * J
    power = log_power.exp()
    G = factors.h * bracket
    Q = -log_power.expm1() - power * (reciprocal_gamma_excess(a) + factors.h * a * J)
    upper = Q < 0.5
    odds = torch.where(upper, power * G / Q, 1.0)
    by_a = torch.where(upper, -odds, odds) * (factors.k + (J + a * J_a) / bracket)
    y = torch.where(upper, 0.0, log_power)
    return Tail(upper, y, torch.where(upper, Q, G), by_a, odds * a * (-x).exp() / bracket)


def temme_branch(a: Tensor, x: Tensor, gap: Tensor, factors: Prefactor, with_grad_a: bool) -> Tail:
    s = relative_gap(a, x, gap)
    excess = atanh_excess(s)
    inverse_a = 1 / a
    stretch = 1 / (1 - s)
    g = (stretch - excess).sqrt()
    eta = 2 * s * g
    B = B_inverse = B_eta = b_next = b_after = c_next = c_after = torch.zeros_like(a)
    for n in reversed(range(for_type(borders.TEMME_DEPTH, a))):
        if with_grad_a:
            c_next, c_after = (n + 2) * b_after.addcmul(inverse_a, c_after), c_next
            B_inverse = c_next.addcmul(B_inverse, eta)
            B_eta = B.addcmul(B_eta, eta)
        b_next, b_after = (n + 2) * inverse_a * b_after + coefficients.TEMME[n + 1], b_next
        B = b_next.addcmul(B, eta)
    upper = gap >= 0
    side = torch.where(upper, 1.0, -1.0).to(a.dtype)
    # This is sqrt(-y), in a form that has a derivative at x = a.
    z = side * eta * (0.5 * a).sqrt()
    G = polynomial(coefficients.ERFCX, (z - 3) / (z + 3)) / (2 + 4 * z) + side * factors.h * B
    B_a = -(B_inverse * inverse_a + B_eta * stretch / g) * inverse_a
    Q_a = normal_peak(a) * (1 + s * excess) / g + factors.h * (factors.k * B + B_a)
    return Tail(upper, factors.y, G, side * Q_a / G, a * (factors.h / G))


def series_branch(a: Tensor, x: Tensor, gap: Tensor, factors: Prefactor, with_grad_a: bool) -> Tail:
    S = one = torch.ones_like(a)
    S_a = torch.zeros_like(a)
    for n in range(for_type(borders.SERIES_DEPTH, a), 0, -1):
        r = (a + n).reciprocal()
        step = x * r
        S, S_a = one.addcmul(step, S), step * S_a.addcmul(r, S, value=-1) if with_grad_a else S_a
    return Tail(torch.zeros_like(a, dtype=torch.bool), factors.y, factors.h * S, factors.k + S_a / S, a / S)


def fraction_branch(a: Tensor, x: Tensor, gap: Tensor, factors: Prefactor, with_grad_a: bool) -> Tail:
    t = t_a = torch.zeros_like(a)
    for n in range(for_type(borders.FRACTION_DEPTH, a), 0, -1):
        denominator = gap + (2 * n + 1) + t
        t = (a - n) / denominator * n
        t_a = (n + t.addcmul(t, t_a, value=-1)) / denominator if with_grad_a else t_a
    F = gap + 1 + t
    by_a = factors.k + 1 / a + (1 - t_a) / F
    return Tail(torch.ones_like(a, dtype=torch.bool), factors.y, factors.h * a / F, by_a, F)


def smaller_tail(a: Tensor, x: Tensor, gap: Tensor, factors: Prefactor, with_grad_a: bool) -> Tail:
    """Unless `with_grad_a`, the result's gradient means nothing."""
    small = (a < 1) & (x < for_type(borders.SMALL_BELOW, a))
    temme = (a >= for_type(borders.TEMME_FROM, a)) & (relative_gap(a, x, gap).abs() <= 0.5)
    series = (x < a) & ~(small | temme)
    fraction = ~(small | temme | series)
    tail = Tail(small, a, a, a, a)
    for taken, branch in (
        (small, small_branch),
        (temme, temme_branch),
        (series, series_branch),
        (fraction, fraction_branch),
    ):
        own_a, own_x, own_gap, *own_factors = only_where(taken, a, x, gap, *factors)
        tail = Tail(*choose(taken, branch(own_a, own_x, own_gap, Prefactor(*own_factors), with_grad_a), tail))
    return tail
