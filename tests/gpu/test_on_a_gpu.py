"""What only a GPU can prove. A rehearsal runs these on the stand-in, which proves just that they can run."""

import functools
import math

import pytest
import torch

import tkernels as tk
from tests.support import (
    assert_accurate,
    each_case,
    each_op,
    grad_output_for,
    has_matmul,
    is_detection,
    is_loss,
    plainest,
)
from tkernels.catalog import OPS
from tkernels.catalog.spec import Sampler
from tkernels.cli.doctor import launch_fault
from tkernels.perf.agreement import difference, disagreement, first_and_third


def prepared(timer, op, case, dtype=torch.float32):
    arguments = case.make(Sampler(dtype, timer.device), case.shape)
    grad_output = grad_output_for(op, arguments)
    return arguments, grad_output, functools.partial(op.step, op.function, arguments, grad_output)


@pytest.mark.gpu
@each_case()
def test_small_cases_never_make_the_host_wait(timer, op, case):
    """compute-sanitizer runs these too."""
    arguments, grad_output, step = prepared(timer, op, case, torch.bfloat16)
    assert_accurate(op, arguments, grad_output, step())
    assert not timer.syncs(step)


@pytest.mark.gpu
@each_case()
def test_a_third_call_in_float16_gives_the_first_calls_bits(timer, op, case):
    def draw(seed):
        return case.make(Sampler(torch.float16, timer.device, seed), case.shape)

    grad_output = grad_output_for(op, draw(0))
    first, third = first_and_third(
        lambda given: functools.partial(op.step, op.function, given, grad_output), draw, timer
    )
    assert_accurate(op, draw(0), grad_output, third)
    assert difference(first, third) == ""
    if op.fused:
        assert difference(*first_and_third(lambda given: functools.partial(op.fused, **given), draw, timer)) == ""


@pytest.mark.gpu
def test_doctors_kernel_runs(timer):
    assert launch_fault(timer.device) == ""


@pytest.mark.gpu
@each_op(lambda op: not is_detection(op) and not has_matmul(op))
def test_a_captured_step_follows_its_inputs(timer, op):
    arguments, grad_output, step = prepared(timer, op, plainest(op))
    # With the warm-up of the capture, what is captured is a third call, as in training.
    step()
    replay, results = timer.capture(step)
    next(iter(arguments.values())).mul_(0.5)
    replay()
    assert_accurate(op, arguments, grad_output, results)


@pytest.mark.gpu
@pytest.mark.parametrize("module", [tk.nn.SSDLoss, tk.nn.RetinaNetLoss])
def test_a_captured_detection_step_follows_its_boxes_and_their_number(timer, module):
    scene = OPS["ssd_loss"].cases["from boxes"].make(Sampler(torch.float32, timer.device), (2, 75, 5))
    truth = tk.GroundTruth(*(scene[name] for name in tk.GroundTruth._fields))
    seed = torch.ones((), device=timer.device)

    def step():
        leaves = [scene[name].detach().requires_grad_() for name in ("class_logits", "box_deltas")]
        losses = module()(*leaves, truth, scene["anchors"])
        return *(loss.detach() for loss in losses), *torch.autograd.grad(losses, leaves, (seed, seed))

    replay, results = timer.capture(step)
    truth.boxes.add_(1)
    truth.offsets.copy_(torch.tensor([0, 3, 11]))
    replay()
    with tk.configure(backend="reference"):
        assert disagreement(results, step()) == ""


@pytest.mark.gpu
def test_a_captured_detr_step_follows_its_boxes_and_their_number(timer):
    scene = OPS["detr_loss"].cases["decoder"].make(Sampler(torch.float32, timer.device), (2, 3, 5))
    truth = tk.GroundTruth(*(scene[name] for name in tk.GroundTruth._fields))
    seeds = [torch.ones(len(scene["class_logits"]), device=timer.device)] * 3

    def step():
        leaves = [scene[name].detach().requires_grad_() for name in ("class_logits", "pred_boxes")]
        losses = tk.nn.DETRLoss(class_loss="varifocal")(*leaves, truth)
        return *(loss.detach() for loss in losses), *torch.autograd.grad(losses, leaves, seeds)

    replay, results = timer.capture(step)
    truth.boxes.mul_(0.9)
    # The second image now has more boxes than queries.
    truth.offsets.copy_(torch.tensor([0, 0, 4]))
    replay()
    with tk.configure(backend="reference"):
        assert disagreement(results, step()) == ""


@pytest.mark.gpu
@pytest.mark.parametrize("case", OPS["linear_cross_entropy"].cases)
def test_a_step_with_matrix_products_can_be_captured(timer, case):
    op = OPS["linear_cross_entropy"]
    arguments, grad_output, step = prepared(timer, op, op.cases[case], torch.bfloat16)
    replay, results = timer.capture(step)
    # The stand-in's graph holds kernels, but not the products between them.
    if timer.device.type == "cuda":
        arguments["input"].mul_(0.5)
        replay()
    else:
        results = step()
    assert_accurate(op, arguments, grad_output, results)


@pytest.mark.huge
@each_op(lambda op: not has_matmul(op))
def test_real_tensors_past_2_to_the_31_elements(timer, op):
    """Rows are independent, so the reference needs only the last few, whose offsets are the ones that could wrap."""
    case = plainest(op)
    elements = 2**31 if timer.device.type == "cuda" else 2**13
    shape = (elements // math.prod(case.shape[1:]) + 4, *case.shape[1:])
    small = case.make(Sampler(torch.bfloat16, timer.device), (4, *shape[1:]))
    small |= {"reduction": "none"} if is_loss(op) else {"dim": -1} if op.name == "mean" else {}
    # Its value is always a sum over the images, so only its gradients are compared.
    is_summed = op.name == "detr_loss"
    small |= {"normalizer": 4.0} if is_summed else {}
    sketch = case.make(Sampler(torch.bfloat16, "meta"), shape)

    def grown(name, value):
        if not torch.is_tensor(value) or value.shape == sketch[name].shape:
            return value
        if name.endswith("offsets"):
            return torch.arange(len(sketch[name]), device=timer.device) * value[1]
        whole = value.new_zeros(sketch[name].shape)
        whole[-len(value) :] = value
        return whole

    grad_output = grad_output_for(op, small)
    with tk.configure(backend="reference"):
        expected = op.step(op.function, small, grad_output)
    if grad_output is not None and not is_summed:
        grad_output = torch.cat([grad_output.new_zeros(shape[0] - 4, *grad_output.shape[1:]), grad_output])
    actual = op.step(op.function, {name: grown(name, value) for name, value in small.items()}, grad_output)
    assert max(tensor.numel() for tensor in (*actual, sketch[op.primary])) > elements
    if is_summed:
        actual, expected = actual[1:], expected[1:]
    assert disagreement([result[-4:] for result in actual], expected) == ""
