"""Elementary functions that keep their accuracy in both precisions, without libdevice."""

from tkernels._triton import tl, triton
from tkernels.ops.gamma import borders, coefficients

ATANH = tl.constexpr(coefficients.ATANH)
ERFCX = tl.constexpr(coefficients.ERFCX)
EXPM1 = tl.constexpr(coefficients.EXPM1)
EXPM1_WITHIN = tl.constexpr(borders.EXPM1_WITHIN)
HIGH_HALF = tl.constexpr(borders.HIGH_HALF)
SMALLEST_NORMAL = tl.constexpr(borders.SMALLEST_NORMAL)
INF = tl.constexpr(float("inf"))


@triton.jit
def polynomial(PAIR: tl.constexpr, t):
    """Horner's rule. A coefficient is never assigned to a variable, which would round it to float32."""
    POWERS: tl.constexpr = PAIR[t.dtype == tl.float64]
    total = tl.full(t.shape, POWERS[len(POWERS) - 1], t.dtype)
    for n in tl.static_range(len(POWERS) - 2, -1, -1):
        total = total * t + POWERS[n]
    return total


@triton.jit
def smallest_normal(like):
    return tl.full((), SMALLEST_NORMAL[like.dtype == tl.float64], like.dtype)


@triton.jit
def log_any(u):
    """log(u) for a subnormal u too, which a GPU's float32 logarithm takes for 0."""
    subnormal = u < smallest_normal(u)
    logarithm = tl.log(tl.where(subnormal, u * 2.0**64, u))
    return tl.where(subnormal, logarithm - 64 * 0.6931471805599453, logarithm)


@triton.jit
def atanh_excess(s):
    """(atanh(s) - s) / s^2, for |s| <= 1/2."""
    return s * polynomial(ATANH, s * s)


@triton.jit
def log_one_minus(t):
    """log(1 - t) = -2 atanh(t / (2 - t)), for t <= 2/3."""
    s = t / (2 - t)
    return -2 * s * (1 + s * atanh_excess(s))


@triton.jit
def expm1(u, exp_u):
    return tl.where(tl.abs(u) < EXPM1_WITHIN, u + u * u * polynomial(EXPM1, u), exp_u - 1)


@triton.jit
def erfcx(z):
    """exp(z^2) erfc(z), for z >= 0."""
    return polynomial(ERFCX, (z - 3) / (z + 3)) / (1 + 2 * z)


@triton.jit
def halves(u):
    bits = u.to(tl.int64 if u.dtype == tl.float64 else tl.int32, bitcast=True)
    high = (bits & HIGH_HALF[u.dtype == tl.float64]).to(u.dtype, bitcast=True)
    return high, u - high


@triton.jit
def product_minus(u, v, w):
    """u v - w without first rounding u v, whether or not the compiler fuses multiplications and additions."""
    u_high, u_low = halves(u)
    v_high, v_low = halves(v)
    return (u_high * v_high - w) + (u_high * v_low + u_low * v)
