"""The launches that language models make: 16 bits, real vocabularies, and enough rows that none is split."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import tkernels as tk
from tests.support import name_of
from tkernels.catalog import OPS
from tkernels.catalog.spec import Sampler
from tkernels.host.arguments import acc_dtype

pytestmark = pytest.mark.gpu

each_half_type = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=name_of)
each_vocabulary = pytest.mark.parametrize("classes", [32000, 128256])
GRAD_OUTPUT = 0.75


def rows(timer):
    return 300 if timer.device.type == "cuda" else 2


def labels(draw, count, classes):
    target = draw.integers((count,), 0, classes)
    target[1::7], target[0] = -100, classes - 1
    return target


def torch_step(function, tensors, dtype):
    leaves = [tensor.detach().to(dtype).requires_grad_() for tensor in tensors]
    loss = function(*leaves)
    return loss.detach(), *torch.autograd.grad(GRAD_OUTPUT * loss, leaves)


def assert_as_near_as_torch(actual, function, tensors):
    """The contract's limit, with float64 on the device, where a CPU would take seconds."""
    exact, fair = (torch_step(function, tensors, dtype) for dtype in (torch.float64, tensors[0].dtype))
    for got, wanted, yardstick in zip(actual, exact, fair, strict=True):
        floor = (3 if got.dtype == torch.float32 else 2) * torch.finfo(got.dtype).eps * wanted.norm()
        assert (got - wanted).norm() <= max(2 * (yardstick - wanted).norm(), floor)


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("fused", [False, True])
@each_vocabulary
@each_half_type
def test_cross_entropy_at_a_real_vocabulary(timer, dtype, classes, fused, inplace):
    """compute-sanitizer's memcheck runs these too."""
    draw = Sampler(dtype, timer.device)
    logits, target = 2 * draw.normal((rows(timer), classes)), labels(draw, rows(timer), classes)
    given, grad_output = logits.clone(), torch.tensor(GRAD_OUTPUT, device=timer.device)
    if fused:
        loss, grad = tk.fused.cross_entropy(given, target, inplace=inplace, grad_output=grad_output)
    else:
        op = OPS["cross_entropy"]
        loss, grad = op.step(op.function, {"input": given, "target": target, "inplace": inplace}, grad_output)
    assert torch.equal(given, grad if inplace else logits)
    assert not grad[1::7].any()
    assert_as_near_as_torch((loss, grad), lambda z: F.cross_entropy(z.to(acc_dtype(z.dtype)), target), [logits])


@pytest.mark.parametrize("chunks", [1, 2])
@each_vocabulary
@each_half_type
def test_linear_cross_entropy_at_a_real_vocabulary(timer, dtype, classes, chunks):
    draw, tokens = Sampler(dtype, timer.device), chunks * rows(timer)
    layer, target = [draw.normal((tokens, 64)), draw.normal((classes, 64)) / 4], labels(draw, tokens, classes)
    budget = 2 * rows(timer) * classes
    actual = torch_step(lambda x, w: tk.linear_cross_entropy(x, w, target, memory_budget=budget), layer, dtype)
    assert_as_near_as_torch(actual, lambda x, w: F.cross_entropy((x @ w.T).to(acc_dtype(x.dtype)), target), layer)


@pytest.fixture
def one_rank(timer, tmp_path, monkeypatch):
    """One GPU is enough to send the collectives through NCCL."""
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = dist.FileStore(str(tmp_path / "store"), 1)
    dist.init_process_group("nccl" if timer.device.type == "cuda" else "gloo", store=store, rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.usefixtures("one_rank")
@each_half_type
def test_sharded_cross_entropy_on_one_rank(timer, dtype):
    draw = Sampler(dtype, timer.device)
    layer, target = [draw.normal((rows(timer), 64)), draw.normal((32000, 64)) / 4], labels(draw, rows(timer), 32000)
    for loss in (
        lambda x, w: tk.distributed.cross_entropy(x @ w.T, target, class_offset=0),
        lambda x, w: tk.distributed.linear_cross_entropy(x, w, target, class_offset=0),
    ):
        actual = torch_step(loss, layer, dtype)
        assert_as_near_as_torch(actual, lambda x, w: F.cross_entropy((x @ w.T).to(acc_dtype(x.dtype)), target), layer)
