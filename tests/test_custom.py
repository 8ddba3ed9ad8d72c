"""A user's own loss. The oracle is its formula in float64, written again here."""

import copy
import pickle

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

import tkernels as tk
from tests.emulator.adapter import emulating
from tests.support import each_dtype
from tkernels.catalog.spec import Sampler

slow = pytest.mark.slow


@triton.jit
def pinball_kernel(input, target, q, squared: tl.constexpr):
    grad = tl.where(target > input, -q, 1 - q)
    loss = grad * (input - target)
    if squared:
        return loss * loss, 2 * loss * grad
    else:
        return loss, grad


@tk.custom.elementwise(pinball_kernel)
def pinball_loss(input, target, *, squared=False, q=0.5):
    loss = torch.maximum(q * (target - input), (q - 1) * (target - input))
    return loss.square() if squared else loss


@triton.jit
def terms(input, target):
    return (input - target) * (input - target), 2 * (input - target)


@tk.custom.elementwise(terms)
def squared_error(input, target):
    return (input - target).square()


@triton.jit
def terms(input, target):
    return input - target, 1.0


@tk.custom.elementwise(terms)
def hinge_loss(input, target):
    return input - target


def pair(device="cpu", dtype=torch.float32, shape=(7, 33)):
    draw = Sampler(dtype, device)
    return draw.normal(shape), draw.normal(shape, mean=0.01)


def exact(input, target, q, weight=1.0, power=1):
    leaf = input.double().requires_grad_()
    gap = target.double() - leaf
    loss = (torch.where(gap > 0, q * gap, (q - 1) * gap) ** power * weight).sum()
    return loss.detach(), torch.autograd.grad(loss, leaf)[0]


def assert_close(actual, expected):
    for got, wanted in zip(actual, expected, strict=True):
        torch.testing.assert_close(got.double(), wanted, rtol=4 * torch.finfo(got.dtype).eps, atol=0)


@each_dtype
@pytest.mark.parametrize("squared", [False, True])
def test_the_loss_and_its_fused_form_take_weights_and_options(backend, dtype, squared):
    input, target = pair(backend.device, dtype)
    weight = Sampler(dtype, backend.device).uniform((33,), 0.5, 2)
    options = {"q": 0.75, "squared": squared, "weight": weight, "reduction": "sum"}
    expected = exact(input, target, 0.75, weight.double(), 1 + squared)
    assert_close(backend.value_and_grad(pinball_loss, input, target, **options), expected)
    assert_close(backend.run(pinball_loss.fused, input, target, **options), expected)


def test_reductions_and_a_weight_of_0(backend):
    input, target = backend.tensor([1.0, torch.nan, 4.0]), backend.tensor([3, 0, 0])
    weight = backend.tensor([True, False, True])
    assert pinball_loss(input, target, weight=weight, reduction="none").tolist() == [1, 0, 2]
    assert pinball_loss(input, target, weight=weight).item() == 1
    loss, grad = backend.value_and_grad(pinball_loss, input, target, weight=weight, normalizer=2)
    assert (loss.item(), grad.tolist()) == (1.5, [-0.25, 0, 0.25])


@pytest.mark.parametrize("q", [2, np.float64(2), np.float32(2), np.int64(2), 2.0], ids=repr)
def test_any_kind_of_number_is_converted(backend, q):
    assert pinball_loss(backend.tensor([1.0]), backend.tensor([4.0]), q=q).item() == 6


def test_two_kernels_of_one_name_stay_apart(backend):
    input, target = backend.tensor([1.0, 4.0]), backend.tensor([1.0, 1.0], torch.float64)
    assert squared_error(input, target, reduction="sum").item() == 9
    loss, grad = backend.value_and_grad(hinge_loss, input, target, reduction="sum")
    assert (loss.item(), grad.tolist()) == (3, [1, 1])


@slow
@pytest.mark.versions
def test_it_compiles_to_one_graph_and_replaces_no_other_op(backend):
    def make(kernel, power):
        return tk.custom.elementwise(kernel)(lambda input, target: (input - target) ** power)

    first, second = make(squared_error._template.loss_fn, 2), make(terms, 1)
    input, target = backend.tensor([5.0, 0.5]).requires_grad_(), backend.tensor([1.0, 1.0])

    def losses(input, q):
        own = [loss(input, target) for loss in (first, second, hinge_loss, tk.hinge_loss)]
        return torch.stack([*own, pinball_loss(input, target, q=q)])

    torch.compiler.reset()
    compiled = torch.compile(losses, backend="aot_eager", fullgraph=True)
    for q in (0.5, 0.25, 0.75):
        with torch.compiler.set_stance("fail_on_recompile" if q == 0.75 else "default"):
            values = compiled(input, q)
        assert values.tolist() == [8.125, 1.75, 1.75, 0.25, (4 * (1 - q) + q / 2) / 2]
        assert torch.autograd.grad(values[-1], input)[0].tolist() == [(1 - q) / 2, -q / 2]


def test_it_pickles_by_name():
    assert pickle.loads(pickle.dumps(pinball_loss)) is copy.deepcopy(pinball_loss) is pinball_loss
    assert pickle.loads(pickle.dumps(pinball_loss.fused)) == pinball_loss.fused


@pytest.mark.compiled
@pytest.mark.versions
@pytest.mark.parametrize("squared", [False, True])
def test_its_compiled_code_is_right(squared):
    input, target = pair(dtype=torch.bfloat16, shape=(5000,))
    with emulating("mixed"):
        actual = pinball_loss.fused(input, target, q=0.75, squared=squared, reduction="sum")
    assert_close(actual, exact(input, target, 0.75, power=1 + squared))


@slow
@pytest.mark.versions
@pytest.mark.parametrize("loss", [pinball_loss, squared_error, hinge_loss], ids=lambda loss: loss.__name__)
def test_check_passes_a_right_kernel(loss):
    tk.custom.check(loss, *pair(dtype=torch.bfloat16, shape=(20,)))


@triton.jit
def forgets_a_factor(input, target):
    return (input - target) * (input - target), input - target


@triton.jit
def overflows(input, target):
    return tl.log(1 + tl.exp(input)) - target, tl.sigmoid(input)


@triton.jit
def branches(input, target):
    sign = tl.full(input.shape, -1.0, input.dtype)
    if input > target:
        sign = -sign
    return sign * (input - target), sign


@triton.jit
def only_interprets(input, target):
    return input - target, {"grad": 1.0}.get("grad")


@pytest.mark.parametrize(
    ("kernel", "reference", "error", "message"),
    [
        (terms, lambda x, y: (x - y).abs(), AssertionError, r"another loss .* 1 of 3 .* At \[0\].* -3 and torch 3"),
        (
            forgets_a_factor,
            lambda x, y: (x - y) ** 2,
            AssertionError,
            r"another gradient .* At \[2\].* 99 and torch 198",
        ),
        (overflows, lambda x, y: x.exp().log1p() - y, AssertionError, r"in torch.float32. At \[2\].* gives inf"),
        pytest.param(only_interprets, lambda x, y: x - y, triton.CompilationError, r'"grad": 1.0', marks=slow),
        pytest.param(branches, lambda x, y: (x - y).abs(), triton.CompilationError, "if input > target", marks=slow),
        (terms, lambda x, y: (-x * x).sqrt(), ValueError, "not finite for any of these elements"),
    ],
)
def test_check_finds_a_wrong_kernel(kernel, reference, error, message):
    with pytest.raises(error, match=message):
        tk.custom.check(tk.custom.elementwise(kernel)(reference), torch.tensor([-2.0, 3.0, 100.0]), torch.ones(3))


@triton.jit
def right_only_by_default(input, target, scale, doubled):
    """Its gradient lacks both factors."""
    return (2 if doubled else 1) * scale * (input - target), tl.full(input.shape, 1.0, input.dtype)


@slow
@pytest.mark.parametrize(
    ("given", "found"), [({"doubled": False}, "'scale': 0.75"), ({"scale": 1.0}, "'doubled': True")]
)
def test_check_varies_the_options_that_it_is_not_given(given, found):
    @tk.custom.elementwise(right_only_by_default)
    def loss(input, target, *, scale=1.0, doubled=False):
        return (2 if doubled else 1) * scale * (input - target)

    tk.custom.check(loss, *pair(), scale=1.0, doubled=False)
    with pytest.raises(AssertionError, match=f"another gradient.*changed to {{{found}}}"):
        tk.custom.check(loss, *pair(), **given)


@pytest.mark.parametrize(
    ("kernel", "reference", "message"),
    [
        (torch.abs, None, "kernel must be a @triton.jit function"),
        (terms, lambda input: input, "must take the input and the target"),
        (terms, lambda input, target, q=0.5: input, r"terms must take \(input, target, q\)"),
        (pinball_kernel, lambda input, target, q=True, squared=0.5: input, "the numbers before the bools"),
        (terms, lambda input, target, q: input, "q of .* must have a number or a bool as its default"),
        (terms, lambda input, target, kind="l1": input, "kind of .* must have a number or a bool"),
        (terms, lambda input, target, weight=1.0: input, "leave weight to tkernels"),
        (terms, lambda input, target, options=1.0: input, "may not have an option named options"),
        (terms, lambda x, y, a=1, b=1, c=1, d=1, e=1, f=1: x, "may have 5 options that are numbers"),
    ],
)
def test_a_declaration_that_cannot_work_is_refused(kernel, reference, message):
    with pytest.raises(TypeError, match=message):
        tk.custom.elementwise(kernel)(reference)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"quantile": 0.5}, TypeError, "no option 'quantile'"),
        ({"q": "0.5"}, TypeError, "q must be a number"),
        ({"squared": 2}, TypeError, "squared must be True or False"),
        ({"target": torch.ones(3, 1)}, ValueError, "target must have input's shape"),
        ({"target": torch.ones(3, requires_grad=True)}, ValueError, "target gets no gradient"),
    ],
)
def test_a_call_that_cannot_work_is_refused(options, error, message):
    with pytest.raises(error, match=message):
        pinball_loss(**{"input": torch.ones(3), "target": torch.ones(3), **options})


def test_a_function_that_reduces_is_refused():
    reduced = tk.custom.elementwise(terms)(lambda input, target: (input - target).mean())
    with pytest.raises(ValueError, match=r"must give a loss for each element, of shape \[3\]; got \[\]"):
        reduced(torch.ones(3), torch.ones(3))


def test_an_integer_target_keeps_its_digits_in_float64(backend):
    input = torch.tensor([1.7e9], dtype=torch.float64, device=backend.device)
    assert squared_error(input, torch.tensor([1_700_000_051], device=backend.device)).item() == 51**2


def test_a_target_and_a_weight_from_inference_mode(backend):
    input, target = pair(backend.device)
    with torch.inference_mode():
        target, weight = target.clone(), target.abs()
    loss = pinball_loss(input.requires_grad_(), target, weight=weight, reduction="sum")
    assert_close((loss, *torch.autograd.grad(loss, input)), exact(input.detach(), target.clone(), 0.5, weight.clone()))


@triton.jit
def no_grad(input, target):
    return (input - target) * (input - target)


def test_a_kernel_without_its_gradient_is_named():
    loss = tk.custom.elementwise(no_grad)(lambda input, target: (input - target).square())
    with pytest.raises(triton.TritonError, match="must return the loss and its grad"):
        tk.custom.check(loss, *pair())


@triton.jit
def past_a_literal(input, target):
    return tl.maximum(input - target, 1.1) - 1.1, tl.where(input - target > 1.1, 1.0, 0.0)


@slow
def test_check_passes_a_hinge_whose_losses_are_mostly_zero():
    loss = tk.custom.elementwise(past_a_literal)(lambda input, target: (input - target - 1.1).relu())
    assert tk.custom.check(loss, torch.tensor([0.0, 0.5, 1.0, -1.0, 1.101, 2.0, 3.0]), torch.zeros(7)) is None


@triton.jit
def never_runs(input, target, delta):
    return input, target


@slow
def test_a_number_that_changes_reaches_a_compiled_torch_function_as_a_number():
    def huber(input, target, delta=1.0):
        return torch.nn.functional.huber_loss(input, target, reduction="none", delta=delta)

    loss = tk.custom.elementwise(never_runs)(huber)
    step = torch.compile(lambda *tensors, delta: loss(*tensors, delta=delta), fullgraph=True, backend="aot_eager")
    for delta in (0.5, 0.7, 0.9):
        torch.testing.assert_close(step(*pair(), delta=delta), huber(*pair(), delta).mean())
