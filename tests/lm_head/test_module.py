"""LMHead in one process, against nn.Linear and torch's cross entropy."""

import copy
import doctest
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tkernels as tk
from tests.lm_head.support import CLASSES, HIDDEN, OPTIONS, batch, stock_loss
from tkernels.offline.meter import Meter


def test_without_a_target_it_is_a_linear_with_the_same_state_dict():
    linear = nn.Linear(HIDDEN, CLASSES)
    head = tk.nn.LMHead(HIDDEN, CLASSES, bias=True, **OPTIONS)
    head.load_state_dict(linear.state_dict())
    assert list(head.state_dict()) == ["weight", "bias"]
    hidden = batch()[0]
    assert torch.equal(head(hidden), linear(hidden))
    assert tk.nn.LMHead(HIDDEN, CLASSES).bias is None


@pytest.mark.parametrize("call", [tk.nn.LMHead.__call__, tk.nn.LMHead.forward])
def test_with_a_target_it_gives_torchs_loss_and_gradients(call, backend):
    head = tk.nn.LMHead(HIDDEN, CLASSES, bias=True, **OPTIONS).to(backend.device)
    hidden, target, token_weight = batch(device=backend.device)
    leaves = [hidden.requires_grad_(), head.weight, head.bias]
    actual = call(head, hidden, target, normalizer=7, token_weight=token_weight)
    expected = stock_loss(head(hidden), target, token_weight, **OPTIONS) / 7
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(torch.autograd.grad(actual, leaves), torch.autograd.grad(expected, leaves))


def test_statistics_and_an_option_that_is_changed_later():
    head = tk.nn.LMHead(HIDDEN, CLASSES, stats=["argmax"], ignore_index=3)
    hidden, target, _ = batch()
    target = target.masked_fill(target < 0, 3)
    head.reduction = "none"
    losses, stats = head(hidden, target)
    torch.testing.assert_close(losses, F.cross_entropy(head(hidden).mT, target, ignore_index=3, reduction="none"))
    assert torch.equal(stats.argmax, head(hidden).argmax(-1).masked_fill(target == 3, -1))


def test_float32_logits_keep_a_large_scale_accurate():
    torch.manual_seed(0)
    linear = nn.Linear(HIDDEN, CLASSES, bias=False, dtype=torch.bfloat16)
    hidden, target, _ = batch()
    hidden = hidden.bfloat16()
    exact = stock_loss(hidden.double() @ linear.weight.double().T, target, logit_scale=100)
    rounded, kept = (
        tk.nn.LMHead.from_linear(linear, logit_scale=100, reduction="sum", logits_dtype=dtype)(hidden, target) - exact
        for dtype in (None, torch.float32)
    )
    assert kept.abs() < rounded.abs() / 100


def test_it_builds_no_logits():
    tokens, classes = 256, 2048
    head = tk.nn.LMHead(4, classes, memory_budget=2**17)
    with Meter() as meter:
        head(torch.ones(tokens, 4), torch.zeros(tokens, dtype=torch.long)).backward()
    assert meter.peak_bytes < 4 * tokens * classes / 2


def test_from_linear_keeps_a_tie_and_draws_no_random_numbers():
    embedding, linear = nn.Embedding(CLASSES, HIDDEN), nn.Linear(HIDDEN, CLASSES).eval()
    linear.weight = embedding.weight
    random_state = torch.get_rng_state()
    head = tk.nn.LMHead.from_linear(linear, z_loss=0.5)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert (head.weight is embedding.weight, head.bias is linear.bias, head.training) == (True, True, False)
    assert "z_loss=0.5" in repr(head)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda head: pickle.loads(pickle.dumps(head))])
def test_a_copy_keeps_the_options(clone):
    head = tk.nn.LMHead(HIDDEN, CLASSES, **OPTIONS)
    hidden, target, _ = batch()
    assert torch.equal(clone(head)(hidden, target), head(hidden, target))


class Adapted(nn.Linear):
    def forward(self, input):
        return 2 * super().forward(input)


def parametrised():
    return nn.utils.parametrize.register_parametrization(nn.Linear(2, 3), "weight", nn.Tanh())


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: tk.nn.LMHead(2, 3, label_smoothing=2), ValueError, "label_smoothing"),
        (lambda: tk.nn.LMHead(2, 3, logits_dtype="float32"), ValueError, "logits_dtype"),
        (lambda: tk.nn.LMHead(2, 3, stats=["accuracy"]), ValueError, "stats"),
        (lambda: tk.nn.LMHead(2, 3, class_weight=torch.ones(2)), ValueError, r"class_weight must have shape \[3\]"),
        (lambda: tk.nn.LMHead(2, 3)(torch.ones(2), normalizer=2), ValueError, "need a target"),
        (lambda: tk.nn.LMHead.from_linear(Adapted(2, 3)), TypeError, "Adapted"),
        (lambda: tk.nn.LMHead.from_linear(parametrised()), ValueError, "parametrised"),
    ],
)
def test_a_wrong_argument_is_named(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_the_docstring_example():
    example = doctest.DocTestParser().get_doctest(tk.nn.LMHead.__doc__, {"tk": tk, "torch": torch}, "LMHead", None, 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert (failed, attempted > 0) == (0, True)


@pytest.mark.slow
@pytest.mark.versions
def test_one_compiled_graph():
    head = tk.nn.LMHead(HIDDEN, CLASSES, **OPTIONS)
    hidden, target, _ = batch()
    models = head, torch.compile(head, fullgraph=True, backend="eager")
    expected, actual = (model(hidden, target, normalizer=torch.tensor(7)) for model in models)
    torch.testing.assert_close(*((loss, torch.autograd.grad(loss, head.weight)) for loss in (actual, expected)))


def test_class_weights_outlast_a_start_on_the_meta_device():
    class_weight = torch.tensor([1.0, 2.0, 5.0])
    linear = torch.nn.Linear(4, 3, bias=False)
    head = tk.nn.LMHead(4, 3, device="meta", class_weight=class_weight).to_empty(device="cpu")
    head.load_state_dict(linear.state_dict())
    input, target = torch.randn(6, 4), torch.arange(6) % 3
    expected = torch.nn.functional.cross_entropy(linear(input), target, class_weight)
    torch.testing.assert_close(head(input, target), expected)
