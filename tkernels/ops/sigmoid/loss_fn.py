"""With p = sigmoid(x), a target t, and the chance of a miss m = t (1 - p) + (1 - t) p,

    loss = (positive * t + negative * (1 - t)) * m^gamma * -(pos_weight * t * log p + (1 - t) * log(1 - p))

Binary cross entropy is the last factor. A target of only 0 and 1 takes the shorter `focal_terms`, as RetinaNet does.
"""

from tkernels._triton import tl, triton
from tkernels.blocks.focal import HUGE, focal_terms, focus_of, sigmoid_parts

# How far outside 0 to 1 a target may be. Resizing a mask overshoots by a few roundings, which may be bfloat16's.
SLACK = tl.constexpr(2.0**-6)


@triton.jit
def is_bad_target(target):
    return ~(tl.abs(target - 0.5) <= 0.5 + SLACK)


@triton.jit
def loss_and_grad(logit, target, positive, negative, gamma, FLAGS: tl.constexpr, pos_weight=None):
    if FLAGS.gamma and FLAGS.hard:
        return focal_terms(logit, target == 1, positive, negative, gamma, FLAGS.square)
    else:
        yes = target.to(logit.dtype)
        no = (1 - target).to(logit.dtype)
        if pos_weight is not None:
            yes *= pos_weight.to(logit.dtype)
        # The target's shares of the answer that the logit favours, and of the other.
        right, wrong = tl.where(logit > 0, yes, no), tl.where(logit > 0, no, yes)
        odds, likelier, tail = sigmoid_parts(logit)
        loss = (yes + no) * tail + tl.where(wrong == 0, 0.0, wrong * tl.abs(logit))
        grad = wrong - right * odds
        if FLAGS.gamma:
            # A target just outside 0 to 1 can make this negative, or 0.
            miss = wrong + right * odds
            if FLAGS.square:
                focus = (miss * likelier) * (miss * likelier)
            else:
                focus = focus_of(gamma, tl.where(wrong == 0, -tl.abs(logit), tl.log(tl.abs(miss))), tail)
            # Without a wrong share the ratio is 1, even after the odds have underflowed.
            ratio = tl.where((wrong == 0) | (miss == 0), 1.0, odds / miss)
            grad += gamma * (wrong - right) * ratio * tl.minimum(loss, HUGE)
            weight = (positive * yes + negative * no) * focus
            loss, grad = weight * loss, weight * grad
        return loss, tl.where(logit > 0, likelier, -likelier) * grad
