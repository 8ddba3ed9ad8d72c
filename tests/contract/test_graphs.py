"""torch.compile, and the registered ops behind it."""

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import tkernels as tk
from tests.contract.test_layouts import LAYOUTS
from tests.support import (
    assert_accurate,
    each_case,
    each_op,
    filled_like_value,
    grad_output_for,
    has_normalizer,
    is_detection,
    is_sample,
    leads_family,
    leads_template,
    map_tensors,
    no,
    plainest,
)
from tkernels.catalog.spec import Sampler
from tkernels.host.operator import Operator
from tkernels.launcher.execute import recording
from tkernels.offline.torch_model import PoisonedMemory
from tkernels.ops.mean.operators import MeanOptions


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def small(case, growth=0):
    """Distinct sizes, so that the compiler does not assume them equal."""
    return tuple(9 + 2 * axis + growth * (axis == 0) for axis in range(len(case.shape)))


@each_case(quick=is_sample, versions=leads_template, later_cases=False)
def test_fullgraph_with_dynamic_shapes(backend, op, case):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(op.function, backend=counter, fullgraph=True, dynamic=True)
    for growth, stance in ((0, "default"), (20, "fail_on_recompile")):
        arguments = backend.arguments(case, shape=small(case, growth))
        grad_output = grad_output_for(op, arguments)
        with torch.compiler.set_stance(stance):
            assert_accurate(op, arguments, grad_output, op.step(compiled, arguments, grad_output))
    with recording() as launches:
        op.step(compiled, arguments, grad_output)
    assert bool(launches) == (backend.name != "reference")


@each_case(lambda op: op.differentiable and not is_detection(op), quick=is_sample, ci=leads_family, later_cases=False)
def test_fullgraph_with_rows_that_a_mask_picks(backend, op, case):
    """The mask is written again for each tensor, as in loss(x[y != 0], y[y != 0]), so each has a length of its own."""
    arguments = backend.arguments(case, shape=small(case))
    group = torch.arange(small(case)[0], device=backend.device) % 3

    def masked(function):
        def call(**whole):
            return function(**map_tensors(lambda x: x[group != 0] if x.shape[:1] == group.shape else x, whole)).sum()

        return call

    compiled = torch.compile(masked(op.function), backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(op.step(compiled, arguments, None), op.step(masked(op.function), arguments, None))


def test_masks_that_pick_different_counts_are_caught_when_the_graph_runs():
    compiled = torch.compile(lambda x, y: tk.hinge_loss(x[y > 0], y[y >= 0]), backend="aot_eager", fullgraph=True)
    assert compiled(torch.zeros(3), torch.tensor([1, 1, -1])) == 1
    with pytest.raises(RuntimeError, match="assertion failed"):
        compiled(torch.zeros(3), torch.tensor([1, 0, -1]))


@each_case(quick=no, later_cases=False)
def test_fullgraph_with_numpy_scalars_as_options(op, case):
    """Dynamo knows a float64's value, but a float32's only when the graph runs. Then a new value needs no new graph."""
    arguments = case.make(Sampler(torch.float32, "cpu"), small(case))
    arguments |= {"normalizer": 3.0} if has_normalizer(op) and "reduction" not in arguments else {}
    compiled = torch.compile(op.function, backend="eager", fullgraph=True)
    options = {name: [x for x in values if x is not None] for name, values in op.options.items()}
    for turn in (0, -1):
        given = arguments | {name: x[turn * (type(x[0]) in (float, tuple))] for name, x in options.items()}
        with torch.compiler.set_stance("fail_on_recompile" if turn else "default"):
            torch.testing.assert_close(compiled(**boxed(given)), op.function(**given))


def boxed(value):
    if isinstance(value, dict):
        return {name: boxed(each) for name, each in value.items()}
    return {float: np.float32, int: np.int64, tuple: lambda x: tuple(map(boxed, x))}.get(type(value), lambda x: x)(
        value
    )


def test_a_bad_numpy_float32_stops_the_graph_when_it_runs():
    logits, labels = torch.randn(3, 5), torch.arange(3)
    compiled = torch.compile(tk.cross_entropy, backend="aot_eager", fullgraph=True)
    options = {"label_smoothing": np.float32(0.25), "z_loss": np.float64(0.5), "logit_scale": np.float32(2)}
    torch.testing.assert_close(compiled(logits, labels, **options), tk.cross_entropy(logits, labels, **options))
    for name, bad in (("label_smoothing", 1.5), ("logit_scale", np.inf), ("logit_scale", np.nan)):
        with pytest.raises(RuntimeError, match="assertion failed"):
            compiled(logits, labels, **options | {name: np.float32(bad)})


@each_op(lambda op: 0 in op.ranks)
def test_fullgraph_with_no_axes(kernels, op):
    arguments = kernels.arguments(plainest(op), shape=())
    grad_output = grad_output_for(op, arguments)
    compiled = torch.compile(op.function, backend="aot_eager", fullgraph=True)
    assert_accurate(op, arguments, grad_output, op.step(compiled, arguments, grad_output))


@each_op(lambda op: op.fused, quick=is_sample, ci=leads_template)
def test_fused_fullgraph(backend, op):
    arguments = backend.arguments(plainest(op), shape=small(plainest(op)))
    compiled = torch.compile(op.fused, backend="aot_eager", fullgraph=True, dynamic=True)
    assert_accurate(op, arguments, filled_like_value(op, arguments, 2.0), compiled(**arguments, grad_output=2.0))


@each_op(quick=no, ci=leads_family)
def test_inductor_with_a_transposed_input(kernels, op):
    arguments = kernels.arguments(plainest(op), shape=small(plainest(op)))
    arguments[op.primary] = LAYOUTS["transposed"](arguments[op.primary])
    grad_output = grad_output_for(op, arguments)
    compiled = torch.compile(op.function, fullgraph=True)
    assert_accurate(op, arguments, grad_output, op.step(compiled, arguments, grad_output))


@each_op(lambda op: op.labels, quick=is_sample, ci=leads_template)
def test_checks_stay_in_a_compiled_graph(backend, op):
    name, bad = op.labels[0]
    arguments = backend.arguments(plainest(op), shape=small(plainest(op)))
    grad_output = grad_output_for(op, arguments)
    compiled = torch.compile(op.function, backend="aot_eager", fullgraph=True, dynamic=True)
    with tk.configure(check=True):
        assert_accurate(op, arguments, grad_output, op.step(compiled, arguments, grad_output))
        arguments[name] = arguments[name].to(torch.promote_types(arguments[name].dtype, torch.int8))
        arguments[name].view(-1)[0] = bad
        with pytest.raises((IndexError, ValueError), match=rf"{name}\[0.*\] is {bad}"):
            op.step(compiled, arguments, grad_output)


@pytest.mark.parametrize("kind", [int, float])
@each_op(has_normalizer, quick=is_sample, ci=leads_template)
def test_a_changing_normalizer_does_not_keep_recompiling(backend, op, kind):
    arguments = backend.arguments(plainest(op), shape=small(plainest(op)))
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(op.function, backend=counter, fullgraph=True)
    for count in map(kind, range(3, 8)):
        torch.testing.assert_close(compiled(**arguments, normalizer=count), op.eager(**arguments, normalizer=count))
    assert counter.frame_count <= 2


@each_case(quick=is_sample, ci=leads_family, later_cases=False)
def test_registered_ops_pass_opcheck(kernels, op, case, monkeypatch):
    calls = {}
    run = Operator.run

    def record(operator, *operands):
        calls.setdefault(operator, tuple(operator.schema.flatten(operator.schema.operands.gather(operands))))
        with PoisonedMemory():
            outputs = run(operator, *operands)
        # opcheck compares two runs, in which bytes that were never written often agree.
        assert not any((x.isnan() if x.is_floating_point() else x == 0x55).any() for x in outputs), operator.registered
        return outputs

    arguments = kernels.arguments(case, shape=small(case))
    with monkeypatch.context() as patch:
        patch.setattr(Operator, "run", record)
        op.step(op.function, arguments, grad_output_for(op, arguments))
        if op.fused:
            op.fused(**arguments)
    assert calls
    for order, (operator, flat) in enumerate(calls.items()):
        # Only an op's forward is ever given a tensor that requires a gradient.
        if order > 0:
            flat = tuple(value.detach() if torch.is_tensor(value) else value for value in flat)
        torch.library.opcheck(operator.registered, flat)


def test_the_check_passes_opcheck():
    labels = torch.arange(6).view(2, 3).mT
    torch.library.opcheck(torch.ops.tkernels.reject, (labels, labels < 0, "IndexError", "target", "rule", None))


def test_an_operator_whose_arguments_have_no_schema_is_refused():
    def with_a_set(input: torch.Tensor, axes: set, options: MeanOptions):
        yield [input]

    with pytest.raises(TypeError, match=r"axes of with_a_set must be a Number or one of .*; got <class 'set'>"):
        Operator(with_a_set)
