"""Four ways to the tail T, which is P or Q and never above 0.64. Each sum runs from its last term to its first.

A branch returns (upper, y, G, gradient, elasticity): whether T is Q, T = exp(y) G, d log T / da, and x f / T.
"""

from tkernels._triton import tl, triton
from tkernels.blocks.dense import any_lane
from tkernels.blocks.numerics import reciprocal
from tkernels.ops.gamma import borders, coefficients
from tkernels.ops.gamma.kernels.elementary import atanh_excess, erfcx, expm1
from tkernels.ops.gamma.kernels.prefactor import normal_peak, reciprocal_gamma_excess, relative_gap

SMALL_BELOW = tl.constexpr(borders.SMALL_BELOW)
TEMME_FROM = tl.constexpr(borders.TEMME_FROM)
SMALL_DEPTH = tl.constexpr(borders.SMALL_DEPTH)
TEMME_DEPTH = tl.constexpr(borders.TEMME_DEPTH)
SERIES_DEPTH = tl.constexpr(borders.SERIES_DEPTH)
FRACTION_DEPTH = tl.constexpr(borders.FRACTION_DEPTH)
TEMME = tl.constexpr(coefficients.TEMME)


@triton.jit
def small_branch(a, x, factors, GRAD: tl.constexpr):
    """P = x^a h (1 + a J), with J the sum from n = 1 of (-x)^n / (n! (a + n)). Q avoids 1 - P, which cancels."""
    L, _y, _y_density, h, k = factors
    DEPTH: tl.constexpr = SMALL_DEPTH[a.dtype == tl.float64]
    J = tl.zeros_like(a)
    J_a = J
    for n in tl.static_range(DEPTH, 0, -1):
        r = reciprocal(a + n)
        step = x * (-1 / n)
        if GRAD:
            J_a = step * (J_a - r * r)
        J = step * (J + r)
    power = tl.exp(a * L)
    bracket = 1 + a * J
    Q = -expm1(a * L, power) - power * (reciprocal_gamma_excess(a) + h * a * J)
    upper = Q < 0.5
    # P / T carries what is known of log P over to log T.
    odds = tl.where(upper, power * h * bracket / Q, 1.0)
    if GRAD:
        k = tl.where(upper, -odds, odds) * (k + (J + a * J_a) / bracket)
    return upper, tl.where(upper, 0.0, a * L), tl.where(upper, Q, h * bracket), k, odds * a * tl.exp(-x) / bracket


@triton.jit
def temme_sum(inverse_a, eta, GRAD: tl.constexpr):
    """B, the sum of b[n] eta^n with b[n] = d[n + 1] + (n + 2) b[n + 2] / a, and its partials in 1 / a and eta."""
    DEPTH: tl.constexpr = TEMME_DEPTH[eta.dtype == tl.float64]
    # Waiting for eta keeps the compiler from computing every b[n] ahead, which would spill.
    B = eta * 0
    B_inverse, B_eta, b_next, b_after, c_next, c_after = B, B, B, B, B, B
    for n in tl.static_range(DEPTH - 1, -1, -1):
        if GRAD:
            # c[n] is the derivative of b[n] in 1 / a.
            c_next, c_after = (b_after + inverse_a * c_after) * (n + 2), c_next
            B_inverse = B_inverse * eta + c_next
            B_eta = B_eta * eta + B
        b_next, b_after = inverse_a * (n + 2) * b_after + TEMME[n + 1], b_next
        B = B * eta + b_next
    return B, B_inverse, B_eta


@triton.jit
def temme_branch(a, x, gap, factors, GRAD: tl.constexpr):
    """Temme's uniform expansion: G = erfcx(sqrt(-y)) / 2 + h B for Q, and - h B for P."""
    _L, y, _y_density, h, k = factors
    s = relative_gap(a, x, gap)
    excess = atanh_excess(s)
    inverse_a, stretch = 1 / a, 1 / (1 - s)
    g = tl.sqrt(stretch - excess)
    B, B_inverse, B_eta = temme_sum(inverse_a, 2 * s * g, GRAD)
    upper = gap >= 0
    G = 0.5 * erfcx(tl.sqrt(tl.abs(y))) + tl.where(upper, h, -h) * B
    if GRAD:
        B_a = -(B_inverse * inverse_a + B_eta * stretch / g) * inverse_a
        Q_a = normal_peak(a) * (1 + s * excess) / g + h * (k * B + B_a)
        k = tl.where(upper, Q_a, -Q_a) / G
    return upper, y, G, k, a * (h / G)


@triton.jit
def series_branch(a, x, factors, GRAD: tl.constexpr):
    """P = exp(y) h S, with S the sum from n = 0 of x^n / ((a + 1) ... (a + n))."""
    _L, y, _y_density, h, k = factors
    DEPTH: tl.constexpr = SERIES_DEPTH[a.dtype == tl.float64]
    # For so large an a, S depends on x / a alone, and S_a is lost beside k.
    capped_a = tl.minimum(a, 2.0**60)
    capped_x = tl.where(a > 2.0**60, x / a * 2.0**60, x)
    S = tl.full(a.shape, 1, a.dtype)
    S_a = tl.zeros_like(a)
    n = tl.full((), DEPTH, a.dtype)
    for _ in tl.range(DEPTH, loop_unroll_factor=1 if a.dtype == tl.float64 else DEPTH):
        r = reciprocal(capped_a + n)
        step = capped_x * r
        if GRAD:
            S_a = step * (S_a - r * S)
        S = 1 + step * S
        n -= 1
    if GRAD:
        k += S_a / S
    return tl.full(a.shape, 0, tl.int1), y, h * S, k, a / S


@triton.jit
def fraction_branch(a, gap, factors, GRAD: tl.constexpr):
    """Q = exp(y) h a / F, with Legendre's F = gap + 1 + t[1] and t[n] = n (a - n) / (gap + 2n + 1 + t[n + 1])."""
    _L, y, _y_density, h, k = factors
    DEPTH: tl.constexpr = FRACTION_DEPTH[a.dtype == tl.float64]
    t = tl.zeros_like(a)
    t_a = t
    n = tl.full((), DEPTH, a.dtype)
    for _ in tl.range(DEPTH, loop_unroll_factor=1 if a.dtype == tl.float64 else DEPTH):
        r = reciprocal(gap + (2 * n + 1) + t)
        t = (a - n) * r * n
        if GRAD:
            t_a = (n + t * (1 - t_a)) * r
        n -= 1
    F = gap + 1 + t
    if GRAD:
        k = k + 1 / a + (1 - t_a) / F
    return tl.full(a.shape, 1, tl.int1), y, h * a / F, k, F


@triton.jit
def merge(taken, new, old):
    return (
        tl.where(taken, new[0], old[0]),
        tl.where(taken, new[1], old[1]),
        tl.where(taken, new[2], old[2]),
        tl.where(taken, new[3], old[3]),
        tl.where(taken, new[4], old[4]),
    )


@triton.jit
def smaller_tail(a, x, gap, factors, GRAD: tl.constexpr):
    """Each lane takes one branch, or stays NaN if a is. A block skips what no lane takes."""
    small = (a < 1) & (x < SMALL_BELOW[a.dtype == tl.float64])
    temme = (a >= TEMME_FROM[a.dtype == tl.float64]) & (tl.abs(relative_gap(a, x, gap)) <= 0.5)
    series = (x < a) & ~(small | temme)
    fraction = (x >= a) & ~(small | temme)
    tail = (small, a, a, a, a)
    # Temme's needs the most registers, so it runs before there is a result to hold.
    if any_lane(temme):
        tail = merge(temme, temme_branch(a, x, gap, factors, GRAD), tail)
    if any_lane(small):
        tail = merge(small, small_branch(a, x, factors, GRAD), tail)
    if any_lane(series):
        tail = merge(series, series_branch(a, x, factors, GRAD), tail)
    if any_lane(fraction):
        tail = merge(fraction, fraction_branch(a, gap, factors, GRAD), tail)
    return tail
