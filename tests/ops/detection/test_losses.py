import math

import pytest
import torch

import tkernels as tk
from tests.ops.detection.scenes import (
    LOSSES,
    Scene,
    assert_agree,
    generate,
    step,
    torchvision_loss,
    torchvision_matcher,
    truth_of,
)

each_loss = pytest.mark.parametrize("loss", LOSSES, ids=lambda loss: loss.__name__)
LIKE_TORCHVISION = {tk.ssd_loss: {"ceil_mode": True}, tk.retinanet_loss: {}}


def scene_for(loss, counts, **options):
    matcher = torchvision_matcher("ssd") if loss is tk.ssd_loss else torchvision_matcher("low_quality", 0.5, 0.4)
    return generate(counts, matcher=matcher, **options)


def in_float64(scene):
    truth = scene.truth._replace(boxes=scene.truth.boxes.double())
    return Scene(scene.class_logits.double(), scene.box_deltas.double(), scene.matches, truth, scene.anchors.double())


def run(backend, loss, scene, *grad_output, **options):
    scene = scene.to(backend.device)
    return backend.run(step, loss, scene, *grad_output, **options)


def one_image(hardness, matches):
    """Two classes. As a negative, an anchor costs softplus(hardness)."""
    logits = torch.stack([torch.zeros(len(hardness)), torch.as_tensor(hardness, dtype=torch.float32)], 1)[None]
    anchors = torch.tensor([0.0, 0, 4, 4]).expand(len(hardness), 4)
    return Scene(logits, torch.zeros(1, len(hardness), 4), torch.tensor([matches]), truth_of([[[0, 0, 4, 4]]]), anchors)


def mined(backend, scene, **options):
    grad = run(backend, tk.ssd_loss, scene, **options)[2].cpu()
    return (grad[0].any(1) & (scene.matches[0] < 0)).nonzero().flatten().tolist()


@pytest.mark.parametrize(
    ("counts", "cells", "classes", "dtype", "tolerance"),
    [
        ([5, 0, 2], 6, 4, torch.float32, 2e-5),
        ([3], 7, 91, torch.float32, 2e-5),
        pytest.param([9, 1], 21, 3, torch.float64, 1e-11, marks=pytest.mark.slow),
        pytest.param([1] * 35, 3, 3, torch.float32, 2e-5, marks=pytest.mark.slow),
    ],
    ids=str,
)
@each_loss
def test_losses_and_gradients_equal_torchvisions(backend, loss, counts, cells, classes, dtype, tolerance):
    scene, grad_output = scene_for(loss, counts, cells=cells, classes=classes, dtype=dtype), (0.75, -3.0)
    actual = run(backend, loss, scene, grad_output, **LIKE_TORCHVISION[loss])
    assert_agree(actual, step(torchvision_loss(loss), in_float64(scene), grad_output), tolerance)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@each_loss
def test_half_precision_predictions_with_float32_boxes(backend, loss, dtype):
    scene = scene_for(loss, [9])
    scene = scene._replace(class_logits=scene.class_logits.to(dtype), box_deltas=scene.box_deltas.to(dtype))
    # A loss scale that float16 itself cannot hold.
    grad_output = (65536.0, 65536.0)
    actual = run(backend, loss, scene, grad_output, **LIKE_TORCHVISION[loss])
    expected = step(torchvision_loss(loss), in_float64(scene), grad_output)
    assert [result.dtype for result in actual] == [torch.float32, torch.float32, dtype, dtype]
    assert_agree(actual[:2], expected[:2])
    for got, wanted in zip(actual[2:], expected[2:], strict=True):
        torch.testing.assert_close(got.cpu().double(), wanted, rtol=torch.finfo(dtype).eps, atol=1e-3)


@each_loss
def test_reductions(backend, loss):
    scene, grad_output = scene_for(loss, [4, 0], cells=4), ([2.0, 3.0], [5.0, 7.0])
    each = run(backend, loss, scene, grad_output, reduction="None")
    summed, mean = (run(backend, loss, scene, reduction=reduction) for reduction in ("SUM", "mean"))
    positives = (scene.matches >= 0).sum(1).to(backend.device)
    divisors = positives.sum().expand(2) if loss is tk.ssd_loss else 2 * positives.clamp(min=1)
    for term, seed in enumerate(backend.tensor(grad_output)):
        grad = each[2 + term] / seed[:, None, None]
        torch.testing.assert_close((summed[term], summed[2 + term]), (each[term].sum(), grad))
        torch.testing.assert_close(mean[term], (each[term] / divisors).sum())
        torch.testing.assert_close(mean[2 + term], grad / divisors[:, None, None])


@each_loss
def test_a_batch_without_boxes_has_finite_losses(backend, loss):
    scene = scene_for(loss, [0, 0], cells=2)
    actual = run(backend, loss, scene)
    assert all(result.isfinite().all() for result in actual)
    assert_agree(actual, step(torchvision_loss(loss), in_float64(scene)))


@each_loss
def test_a_lone_anchor_may_have_any_stride(backend, loss):
    scene = one_image([1.5], [0])
    odd = scene._replace(class_logits=scene.class_logits.as_strided((1, 1, 2), (2, 1, 1)))
    torch.testing.assert_close(run(backend, loss, odd), run(backend, loss, scene))


@each_loss
def test_no_anchors_give_zero(backend, loss):
    scene = scene_for(loss, [1], cells=1).to(backend.device)
    scene = Scene(*(tensor[:, :0] for tensor in scene[:3]), scene.truth, scene.anchors[:0])
    assert tk.match_boxes(scene.truth, scene.anchors, rule="ssd").shape == (1, 0)
    assert [result.sum().item() for result in step(loss, scene)] == [0] * 4


def test_min_negatives_trains_the_background_of_an_image_without_boxes(backend):
    scene = one_image([0.5, 3, -1, 2], [-1] * 4)._replace(truth=truth_of([[]]))
    classification, regression, grad, _ = run(backend, tk.ssd_loss, scene, min_negatives=2)
    hardest = torch.tensor([3.0, 2.0])
    assert (classification.item(), regression.item()) == pytest.approx((hardest.exp().log1p().sum().item(), 0))
    torch.testing.assert_close(grad[0, :, 1].cpu(), torch.tensor([0, 1, 0, 1]) * scene.class_logits[0, :, 1].sigmoid())


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"negative_ratio": 0.5}, [6]),
        ({"negative_ratio": 0.5, "ceil_mode": True}, [4, 6]),
        ({"negative_ratio": 0}, []),
        # In float64 this product is a little over 3, and would round up to 4.
        ({"negative_ratio": 1 + 2**-40, "ceil_mode": True}, [4, 5, 6]),
        ({"negative_ratio": 1e30}, [3, 4, 5, 6, 8]),
    ],
    ids=str,
)
def test_the_quota_goes_to_the_hardest_negatives_and_never_to_a_positive_or_an_ignored_anchor(
    backend, options, expected
):
    scene = one_image([9, 9, 9, -2, 1, 1, 4, 9, 0], [0, 0, 0, -1, -1, -1, -1, -2, -1])
    assert mined(backend, scene, **options) == expected


def test_a_positive_counts_once_when_negatives_run_out(backend):
    classification, *_ = run(backend, tk.ssd_loss, one_image([0, 0, 0], [0, 0, -1]), reduction="sum")
    assert classification.item() == pytest.approx(3 * math.log(2))


def test_ties_at_the_cut_go_to_the_lowest_anchors_across_tiles(backend):
    hardness = torch.zeros(1100)
    hardness[[5, 1030, 1040, 1050]], hardness[1099] = 1.0, 2.0
    assert mined(backend, one_image(hardness, [0] + [-1] * 1099), negative_ratio=4) == [5, 1030, 1040, 1099]


def test_the_background_may_be_any_class(backend):
    scene = scene_for(tk.ssd_loss, [3])
    last = scene._replace(
        class_logits=scene.class_logits.roll(-1, 2), truth=scene.truth._replace(labels=scene.truth.labels - 1)
    )
    *values, grad, _ = run(backend, tk.ssd_loss, last, background=3)
    assert_agree((*values, grad.roll(1, 2)), step(torchvision_loss(tk.ssd_loss), in_float64(scene))[:3])


def test_a_nan_logit_shows_even_where_nothing_is_mined_but_not_where_it_is_ignored(backend):
    assert run(backend, tk.ssd_loss, one_image([math.nan, 0], [-1, -1]))[0].isnan()
    for loss in LOSSES:
        assert all(result.isfinite().all() for result in run(backend, loss, one_image([math.nan, 0], [-2, 0])))


@pytest.mark.parametrize("gamma", [2.0, 0.0, 0.5])
def test_the_focal_gradient_is_accurate_entry_by_entry_into_the_tails(backend, gamma):
    logits = torch.cat([torch.linspace(-25, 25, 61), torch.tensor([-1e4, 1e4])])
    scene = one_image(logits, [0] * len(logits))
    scene.class_logits[0, :, 0] = logits
    value, _, grad, _ = run(backend, tk.retinanet_loss, scene, gamma=gamma, reduction="sum")
    sign, alpha = torch.tensor([-1.0, 1.0]), torch.tensor([0.75, 0.25])
    right = sign * scene.class_logits.double()
    p, q, log_p = right.sigmoid(), (-right).sigmoid(), torch.nn.functional.logsigmoid(right)
    torch.testing.assert_close(value.cpu().double(), -(alpha * q**gamma * log_p).sum(), rtol=1e-6, atol=0)
    torch.testing.assert_close(
        grad.cpu().double(), sign * alpha * q**gamma * (gamma * p * log_p - q), rtol=4e-6, atol=0
    )


@each_loss
def test_a_gradient_is_computed_only_if_it_is_required_and_its_term_is_used(kernels, loss):
    scene = scene_for(loss, [2], cells=3).to(kernels.device)
    expected = step(loss, scene)[2:]
    for term in range(2):
        leaves = [tensor.detach().requires_grad_() for tensor in scene[:2]]
        value = loss(*leaves, *scene[2:])[term]
        seed = torch.ones_like(value)
        assert torch.equal(kernels.run(torch.autograd.grad, value, leaves[term], seed)[0], expected[term])
        assert kernels.meter.launches == 1

        leaves[1 - term] = scene[1 - term]
        kernels.run(torch.autograd.grad, loss(*leaves, *scene[2:]), leaves[term], (seed, seed))
        assert kernels.meter.launches == 1


@pytest.mark.parametrize(
    ("module", "loss", "matching", "options"),
    [
        (tk.nn.SSDLoss, tk.ssd_loss, {"rule": "ssd"}, None),
        (tk.nn.RetinaNetLoss, tk.retinanet_loss, {"rule": "low_quality", "background_threshold": 0.4}, None),
        (
            tk.nn.SSDLoss,
            tk.ssd_loss,
            {"rule": "per_prediction", "threshold": 0.4, "background_threshold": 0.2},
            {"negative_ratio": 1.3, "ceil_mode": True, "min_negatives": 2, "background": 1, "reduction": "none"},
        ),
        (
            tk.nn.RetinaNetLoss,
            tk.retinanet_loss,
            {"rule": "threshold", "threshold": 0.4, "background_threshold": None},
            {"alpha": 0.5, "gamma": 1.0, "box_weights": (1, 2, 3, 4), "reduction": "sum"},
        ),
    ],
)
def test_a_module_matches_and_then_computes_its_loss(module, loss, matching, options):
    logits, deltas, _, truth, anchors = generate([6, 0])
    criterion = module() if options is None else module(**matching, **options)
    actual = criterion(logits, deltas, truth, anchors)
    expected = loss(logits, deltas, tk.match_boxes(truth, anchors, **matching), truth, anchors, **options or {})
    torch.testing.assert_close((actual.classification, actual.regression), expected, rtol=0, atol=0)
    assert not criterion.state_dict()
    assert all(f"{name}={value!r}" in repr(criterion) for name, value in (matching | (options or {})).items())


@pytest.mark.slow
def test_a_step_from_lists_compiles_whole_and_follows_the_number_of_boxes(kernels):
    def loss(logits, deltas, boxes, labels, anchors):
        return tk.nn.SSDLoss()(logits, deltas, tk.GroundTruth.from_lists(boxes, labels), anchors)

    torch.compiler.reset()
    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True, dynamic=True)
    for counts, stance in (([3, 5], "default"), ([7, 2], "fail_on_recompile")):
        logits, deltas, _, truth, anchors = generate(counts, classes=6).to(kernels.device)
        lists = [[part.clone() for part in tensor.split(counts)] for tensor in truth[:2]]
        with torch.compiler.set_stance(stance):
            actual = step(compiled, (logits, deltas, *lists, anchors))
        torch.testing.assert_close(actual, step(loss, (logits, deltas, *lists, anchors)))


def test_negatives_that_cost_nothing_are_all_mined_when_the_quota_has_room(backend):
    *_, logits_grad, _ = run(backend, tk.ssd_loss, one_image([0, -20, -20], [0, -1, -1]))
    assert (logits_grad[0, 1:, 1] > 0).all()


def test_a_confident_class_keeps_its_loss_and_its_gradient(backend):
    """Each image has a positive and a negative, whose classes lead all the others together by that image's lead."""
    leads, classes = torch.tensor([12.0, 16, 17, 23, 30]), 21
    logits = torch.arange(5 * 2 * classes).sin().view(5, 2, classes)
    is_label = torch.tensor([[1], [0]]) == torch.arange(classes)
    others = logits.masked_fill(is_label, -math.inf).logsumexp(2, keepdim=True)
    logits = torch.where(is_label, others + leads[:, None, None], logits)
    truth, anchors = truth_of([[[0, 0, 4, 4]]] * 5), torch.tensor([[0.0, 0, 4, 4]] * 2)
    scene = Scene(logits, torch.zeros(5, 2, 4), torch.tensor([[0, -1]] * 5), truth, anchors)
    value, _, grad, _ = run(backend, tk.ssd_loss, scene, reduction="none")

    odds = (logits.double() - logits.double()[:, is_label, None]).exp().masked_fill(is_label, 0)
    rest = odds.sum(2, keepdim=True)
    expected = rest.log1p().sum((1, 2)), torch.where(is_label, -rest, odds) / (1 + rest)
    torch.testing.assert_close((value.cpu().double(), grad.cpu().double()), expected, rtol=1e-5, atol=0)


def test_classes_that_tie_for_the_peak_or_are_infinite(backend):
    scene = one_image([0, 0], [0, -1])
    for row, expected in [([3, 3], math.log(2)), ([-math.inf, 3], 0), ([0, math.inf], math.nan)]:
        scene.class_logits[0, 0] = torch.tensor(row)
        value, _, grad, _ = run(backend, tk.ssd_loss, scene, negative_ratio=0)
        assert value.item() == pytest.approx(expected, nan_ok=True)
        assert grad[0, 0, 0].item() == pytest.approx(-math.expm1(-expected), nan_ok=True)
