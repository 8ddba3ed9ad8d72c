import contextlib

import pytest
import torch

import tkernels as tk
from tests.support import assert_matches_golden, each_dtype, golden
from tkernels.launcher.choose import override
from tkernels.launcher.tilings import config
from tkernels.ops.mean.kernels import ROW_MEANS


def few_programs(backend):
    """The interpreter's time goes by tiles, not elements. A GPU keeps its own plan."""
    if backend.name != "interpreted":
        return contextlib.nullcontext()
    return override(ROW_MEANS, config(8, ROWS=1, COLUMNS=2**18))


@pytest.mark.parametrize(("dtype", "suffix"), [(torch.float32, "f32"), (torch.float64, "f64")])
@golden("mean")
def test_agrees_with_paddle(backend, golden, dtype, suffix):
    input, grad_output = backend.tensor(golden["x"], dtype), backend.tensor(golden["grad_out"], dtype)
    value, grad = backend.value_and_grad(tk.mean, input, grad_output=grad_output)
    assert_matches_golden(value, golden[f"out_{suffix}"])
    assert_matches_golden(grad * input.numel(), golden[f"grad_{suffix}"] * input.numel())


def test_mean_of_65520_float16_ones_is_one(backend):
    assert backend.run(tk.mean, backend.tensor(torch.ones(65520), torch.float16)) == 1


@each_dtype
@pytest.mark.parametrize("count", [41, 49, 9001])
def test_mean_of_ones_is_exactly_one(kernels, dtype, count):
    """For these counts, count * (1 / count) is not 1 in float32 or in float64."""
    assert kernels.run(tk.mean, kernels.tensor(torch.ones(count), dtype)) == 1


@pytest.mark.slow_to_interpret
def test_gradient_over_2_to_the_24_plus_one_reaches_the_last_element(backend):
    count = 2**24 + 1
    input = torch.full((count,), 0.1, device=backend.device, requires_grad=True)
    with few_programs(backend):
        value = tk.mean(input)
        value.backward()
    assert value.item() == pytest.approx(0.1, rel=1e-6)
    assert input.grad.min().item() == input.grad.max().item() == pytest.approx(1 / count, rel=2e-7)


@pytest.mark.parametrize("keepdim", [False, True])
@pytest.mark.parametrize("dim", [None, (), 0, -1, [1, 2], (3, 0), (0, 2, 3), (0, 1, 2, 3)], ids=str)
def test_axes_mean_what_they_do_in_torch(backend, dim, keepdim):
    input = backend.tensor(torch.arange(120.0).view(2, 3, 4, 5)).contiguous(memory_format=torch.channels_last)
    value = backend.run(tk.mean, input, dim, keepdim)
    assert torch.equal(value.cpu(), input.cpu().mean(dim, keepdim))
    assert value.is_contiguous()


def test_split_rows_land_in_their_own_results(backend):
    """The kept axes are walked in memory order, which here is not the result's order."""
    input = backend.tensor(torch.arange(6.0).view(3, 2, 1) + torch.zeros(5000)).transpose(0, 1)
    assert backend.run(tk.mean, input, -1, True).squeeze(2).tolist() == [[0, 2, 4], [1, 3, 5]]


def test_fused_broadcasts_grad_output_to_the_value(backend):
    grad_output = backend.tensor([[3.0], [6.0]])
    _, grad = backend.run(tk.fused.mean, backend.tensor(torch.zeros(2, 3, 2)), 1, grad_output=grad_output)
    assert grad.flatten(1).tolist() == [[1] * 6, [2] * 6]


def test_input_may_be_overwritten_before_the_backward(backend):
    leaf = backend.tensor([1.0, 3.0]).requires_grad_()
    input = leaf * 2
    value = tk.mean(input)
    input.zero_()
    assert torch.autograd.grad(value, leaf)[0].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("dim", "error", "message"),
    [
        (2, IndexError, "dim must be from -2 to 1; got 2"),
        ((1, -1), ValueError, r"dim must name each axis once; got \(1, -1\)"),
        (1.0, TypeError, "dim must be an integer; got 1.0"),
    ],
)
def test_bad_axes(dim, error, message):
    with pytest.raises(error, match=message):
        tk.mean(torch.zeros(2, 3), dim)
