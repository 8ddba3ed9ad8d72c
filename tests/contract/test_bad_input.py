"""Wrong arguments raise at once. Bad data stops the step, and never reaches memory."""

import inspect
import math
import re

import pytest
import torch

import tkernels as tk
from tests.support import (
    all_cases,
    each_case,
    each_op,
    filled_like_value,
    grad_output_for,
    has_normalizer,
    leads_template,
    plainest,
    tier,
)
from tkernels.catalog.spec import Sampler


def holds_labels(op, arguments, name):
    """Where a loss takes classes, floats in their place are probabilities."""
    takes_classes = "ignore_index" in inspect.signature(op.function).parameters
    return name in arguments and not (takes_classes and arguments[name].is_floating_point())


BAD_LABELS = [
    pytest.param(op, case, name, bad, id=f"{title}: {name}", marks=tier(quick=first))
    for op, case, title, first in all_cases()
    for name, bad in op.labels
    if holds_labels(op, case.make(Sampler(torch.float32, "meta"), case.shape), name)
]


def spoil(arguments, name, bad):
    """Make the last label bad, and give its position."""
    labels = arguments[name].to(torch.int64, copy=True)
    position = tuple(size - 1 for size in labels.shape)
    labels[position] = bad
    return {**arguments, name: labels}, position


@pytest.mark.parametrize(("op", "case", "name", "bad"), BAD_LABELS)
def test_checked_bad_label_raises_with_its_value_and_position(backend, op, case, name, bad):
    arguments, position = spoil(backend.arguments(case), name, bad)
    message = re.escape(f"{name}{list(position)} is {bad}, but")
    for function in filter(None, [op.function, op.fused]):
        with tk.configure(check=True), pytest.raises((IndexError, ValueError), match=message):
            function(**arguments)


@pytest.mark.parametrize(("op", "case", "name", "bad"), BAD_LABELS)
def test_unchecked_bad_label_stops_the_forward(backend, op, case, name, bad):
    clean = backend.arguments(case)
    # Cut to 32 bits, 2^32 would be 0, which is a good label.
    for function, label in [(op.function, bad), (op.fused or op.function, 2**32)]:
        with backend.stops():
            backend.run(function, **spoil(clean, name, label)[0])
    with backend.stops():
        backend.run(op.step, op.function, spoil(clean, name, bad)[0], grad_output_for(op, clean))


@pytest.mark.parametrize(("op", "case", "name", "bad"), BAD_LABELS)
def test_an_unsigned_label_does_not_wrap_to_a_good_one(backend, op, case, name, bad):
    clean = backend.arguments(case)
    clean[name] = clean[name].long().clamp(min=0)
    # As a signed number this is the usual ignore_index, or else -1, which is a hinge label and a background match.
    wrapped = -100 if "ignore_index" in inspect.signature(op.function).parameters else -1
    arguments, _ = spoil(clean, name, wrapped)
    arguments[name] = arguments[name].view(torch.uint64)
    with backend.stops():
        backend.run(op.function, **arguments)
    with (
        tk.configure(check=True),
        pytest.raises((IndexError, ValueError), match=f" is {2**64 + wrapped}, but"),
    ):
        op.function(**arguments)


@each_case()
def test_each_tensor_argument_is_validated_by_name(backend, op, case):
    arguments = backend.arguments(case)
    for name, value in arguments.items():
        if not torch.is_tensor(value):
            continue
        shown = f"truth.{name}" if "boxes" in arguments and name in tk.GroundTruth._fields else name
        shown = shown.replace("teacher_", "teacher.")
        with pytest.raises(TypeError, match=f"^{shown} must be .*; got torch.complex64"):
            op.function(**{**arguments, name: value.to(torch.complex64)})
        with pytest.raises(TypeError, match=f"^{shown} must be .*; got str"):
            op.function(**{**arguments, name: "text"})
        if name != op.primary:
            # Matching comes first, and knows only the anchors.
            is_matching = "anchors" in arguments and "matches" not in arguments
            whose = "anchors" if shown.startswith("truth.") and is_matching else op.primary
            whose = "teacher.input" if shown == "teacher.linear_weight" else whose
            with pytest.raises(ValueError, match=f"^{shown} must be on {whose}'s device.*; got meta"):
                op.function(**{**arguments, name: value.to("meta")})
            with pytest.raises(ValueError, match=rf"^{shown} must .*; got.* \[2, 2, 2, 2\]"):
                op.function(**{**arguments, name: value.new_zeros((2, 2, 2, 2))})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reduction": "average"}, "reduction must be 'none', 'sum' or 'mean'; got 'average'"),
        ({"reduction": None}, "reduction must be .*; got None"),
        ({"reduction": "sum", "normalizer": 2}, "normalizer needs reduction='mean'"),
        ({"normalizer": -1}, "normalizer must not be negative; got -1"),
        ({"normalizer": float("nan")}, "normalizer must be finite; got nan"),
        ({"normalizer": torch.tensor(-5)}, "normalizer is -5, but it must be finite and not negative"),
        ({"normalizer": torch.tensor(float("inf"))}, "normalizer is inf, but"),
        ({"normalizer": torch.ones((), requires_grad=True)}, r"pass normalizer.detach\(\)"),
    ],
)
@each_op(has_normalizer)
def test_bad_reduction_options(interpreted, op, options, message):
    with tk.configure(check=True), pytest.raises(ValueError, match=message):
        op.function(**interpreted.arguments(plainest(op)), **options)


@each_op(has_normalizer, quick=leads_template)
def test_unchecked_bad_normalizer_stops_the_step(backend, op):
    arguments = backend.arguments(plainest(op))
    for bad in (backend.tensor(-4), backend.tensor(math.inf, torch.float16), backend.tensor(math.nan)):
        with backend.stops("finite and not negative"):
            op.function(**arguments, normalizer=bad)


@each_op(has_normalizer)
def test_nothing_counted_gives_no_gradient_whatever_the_upstream_is(backend, op):
    """A caller that divides by its own count of 0 sends infinity or NaN."""
    clean = backend.arguments(plainest(op))
    calls = [clean | {"normalizer": 0}, clean | {"normalizer": backend.tensor(0)}]
    if "target" in clean and "ignore_index" in inspect.signature(op.function).parameters:
        labelled = holds_labels(op, clean, "target")
        calls += [clean | {"target": torch.full_like(clean["target"], -100), "reduction": "sum"}] * labelled
    for arguments, grad_output in zip(calls, (math.inf, math.nan, math.inf), strict=False):
        results = [backend.run(op.step, op.function, arguments, backend.tensor(grad_output))]
        results += [backend.run(op.fused, **arguments, grad_output=grad_output)] if op.fused else []
        assert not any(tensor.any() for tensors in results for tensor in tensors)


@each_op(lambda op: op.fused)
def test_grad_output_must_broadcast_to_the_value(interpreted, op):
    arguments = interpreted.arguments(plainest(op))
    shape = list(filled_like_value(op, arguments, 1.0).shape)
    with pytest.raises(
        ValueError, match=re.escape(f"grad_output must broadcast to the value's shape {shape}; got [2]")
    ):
        op.fused(**arguments, grad_output=torch.ones(2))


@each_op()
def test_dtensor_and_sparse_inputs_are_refused(interpreted, op):
    arguments = interpreted.arguments(plainest(op))
    sharded = arguments[op.primary].as_subclass(type("DTensor", (torch.Tensor,), {}))
    with pytest.raises(TypeError, match=r"got a DTensor. Under FSDP2"):
        op.function(**{**arguments, op.primary: sharded})
    with pytest.raises(TypeError, match=f"{op.primary} must be a dense tensor"):
        op.function(**{**arguments, op.primary: arguments[op.primary].to_sparse()})


@each_op(lambda op: op.module)
def test_a_module_checks_each_option_when_it_is_built(op):
    for name in inspect.signature(op.module).parameters:
        with pytest.raises((TypeError, ValueError), match=f"^{name} must "):
            op.module(**{name: "text"})


@pytest.mark.parametrize(
    ("module", "name", "value"),
    [
        (tk.nn.CrossEntropyLoss, "label_smoothing", 1.5),
        (tk.nn.CrossEntropyLoss, "weight", torch.ones(2, 2)),
        (tk.nn.LinearCrossEntropyLoss, "softcap", 0),
        (tk.nn.LinearCrossEntropyLoss, "memory_budget", -1),
        (tk.nn.HingeLoss, "margin", float("nan")),
    ],
)
def test_a_module_refuses_an_option_out_of_range(module, name, value):
    with pytest.raises(ValueError, match=f"^{name} must "):
        module(**{name: value})
