"""References that work in blocks give the results of whole ones, and hold little beside them."""

import math

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import tkernels as tk
from tests.support import assert_accurate, grad_output_for
from tkernels.catalog import OPS
from tkernels.catalog.spec import Sampler
from tkernels.host import blockwise
from tkernels.host.blockwise import Result
from tkernels.offline.meter import Meter


@pytest.fixture
def block_of(monkeypatch):
    return lambda size: monkeypatch.setattr(blockwise, "CPU_BLOCK", size)


def formula(u, v):
    return (u * v).sin() * u


def whole_and_blocked(shape):
    return (
        lambda *tensors: formula(*tensors).sum_to_size(shape),
        lambda *tensors: blockwise.differentiable(formula, tensors, Result(shape, torch.float64)),
    )


def leaves(*shapes):
    return [Sampler(torch.float64, "cpu", seed).normal(shape).requires_grad_() for seed, shape in enumerate(shapes)]


@pytest.mark.parametrize("size", [2, 7, 20])
@pytest.mark.parametrize("result", [(), (3, 1, 1), (4, 5), (3, 4, 5)], ids=str)
@pytest.mark.parametrize("shapes", [((3, 4, 5), ()), ((3, 1, 5), (4, 1))], ids=str)
def test_values_and_gradients_whatever_is_broadcast_summed_or_cut(block_of, shapes, result, size):
    block_of(size)
    tensors, (grad_output,) = leaves(*shapes), leaves(result)
    values = [function(*tensors) for function in whole_and_blocked(result)]
    expected, actual = ((value, *torch.autograd.grad(value, tensors, grad_output.detach())) for value in values)
    torch.testing.assert_close(actual, expected, rtol=1e-13, atol=1e-14)


def in_forward_mode(function, u):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(u, u))).tangent


def with_batched_grad_outputs(function, u):
    value = function(u)
    return torch.vmap(lambda seed: torch.autograd.grad(value, u, seed, retain_graph=True)[0])(torch.eye(3).double())


TRANSFORMS = {
    "double backward": lambda f, u: torch.autograd.functional.hessian(lambda u: f(u).square().sum(), u),
    "vectorized jacobian": lambda f, u: torch.autograd.functional.jacobian(f, u, vectorize=True),
    "vmap of a backward": with_batched_grad_outputs,
    "torch.func": lambda f, u: torch.func.vmap(torch.func.hessian(f))(torch.stack([u, 2 * u])),
    "forward mode": in_forward_mode,
    "checkpoint": lambda f, u: torch.autograd.grad(checkpoint(f, u, use_reentrant=False).sum(), u),
}


@pytest.mark.versions
@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_every_way_of_differentiating_with_one_tensor_given_twice(block_of, transform):
    block_of(2)
    (u,) = leaves((2, 3))
    expected, actual = (transform(lambda u, f=f: f(u, u), u) for f in whole_and_blocked((3,)))
    torch.testing.assert_close(actual, expected)


def test_results_keep_their_memory_order_and_constants_may_come_from_inference_mode(block_of):
    block_of(4)
    u = leaves((5, 3))[0].mT
    with torch.inference_mode():
        v = torch.ones(3, 1)
    value = whole_and_blocked((3, 5))[1](u, v)
    assert value.stride() == torch.autograd.grad(value.sum(), u)[0].stride() == u.stride()


def test_a_shared_gradient_is_rounded_once(block_of):
    block_of(1)
    u, v = torch.ones((), dtype=torch.bfloat16, requires_grad=True), torch.full((600,), 1.001)
    total = blockwise.differentiable(lambda u, v: u.float() * v, [u, v], Result((), torch.float32))
    assert total == v.double().sum().float()
    assert torch.autograd.grad(total, u)[0] == total.bfloat16()


CALLS = [
    ("gammaincc", "broadcast"),
    ("log_gammainc", "mixed"),
    ("gamma_nll_loss", "censored"),
    ("gamma_nll_loss", "shared parameters"),
    *((name, case) for name in ("ssd_loss", "retinanet_loss") for case in OPS[name].cases),
]


@pytest.mark.parametrize(("name", "case"), CALLS)
def test_a_reference_in_blocks_is_accurate(block_of, name, case):
    op, make = OPS[name], OPS[name].cases[case].make
    arguments = make(Sampler(torch.float32, "cpu"), (2, 25) if op.ranks[0] == 0 else (2, 25, 3))
    block_of(20)
    grad_output = grad_output_for(op, arguments)
    assert_accurate(op, arguments, grad_output, op.step(op.function, arguments, grad_output))
    if op.fused:
        assert_accurate(op, arguments, grad_output, op.fused(**arguments, grad_output=grad_output))


def scratch(call):
    """Bytes at the peak, beyond what the call returns."""
    with Meter() as meter:
        results = call()
    return meter.peak_bytes - sum(result.nbytes for result in results)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "fused"), [("log_gammaincc", False), ("gamma_nll_loss", False), ("gamma_nll_loss", True)]
)
def test_gamma_holds_the_temporaries_of_one_block(block_of, name, fused):
    """Metering the 256 blocks of a large call would take a minute."""
    op, size, held = OPS[name], 4096, []
    block_of(size)
    for blocks in (2, 4):
        arguments = next(iter(op.cases.values())).make(Sampler(torch.float32, "cpu"), (blocks * size,))
        grad_output = torch.ones(()).expand(blocks * size) if "a" in arguments else None
        held.append(scratch(lambda: op.fused(**arguments) if fused else op.step(op.function, arguments, grad_output)))  # noqa: B023
    assert held[1] - held[0] < size
    # Even half-precision arguments, cut into that many blocks, outweigh it.
    assert 0 < held[1] < 2 * size * blockwise.CPU_BLOCK_COUNT


@pytest.mark.parametrize("shape", [(2**22,), (3, 2**21 + 1), (10**7, 3)], ids=str)
def test_large_work_is_cut_into_that_many_blocks(shape):
    sizes = []
    blockwise.evaluate(
        lambda u: sizes.append(u.numel()) or [u], [torch.ones(()).expand(shape)], [Result((), torch.float32)]
    )
    assert sum(sizes) == math.prod(shape)
    assert max(sizes) <= math.prod(shape) / blockwise.CPU_BLOCK_COUNT


@pytest.mark.parametrize("criterion", [tk.nn.SSDLoss(), tk.nn.RetinaNetLoss()], ids=["ssd", "retinanet"])
def test_detection_holds_less_than_its_logits(criterion):
    arguments = OPS["ssd_loss"].cases["from boxes"].make(Sampler(torch.float32, "cpu"), (4, 8732, 21))
    truth = tk.GroundTruth(*(arguments[name] for name in tk.GroundTruth._fields))
    predictions = [arguments[name].requires_grad_() for name in ("class_logits", "box_deltas")]
    held = scratch(lambda: torch.autograd.grad(sum(criterion(*predictions, truth, arguments["anchors"])), predictions))
    assert 0 < held < predictions[0].nbytes
