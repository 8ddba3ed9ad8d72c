import math

import pytest
import torch

import tkernels as tk
from tests.ops.cross_entropy.oracle import error, labels, normal
from tests.ops.tokens.oracle import DIFFERENTIABLE, FIELDS, assert_stats_rival_torch, exact_entropy, stats_step

EVERY_OPTION = {"logit_scale": -0.7, "softcap": 3.0, "temperature": 0.8}


@pytest.mark.parametrize(
    ("shape", "each", "dtype", "options"),
    [
        ((2, 3, 67), (), torch.float32, EVERY_OPTION),
        ((2, 3, 9), (20,), torch.float32, EVERY_OPTION),
        ((5, 4500), (3,), torch.bfloat16, {"inplace": True}),
        pytest.param((3, 66001), (), torch.float32, {}, marks=pytest.mark.slow_to_interpret),
        pytest.param((3, 66001), (70,), torch.float16, {"temperature": 2.0}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_every_field_and_its_gradient(backend, shape, each, dtype, options):
    # A mean logit of nearly 0 would have no relative error to speak of.
    input = 2 * normal(*shape, dtype=dtype, device=backend.device) + 1
    target = labels(shape[:-1] + each, shape[-1], backend.device)
    target[0], target.view(-1)[-2] = -100, -100
    options = {"target": target, "stats": FIELDS, **options}
    actual = backend.run(stats_step, tk.token_stats, {"input": input.clone()}, **options)
    assert_stats_rival_torch(actual, {"input": input}, **options)
    assert [x.dtype for x in actual] == [*[torch.float32] * 3, torch.int64, *[torch.float32] * 2, dtype]


@pytest.mark.parametrize("each", [(), (3,)], ids=str)
@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_a_field_that_the_loss_does_not_use_has_no_share_in_the_gradient(backend, name, each):
    leaves = {"input": normal(4, 33, device=backend.device)}
    options = {"target": labels((4, *each), 33, backend.device), "stats": FIELDS}
    assert_stats_rival_torch(stats_step(tk.token_stats, leaves, [name], **options), leaves, [name], **options)


def test_without_labels_and_of_a_single_row(backend):
    leaves, through = {"input": normal(33, device=backend.device)}, DIFFERENTIABLE[1:]
    assert_stats_rival_torch(
        backend.run(stats_step, tk.token_stats, leaves, through, stats=FIELDS[1:]), leaves, through
    )
    found = tk.token_stats(leaves["input"].requires_grad_(), stats=["argmax", "mean_logit", "entropy"])
    assert [None if x is None else x.requires_grad for x in found] == [None, True, None, False, False, None]


def test_classes_of_minus_infinity_add_nothing(backend):
    input, target = normal(3, 5000, device=backend.device), backend.tensor([4999, 7, 4998])
    input[:, :4200], input[2] = -math.inf, -math.inf
    log_prob, entropy, lse, argmax, _, squares, grad = stats_step(
        tk.token_stats, {"input": input}, target=target, stats=FIELDS
    )
    assert math.isclose(entropy[0], exact_entropy(input[0])[0], rel_tol=1e-6)
    assert (log_prob[1], bool(grad[:2].isfinite().all()), bool(grad[0, :4200].any())) == (-math.inf, True, False)
    assert (bool(torch.stack([log_prob, entropy, lse, squares])[:, 2].isnan().all()), argmax[2]) == (True, -1)


@pytest.mark.parametrize("lead", [12, 20, 30])
@pytest.mark.parametrize("each", [(), (3,)], ids=str)
def test_a_confident_token_keeps_its_digits(backend, lead, each):
    input = normal(1, 101, device=backend.device) + 40
    input[0, 5] = input[0].logsumexp(0) + lead
    options = {"target": backend.tensor([[5, -100, 5]] if each else [5]), "stats": ["entropy", "log_sum_squares"]}
    leaf, rest = (
        input.requires_grad_(),
        (input.detach().double() - input[0, 5].item()).exp().index_fill(1, backend.tensor([5]), 0).sum(),
    )
    found, (entropy, grads) = tk.token_stats(leaf, **options), exact_entropy(input[0])
    assert math.isclose(found.entropy.item(), entropy, rel_tol=1e-5)
    assert math.isclose(found.log_prob.flatten()[0].item(), -math.log1p(rest), rel_tol=1e-5)
    assert math.isclose(found.log_sum_squares, -2 * math.log1p(rest), rel_tol=1e-5)
    assert error(torch.autograd.grad(found.entropy.sum(), leaf, retain_graph=True)[0][0], grads) < 1e-5
    (grad,) = torch.autograd.grad(found.log_prob.sum(), leaf)
    assert math.isclose(grad[0, 5], (2 if each else 1) * rest / (1 + rest), rel_tol=1e-5)


@pytest.mark.parametrize("classes", [7, 9001, 66001])
def test_argmax_is_the_lowest_of_a_tie(backend, classes):
    input = torch.zeros(3, classes, dtype=torch.bfloat16, device=backend.device)
    input[1, [classes // 2, classes - 1]], input[2, -1] = 1, 1
    assert tk.token_stats(input, stats="argmax").argmax.tolist() == [0, classes // 2, classes - 1]


def test_repeated_labels_add_up_before_they_are_rounded(backend):
    """Added in bfloat16, 1024 ones would stop at 256."""
    leaf = torch.zeros(1, 4, dtype=torch.bfloat16, device=backend.device, requires_grad=True)
    each = 1024 if backend.name != "interpreted" else 320
    tk.token_stats(leaf, backend.tensor([[2] * each])).log_prob.sum().backward()
    assert leaf.grad.tolist() == [[-each / 4, -each / 4, 3 * each / 4, -each / 4]]


@pytest.mark.parametrize("each", [(), (2,)], ids=str)
def test_an_ignored_token_may_hold_anything_and_be_given_any_upstream(backend, each):
    leaf, target = backend.tensor([[math.nan, 1.0], [0.0, 0.0]]).requires_grad_(), labels((2, *each), 2, backend.device)
    target[0] = -100
    found = tk.token_stats(leaf, target, stats=FIELDS)
    assert [x[0].flatten()[0].item() for x in found] == [0, 0, 0, -1, 0, 0]
    used = [getattr(found, name) for name in DIFFERENTIABLE]
    (grad,) = torch.autograd.grad(
        used, leaf, [torch.ones_like(x).index_fill(0, backend.tensor([0]), math.nan) for x in used]
    )
    assert (grad[0].tolist(), bool(grad.isfinite().all())) == ([0, 0], True)


def test_in_place_writes_over_the_logits(backend):
    input, target = normal(4, 33, device=backend.device), labels((4, 2), 33, backend.device)
    *_, grad = stats_step(tk.token_stats, {"input": input}, ["log_prob"], target=target, inplace=True)
    assert grad.data_ptr() == input.data_ptr()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stats": ["entropies"]}, r"stats must name some of log_prob, entropy, .*; got \['entropies'\]"),
        ({"target": None}, "target must be given"),
        ({"target": None, "stats": ["log_prob"]}, "target must be given"),
        ({"temperature": 0}, "temperature must be positive; got 0"),
        ({"target": torch.zeros(2, 1025, dtype=torch.long)}, "from 1 to 1024 labels a token"),
        ({"target": torch.zeros(3, dtype=torch.long)}, r"target must have shape \[2\]"),
        ({"input": torch.zeros(()).expand(2, 2**24 + 1), "stats": ["argmax"]}, "argmax for at most 16777216 classes"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        tk.token_stats(**{"input": torch.zeros(2, 3), "target": torch.tensor([0, 1]), **options})
