"""RetinaNet's flat pass over tiles of anchors that are all background."""

import math

import pytest
import torch

from tests.emulator.adapter import emulating
from tests.support import Backend, assert_accurate, assert_step_accurate, grad_output_for
from tkernels.catalog import OPS

OP = OPS["retinanet_loss"]


def sparse_scene(backend, dtype):
    """Of each image's three tiles, the second has the positives and the ignored anchors. Every run is ragged."""
    arguments = backend.arguments(OP.cases["matched, with options"], dtype, (2, 301, 19))
    arguments["matches"][:, :128] = arguments["matches"][:, 256:] = -1
    return arguments | {"class_logits": 2 * arguments["class_logits"] - 3, "gamma": 2.0}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_losses_and_gradients(kernels, dtype):
    assert_step_accurate(kernels, OP, sparse_scene(kernels, dtype))


def test_nan_shows_and_minus_infinity_costs_nothing(kernels):
    arguments = sparse_scene(kernels, torch.bfloat16)
    arguments["class_logits"][0, 5, 3], arguments["class_logits"][1, 300, 18] = -math.inf, math.nan
    losses, grad, _ = OP.step(OP.function, arguments, kernels.tensor([1.0, 1.0]))
    assert (losses.isnan().tolist(), grad.isnan().nonzero().tolist(), grad[0, 5, 3]) == (
        [False, True],
        [[1, 300, 18]],
        0,
    )


@pytest.mark.compiled
@pytest.mark.versions
@pytest.mark.parametrize("mode", ["high", "low"])
def test_with_the_worst_approximations(mode):
    arguments = sparse_scene(Backend("interpreted"), torch.bfloat16)
    grad_output = grad_output_for(OP, arguments)
    with emulating(mode):
        actual = OP.step(OP.function, arguments, grad_output)
    assert_accurate(OP, arguments, grad_output, actual, approximate=True)
