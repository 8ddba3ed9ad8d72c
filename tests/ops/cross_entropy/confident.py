"""Rows whose label leads by far, and their truth. Torch's float64 has three digits left at a lead of 30."""

import math

import torch

from tests.ops.cross_entropy.oracle import doubled, normal

LEADS = (12, 16, 23, 30)


def confident(target, classes, leads=LEADS, dtype=torch.float32):
    """Logits in which each label leads all other classes together by its lead."""
    logits, rows = normal(len(target), classes, dtype=torch.float64), torch.arange(len(target))
    logits[rows, target.cpu()] = -math.inf
    logits[rows, target.cpu()] = logits.logsumexp(1) + torch.tensor(leads)
    return logits.to(target.device, dtype)


def truth(logits, target):
    """Each row's loss and gradient, from the odds against its label, in which nothing cancels."""
    z, label = doubled(logits), target.cpu()[:, None]
    odds = (z - z.gather(1, label)).exp().scatter(1, label, 0.0)
    against = odds.sum(1, keepdim=True)
    return against.log1p()[:, 0], odds.scatter(1, label, -against) / (1 + against)


def assert_each_close(actual, expected):
    for got, wanted in zip(actual, expected, strict=True):
        rtol = max(1e-5, torch.finfo(got.dtype).eps) if got.dtype != torch.float64 else 1e-13
        torch.testing.assert_close(doubled(got), wanted, rtol=rtol, atol=0)


def assert_every_digit(actual, logits, target):
    assert_each_close(actual, truth(logits, target))
