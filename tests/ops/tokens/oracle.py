"""Torch in float64 for whole tensors, and mpmath for single rows whose digits float64 would lose too."""

import math

import mpmath
import torch

import tkernels as tk
from tests.ops.cross_entropy.oracle import doubled, normal

FIELDS = tk.TokenStats._fields
DIFFERENTIABLE = FIELDS[:3]
DIVERGENCES = ("kl", "reverse_kl", "jsd", "tvd")


def plain_stats(input, target=None, ignore_index=-100, logit_scale=1.0, softcap=None, temperature=1.0, **_):
    z = input.to(torch.promote_types(input.dtype, torch.float32)) * logit_scale
    z = (z if softcap is None else softcap * torch.tanh(z / softcap)) / torch.as_tensor(
        temperature, dtype=torch.float64
    )[..., None].to(z)
    log_p = z.log_softmax(-1)
    entropy = -(log_p.exp() * log_p.masked_fill(z == -math.inf, 0)).sum(-1)
    found = [entropy, z.logsumexp(-1), z.argmax(-1), z.mean(-1), (2 * log_p).logsumexp(-1)]
    if target is None:
        return tk.TokenStats(None, *found)
    labels = target.reshape(*z.shape[:-1], -1)
    counts = labels != ignore_index
    log_prob = torch.where(counts, log_p.gather(-1, labels * counts), 0).view(target.shape)
    return tk.TokenStats(log_prob, *[torch.where(counts.any(-1), x, 0 if x.is_floating_point() else -1) for x in found])


def plain_linear_stats(input, linear_weight, linear_bias=None, **options):
    return plain_stats(torch.nn.functional.linear(input, linear_weight, linear_bias), **options)


def stats_step(function, leaves, through=DIFFERENTIABLE, **others):
    """The fields, and then the gradients for a different upstream gradient of each field that is gone `through`."""
    leaves = {name: leaf.detach().requires_grad_() for name, leaf in leaves.items()}
    found = function(**leaves, **others)
    used = [getattr(found, name) for name in through]
    seeds = [normal(*x.shape, dtype=torch.bfloat16, seed=7 + index).to(x) for index, x in enumerate(used)]
    grads = torch.autograd.grad(used, list(leaves.values()), seeds)
    return *[x.detach() for x in found if x is not None], *grads


def by_torch(leaves, through=DIFFERENTIABLE, **others):
    function = plain_linear_stats if "linear_weight" in leaves | others else plain_stats
    return stats_step(function, leaves, through, **others)


def assert_stats_rival_torch(actual, leaves, through=DIFFERENTIABLE, **others):
    """Every field and gradient, within twice torch's error or 4 ulp."""
    theirs = by_torch(leaves, through, **others)
    leaves, others = ({name: doubled(value) for name, value in given.items()} for given in (leaves, others))
    for got, torchs, wanted in zip(actual, theirs, by_torch(leaves, through, **others), strict=True):
        assert got.shape == wanted.shape
        if got.is_floating_point():
            limit = max(2 * (doubled(torchs) - wanted).norm(), 4 * torch.finfo(got.dtype).eps * wanted.norm())
            assert (doubled(got) - wanted).norm() <= limit
        else:
            assert torch.equal(got, torchs)


def softmax(row):
    powers = [mpmath.exp(mpmath.mpf(z)) for z in row.tolist()]
    total = sum(powers)
    return [power / total for power in powers]


@mpmath.workdps(120)
def exact_entropy(row):
    """And its slopes."""
    p = softmax(row)
    entropy = -sum(x * mpmath.log(x) for x in p if x)
    grads = [-x * (mpmath.log(x) + entropy) if x else 0 for x in p]
    return float(entropy), torch.tensor([float(x) for x in grads], dtype=torch.float64)


@mpmath.workdps(120)
def exact_divergence(divergence, student, teacher, beta=0.5):
    """And its slopes, by the chain rule from those in p."""
    p, q, beta = softmax(student), softmax(teacher), mpmath.mpf(beta)
    m = [beta * b + (1 - beta) * a for a, b in zip(p, q, strict=True)]

    def kl(first, second):
        return sum(a * mpmath.log(a / b) for a, b in zip(first, second, strict=True) if a)

    if divergence == "kl":
        value, in_p = kl(q, p), [-b / a if a else 0 for a, b in zip(p, q, strict=True)]
    elif divergence == "tvd":
        gaps = [a - b for a, b in zip(p, q, strict=True)]
        value, in_p = sum(map(abs, gaps)) / 2, [mpmath.sign(gap) / 2 for gap in gaps]
    else:
        other, share = (q, 1) if divergence == "reverse_kl" else (m, 1 - beta)
        value = kl(p, q) if divergence == "reverse_kl" else beta * kl(q, m) + (1 - beta) * kl(p, m)
        in_p = [share * mpmath.log(a / b) if a else 0 for a, b in zip(p, other, strict=True)]
    mean = sum(a * grad for a, grad in zip(p, in_p, strict=True))
    return float(value), torch.tensor(
        [float(a * (x - mean)) for a, x in zip(p, in_p, strict=True)], dtype=torch.float64
    )
