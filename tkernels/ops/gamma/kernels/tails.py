"""P, Q and their logarithms, with both gradients. `side` is 1 to ask for Q and -1 for P."""

from tkernels._triton import tl, triton
from tkernels.blocks.dense import any_lane
from tkernels.blocks.numerics import at_least
from tkernels.ops.gamma.kernels.branches import smaller_tail
from tkernels.ops.gamma.kernels.elementary import INF, log_any, log_one_minus, smallest_normal
from tkernels.ops.gamma.kernels.prefactor import MIN_SHAPE, density, prefactor, working_shape


@triton.jit
def choose(taken, new, old):
    return tl.where(taken, new[0], old[0]), tl.where(taken, new[1], old[1]), tl.where(taken, new[2], old[2])


@triton.jit
def shape_ratio(a):
    """a over its working shape, which is also the ratio of their upper tails."""
    return tl.where(a < MIN_SHAPE, a * (1 / MIN_SHAPE), 1.0)


@triton.jit
def tail_value(a, tail):
    """T and dT/da. G meets the gradient first, as T may underflow where its derivative does not."""
    _upper, y, G, grad, _elasticity = tail
    scale = tl.exp(y)
    return scale * G * shape_ratio(a), scale * (G * grad)


@triton.jit
def log_tail(a, tail, own):
    """The logarithm of T where `own` and of 1 - T elsewhere, and its gradient in a."""
    _upper, y, G, grad, _elasticity = tail
    T, T_a = tail_value(a, tail)
    # G underflows only for an x so large that log G is lost beside y.
    log_T = y + tl.log(at_least(G, smallest_normal(G)))
    if any_lane(a < MIN_SHAPE):
        log_T += tl.log(shape_ratio(a))
        grad /= shape_ratio(a)
    return tl.where(own, log_T, log_one_minus(T)), tl.where(own, grad, -T_a / (1 - T))


@triton.jit
def tail_limits(a, x, side, LOG: tl.constexpr):
    """The value and both gradients where one tail is empty: at x = 0, or where one argument is infinite."""
    empty = (x == INF) == (side > 0)
    f = tl.where((x == 0) & (a <= 1), tl.where(a == 1, 1.0, INF), 0.0)
    if LOG:
        value, by_a = tl.where(empty, -INF, 0.0), tl.where(empty, side * INF, 0.0)
        by_x = tl.where(empty, tl.where(side > 0, -1.0, INF), -side * f)
    else:
        value = tl.where(empty, 0.0, 1.0)
        by_a = tl.zeros_like(a)
        by_x = -side * f
    return value, by_a, by_x


@triton.jit
def tail_terms(a, x, side, LOG: tl.constexpr, GRAD: tl.constexpr):
    """The value, and its gradients in a and x."""
    interior = (a >= 0) & (a < INF) & (x > 0) & (x < INF)
    shape = working_shape(a, interior)
    factors = prefactor(shape, x, x - a, log_any(x), GRAD)
    tail = smaller_tail(shape, x, x - a, factors, GRAD)
    upper, _y, _G, _grad, elasticity = tail
    own = upper == (side > 0)
    T, T_a = tail_value(a, tail)
    f = density(a, x, factors)
    if LOG:
        value, by_a = log_tail(a, tail, own)
        by_x = -side * (tl.where(own, elasticity, f) / tl.where(own, x, 1 - T))
    else:
        value = tl.where(own, T, 1 - T)
        by_a = tl.where(own, T_a, -T_a)
        by_x = -side * f
    # (0, 0) and (inf, inf) have no limit, and stay NaN.
    edge = ~interior & (a >= 0) & (x >= 0) & (a != x)
    if any_lane(edge):
        value, by_a, by_x = choose(edge, tail_limits(a, x, side, LOG), (value, by_a, by_x))
    return value, by_a, by_x
