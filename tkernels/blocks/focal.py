"""The sigmoid focal loss of one logit."""

from tkernels._triton import tl, triton
from tkernels.blocks.numerics import LOG2_E, at_least, flushed_exp, reciprocal

# log(1 + x) / x from 0 to 1, to 3.4e-8 of itself: the interpolant at nine Chebyshev nodes, from its highest power down.
LOG1P_RATIO = tl.constexpr((
    0.00512610212, -0.0290740646, 0.0775160866, -0.136022476, 0.190768807,
    -0.24835399, 0.333181217, -0.49999445, 0.999999966,
))  # fmt: skip
# Stands for infinity in a product whose other factor may be 0.
HUGE = tl.constexpr(1e30)


@triton.jit
def exp_to_zero(x):
    """exp(x) for x up to 0, with the rounding of x log2(e) put back: the gradient of an easy anchor would triple it."""
    if x.dtype == tl.float64:
        power = tl.exp(x)
    else:
        x = at_least(x, -128)
        exponent = x * LOG2_E
        power = tl.exp2(exponent)
        power += power * tl.fma(exponent, -1 / LOG2_E, x)
    return power


@triton.jit
def log1p_to_one(x):
    """log(1 + x) for x from 0 to 1, as 2 atanh(s). With s at most 1/3, the series is shorter than a logarithm."""
    TERMS: tl.constexpr = 17 if x.dtype == tl.float64 else 7
    s = x * reciprocal(2 + x)
    series = tl.full(x.shape, 2 / (2 * TERMS + 1), x.dtype)
    for n in tl.static_range(TERMS - 1, 0, -1):
        series = series * (s * s) + 2 / (2 * n + 1)
    # 2s is x - xs, which leaves the rounding of s only in the smaller terms.
    return x - s * (x - series * (s * s))


@triton.jit
def sigmoid_parts(logit):
    """The odds against the likelier answer, its probability, and minus the logarithm of that.

    Both probabilities and their logarithms follow from these, with no overflow and no cancellation.
    """
    odds = exp_to_zero(-tl.abs(logit))
    return odds, reciprocal(1 + odds), log1p_to_one(odds)


@triton.jit
def focus_of(gamma, log_odds, tail):
    """exp(gamma * (log_odds - tail)). The product with the odds may be large, so its rounding is put back."""
    log_odds = tl.maximum(log_odds, -HUGE)
    exponent = gamma * log_odds
    lost = tl.where(exponent > -128, tl.fma(gamma, log_odds, -exponent), 0.0)
    return exp_to_zero(exponent) * flushed_exp(lost - gamma * tail)


@triton.jit
def focal_terms(logit, is_target, target_weight, other_weight, gamma, SQUARE: tl.constexpr):
    """The loss -a (1 - p)^gamma log p, and its gradient, where p is the probability of the right answer.

    In the odds of a wrong answer, the gradient is a (1 - p)^gamma (1 - p - gamma p log p). It has no power gamma - 1.
    """
    wrong = tl.where(is_target, -logit, logit)
    odds, likelier, tail = sigmoid_parts(logit)
    hit, miss = tl.where(wrong > 0, odds * likelier, likelier), tl.where(wrong > 0, likelier, odds * likelier)
    neg_log_prob = tl.maximum(wrong, 0.0) + tail
    gamma = gamma.to(logit.dtype)
    if SQUARE:
        focus = miss * miss
    else:
        focus = focus_of(gamma, tl.minimum(wrong, 0.0), tail)
    weight = tl.where(is_target, target_weight.to(logit.dtype), other_weight.to(logit.dtype)) * focus
    grad = weight * (miss + gamma * hit * tl.minimum(neg_log_prob, HUGE))
    return weight * neg_log_prob, tl.where(is_target, -grad, grad)


@triton.jit
def background_terms(logit):
    """`focal_terms` of a 16-bit logit whose right answer is no, for gamma = 2 and without its weight."""
    odds = flushed_exp(-tl.abs(logit))
    likelier = reciprocal(1 + odds)
    miss = tl.where(logit > 0, likelier, odds * likelier)
    ratio = tl.full(logit.shape, LOG1P_RATIO[0], logit.dtype)
    for index in tl.static_range(1, 9):
        ratio = tl.fma(ratio, odds, LOG1P_RATIO[index])
    neg_log_prob = tl.fma(odds, ratio, tl.maximum(logit, 0.0))
    focus = miss * miss
    return focus * neg_log_prob, focus * tl.fma(tl.fma(miss, -2.0, 2.0), neg_log_prob, miss)
