"""Types, accuracy, repeatability, and inputs left alone."""

import inspect
import math

import pytest
import torch

from tests.support import (
    DTYPES,
    assert_step_accurate,
    cases_in_turn,
    cpu_step,
    each_case,
    each_op,
    grad_output_for,
    has_matmul,
    has_normalizer,
    has_own_host_code,
    is_detection,
    is_loss,
    is_original,
    is_per_token,
    is_sample,
    map_tensors,
    name_of,
    oracle,
    plainest,
    tier,
)
from tkernels.catalog import OPS
from tkernels.host.arguments import INTEGERS


def cases_and_types():
    """CI has them all. `make test` gives each case one type, in turn, and a first case two."""
    for turn, op, case, title, first in cases_in_turn():
        for index, dtype in enumerate(DTYPES):
            distance = (index - turn) % len(DTYPES)
            marks = tier(quick=distance == 0 or (first and distance == 1 and is_original(op)))
            yield pytest.param(op, case, dtype, id=f"{title}-{name_of(dtype)}", marks=marks)


@pytest.mark.parametrize(("op", "case", "dtype"), list(cases_and_types()))
def test_value_and_gradient_are_accurate_and_inputs_untouched(backend, op, case, dtype):
    arguments = backend.arguments(case, dtype)
    before = map_tensors(torch.clone, arguments)
    value, *rest = assert_step_accurate(backend, op, arguments)

    wide = torch.promote_types(dtype, torch.float32)
    own = torch.int32 if is_detection(op) and not op.differentiable else arguments[op.primary].dtype
    assert value.dtype == (wide if is_loss(op) or is_per_token(op) or op.name == "detr_loss" else own)
    assert all(grad.dtype == dtype for grad in rest[: len(op.differentiable)])
    assert all(torch.equal(x, before[name]) for name, x in arguments.items() if torch.is_tensor(x))


def reads_labels_itself(op):
    """The first op, of those whose labels have one name and one bad value, stands for the code that they share."""
    return op is next(other for other in OPS.values() if other.labels[:1] == op.labels[:1])


@pytest.mark.parametrize("labels", sorted(INTEGERS.members, key=str), ids=str)
@each_op(lambda op: op.labels, quick=is_sample, ci=reads_labels_itself)
def test_labels_may_have_any_integer_type(backend, op, labels):
    name = op.labels[0][0]
    arguments = backend.arguments(plainest(op))
    arguments[name] = arguments[name].clamp(min=0).long()
    expected = assert_step_accurate(backend, op, arguments)
    actual = backend.run(
        op.step, op.function, {**arguments, name: arguments[name].to(labels)}, grad_output_for(op, arguments)
    )
    torch.testing.assert_close(actual, expected, rtol=1e-6, atol=0)


@each_op()
def test_same_bits_on_every_run_and_under_autocast(backend, op):
    arguments = backend.arguments(plainest(op), torch.bfloat16)
    grad_output = grad_output_for(op, arguments)
    first = backend.run(op.step, op.function, arguments, grad_output)
    # Autocast chooses the type of a matrix product, and of nothing else.
    with torch.autocast(backend.device, torch.bfloat16 if has_matmul(op) else torch.float16):
        second = op.step(op.function, arguments, grad_output)
    torch.testing.assert_close(second, first, rtol=0, atol=0)


@each_case(lambda op: op.differentiable)
def test_nan_input_gives_nan_value(backend, op, case):
    arguments = backend.arguments(case)
    arguments[op.differentiable[0]].fill_(math.nan)
    if op.name == "box_iou_loss":
        # There a weight of 0 stands for padding.
        arguments.pop("weight", None)
    assert backend.run(op.function, **arguments).isnan().all()


@each_op(has_normalizer, quick=is_sample, ci=has_own_host_code)
def test_reductions_agree_in_any_letter_case(backend, op):
    arguments = backend.arguments(plainest(op), torch.float64)
    losses = backend.run(op.function, **arguments, reduction="None")
    torch.testing.assert_close(backend.run(op.function, **arguments, reduction="SUM"), losses.sum())
    torch.testing.assert_close(backend.run(op.function, **arguments, reduction="Mean"), losses.mean())


@pytest.mark.parametrize("normalizer", [7, 0.1, torch.tensor(7), torch.tensor(0.5), 0, torch.tensor(0)], ids=repr)
@each_op(has_normalizer, quick=is_sample)
def test_normalizer_replaces_the_divisor(backend, op, normalizer):
    arguments = backend.arguments(plainest(op), torch.float64)
    actual = backend.run(op.step, op.function, {**arguments, "normalizer": normalizer}, None)
    summed = cpu_step(op, oracle(op), {**arguments, "reduction": "sum"}, None, torch.float64)
    expected = tuple(x.to(backend.device) / (float(normalizer) or math.inf) for x in summed)
    for got, wanted in zip(actual, expected, strict=True):
        # An entry of a matrix product, or of p - q, may cancel, so its error goes by the size of the others.
        scale = float(wanted.abs().max()) if has_matmul(op) or "cancels" in op.traits else 0
        torch.testing.assert_close(got, wanted, rtol=1e-14, atol=1e-15 * scale)


@each_case(lambda op: op.module)
def test_module_equals_function(backend, op, case):
    options = backend.arguments(case)
    expected = op.function(**options)
    inputs = {name: options.pop(name) for name in inspect.signature(op.module.forward).parameters if name in options}
    module = op.module(**options)
    assert torch.equal(backend.run(module, **inputs), expected)
    assert list(module.state_dict()) == [name for name in ("weight", "pos_weight") if name in options]
    assert f"reduction={module.reduction!r}" in repr(module)
