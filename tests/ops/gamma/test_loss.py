"""The censored gamma loss."""

import math
import re

import pytest
import torch

import tkernels as tk
from tests import gamma_oracle
from tests.ops.gamma.scoring import evaluate
from tests.support import assert_accurate, assert_step_accurate, name_of
from tkernels.catalog import OPS

INF, NAN = math.inf, math.nan
each_precision = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=name_of)
BAD = [("concentration", -1.0), ("rate", -2.0), ("time", -0.5), ("time", NAN)]


def unreduced(backend, rows, dtype):
    """The loss and gradients for rows of (concentration, rate, time, event), one row each."""
    return torch.stack(evaluate(tk.gamma_nll_loss, *backend.tensor(rows, dtype).unbind(1), reduction="none"), dim=1)


def assert_each_result_accurate(backend, rows, dtype, ulps):
    expected = torch.stack(gamma_oracle.pointwise(gamma_oracle.loss, *torch.tensor(rows, dtype=dtype).unbind(1)), dim=1)
    info = torch.finfo(dtype)
    torch.testing.assert_close(
        unreduced(backend, rows, dtype), expected.to(dtype), rtol=ulps * info.eps, atol=info.tiny
    )


def good_arguments(backend):
    return {name: backend.tensor([2.0, 2.0, 2.0]) for name in ("concentration", "rate", "time")}


@each_precision
def test_a_concentration_of_a_million(backend, dtype):
    """The rate is such that rate * time is not exact, and its rounding alone would cost hundreds of ulp."""
    rows = [(1e6, 777.7, (1e6 + 1000 * z) / 777.7, event) for z in (-1, 0.5, 3) for event in (0, 1)]
    assert_each_result_accurate(backend, rows, dtype, ulps=12)


@each_precision
def test_the_branch_not_taken_leaks_nothing(backend, dtype):
    """In each row, torch's formula for the density or for the survival overflows or underflows."""
    tiny = torch.finfo(dtype).tiny
    points = [
        (2, 1, 800),
        (3, tiny**0.6, tiny**0.6),
        (2, tiny, tiny),
        (1e-30, 1, 5),
        (tiny / 2, 1, 2),
        (500, 1, 1),
        (4, 1, 1e30),
    ]
    assert_each_result_accurate(backend, [(*point, event) for point in points for event in (0, 1)], dtype, ulps=8)


@each_precision
def test_edge_values(backend, dtype):
    edges = {
        (0.5, 2, 0, 1): (-INF, INF, -0.25),
        (1, 2, 0, 1): (-math.log(2), INF, -0.5),
        (3, 2, 0, 1): (INF, INF, -1.5),
        (INF, 2, 1, 1): (INF, INF, -INF),
        **{(a, 2, time, 0): (0, 0, 0) for a, time in [(0.5, 0), (1, 0), (3, 0), (INF, 1)]},
        **{(3, 2, INF, event): (INF, -INF, INF) for event in (0, 1)},
        **{(3, INF, 5, event): (INF, -INF, 5) for event in (0, 1)},
        **{
            (*point, event): (NAN, NAN, NAN)
            for point in [(NAN, 1, 0), (1, NAN, 1), (0, 1, 1), (1, 0, 1), (1, -INF, 1), (1, INF, 0), (INF, 1, INF)]
            for event in (0, 1)
        },
    }
    expected = torch.tensor(list(edges.values()), dtype=dtype)
    torch.testing.assert_close(unreduced(backend, list(edges), dtype), expected, equal_nan=True)


@pytest.mark.parametrize(("name", "bad"), BAD)
def test_a_value_out_of_range(backend, name, bad):
    arguments = good_arguments(backend)
    with pytest.raises(ValueError, match=f"^{name} is {bad}, but"):
        tk.gamma_nll_loss(**{**arguments, name: bad})
    arguments[name][1:] = bad
    with tk.configure(check=True), pytest.raises(ValueError, match=re.escape(f"{name}[1] is {bad}, but")):
        tk.gamma_nll_loss(**arguments)
    with backend.stops(name):
        tk.fused.gamma_nll_loss(**arguments, event=backend.tensor([1, 1, 0]), reduction="none")


def test_a_parameter_of_0_is_refused_as_a_number_but_is_nan_from_a_model_even_with_checks_on():
    with pytest.raises(ValueError, match=r"^rate is 0\.0, but"):
        tk.gamma_nll_loss(1.0, 0.0, torch.ones(2))
    assert tk.gamma_nll_loss(1.0, torch.zeros(2), torch.ones(2)).isnan()


def test_a_parameters_check_stays_in_a_compiled_graph(backend):
    torch.compiler.reset()
    compiled = torch.compile(tk.gamma_nll_loss, backend="aot_eager", fullgraph=True)
    concentration, rate, time = good_arguments(backend).values()
    with tk.configure(check=True), pytest.raises(ValueError, match=r"rate\[0\] is -2"):
        evaluate(compiled, concentration, -rate, time)


def test_time_gets_no_gradient():
    with pytest.raises(ValueError, match=r"pass time.detach\(\)"):
        tk.gamma_nll_loss(1.0, 1.0, torch.ones(2, requires_grad=True))


def test_shared_parameters_without_censoring(backend):
    op = OPS["gamma_nll_loss"]
    assert_step_accurate(backend, op, backend.arguments(op.cases["shared parameters"]))


def test_an_exponential_fit_with_only_the_rate_to_learn(backend):
    time, event = backend.tensor([[1.0], [4.0]]), backend.tensor([True, False, True])
    loss, grad = backend.value_and_grad(lambda rate: tk.gamma_nll_loss(1, rate, time, event), backend.tensor(0.5))
    assert (loss.item(), grad.item()) == pytest.approx((0.5 * 2.5 + math.log(2) * 2 / 3, 2.5 - 2 * 2 / 3))


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_weights_scale_each_sample_and_the_mean_divides_by_the_count(backend, reduction):
    op = OPS["gamma_nll_loss"]
    arguments = backend.arguments(op.cases["censored"], shape=(3, 5)) | {"reduction": reduction}
    arguments["weight"] = backend.tensor([2, 0, 1, 7, 3])
    expected = assert_step_accurate(backend, op, arguments)[0]
    grad_output = torch.ones_like(expected)
    assert_accurate(op, arguments, grad_output, backend.run(tk.fused.gamma_nll_loss, **arguments))
    assert torch.equal(tk.nn.GammaNLLLoss(reduction=arguments.pop("reduction"))(**arguments), expected)


@pytest.mark.parametrize("check", [False, True])
def test_a_sample_of_weight_0_may_hold_anything(backend, check):
    rows = [(2, 2, 0, 1), (2, 2, INF, 1), (-1, -1, -1, 7), (NAN, NAN, NAN, NAN), (2, 2, 0, 1)]
    weight = backend.tensor([False] * 4 + [True])
    with tk.configure(check=check):
        results = evaluate(tk.gamma_nll_loss, *backend.tensor(rows).unbind(1), weight=weight, reduction="none")
    assert torch.stack(results).tolist() == [[0] * 4 + [last] for last in (INF, INF, -1)]
    fused = tk.fused.gamma_nll_loss(*backend.tensor(rows).unbind(1), weight=weight, grad_output=INF)
    assert not torch.stack(fused[1:])[:, :4].any()


def test_a_bad_time_that_two_samples_share_stops_if_either_has_weight(backend):
    rate, weight = backend.tensor([[1.0], [1.0]]), backend.tensor([[0, 1], [1, 1]])
    with backend.stops("time"):
        tk.gamma_nll_loss(1.0, rate, backend.tensor([[-1.0, 1.0]]), weight=weight)


def test_a_weight_neither_enlarges_the_loss_nor_gets_a_gradient():
    with pytest.raises(ValueError, match=re.escape("weight must broadcast to the losses' shape [3]; got [3, 1]")):
        tk.gamma_nll_loss(1.0, 1.0, torch.ones(3), weight=torch.ones(3, 1))
    with pytest.raises(ValueError, match=r"pass weight.detach\(\)"):
        tk.gamma_nll_loss(1.0, 1.0, torch.ones(3), weight=torch.ones(3, requires_grad=True))


@pytest.mark.parametrize(("kind", "dtype"), [(torch.int64, torch.float64), (torch.uint16, torch.bfloat16)], ids=str)
def test_times_may_be_integers_and_the_parameters_then_set_the_type(backend, kind, dtype):
    time, event = backend.tensor([1, 257, 40001], kind), backend.tensor([1, 0, 1])
    one, rate = backend.tensor(1.0, dtype), backend.tensor(0.25, dtype)
    with tk.configure(check=True):
        losses = tk.gamma_nll_loss(one, rate, time, event, reduction="none")
    wide = torch.promote_types(dtype, torch.float32)
    expected = (0.25 * time.double() + math.log(4) * event.double()).to(wide)
    torch.testing.assert_close(losses, expected, rtol=4 * torch.finfo(wide).eps, atol=0)


def test_a_negative_integer_time_is_bad_and_bool_times_are_refused():
    with pytest.raises(ValueError, match=re.escape("time[1] is -3, but")):
        tk.gamma_nll_loss(1.0, 1.0, torch.tensor([2, -3]))
    with pytest.raises(TypeError, match=r"time must be an integer type, .*; got torch.bool"):
        tk.gamma_nll_loss(1.0, 1.0, torch.tensor([True]))


@pytest.mark.parametrize("function", [tk.gamma_nll_loss, tk.fused.gamma_nll_loss], ids=["loss", "fused"])
@pytest.mark.parametrize(("column", "row"), [("rate", "time"), ("concentration", "rate"), ("time", "event")])
def test_a_column_against_a_row_raises_with_both_shapes(function, column, row):
    arguments = {name: torch.ones(()) for name in ("concentration", "rate", "time")}
    message = f"{column} has shape [5, 1] and {row} has shape [5], so they would broadcast to [5, 5]"
    with pytest.raises(ValueError, match=re.escape(message)):
        function(**arguments | {column: torch.ones(5, 1), row: torch.ones(5)})


@pytest.mark.parametrize(
    "shapes",
    [
        ((), (1,), (5,)),
        ((1, 1), (1,), (5,)),
        ((5, 1), (5, 1), (5, 1)),
        ((3,), (3,), (5, 1)),
        ((), (5, 1), (1, 5)),
        ((5,), (5, 1), (5, 5)),
    ],
    ids=str,
)
def test_other_broadcasts_are_taken(shapes):
    assert tk.gamma_nll_loss(*map(torch.ones, shapes)) == pytest.approx(1)


@pytest.mark.versions
def test_it_raises_in_compiled_code_too():
    torch.compiler.reset()
    compiled = torch.compile(tk.gamma_nll_loss, backend="eager", dynamic=True)
    with pytest.raises(ValueError, match=r"rate has shape \[5, 1\] and time has shape"):
        compiled(torch.ones(()), torch.ones(5, 1), torch.ones(5))
