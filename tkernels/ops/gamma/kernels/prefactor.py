"""x^a e^-x / Gamma(a + 1) = exp(y) h, which the tails and the density share. `gap` is x - a throughout."""

from tkernels._triton import tl, triton
from tkernels.blocks.dense import any_lane
from tkernels.blocks.numerics import at_least
from tkernels.ops.gamma import borders, coefficients
from tkernels.ops.gamma.kernels.elementary import atanh_excess, polynomial, smallest_normal

DIGAMMA_BELOW_ONE = tl.constexpr(coefficients.DIGAMMA_BELOW_ONE)
DIGAMMA_FROM_ONE = tl.constexpr(coefficients.DIGAMMA_FROM_ONE)
RECIPROCAL_GAMMA = tl.constexpr(coefficients.RECIPROCAL_GAMMA)
STIRLING = tl.constexpr(coefficients.STIRLING)
MIN_SHAPE = tl.constexpr(borders.MIN_SHAPE)


@triton.jit
def working_shape(a, interior):
    """The a at which to evaluate. It is NaN outside `interior`, so that those lanes call for no branch."""
    return tl.where(interior, at_least(a, MIN_SHAPE), float("nan"))


@triton.jit
def relative_gap(a, x, gap):
    """s = (x - a) / (x + a), halved above and below against overflow. x is near a where |s| <= 1/2."""
    return 0.5 * gap / (0.5 * x + 0.5 * a)


@triton.jit
def log_ratio(a, x, log_x):
    """L = log(x / max(a, 1))."""
    scale = at_least(a, 1.0)
    ratio = x / scale
    logarithm = tl.log(ratio)
    underflows = ratio < smallest_normal(ratio)
    if any_lane(underflows):
        logarithm = tl.where(underflows, log_x - tl.log(scale), logarithm)
    return logarithm


@triton.jit
def exponents(a, x, gap, log_x):
    """L, y and y - L. Near a, y = a L - gap would cancel, so both come from L = 2 atanh(s)."""
    L = log_ratio(a, x, log_x)
    shift = tl.where(a < 1, x, gap)
    y, y_density = a * L - shift, (a - 1) * L - shift
    s = relative_gap(a, x, gap)
    near = (a >= 1) & (tl.abs(s) <= 0.5)
    if any_lane(near):
        excess = 2 * s * atanh_excess(s)
        L = tl.where(near, 2 * s + s * excess, L)
        y = tl.where(near, s * (a * excess - gap), y)
        y_density = tl.where(near, y - L, y_density)
    return L, y, y_density


@triton.jit
def reciprocal_gamma_excess(a):
    """w = 1 / Gamma(1 + a) - 1, for a <= 1."""
    return a * (1 - a) * polynomial(RECIPROCAL_GAMMA, a - 0.5)


@triton.jit
def normal_peak(a):
    """1 / sqrt(2 pi a)."""
    return 0.3989422804014327 / tl.sqrt(a)


@triton.jit
def prefactor(a, x, gap, log_x, GRAD: tl.constexpr):
    """(L, y, y - L, h, k), where k = log x - psi(a + 1) is the gradient in a of the prefactor's logarithm.

    Here and in the branches, a gradient in a is only computed if GRAD, and otherwise means nothing.
    """
    L, y, y_density = exponents(a, x, gap, log_x)
    v = 1 / (a + 1)
    h, k = a, L
    if any_lane(a >= 1):
        h = normal_peak(a) * polynomial(STIRLING, v)
        if GRAD:
            k = L + (polynomial(DIGAMMA_FROM_ONE, v) - 1) / a
    if any_lane(a < 1):
        h = tl.where(a < 1, 1 + reciprocal_gamma_excess(a), h)
        if GRAD:
            k = tl.where(a < 1, L - polynomial(DIGAMMA_BELOW_ONE, a - 0.5) * v, k)
    return L, y, y_density, h, k


@triton.jit
def density_factor(a, factors):
    """f / exp(y - L), for the density f = x^(a - 1) e^-x / Gamma(a)."""
    _L, _y, _y_density, h, _k = factors
    return h * tl.where(a < 1, a, 1.0)


@triton.jit
def density(a, x, factors):
    """f. For a small a, dividing by x is more accurate than a large exponent, and exp(y) cannot underflow first."""
    _L, y, y_density, _h, _k = factors
    scaled = tl.exp(tl.where(a < 0.5, y, y_density)) * density_factor(a, factors)
    return tl.where(a < 0.5, scaled / x, scaled)
