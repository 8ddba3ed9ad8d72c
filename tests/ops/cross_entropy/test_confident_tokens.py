import mpmath
import pytest
import torch
import torch.nn.functional as F

import tkernels as tk
from tests.ops.cross_entropy.confident import LEADS, assert_each_close, assert_every_digit, confident, truth
from tests.ops.cross_entropy.oracle import both_ways, doubled, normal, step
from tkernels.launcher.plan import Gpu, planning_for
from tkernels.templates.rows.kernels import tilings


def scattered(classes, device):
    """In the ragged ends of a row, and in its first and last tiles."""
    return torch.tensor([classes - 1, 0, classes // 5, classes - 1 - classes // 90], device=device)


def test_the_oracle_agrees_with_mpmath():
    target = scattered(7, "cpu")
    logits = confident(target, 7)
    with mpmath.workdps(50):
        for row, label, loss, grad in zip(logits.tolist(), target.tolist(), *truth(logits, target), strict=True):
            total = mpmath.fsum(map(mpmath.exp, row))
            expected = [mpmath.log(total) - row[label], *(mpmath.exp(z) / total - (z == row[label]) for z in row)]
            assert [float(loss), *grad.tolist()] == pytest.approx(list(map(float, expected)), rel=1e-13, abs=0)


@pytest.mark.parametrize(
    ("classes", "dtype"),
    [(2, torch.float32), (1001, torch.float32), (1001, torch.float64), (9001, torch.bfloat16)],
    ids=str,
)
def test_a_label_that_leads_by_far_keeps_its_loss_and_slope(backend, classes, dtype):
    target = scattered(classes, backend.device)
    input = confident(target, classes, dtype=dtype)
    for actual in both_ways(backend, input, target=target, reduction="none"):
        assert_every_digit(actual, input, target)


def test_so_it_does_in_rows_that_programs_share(kernels, monkeypatch):
    # The last label is the last of a tile, which only its row's ragged head keeps out of the next.
    target = kernels.tensor([9000, 0, 5000, 4096])
    input = confident(target, 9001)
    monkeypatch.setattr(tilings, "LONGEST_UNSPLIT", 0)
    # Without a little smoothing, a label that is counted in the wrong part would cancel exactly.
    smoothing = 2.0**-40
    with planning_for(Gpu("small", 8)):
        actual = kernels.run(tk.fused.cross_entropy, input, target, reduction="none")
        assert "cross_entropy_parts" in [event.name for event in kernels.meter.events]
        smoothed = tk.cross_entropy(input, target, reduction="none", label_smoothing=smoothing)
    assert_every_digit(actual, input, target)
    spread = -doubled(input).log_softmax(1).mean(1) * smoothing
    assert_each_close([smoothed], [truth(input, target)[0] + spread])


def test_so_it_does_with_the_classes_outside_the_pixels(backend):
    target = scattered(40, backend.device)
    input = confident(target, 40)
    for loss, grad in both_ways(backend, input.T.contiguous()[None], target=target[None], reduction="none"):
        assert_every_digit((loss[0], grad[0].T), input, target)


def test_so_does_a_class_that_has_all_the_probability(backend):
    target = scattered(300, backend.device)
    input = confident(target, 300)
    for actual in both_ways(backend, input, target=F.one_hot(target, 300).float(), reduction="none"):
        assert_every_digit(actual, input, target)


def test_so_it_does_with_class_weights_a_scale_and_a_cap(backend):
    target, weight = scattered(300, backend.device), normal(300, device=backend.device).exp()
    input = 2 * confident(target, 300, (12, 14, 16, 18))
    x, weights = doubled(input) / 2 / 1000, doubled(weight[target])
    losses, grad = truth(1000 * x.tanh(), target)
    options = {"target": target, "weight": weight, "logit_scale": 0.5, "softcap": 1000.0, "reduction": "none"}
    for actual in both_ways(backend, input, **options):
        assert_each_close(actual, (weights * losses, weights[:, None] * grad / 2 / x.cosh().square()))


@pytest.mark.parametrize("classes", [6, 9001])
def test_ties_for_the_peak_all_count(backend, classes):
    target = scattered(classes, backend.device)
    input = confident(target, classes)
    # Ties in one thread and in several. In the last row, the tied classes are both ahead of the label.
    for row, others in enumerate([[0], [1, 2, classes - 1], [classes // 2]]):
        input[row, others] = input[row].max()
    input[3, :2] = input[3].max() + 1
    for actual in both_ways(backend, input, target=target, reduction="none"):
        assert_every_digit(actual, input, target)


@pytest.mark.parametrize("way", ["create_graph", "torch.func"])
def test_the_reference_keeps_them_where_it_is_differentiated_again(way):
    target = torch.tensor([4, 0, 2, 9, 9])
    input = confident(target, 10, [*LEADS, 20]).requires_grad_()
    input.data[4, 0] = input.data[4, 9]
    if way == "create_graph":
        losses = tk.cross_entropy(input, target, reduction="none")
        (grad,) = torch.autograd.grad(losses.sum(), input, create_graph=True)
    else:
        losses, vjp = torch.func.vjp(lambda z: tk.cross_entropy(z, target, reduction="none"), input)
        (grad,) = vjp(torch.ones(5))
    assert_every_digit((losses, grad), input, target)


@pytest.mark.parametrize(("reduction", "rows"), [("none", 4), ("sum", 2), ("none", 2)])
def test_the_linear_loss_keeps_them_in_each_schedule(backend, reduction, rows):
    """With the identity as hidden states, the head's columns are the logits and no product rounds."""
    target = scattered(40, backend.device)
    logits = confident(target, 40)
    options = {"input": torch.eye(4, device=backend.device), "reduction": reduction, "memory_budget": rows * 160}
    loss, grad = backend.run(step, tk.linear_cross_entropy, {"linear_weight": logits.T}, target=target, **options)
    losses, expected = truth(logits, target)
    assert_each_close((loss, grad.T), (losses if reduction == "none" else losses.sum(), expected))


def test_ssd_keeps_confident_positives_and_mines_among_confident_negatives(kernels):
    """Each image has a positive and two negatives, of which the one with the smaller lead is the harder."""
    target = kernels.tensor([5, 0, 0] * 4)
    logits = confident(target, 91, [lead + more for lead in LEADS for more in (0, 1, 0.5)])
    anchors = kernels.tensor([[0.0, 0.0, 1.0, 1.0]] * 3)
    others = {
        "box_deltas": logits.new_zeros(4, 3, 4),
        "matches": kernels.tensor([[0, -1, -1]] * 4),
        "truth": tk.GroundTruth.from_lists([anchors[:1]] * 4, [target[:1]] * 4),
        "anchors": anchors,
    }
    loss, grad = kernels.value_and_grad(
        lambda x: tk.ssd_loss(x.view(4, 3, 91), **others, negative_ratio=1, reduction="none")[0], logits
    )
    chosen = torch.tensor([1, 0, 1] * 4)
    losses, expected = truth(logits, target)
    assert_each_close((loss, grad), ((losses * chosen).view(4, 3).sum(1), expected * chosen[:, None]))
