"""Drawn calls against the oracle, and costs that grow no faster than the work."""

import math
import random

import pytest
import torch

from tests.contract.test_layouts import restride
from tests.support import (
    DTYPES,
    assert_accurate,
    each_op,
    grad_output_for,
    has_matmul,
    is_detection,
    is_loss,
    leads_template,
    map_tensors,
    max_elements,
    plainest,
    tier,
)
from tkernels.catalog.spec import Sampler
from tkernels.offline.meter import Meter

SIZES = [1, 2, 3, 8, 17, 64, 67, 260]


def draw_arguments(draw, op, device):
    case = draw.choice(list(op.cases.values()))
    shape = (math.inf,)
    # Every image has programs of its own.
    while math.prod(shape) > max_elements(op) or (is_detection(op) and shape[0] > 2):
        shape = tuple(draw.choices(SIZES, k=len(case.shape)))
    arguments = case.make(Sampler(draw.choice(DTYPES), device, draw.randrange(1000)), shape)
    reductions = {"reduction": ["none", "sum", "mean"]} if is_loss(op) and "normalizer" not in arguments else {}
    options = {**reductions, **op.options}
    return arguments | {name: draw.choice(values) for name, values in options.items() if draw.random() < 0.5}


@pytest.mark.parametrize("seed", [pytest.param(n, marks=tier(quick=n < 1, ci=n < 3)) for n in range(16)])
@each_op()
def test_drawn_shapes_layouts_types_options_and_upstreams(kernels, op, seed):
    draw = random.Random(f"{op.name} {seed}")

    def any_layout(tensor):
        order = draw.sample(range(tensor.ndim), tensor.ndim)
        return restride(tensor, order, draw.randint(1, 2), draw.randint(0, 1), draw.randint(0, 1))

    arguments = map_tensors(any_layout, draw_arguments(draw, op, kernels.device))
    grad_output = any_layout(grad_output_for(op, arguments) * draw.choice([-2, 0.25, 1])) if op.differentiable else None
    assert_accurate(op, arguments, grad_output, kernels.run(op.step, op.function, arguments, grad_output))
    if op.fused:
        assert_accurate(op, arguments, grad_output, kernels.run(op.fused, **arguments, grad_output=grad_output))


def cost(op, shape, device):
    arguments = plainest(op).make(Sampler(torch.float32, device), shape)
    value = op.function(**arguments)
    grad_output = torch.ones_like(value) if op.differentiable else None
    with Meter() as meter:
        op.step(op.function, arguments, grad_output)
    return meter


@pytest.mark.slow
@each_op(ci=leads_template)
def test_counted_bytes_and_memory_grow_linearly(interpreted, op):
    first, *rest = plainest(op).shape
    usual, tenfold = (cost(op, (first * times, *rest), "cpu") for times in (1, 10))
    assert usual.bytes < tenfold.bytes <= 10.5 * usual.bytes
    assert usual.peak_bytes <= tenfold.peak_bytes <= 10.5 * usual.peak_bytes


@pytest.mark.slow
@each_op()
def test_at_real_sizes_memory_grows_linearly_and_no_launch_is_added(interpreted, op):
    first, *rest = op.workloads[0].shape(2**26)
    usual, tenfold = (cost(op, (first * times, *rest), "meta") for times in (1, 10))
    assert 0 < tenfold.peak_bytes <= 10.5 * usual.peak_bytes
    assert has_matmul(op) or tenfold.launches <= usual.launches
