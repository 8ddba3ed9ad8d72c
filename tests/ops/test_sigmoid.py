import math

import mpmath
import pytest
import torch
import torch.nn.functional as F
import torchvision

import tkernels as tk
from tests.support import each_dtype

INF, NAN = math.inf, math.nan


def exact(x, t, gamma=0, pos_weight=1):
    """The loss and its slope, with enough digits that nothing cancels."""

    def loss(x):
        p = 1 / (1 + mpmath.exp(-x))
        return -((t * (1 - p) + (1 - t) * p) ** gamma) * (pos_weight * t * mpmath.log(p) + (1 - t) * mpmath.log(1 - p))

    with mpmath.workdps(150):
        t = mpmath.mpf(t)
        return float(loss(mpmath.mpf(x))), float(mpmath.diff(loss, mpmath.mpf(x)))


def focal(input, target, **options):
    return tk.sigmoid_focal_loss(input, target, **{"alpha": None, "reduction": "none", **options})


@pytest.mark.parametrize(("alpha", "gamma"), [(0.25, 2.0), (None, 1.0), (0.9, 3.5), (0.5, 0.0)])
@pytest.mark.parametrize("kind", ["soft", "bool", "labels"])
def test_focal_loss_equals_torchvisions(backend, kind, alpha, gamma):
    generator = torch.Generator().manual_seed(0)
    input = (3 * torch.randn(5, 9, 7, generator=generator, dtype=torch.float64)).to(backend.device)
    labels = torch.randint(-1, 7, (5, 9), generator=generator).to(backend.device)
    dense = input.flip(0).sigmoid() if kind == "soft" else F.one_hot(labels + 1, 8)[..., 1:].double()
    target = {"soft": dense, "bool": dense.bool(), "labels": labels}[kind]
    leaf = input.clone().requires_grad_()
    expected = torchvision.ops.sigmoid_focal_loss(leaf, dense, -1 if alpha is None else alpha, gamma)
    actual = backend.value_and_grad(focal, input, target, alpha=alpha, gamma=gamma)
    torch.testing.assert_close(actual, (expected, *torch.autograd.grad(expected.sum(), leaf)), rtol=1e-10, atol=1e-14)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("hard", [False, True])
@pytest.mark.parametrize("gamma", [None, 0.0, 0.5, 2.0])
def test_confident_answers_keep_their_loss_and_slope(backend, gamma, hard, dtype):
    bound = 20 if gamma == 2 else 40
    points = [(x, t) for x in (-bound, -17, -3, -(2**-20), 0, 2**-20, 3, 17, bound) for t in (0, 1)]
    points += [] if hard else [(x, t) for x in (-bound, bound) for t in (2**-20, 0.25)]
    input, target = backend.tensor(points, dtype).unbind(1)
    function, options = (tk.binary_cross_entropy_with_logits, {}) if gamma is None else (focal, {"gamma": gamma})
    actual = backend.value_and_grad(function, input, target.bool() if hard else target, reduction="none", **options)
    expected = backend.tensor([exact(x, t, gamma or 0) for x, t in points], dtype).unbind(1)
    torch.testing.assert_close(actual, expected, rtol=8 * torch.finfo(dtype).eps, atol=0)


def test_pos_weight_scales_a_confident_positive(backend):
    input, target, pos_weight = backend.tensor([[30.0, 1.0, 7.0], [-30.0, 0.5, 0.125]]).unbind(1)
    actual = backend.value_and_grad(
        tk.binary_cross_entropy_with_logits, input, target, pos_weight=pos_weight, reduction="none"
    )
    expected = backend.tensor([exact(30, 1, pos_weight=7), exact(-30, 0.5, pos_weight=0.125)]).unbind(1)
    torch.testing.assert_close(actual, expected, rtol=5e-7, atol=0)


@each_dtype
@pytest.mark.parametrize("target_type", [torch.bool, torch.float32], ids=str)
@pytest.mark.parametrize("gamma", [None, 0.0, 0.5, 2.0])
def test_infinite_and_saturated_logits(backend, gamma, target_type, dtype):
    input = backend.tensor([INF, -INF, INF, -INF, 1024, -1024, 1024, -1024], dtype)
    target = backend.tensor([1, 0, 0, 1] * 2, target_type)
    function, options = (tk.binary_cross_entropy_with_logits, {}) if gamma is None else (focal, {"gamma": gamma})
    losses, grads = backend.value_and_grad(function, input, target, reduction="none", **options)
    torch.testing.assert_close(
        losses.tolist(), [0, 0, INF, INF, 0, 0, 1024, 1024.0], rtol=1e-6, atol=0, check_dtype=False
    )
    torch.testing.assert_close(grads.tolist(), [0, 0, 1, -1.0] * 2, rtol=1e-6, atol=0, check_dtype=False)


@pytest.mark.parametrize("bad", [-0.016, 1.016, NAN])
@pytest.mark.parametrize("function", [tk.binary_cross_entropy_with_logits, tk.sigmoid_focal_loss])
def test_a_probability_out_of_range_is_a_bad_label(backend, function, bad):
    input, target = backend.tensor([0.5, 0.5]), backend.tensor([0.5, bad])
    with tk.configure(check=True), pytest.raises(ValueError, match=r"target\[1\] is .*, but it must be from 0 to 1"):
        function(input, target)
    for check in (False, True):
        with tk.configure(check=check):
            masked = function(input, target, weight=backend.tensor([True, False]), reduction="sum")
        assert masked == function(input[:1], target[:1])
    with backend.stops("from 0 to 1"):
        function(input, target)


@pytest.mark.parametrize("gamma", [0, 1.5, 2])
def test_a_resized_masks_overshoot_goes_through_the_formula(backend, gamma):
    input = backend.tensor([-3.0, 9.0, -9.0, 0.5], torch.float64)
    target = backend.tensor([1 + 2**-22, 1 + 2**-6, -(2**-6), -(2**-22)], torch.float64)
    leaf = input.clone().requires_grad_()
    miss = target * (-leaf).sigmoid() + (1 - target) * leaf.sigmoid()
    expected = miss.abs() ** gamma * F.binary_cross_entropy_with_logits(leaf, target, reduction="none")
    options = {"alpha": None, "gamma": gamma} if gamma else {}
    function = tk.sigmoid_focal_loss if gamma else tk.binary_cross_entropy_with_logits
    found = backend.value_and_grad(function, input, target, reduction="none", **options)
    torch.testing.assert_close(found, (expected, *torch.autograd.grad(expected.sum(), leaf)), rtol=1e-9, atol=0)


@pytest.mark.slow_to_interpret
@pytest.mark.parametrize("classes_first", [False, True])
@pytest.mark.parametrize(
    ("rows", "classes"), [(3001, 1), (4099, 2), (2801, 3), (131, 63), (129, 64), (5, 2047), (3, 9001)]
)
def test_labels_meet_their_own_row_across_blocks(backend, rows, classes, classes_first):
    generator = torch.Generator().manual_seed(classes)
    labels = torch.randint(-1, classes, (rows,), generator=generator)
    labels[0], labels[1], labels[-1], labels[5::7] = classes - 1, -100, classes - 1, -100
    input = torch.randn((classes, rows) if classes_first else (rows, classes), generator=generator, dtype=torch.float64)
    input = input.T if classes_first else input
    kept = labels != -100
    leaf = input.clone().requires_grad_()
    one_hot = F.one_hot(labels[kept] + 1, classes + 1)[:, 1:].double()
    loss = torchvision.ops.sigmoid_focal_loss(leaf[kept], one_hot, reduction="mean")
    expected = loss, *torch.autograd.grad(loss, leaf)
    input[~kept] = NAN
    input, labels = input.to(backend.device), labels.to(backend.device)
    for actual in (
        backend.value_and_grad(tk.sigmoid_focal_loss, input, labels),
        backend.run(tk.fused.sigmoid_focal_loss, input, labels),
    ):
        torch.testing.assert_close(actual, expected, rtol=1e-11, atol=0, check_device=False)


def test_a_mean_of_only_ignored_rows_is_0(backend):
    input, labels = backend.tensor([[NAN, 1.0]] * 3), backend.tensor([-100] * 3)
    for loss, grad in (
        backend.value_and_grad(tk.sigmoid_focal_loss, input, labels),
        tk.fused.sigmoid_focal_loss(input, labels),
    ):
        assert (loss.item(), grad.abs().sum().item()) == (0, 0)


@pytest.mark.parametrize("bad", [-2, 3, -100])
def test_a_bad_label_stops_the_step_unless_its_row_weighs_nothing(backend, bad):
    input, labels = backend.tensor([[0.5, 1.0, 2.0]] * 3), backend.tensor([-1, bad, 2])
    for result in backend.value_and_grad(
        focal, input, labels, weight=backend.tensor([[1], [0], [1]]), ignore_index=None
    ):
        assert result.bool().tolist() == [[True] * 3, [False] * 3, [True] * 3]
    with backend.stops("label"):
        focal(input, labels, ignore_index=None)


def test_labels_build_no_one_hot(interpreted):
    input, labels = torch.empty(10**6, 91, device="meta"), torch.empty(10**6, dtype=torch.int64, device="meta")
    interpreted.value_and_grad(tk.sigmoid_focal_loss, input, labels)
    assert interpreted.meter.peak_bytes < 1.01 * input.nbytes


def test_a_changed_pos_weight_reaches_a_repeated_call_and_stops_a_stale_backward(kernels):
    input, target = kernels.tensor([0.0]).requires_grad_(), kernels.tensor([1.0])
    for value in (1.0, 2.0, 3.0):
        pos_weight = kernels.tensor([value])
        loss = tk.binary_cross_entropy_with_logits(input, target, pos_weight=pos_weight)
        assert loss.item() == pytest.approx(value * math.log(2))
    pos_weight += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        (torch.zeros(4), {}, r"input's shape \[4, 3\], or hold integer labels of shape \[4\]; got \[4\]"),
        (torch.zeros(3, dtype=torch.int64), {}, r"target must have shape \[4\]"),
        (torch.zeros(4, 3), {"alpha": -1}, "alpha must be from 0 to 1, or None"),
        (torch.zeros(4, 3), {"gamma": -1}, "gamma must not be negative"),
        (torch.zeros(4, 3), {"ignore_index": 255}, "ignore_index needs labels as target"),
        (torch.zeros(4, 3, requires_grad=True), {}, r"pass target.detach\(\)"),
    ],
)
def test_mistakes_are_named(target, options, message):
    with pytest.raises(ValueError, match=message):
        tk.sigmoid_focal_loss(torch.zeros(4, 3), target, **options)
