import math

import pytest
import torch

import tkernels as tk
from tests.support import assert_matches_golden, golden
from tkernels.launcher.execute import recording
from tkernels.offline.compiler import compile_launch


@golden("hinge_loss")
def test_agrees_with_paddle(backend, golden):
    scores, labels, grad_output = (backend.tensor(golden[key]) for key in ("logits", "labels", "grad_out"))
    # Paddle computes with 2 * label - 1 whatever the label is.
    shared = (golden["labels"] == 0) | (golden["labels"] == 1)
    options = {"weight": backend.tensor(shared), "reduction": "none", "grad_output": grad_output}
    loss, grad = backend.value_and_grad(tk.hinge_loss, scores, labels, **options)
    assert shared.all() == (golden["name"] != "other_labels")
    assert_matches_golden(loss.cpu()[shared], golden["loss"][shared])
    assert_matches_golden(grad.cpu()[shared], golden["grad"][shared])
    assert not loss.cpu()[~shared].any()


@pytest.mark.parametrize("labels", [[1, 0, 0], [1, -1, -1], [1.0, -1.0, 0.0], [True, False, False]], ids=str)
def test_label_conventions_agree(backend, labels):
    scores = backend.tensor([0.25, 0.25, -3.0])
    loss, grad = backend.value_and_grad(tk.hinge_loss, scores, backend.tensor(labels), reduction="none")
    assert (loss.tolist(), grad.tolist()) == ([0.75, 1.25, 0], [-1, 1, 0])


@pytest.mark.parametrize("squared", [False, True])
def test_slope_at_the_kink_is_zero(backend, squared):
    scores, labels = backend.tensor([2.0, -2.0]), backend.tensor([1, 0])
    loss, grad = backend.value_and_grad(tk.hinge_loss, scores, labels, margin=2, squared=squared)
    assert (loss.item(), grad.tolist()) == (0, [0, 0])


@pytest.mark.parametrize("squared", [False, True])
def test_one_nan_score_gives_a_nan_loss(backend, squared):
    scores = backend.tensor([5.0] * 40 + [math.nan] + [5.0] * 40)
    assert backend.run(tk.hinge_loss, scores, torch.ones_like(scores), squared=squared).isnan()


def test_margin_keeps_float64_precision(backend):
    score = backend.tensor([0.0], torch.float64)
    assert backend.run(tk.hinge_loss, score, backend.tensor([1]), margin=0.1).item() == 0.1


def test_a_new_margin_needs_no_new_binary(interpreted):
    with recording() as launches:
        for margin in (1, 0.5, 16.0):
            tk.hinge_loss(torch.empty(64), torch.empty(64), margin=margin)
    assert len({compile_launch(launch, "sm_90").text("ptx") for launch in launches}) == 1


def test_a_margin_schedule_needs_no_new_graph(backend):
    torch.compiler.reset()
    compiled = torch.compile(tk.hinge_loss, backend="aot_eager", fullgraph=True)
    for step, margin in enumerate([0.5, 0.6, 0.7, 0.8]):
        score = backend.tensor([0.0], torch.float64).requires_grad_()
        with torch.compiler.set_stance("fail_on_recompile" if step > 1 else "default"):
            loss = compiled(score, backend.tensor([1]), margin=margin, squared=True)
        assert (loss.item(), torch.autograd.grad(loss, score)[0].item()) == (margin**2, -2 * margin)


def test_an_infinite_upstream_gradient_shows_even_past_the_margin(backend):
    infinite = backend.tensor(math.inf)
    assert backend.value_and_grad(tk.hinge_loss, backend.tensor([9.0]), backend.tensor([1]), grad_output=infinite)[
        1
    ].isnan()


def test_the_hungriest_float64_call_does_not_spill(interpreted):
    scores, labels = torch.empty(41, 99, dtype=torch.float64), torch.empty(99, 41, dtype=torch.int64).T
    with recording() as launches:
        tk.fused.hinge_loss(scores, labels, squared=True, weight=scores[0], reduction="none", grad_output=scores)
    assert compile_launch(launches[0], "sm_90").spill_bytes == 0


def test_column_of_scores_against_a_row_of_labels_is_an_error():
    with pytest.raises(ValueError, match=r"input's shape \[4, 1\]; got \[4\]. Labels are not broadcast"):
        tk.hinge_loss(torch.zeros(4, 1), torch.zeros(4))


def test_labels_one_and_two_are_an_error():
    with pytest.raises(ValueError, match=r"target\[1\] is 2, but a hinge label is 1 or True"):
        tk.hinge_loss(torch.zeros(2), torch.tensor([1, 2]))


@pytest.mark.parametrize(
    ("label", "dtype"),
    [(255, torch.uint8), (0.5, torch.float16), (1 + 1e-12, torch.float64), (math.nan, torch.float32)],
)
def test_near_misses_are_bad_labels(backend, label, dtype):
    with backend.stops("a hinge label is 1 or True"):
        tk.hinge_loss(backend.tensor([9.0]), backend.tensor([label], dtype))


@pytest.mark.parametrize("squared", [False, True])
def test_an_element_of_weight_0_may_hold_anything(backend, squared):
    scores, labels, weight = map(backend.tensor, ([math.nan, 0.0, 0.5], [1, 7, 1], [0, 0, 2]))
    grad_output = backend.tensor([math.inf, math.nan, 1.0])
    for check in (False, True):
        with tk.configure(check=check):
            leaf = scores.clone().requires_grad_()
            loss = tk.hinge_loss(leaf, labels, weight=weight, squared=squared, reduction="none")
        assert loss.tolist() == [0, 0, 0.5 if squared else 1]
        assert torch.autograd.grad(loss, leaf, grad_output)[0].tolist() == [0, 0, -2]


def test_labels_get_no_gradient(backend):
    assert not tk.hinge_loss(backend.tensor([0.5]), backend.tensor([1.0]).requires_grad_()).requires_grad


def test_a_weight_that_wants_a_gradient_is_refused():
    with pytest.raises(ValueError, match="weight gets no gradient"):
        tk.hinge_loss(torch.zeros(2), torch.ones(2), weight=torch.ones(2, requires_grad=True))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"margin": math.inf}, ValueError, "margin must be finite; got inf"),
        ({"margin": "1"}, TypeError, "margin must be a number; got str"),
        ({"squared": "no"}, TypeError, "squared must be True or False; got 'no'"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        tk.hinge_loss(torch.zeros(2), torch.ones(2), **options)
