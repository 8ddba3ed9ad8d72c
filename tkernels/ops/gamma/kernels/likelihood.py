"""The gamma distribution's negative log likelihood, with its gradients in the concentration a and the rate."""

from tkernels._triton import tl, triton
from tkernels.blocks.checks import stop_if
from tkernels.blocks.dense import any_lane
from tkernels.ops.gamma.kernels.branches import smaller_tail
from tkernels.ops.gamma.kernels.elementary import INF, log_any, product_minus
from tkernels.ops.gamma.kernels.prefactor import density_factor, prefactor, working_shape
from tkernels.ops.gamma.kernels.tails import choose, log_tail, tail_value


@triton.jit
def observed_terms(a, rate, log_rate, gap, factors):
    """-log(rate f(a, x))."""
    _L, _y, y_density, _h, k = factors
    return -(log_rate + log_any(density_factor(a, factors)) + y_density), -(k + 1 / a), gap / rate


@triton.jit
def censored_terms(a, rate, tail):
    """-log Q(a, x), whose gradient in log(rate) is x f / Q."""
    upper, _y, _G, _grad, elasticity = tail
    log_Q, by_a = log_tail(a, tail, upper)
    T, _T_a = tail_value(a, tail)
    return -log_Q, -by_a, tl.where(upper, elasticity, elasticity * T / (1 - T)) / rate


@triton.jit
def loss_limits(a, rate, log_rate, time, censored):
    """Where time is 0, or one of a and rate * time is infinite."""
    late = rate * time == INF
    loss = tl.where((time == 0) & (a <= 1), tl.where(a == 1, -log_rate, -INF), INF)
    certain = censored & ~late
    by_a = tl.where(late, -INF, INF).to(a.dtype)
    return tl.where(certain, 0.0, loss), tl.where(certain, 0.0, by_a), tl.where(certain, 0.0, time - a / rate)


@triton.jit
def weigh(term, weight):
    """A sample without weight costs nothing whatever it holds, as padding does."""
    return tl.where(weight == 0, 0.0, weight * term)


@triton.jit
def check_sample(a, rate, time, event, counts):
    is_negative = ((a < 0) & (a > -INF)) | ((rate < 0) & (rate > -INF)) | ~(time >= 0)
    stop_if(
        counts & (is_negative | ((event != 0) & (event != 1))),
        "tkernels: a concentration, a rate or a time is negative, a time is NaN, or an event is neither 0 nor 1",
    )


@triton.jit
def loss_terms(a, rate, time, event, CENSORING: tl.constexpr, GRAD: tl.constexpr):
    """The loss and both gradients, all NaN outside the ranges."""
    x = rate * time
    log_rate = log_any(rate)
    censored = event == 0
    valid = (a > 0) & (rate > 0) & (time >= 0) & (censored | (event == 1))
    interior = valid & (a < INF) & (time > 0) & (x < INF)
    shape = working_shape(a, interior)
    # Rounding x first would cost sqrt(a) ulp near the mode.
    gap = tl.where(interior, product_minus(rate, time, a), float("nan"))
    factors = prefactor(shape, x, gap, log_rate + log_any(time), GRAD)
    terms = observed_terms(a, rate, log_rate, gap, factors)
    if CENSORING:
        if any_lane(censored):
            tail = smaller_tail(tl.where(censored, shape, float("nan")), x, gap, factors, GRAD)
            terms = choose(censored, censored_terms(a, rate, tail), terms)
    edge = valid & ~interior & ((x < INF) | ((x == INF) & (a < INF)))
    if any_lane(edge):
        terms = choose(edge, loss_limits(a, rate, log_rate, time, censored), terms)
    return terms
