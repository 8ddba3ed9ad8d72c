import math

import pytest
import torch

import tkernels as tk
from tests.support import assert_matches_golden, each_dtype, golden


@pytest.mark.parametrize(("dtype", "suffix"), [(torch.float32, "f32"), (torch.float64, "f64")])
@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@golden("nll_loss")
def test_agrees_with_paddle_and_torch(backend, golden, reduction, dtype, suffix):
    loss, grad = backend.value_and_grad(
        tk.nll_loss,
        backend.tensor(golden["x"], dtype),
        backend.tensor(golden["label"]),
        ignore_index=int(golden["ignore_index"]),
        reduction=reduction,
        log_input=bool(golden["input_is_log"]),
        dim=-1,
        grad_output=backend.tensor(golden[f"{reduction}_grad_out"], dtype),
    )
    source = "paddle" if f"paddle_{reduction}_loss_{suffix}" in golden else "torch"
    expected = golden[f"{source}_{reduction}_loss_{suffix}"]
    if source == "torch" and (golden["label"] == golden["ignore_index"]).all():
        # torch's mean over no rows is NaN.
        expected = torch.zeros_like(expected)
    assert_matches_golden(loss, expected)
    assert_matches_golden(grad, golden[f"{source}_{reduction}_grad_{suffix}"])


@pytest.mark.parametrize("label", [3, -(10**12), -1])
def test_labels_outside_the_classes_are_bad(backend, label):
    input, target = backend.tensor(-torch.ones(2, 3)), backend.tensor([0, label])
    with (
        tk.configure(check=True),
        pytest.raises(IndexError, match=rf"target\[1\] is {label}, .* class count, 3"),
    ):
        tk.nll_loss(input, target)
    with backend.stops("a label"):
        backend.run(tk.nll_loss, input, target, backend.tensor([1.0, 1, 1]), reduction="none")


@pytest.mark.parametrize("log_input", [True, False])
@pytest.mark.parametrize("rows", [5, 5000])
def test_all_ignored_batch_has_zero_loss_and_gradient(backend, rows, log_input):
    input, target = backend.tensor(torch.full((rows, 3), math.nan)), backend.tensor([-100] * rows)
    loss, grad = backend.value_and_grad(tk.nll_loss, input, target, log_input=log_input)
    assert loss == 0
    assert not grad.any()


def test_without_ignore_index_minus_100_is_bad():
    with pytest.raises(IndexError, match=r"target\[0\] is -100"):
        tk.nll_loss(torch.zeros(1, 3), torch.tensor([-100]), ignore_index=None)


def test_ignore_index_is_compared_in_64_bits(backend):
    """In uint8, -100 is 156."""
    input = backend.tensor(-torch.arange(200.0)[None])
    assert backend.run(tk.nll_loss, input, backend.tensor([156], torch.uint8)) == 156


@each_dtype
def test_probabilities_have_popart_floors(backend, dtype):
    loss_floor, grad_floor = (6.104e-5, 6.104e-5) if dtype == torch.float16 else (1e-7, 1e-10)
    probabilities = backend.tensor([[0.0], [2**-30], [0.5]], dtype)
    loss, grad = backend.value_and_grad(
        tk.nll_loss, probabilities, backend.tensor([0, 0, 0]), log_input=False, reduction="none"
    )
    exact = probabilities.cpu().double()
    torch.testing.assert_close(
        loss.cpu(),
        -exact.clamp(min=loss_floor).log()[:, 0].to(loss.dtype),
        rtol=3 * torch.finfo(loss.dtype).eps,
        atol=0,
    )
    torch.testing.assert_close(
        grad.cpu(), (-1 / exact.clamp(min=grad_floor)).to(dtype), rtol=2 * torch.finfo(dtype).eps, atol=0
    )


@pytest.mark.parametrize("dim", [0, 1, 2, -1])
def test_any_class_axis(backend, dim):
    input = backend.tensor(-torch.arange(60.0).view(3, 4, 5))
    target = torch.arange(60).view(3, 4, 5).select(dim, 0).to(backend.device) % input.shape[dim]
    loss, grad = backend.value_and_grad(tk.nll_loss, input, target, dim=dim, reduction="none")
    assert torch.equal(loss, -input.gather(dim, target.unsqueeze(dim)).squeeze(dim))
    assert torch.equal(grad, torch.zeros_like(input).scatter(dim, target.unsqueeze(dim), -1.0))


@pytest.mark.parametrize("options", [{}, {"dim": 0}, {"dim": -1}], ids=str)
def test_one_dimensional_input_is_one_row(backend, options):
    loss, grad = backend.value_and_grad(tk.nll_loss, backend.tensor([-1.0, -2.0]), backend.tensor(1), **options)
    assert (loss.item(), grad.tolist()) == (2, [0, -1])


def test_one_long_row_is_shared_among_programs(backend):
    loss, grad = backend.value_and_grad(tk.nll_loss, backend.tensor(-torch.ones(2, 20001)), backend.tensor([20000, 0]))
    assert loss == 1
    assert grad.nonzero().tolist() == [[0, 20000], [1, 0]]


def test_float32_weights_go_with_half_precision_input(backend):
    input, weight = backend.tensor([[-1.0, -2.0]], torch.bfloat16), backend.tensor([1.0, 1.001])
    assert backend.run(tk.nll_loss, input, backend.tensor([1]), weight, reduction="sum") == 2 * weight[1]


@pytest.mark.parametrize(
    ("input", "target", "options", "error", "message"),
    [
        ((), (), {}, ValueError, "input must have a class axis"),
        ((2, 0), (2,), {}, ValueError, "input must have at least one class"),
        (
            (2, 5, 3),
            (2, 5),
            {},
            ValueError,
            r"target must have shape \[2, 3\].* class axis dim=1; got \[2, 5\]",
        ),
        ((2, 3), (2,), {"dim": 2}, IndexError, "dim must be from -2 to 1; got 2"),
        ((2, 3), (2,), {"ignore_index": 2**63}, ValueError, "ignore_index must fit in 64 bits"),
    ],
)
def test_bad_arguments(input, target, options, error, message):
    with pytest.raises(error, match=message):
        tk.nll_loss(torch.zeros(input), torch.zeros(target, dtype=torch.int64), **options)
