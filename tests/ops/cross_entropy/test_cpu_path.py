"""The default backend on CPU tensors, which works in blocks unless torch has to see through it."""

import pytest
import torch
from torch.autograd import forward_ad

import tkernels as tk
from tests.ops.cross_entropy.oracle import EVERY_OPTION, assert_close, exact, labels, normal, step, unfused
from tkernels.host import blockwise
from tkernels.offline.meter import Meter


@pytest.mark.parametrize("probabilities", [False, True])
@pytest.mark.parametrize("reduction", ["none", "mean"])
@pytest.mark.parametrize("shape", [(130, 3), (7, 40), (2, 5, 9, 11), (2, 70, 3)], ids=str)
def test_blocks_cover_every_row_once(monkeypatch, shape, reduction, probabilities):
    monkeypatch.setattr(blockwise, "CPU_BLOCK", 50)
    input, rows = normal(*shape), shape[:1] + shape[2:]
    target = normal(*shape, seed=2).softmax(1) if probabilities else labels(rows, shape[1])
    others = {"target": target, "weight": normal(shape[1]).exp(), "reduction": reduction, **EVERY_OPTION}
    others |= {} if probabilities else {"ignore_index": 1}
    grad_output = normal(*rows, seed=3) if reduction == "none" else 0.5
    expected = exact({"input": input}, grad_output, **others)
    assert_close(step(tk.cross_entropy, {"input": input}, grad_output, **others), expected)
    assert_close(tk.fused.cross_entropy(input, grad_output=grad_output, inplace=True, **others), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "dtype", "options", "share"),
    [
        ((200, 32000), torch.float32, {}, 0.1),
        ((200, 32000), torch.bfloat16, EVERY_OPTION, 0.3),
        ((1, 21, 640, 512), torch.float32, {"label_smoothing": 0.1}, 0.6),
        ((2**19, 10), torch.float32, {}, 0.6),
    ],
    ids=str,
)
def test_scratch_memory_is_a_share_of_the_logits(shape, dtype, options, share):
    input, target = torch.zeros(shape, dtype=dtype), labels(shape[:1] + shape[2:], shape[1])
    with Meter() as through_autograd:
        step(tk.cross_entropy, {"input": input}, target=target, inplace=True, **options)
    with Meter() as fused:
        tk.fused.cross_entropy(input, target, **options)
    assert through_autograd.peak_bytes < share * input.nbytes
    assert input.nbytes < fused.peak_bytes < (1 + share) * input.nbytes


def forward_mode(loss, input):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(loss(forward_ad.make_dual(input, input.cos()))).tangent


def mapped_backward(loss, input):
    losses = loss(input.requires_grad_())
    return torch.func.vmap(lambda seed: torch.autograd.grad(losses, input, seed))(torch.eye(3, dtype=input.dtype))


TRANSFORMS = {
    "forward mode": forward_mode,
    "torch.func.hessian": lambda loss, input: torch.func.hessian(loss)(input),
    "a vectorised Jacobian": lambda loss, input: torch.autograd.functional.jacobian(loss, input, vectorize=True),
    "vmap over a backward": mapped_backward,
    "create_graph": lambda loss, input: torch.autograd.functional.hessian(lambda x: loss(x).sum(), input),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_torch_can_transform_it(transform):
    # The first row is confident enough to take the other branch of the reference's log-softmax.
    input, target = normal(3, 5, dtype=torch.float64), torch.tensor([2, -100, 0])
    input[0, 2] = 9
    options = {"weight": normal(5, dtype=torch.float64).exp(), "reduction": "none", **EVERY_OPTION}
    actual, expected = (
        TRANSFORMS[transform](lambda x, loss=loss: loss(x, target, **options), input.clone())
        for loss in (tk.cross_entropy, unfused)
    )
    torch.testing.assert_close(actual, expected)


def test_probabilities_that_come_from_the_logits_have_a_second_derivative():
    input = normal(2, 4, dtype=torch.float64)
    actual, expected = (
        torch.autograd.functional.hessian(lambda x, loss=loss: loss(x, x.softmax(1)), input)
        for loss in (tk.cross_entropy, unfused)
    )
    torch.testing.assert_close(actual, expected)
