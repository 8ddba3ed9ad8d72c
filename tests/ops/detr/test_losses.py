"""`match_queries` and `detr_loss` on ragged batches. The contract suite has their types, layouts and accuracy."""

import math

import pytest
import torch
from torchvision import ops, tv_tensors

import tkernels as tk
from tests.ops.detr.scenes import generate, our_criterion, step, stock_terms
from tkernels.ops.detr.options import FAILED

CLASS_LOSSES = ["focal", "varifocal", "softmax"]
each_class_loss = pytest.mark.parametrize("class_loss", CLASS_LOSSES)


def in_turn(*values):
    """`make test` has the first, and CI the rest."""
    return [values[0], *(pytest.param(value, marks=pytest.mark.slow) for value in values[1:])]


def assert_equals_transformers(backend, class_loss, scene):
    truth, criterion = scene.truth, our_criterion(class_loss)
    ours = backend.run(step, lambda *predictions: criterion(*predictions, truth), scene)
    theirs = step(lambda *predictions: stock_terms(class_loss, *predictions, scene.targets), scene)
    torch.testing.assert_close(ours, theirs, rtol=1e-12, atol=1e-13)


@each_class_loss
def test_an_empty_image_and_one_with_more_boxes_than_queries(backend, class_loss):
    assert_equals_transformers(backend, class_loss, generate([0, 5], queries=3, device=backend.device))


@pytest.mark.slow
@each_class_loss
def test_groups_of_layers_and_several_tiles(backend, class_loss):
    scene = generate([9, 2], layers=(2, 2), queries=40, classes=35, device=backend.device)
    assert_equals_transformers(backend, class_loss, scene)


@pytest.mark.exhaustive
@each_class_loss
def test_more_layers_than_one_tile_of_totals(backend, class_loss):
    assert_equals_transformers(backend, class_loss, generate([2], layers=(11,), device=backend.device))


@pytest.mark.parametrize("class_loss", in_turn(*CLASS_LOSSES))
def test_a_batch_without_boxes_keeps_only_the_class_term(backend, class_loss):
    scene = generate([0], device=backend.device)
    assert_equals_transformers(backend, class_loss, scene)
    leaf = scene.pred_boxes.requires_grad_()
    _, l1, giou = our_criterion(class_loss)(scene.logits, leaf, scene.truth)
    assert (l1, giou) == (0, 0)
    assert not torch.autograd.grad((l1, giou), leaf, [backend.tensor(math.inf, l1.dtype)] * 2)[0].any()


def test_padding_may_hold_anything_and_does_not_count(backend):
    scene = generate([2], device=backend.device)
    truth, pad = scene.truth, torch.nn.functional.pad
    padded = tk.GroundTruth(
        pad(truth.boxes, (0, 0, 1, 2), value=math.nan), pad(truth.labels, (1, 2), value=-7), truth.offsets + 1
    )
    actual = backend.run(step, lambda *predictions: tk.nn.DETRLoss()(*predictions, padded), scene)
    torch.testing.assert_close(actual, step(lambda *given: stock_terms("focal", *given, scene.targets), scene))


@pytest.mark.parametrize("term", in_turn(2, 1, 0))
def test_one_term_alone_has_its_own_gradient(backend, term):
    scene = generate([2], device=backend.device)
    leaves = scene.logits.requires_grad_(), scene.pred_boxes.requires_grad_()
    ours = torch.autograd.grad(our_criterion("varifocal")(*leaves, scene.truth)[term], leaves, materialize_grads=True)
    theirs = torch.autograd.grad(stock_terms("varifocal", *leaves, scene.targets)[term], leaves, materialize_grads=True)
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("normalizer", in_turn(torch.tensor(8), 0, 0.5, torch.tensor(0.0)), ids=repr)
@pytest.mark.parametrize("class_loss", in_turn("softmax", "focal"))
def test_normalizer_replaces_the_boxes_but_not_a_softmaxs_weights(backend, class_loss, normalizer):
    scene = generate([2], device=backend.device)
    truth = scene.truth

    def rescaled(*predictions):
        classification, *box_terms = stock_terms(class_loss, *predictions, scene.targets)
        factor = 2 / (float(normalizer) or math.inf)
        return classification * (1 if class_loss == "softmax" else factor), *(factor * term for term in box_terms)

    actual = step(lambda *predictions: our_criterion(class_loss)(*predictions, truth, normalizer=normalizer), scene)
    torch.testing.assert_close(actual, step(rescaled, scene))


@pytest.mark.parametrize("class_loss", in_turn(*CLASS_LOSSES))
def test_a_nan_box_makes_its_layer_nan_and_raises_nothing(backend, class_loss):
    scene = generate([1], layers=(2,), device=backend.device)
    scene.pred_boxes[1, 0, 3, 2] = math.nan
    with tk.configure(check=True):
        matches = tk.match_queries(scene.logits, scene.pred_boxes, scene.truth)
        results = step(lambda *given: tk.detr_loss(*given, matches, scene.truth, class_loss=class_loss), scene)
    assert matches[1, 0].tolist() == [FAILED] * 5
    for result in results:
        assert result[0].isfinite().all()
        assert result[1].isnan().all()


@pytest.mark.parametrize("class_loss", in_turn(*CLASS_LOSSES))
def test_an_ignored_query_may_hold_anything(backend, class_loss):
    scene = generate([2], queries=3, device=backend.device)
    matches = backend.tensor([[1, -1, -2]])
    scene.logits[0, 2] = scene.pred_boxes[0, 2] = math.nan

    def first_two(logits, pred_boxes):
        return tk.detr_loss(logits[:, :2], pred_boxes[:, :2], matches[:, :2], scene.truth, class_loss=class_loss)

    actual = step(lambda *given: tk.detr_loss(*given, matches, scene.truth, class_loss=class_loss), scene)
    torch.testing.assert_close(actual, step(first_two, scene))


def test_boxes_without_area_are_matched_with_an_iou_of_0_and_a_finite_gradient(backend):
    segment = backend.tensor([[0.25, 0.5, 0.75, 0.5]])
    truth = tk.GroundTruth.from_lists([segment], [backend.tensor([0])])
    pred_boxes = backend.tensor([[[0.5, 0.5, 0.25, 0.0], [0.1, 0.1, 0.1, 0.1]]], torch.float16).requires_grad_()
    logits = backend.tensor(torch.zeros(1, 2, 1))
    classification, l1, giou = backend.run(tk.nn.DETRLoss(class_loss="varifocal"), logits, pred_boxes, truth)
    assert (classification.item(), l1, giou) == (pytest.approx(0.75 * 0.25 * math.log(2)), 0.25, 1)
    assert torch.autograd.grad(l1 + giou, pred_boxes)[0].tolist() == [[[0, 0, -1, 0], [0, 0, 0, 0]]]


def test_logits_of_any_size_give_finite_varifocal_terms(backend):
    truth = tk.GroundTruth.from_lists([backend.tensor([[0.0, 0.0, 0.5, 0.5]])], [backend.tensor([0])])
    pred_boxes, matches = backend.tensor([[[0.25, 0.25, 0.5, 0.25]]]), backend.tensor([[0]])
    logits = backend.tensor([[[-200.0, 300.0, -math.inf]]]).requires_grad_()
    loss = tk.detr_loss(logits, pred_boxes, matches, truth, class_loss="varifocal").classification
    assert float(loss.detach()) == pytest.approx(0.5 * 0.5 * 200 + 0.75 * 300)
    assert torch.autograd.grad(loss, logits)[0].flatten().tolist() == pytest.approx([-0.25, 0.75, 0])


def spoilt(truth, field, index, value):
    tensor = getattr(truth, field).clone()
    tensor[index] = value
    return truth._replace(**{field: tensor})


@pytest.mark.parametrize(
    ("field", "index", "value", "message"),
    [
        ("labels", 2, 4, r"truth.labels\[2\] is 4"),
        ("boxes", (2, 2), -1, r"truth.boxes\[2, 2\] is -1"),
        ("offsets", 1, 4, r"truth.offsets\[1\] is 4"),
    ],
)
def test_bad_truth_stops_both_steps_even_if_no_query_has_it(backend, field, index, value, message):
    scene = generate([3], queries=2, device=backend.device)
    truth, matches = spoilt(scene.truth, field, index, value), backend.tensor([[-1, -1]])
    for call in (
        lambda: tk.match_queries(scene.logits, scene.pred_boxes, truth),
        lambda: tk.detr_loss(scene.logits, scene.pred_boxes, matches, truth),
    ):
        with backend.stops():
            backend.run(call)
        with tk.configure(check=True), pytest.raises((IndexError, ValueError), match=message):
            call()


def test_a_match_past_its_images_boxes_stops_the_step(backend):
    scene = generate([1, 2], queries=1, device=backend.device)
    with backend.stops("match"):
        backend.run(tk.detr_loss, scene.logits, scene.pred_boxes, backend.tensor([[1], [1]]), scene.truth)


def test_a_softmaxs_background_is_no_label(backend):
    scene = generate([1], device=backend.device)
    with backend.stops("label"):
        our_criterion("softmax")(scene.logits, scene.pred_boxes, spoilt(scene.truth, "labels", 0, 3))


def test_true_boxes_in_pixels_stop_the_matching_unless_the_predictions_are_too(backend):
    scene = generate([2], device=backend.device)
    in_pixels = scene.truth._replace(boxes=640 * scene.truth.boxes)
    with backend.stops("in pixels"):
        tk.match_queries(scene.logits, scene.pred_boxes, in_pixels)
    assert (tk.match_queries(scene.logits, 640 * scene.pred_boxes, in_pixels) >= 0).sum() == 2


def test_too_many_queries_are_refused(backend):
    scene = generate([1], queries=4097, classes=2, device=backend.device)
    with pytest.raises(ValueError, match=r"class_logits must have at most 4096 queries.*; got 4097"):
        tk.nn.DETRLoss()(scene.logits, scene.pred_boxes, scene.truth)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"class_loss": "softmax", "alpha": 0.25}, "alpha must be None for class_loss='softmax'"),
        ({"class_loss": "softmax", "cost_gamma": 2}, "cost_gamma must be None for class_cost='softmax'"),
        ({"background_weight": 0.1}, "background_weight must be None for class_loss='focal'"),
        ({"class_loss": "bce"}, "class_loss must be one of 'focal', 'varifocal', 'softmax'; got 'bce'"),
        ({"class_cost": "varifocal"}, "class_cost must be one of"),
        ({"box_format": "xywh"}, "box_format must be one of 'cxcywh', 'xyxy'"),
        ({"alpha": 1.5}, "alpha must be from 0 to 1"),
        ({"gamma": -1}, "gamma must not be negative"),
        ({"cost_weights": (0, 0, 0)}, "cost_weights must not all be 0"),
        ({"cost_weights": (1, 2)}, "cost_weights must be three numbers"),
        ({"cost_weights": (1, 2, math.nan)}, "cost_weights must be finite"),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
def test_an_option_that_is_wrong_or_could_have_no_effect_is_refused(options, message):
    with pytest.raises(ValueError, match=f"^{message}"):
        tk.nn.DETRLoss(**options)


@pytest.mark.parametrize("box_format", ["xyxy", "cxcywh", "xywh"])
def test_from_lists_converts_to_corners_and_refuses_boxes_that_declare_another_format(box_format):
    boxes, labels = torch.tensor([[301.0, 30, 25, 7]], dtype=torch.float16), [torch.tensor([1])]
    declared = tv_tensors.BoundingBoxes(boxes, format=box_format.upper(), canvas_size=(512, 512))
    for given in (boxes, declared):
        truth = tk.GroundTruth.from_lists([given], labels, box_format=box_format)
        assert truth.boxes.tolist() == ops.box_convert(boxes.double(), box_format, "xyxy").tolist()
    other = "xywh" if box_format == "xyxy" else "xyxy"
    with pytest.raises(ValueError, match=rf"boxes\[0\] must have the format {other.upper()}; got {box_format.upper()}"):
        tk.GroundTruth.from_lists([declared], labels, box_format=other)
    with pytest.raises(ValueError, match="box_format must be one of"):
        tk.GroundTruth.from_lists([boxes], labels, box_format="yxyx")
