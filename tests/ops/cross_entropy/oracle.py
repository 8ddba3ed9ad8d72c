"""Torch in float64, and errors by relative norm: off the label, gradients are too small for any absolute bound."""

import torch

from tkernels.ops.cross_entropy.cases import eager as unfused
from tkernels.ops.linear_cross_entropy.cases import eager as unfused_linear

EVERY_OPTION = {"label_smoothing": 0.1, "logit_scale": 0.7, "softcap": 3.0, "z_loss": 0.01}


def normal(*shape, dtype=torch.float32, device="cpu", seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64).to(device, dtype)


def labels(shape, classes, device="cpu"):
    return torch.randint(classes, shape, generator=torch.Generator().manual_seed(1)).to(device)


def doubled(value):
    if not torch.is_tensor(value):
        return value
    return value.detach().to("cpu", torch.float64 if value.is_floating_point() else None)


def step(function, leaves, upstream=None, **others):
    """The value, and the gradients of the `leaves`, which are given by name."""
    leaves = {name: leaf.detach().requires_grad_() for name, leaf in leaves.items()}
    value = function(**leaves, **others)
    seed = torch.ones_like(value) if upstream is None else torch.as_tensor(upstream).to(value)
    return value.detach(), *torch.autograd.grad(value, list(leaves.values()), seed)


def exact(leaves, upstream=None, **others):
    function = unfused_linear if "linear_weight" in leaves | others else unfused
    others = {name: doubled(value) for name, value in others.items() if name not in ("inplace", "skip_ignored")}
    return step(function, {name: doubled(leaf) for name, leaf in leaves.items()}, upstream, **others)


def error(actual, expected):
    assert actual.shape == expected.shape
    return float((doubled(actual) - expected).norm() / expected.norm())


def assert_close(actual, expected, ulps=8):
    """Each result within `ulps` of its own type, by norm."""
    for got, wanted in zip(actual, expected, strict=True):
        assert error(got, wanted) <= ulps * torch.finfo(got.dtype).eps
