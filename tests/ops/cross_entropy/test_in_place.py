import re

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import tkernels as tk
from tests.ops.cross_entropy.oracle import assert_close, exact, labels, normal
from tkernels.host.operator import operator_calls
from tkernels.launcher.execute import recording
from tkernels.offline.compiler import compile_launch


@pytest.fixture
def batch(backend):
    leaf = normal(3, 4, 131, device=backend.device).requires_grad_()
    return leaf, leaf * 1, labels((3, 4), 131, backend.device)


def test_the_backward_writes_the_gradient_over_the_logits(backend, batch):
    leaf, logits, target = batch
    loss = tk.cross_entropy(logits[:, :-1], target[:, 1:], dim=-1, inplace=True)
    assert torch.equal(logits, leaf)
    (2 * loss).backward()
    expected = exact({"input": leaf[:, :-1]}, 2, target=target[:, 1:], dim=-1)
    assert_close([loss, leaf.grad[:, :-1]], expected)
    assert torch.equal(logits[:, :-1], leaf.grad[:, :-1])
    assert torch.equal(logits[:, -1], leaf[:, -1])


def test_autograd_notices_that_the_logits_are_gone(batch):
    _, logits, target = batch
    other, loss = logits.square().sum(), tk.cross_entropy(logits, target, dim=-1, inplace=True)
    loss.backward(retain_graph=True)
    for later in (loss, other):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            later.backward()


def test_fused_returns_the_logits_own_memory(backend, batch):
    leaf, logits, target = batch
    version = logits._version
    loss, grad = backend.run(tk.fused.cross_entropy, logits, target, dim=-1, inplace=True)
    assert (grad.data_ptr(), grad.requires_grad) == (logits.data_ptr(), False)
    assert logits._version > version
    assert backend.name == "reference" or backend.meter.peak_bytes < 100
    logits.backward(grad)
    assert_close([loss, leaf.grad], exact({"input": leaf}, target=target, dim=-1))


def test_under_checkpointing_where_autograd_would_not_notice_nothing_is_overwritten(batch):
    leaf, _, target = batch

    def loss(leaf, inplace):
        return tk.cross_entropy(leaf.tanh(), target, dim=-1, inplace=inplace)

    actual = torch.autograd.grad(checkpoint(loss, leaf, True, use_reentrant=False), leaf)
    torch.testing.assert_close(actual, torch.autograd.grad(loss(leaf, False), leaf), rtol=0, atol=0)


def test_under_torch_func_nothing_is_overwritten():
    logits, target = normal(2, 3, 9), labels((3,), 9)
    grads = torch.func.vmap(torch.func.grad(lambda x: tk.cross_entropy(x, target, inplace=True)))(logits)
    assert_close(grads, [exact({"input": x}, target=target)[1] for x in normal(2, 3, 9)])
    assert torch.equal(logits, normal(2, 3, 9))


def test_an_expanded_input_is_left_alone(backend):
    row, target = normal(1, 9, device=backend.device), labels((3,), 9, backend.device)
    actual = backend.run(tk.fused.cross_entropy, row.expand(3, 9), target, inplace=True)
    assert_close(actual, exact({"input": normal(1, 9).expand(3, 9)}, target=target))
    assert torch.equal(row.cpu(), normal(1, 9))


def test_what_the_tuner_would_repeat_overwrites_nothing(interpreted):
    logits = normal(3, 9)
    with operator_calls() as calls:
        tk.fused.cross_entropy(logits, labels((3,), 9), inplace=True)
    after = logits.clone()
    (call,) = calls
    call()
    assert torch.equal(logits, after)


@pytest.mark.versions
def test_a_barrier_keeps_every_warps_gather_ahead_of_the_first_overwrite(interpreted):
    """The interpreter has no threads, so only the compiled code can show this."""
    with recording() as launches:
        tk.fused.cross_entropy(normal(3, 9), labels((3,), 9), reduction="sum", inplace=True)
    before, after = re.split(r"(?:gpu|ttg)\.barrier", compile_launch(launches[0], "sm_90").text("ttgir"))
    assert [len(re.findall(r"tt\.store .*tensor<\d+x\d+x", part)) > 0 for part in (before, after)] == [False, True]
