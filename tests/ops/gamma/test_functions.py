"""Edge values, numbers, broadcasting and types."""

import math

import pytest
import scipy.special
import torch

import tkernels as tk
from tests.gamma_oracle import ORACLES
from tests.ops.gamma.scoring import evaluate
from tests.support import assert_step_accurate, name_of
from tkernels.catalog import OPS

INF, NAN = math.inf, math.nan
E1 = scipy.special.exp1
# (a, x): Q and its slopes in a and x; then those of log Q, and of log P.
EDGES = {
    (0, 1): [(0, E1(1), 0), (-INF, INF, -math.exp(-1) / E1(1)), (0, -E1(1), 0)],
    (0, 0.25): [(0, E1(0.25), 0), (-INF, INF, -4 * math.exp(-0.25) / E1(0.25)), (0, -E1(0.25), 0)],
    (0.5, 0): [(1, 0, -INF), (0, 0, -INF), (-INF, -INF, INF)],
    (1, 0): [(1, 0, -1), (0, 0, -1), (-INF, -INF, INF)],
    **{point: [(1, 0, 0), (0, 0, 0), (-INF, -INF, INF)] for point in [(2, 0), (2, -0.0), (INF, 1), (INF, 0)]},
    **{point: [(0, 0, 0), (-INF, INF, -1), (0, 0, 0)] for point in [(2, INF), (0, INF)]},
    **{
        point: [(NAN, NAN, NAN)] * 3
        for point in [(0, 0), (INF, INF), (NAN, 0), (NAN, 1), (1, NAN), (-1, 1), (1, -1), (-1, 0), (-1, INF), (INF, -1)]
    },
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=name_of)
def test_edge_values(backend, dtype):
    a, x = backend.tensor(list(EDGES), dtype).unbind(1)
    q, log_q, log_p = torch.tensor(list(EDGES.values()), dtype=dtype).unbind(1)
    p = torch.tensor([1, 0, 0]) - q
    for function, expected in {
        tk.gammaincc: q,
        tk.gammainc: p,
        tk.log_gammaincc: log_q,
        tk.log_gammainc: log_p,
    }.items():
        actual = torch.stack(evaluate(function, a, x), dim=1)
        torch.testing.assert_close(actual, expected, rtol=8 * torch.finfo(dtype).eps, atol=0, equal_nan=True)


def test_a_number_keeps_its_precision_and_costs_no_launch(backend):
    tensor, number = backend.tensor([0.05, 0.7], torch.float64), 0.1
    exact = torch.tensor(number, dtype=torch.float64)
    value, _, by_x = evaluate(ORACLES["gammaincc"], exact, tensor.cpu())
    actual = backend.value_and_grad(lambda x: tk.gammaincc(number, x), tensor)
    torch.testing.assert_close(actual, (value, by_x), rtol=2e-15, atol=0, check_device=False)
    assert backend.name == "reference" or backend.meter.kernel_launches == 2

    value, by_a, _ = evaluate(ORACLES["gammaincc"], tensor.cpu(), exact)
    actual = backend.run(lambda: tk.fused.gammaincc(tensor, number)[:2])
    torch.testing.assert_close(actual, (value, by_a), rtol=2e-15, atol=0, check_device=False)
    assert backend.name == "reference" or backend.meter.launches == 1


def test_a_number_has_no_fused_gradient(backend):
    x = backend.tensor([0.5])
    value, by_a, by_x = tk.fused.gammaincc(1, x)
    assert by_a is None
    torch.testing.assert_close((value, by_x), ((-x).exp(), -(-x).exp()))


def test_two_numbers_give_the_default_type():
    torch.testing.assert_close(tk.gammaincc(1, 2.0), torch.tensor(math.exp(-2)))


def test_a_changing_number_does_not_keep_recompiling(backend):
    torch.compiler.reset()
    compiled = torch.compile(tk.gammaincc, backend="aot_eager", fullgraph=True)
    a = backend.tensor([1.0])
    for x, stance in ((1.5, "default"), (2.5, "default"), (3.5, "fail_on_recompile")):
        with torch.compiler.set_stance(stance):
            assert compiled(a, x).item() == pytest.approx(math.exp(-x))


@pytest.mark.parametrize(
    ("a_shape", "x_shape"), [((), (3, 5)), ((3, 1), (5,)), ((2, 1, 5), (3, 1)), ((1,), (1, 1)), ((9001,), ())], ids=str
)
def test_broadcast_gradients_are_summed_by_kernels(backend, a_shape, x_shape):
    def ladder(shape, first):
        return backend.tensor(first + torch.arange(math.prod(shape)).view(shape) % 7)

    assert_step_accurate(backend, OPS["gammaincc"], {"a": ladder(a_shape, 20.5), "x": ladder(x_shape, 21.0)})
    assert backend.name == "reference" or backend.meter.launches == backend.meter.kernel_launches


def test_an_argument_broadcast_to_nothing_has_a_zero_gradient(backend):
    value, by_a, by_x = backend.run(evaluate, tk.gammaincc, backend.tensor([[2.0, 3.0]]), backend.tensor([]).view(0, 1))
    assert (value.shape, by_a.tolist(), by_x.shape) == ((0, 2), [[0, 0]], (0, 1))


@pytest.mark.parametrize(
    ("a_type", "a_shape", "x_type"),
    [(torch.float16, (2,), torch.bfloat16), (torch.float64, (1,), torch.float32), (torch.float64, (), torch.float16)],
    ids=str,
)
def test_types_promote_as_in_torch_and_gradients_keep_theirs(backend, a_type, a_shape, x_type):
    a, x = backend.tensor(torch.ones(a_shape), a_type), backend.tensor([2.0, 3.0], x_type)
    value, by_a, by_x = evaluate(tk.gammaincc, a, x)
    assert (by_a.dtype, by_x.dtype) == (a_type, x_type)
    torch.testing.assert_close(value, (-x.cpu().double()).exp().to(torch.result_type(a, x)))


def test_a_float16_gradient_is_scaled_before_it_is_rounded(backend):
    a, x = backend.tensor([1.0], torch.float16), backend.tensor([19.0], torch.float16)
    by_x = tk.fused.gammaincc(a, x, grad_output=65536.0)[2]
    assert by_x.item() == pytest.approx(-65536 * math.exp(-19), rel=1e-3)


def test_one_tensor_as_both_arguments_under_compile(backend):
    torch.compiler.reset()
    a = backend.tensor([2.0, 30.0])
    compiled = torch.compile(lambda a: tk.gammaincc(a, a), backend="aot_eager", fullgraph=True)
    value, by_a, by_x = evaluate(ORACLES["gammaincc"], a.cpu().double(), a.cpu().double())
    actual = compiled(a.requires_grad_())
    actual.sum().backward()
    torch.testing.assert_close((actual, a.grad), (value, by_a + by_x), check_dtype=False, check_device=False)


def test_integer_tensors_are_refused():
    with pytest.raises(TypeError, match=r"a must be float16, .*; got torch.int64"):
        tk.gammaincc(torch.tensor([1]), 2.0)


@pytest.mark.parametrize("function", [tk.gammainc, tk.log_gammaincc, tk.log_gammainc], ids=lambda f: f.__name__)
def test_second_derivatives_of_the_reference_in_every_branch(function):
    points = [(0.3, 0.1), (0.7, 0.2), (30, 30), (30, 33), (3, 1), (0.4, 3), (3, 40)]
    a, x = (column.clone().requires_grad_() for column in torch.tensor(points, dtype=torch.float64).unbind(1))
    assert torch.autograd.gradgradcheck(function, (a, x), fast_mode=True)


def test_the_reference_works_under_torch_func():
    x = torch.tensor([0.5, 2.0], dtype=torch.float64)
    grad = torch.func.grad(lambda x: tk.gammaincc(1.0, x))
    torch.testing.assert_close(torch.func.vmap(torch.func.grad(grad))(x), (-x).exp())
