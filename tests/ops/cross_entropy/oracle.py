"""Torch in float64, and errors by relative norm: off the label, gradients are too small for any absolute bound."""

import torch

import tkernels as tk
from tkernels.catalog.cross_entropy import eager as unfused
from tkernels.catalog.linear_cross_entropy import eager as unfused_linear

EVERY_OPTION = {"label_smoothing": 0.1, "logit_scale": 0.7, "softcap": 3.0, "z_loss": 0.01}


def normal(*shape, dtype=torch.float32, device="cpu", seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64).to(device, dtype)


def labels(shape, classes, device="cpu"):
    return torch.randint(classes, shape, generator=torch.Generator().manual_seed(1)).to(device)


def doubled(value):
    if not torch.is_tensor(value):
        return value
    return value.detach().to("cpu", torch.float64 if value.is_floating_point() else None)


def step(function, leaves, grad_output=None, **others):
    """The value, and the gradients of the `leaves`, which are given by name."""
    leaves = {name: leaf.detach().requires_grad_() for name, leaf in leaves.items()}
    value = function(**leaves, **others)
    seed = torch.ones_like(value) if grad_output is None else torch.as_tensor(grad_output).to(value).expand_as(value)
    return value.detach(), *torch.autograd.grad(value, list(leaves.values()), seed)


def both_ways(backend, input, grad_output=1.0, **others):
    """The loss and its gradient through autograd, and then fused."""
    yield backend.run(step, tk.cross_entropy, {"input": input}, grad_output, **others)
    yield backend.run(tk.fused.cross_entropy, input, grad_output=grad_output, **others)


def by_torch(leaves, grad_output=None, **others):
    function = unfused_linear if "linear_weight" in leaves | others else unfused
    others = {name: value for name, value in others.items() if name not in ("inplace", "skip_ignored")}
    return step(function, leaves, grad_output, **others)


def exact(leaves, grad_output=None, **others):
    leaves, others = ({name: doubled(value) for name, value in given.items()} for given in (leaves, others))
    return by_torch(leaves, grad_output, **others)


def error(actual, expected):
    assert actual.shape == expected.shape
    return float((doubled(actual) - expected).norm() / expected.norm())


def assert_close(actual, expected, ulps=8):
    """Each result within `ulps` of its own type, by norm."""
    for got, wanted in zip(actual, expected, strict=True):
        assert error(got, wanted) <= ulps * torch.finfo(got.dtype).eps


def assert_rivals(actual, theirs, expected, ulps=4):
    """Within twice the error of torch's results, or `ulps`. What a matrix product loses depends on the machine."""
    for got, torchs, wanted in zip(actual, theirs, expected, strict=True):
        assert error(got, wanted) <= max(2 * error(torchs, wanted), ulps * torch.finfo(got.dtype).eps)


def assert_rivals_torch(actual, leaves, ulps=4, **others):
    assert_rivals(actual, by_torch(leaves, **others), exact(leaves, **others), ulps)
