"""The gamma ops in mpmath, for finite, positive arguments. Nothing here is shared with them."""

import functools
import math

import mpmath
import torch
from mpmath import mpf

DIGITS = 45


def _log_tails(a, x):
    """log P and log Q. One tail is computed, and the other is what it leaves of 1."""
    depth = x - a - a * mpmath.log(x / a) if x > a else 0
    if depth > 200:
        q = mpmath.gammainc(a, x, regularized=True)
        return mpmath.log1p(-q), mpmath.log(q)
    # Q is of the order of min(a, 1) exp(-depth), and 1 - P must keep its digits.
    with mpmath.extradps(5 + int(depth / 2) + max(0, int(-mpmath.log10(a)))):
        kummer = mpmath.hyp1f1(1, a + 1, x, maxterms=10**6, force_series=True)
        p = kummer * mpmath.exp(a * mpmath.log(x) - x - mpmath.loggamma(a + 1))
        return mpmath.log(p), mpmath.log1p(-p)


def _log_density(a, x):
    return (a - 1) * mpmath.log(x) - x - mpmath.loggamma(a)


def _precise(function):
    """Cached, and with more digits for large arguments: log Q is near -x, and its slope in a only near log(x)."""

    @functools.cache
    def wrapped(*point):
        with mpmath.workdps(DIGITS + int(math.log10(max(*point, 1)))):
            return function(*point)

    return wrapped


@_precise
def tails(a, x):
    """P, Q and their logarithms, each with its slopes in a and x, by the name of its op."""
    a, x = mpf(a), mpf(x)
    step = a * mpf(10) ** -18
    density, results = mpmath.exp(_log_density(a, x)), {}
    for name, sign, below, above in zip(
        ("gammainc", "gammaincc"), (1, -1), _log_tails(a - step, x), _log_tails(a + step, x), strict=True
    ):
        log, grad = (below + above) / 2, (above - below) / (2 * step)
        tail = mpmath.exp(log)
        results[name] = float(tail), float(tail * grad), float(sign * density)
        results[f"log_{name}"] = float(log), float(grad), float(sign * density / tail)
    return results


@_precise
def loss(a, rate, time, observed):
    """The loss, and its slopes in a and the rate."""
    a, rate = mpf(a), mpf(rate)
    x = rate * time
    if observed:
        terms = -mpmath.log(rate) - _log_density(a, x), mpmath.digamma(a) - mpmath.log(x), time - a / rate
        return tuple(map(float, terms))
    log_q, by_a, by_x = tails(a, x)["log_gammaincc"]
    return -log_q, -by_a, -by_x * time


def pointwise(terms, *tensors):
    """`terms` of each element of the broadcast tensors: a float64 value and two slopes."""
    tensors = torch.broadcast_tensors(*tensors)
    rows = [terms(*point) for point in zip(*(tensor.flatten().tolist() for tensor in tensors), strict=True)]
    return torch.tensor(rows, dtype=torch.float64).view(*tensors[0].shape, 3).unbind(-1)


def _differentiable(terms, first, second, *rest):
    value, by_first, by_second = pointwise(terms, first, second, *rest)
    return value + by_first * (first - first.detach()) + by_second * (second - second.detach())


def _function(name):
    return lambda a, x: _differentiable(lambda *point: tails(*point)[name], a, x)


def _gamma_nll_loss(concentration, rate, time, event=None, weight=None, reduction="mean", normalizer=None):
    losses = _differentiable(loss, concentration, rate, time, torch.tensor(True) if event is None else event)
    if weight is not None:
        losses = losses * weight
    if reduction == "none":
        return losses
    return losses.sum() / (1 if reduction == "sum" else losses.numel() if normalizer is None else normalizer)


FUNCTIONS = ["gammaincc", "gammainc", "log_gammaincc", "log_gammainc"]
ORACLES = {name: _function(name) for name in FUNCTIONS} | {"gamma_nll_loss": _gamma_nll_loss}
