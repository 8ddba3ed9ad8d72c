import math
import re

import pytest
import torch
from torchvision.tv_tensors import BoundingBoxes

import tkernels as tk
from tests.ops.detection.scenes import LOSSES, generate, step, truth_of

each_loss = pytest.mark.parametrize("loss", LOSSES, ids=lambda loss: loss.__name__)
FAULTS = {
    "NaN box": ("boxes", (2, 1), math.nan, ValueError, "truth.boxes[2, 1] is nan, but a box is"),
    "inverted box": ("boxes", (2, 2), -1, ValueError, "truth.boxes[2, 2] is -1.0, but a box is"),
    "infinite box": ("boxes", (2, 3), math.inf, ValueError, "truth.boxes[2, 3] is inf, but a box is"),
    "label": ("labels", 2, 4, IndexError, "truth.labels[2] is 4, but a label is from 0 to below the class count, 4"),
    "offsets": ("offsets", 2, 1, ValueError, "truth.offsets[2] is 1, but offsets never decrease"),
    "match": ("matches", (1, 0), -3, IndexError, "matches[1, 0] is -3, but a match is from -2 to below"),
}


def spoiled(name, position, value, device="cpu"):
    """The second image is the bad one. No anchor is matched with its box, so only a check can notice that."""
    scene = generate([2, 1], cells=3)
    scene.matches[1] = -1
    getattr(scene if name == "matches" else scene.truth, name)[position] = value
    return scene.to(device)


@pytest.mark.parametrize("fault", FAULTS)
@each_loss
def test_checked_bad_input_raises_with_its_value_and_position(loss, fault):
    *where, error, message = FAULTS[fault]
    scene = spoiled(*where)
    with pytest.raises(error, match=re.escape(message)):
        loss(*scene)
    if error is ValueError:
        with pytest.raises(error, match=re.escape(message)):
            tk.match_boxes(scene.truth, scene.anchors)


@pytest.mark.parametrize(
    ("loss", "fault"),
    [
        pytest.param(loss, fault, id=f"{loss.__name__}-{fault}", marks=[pytest.mark.slow] * ((row + turn) % 2))
        for row, loss in enumerate(LOSSES)
        for turn, fault in enumerate(FAULTS)
    ],
)
def test_unchecked_bad_input_makes_its_image_nan_and_no_other(backend, loss, fault):
    for result in backend.run(step, loss, spoiled(*FAULTS[fault][:3], backend.device), reduction="none"):
        assert result[0].isfinite().all()
        assert result[1].isnan().all()


def test_a_bad_anchor_raises():
    scene = generate([1])
    scene.anchors[5, 3] = -99
    with pytest.raises(ValueError, match=re.escape("anchors[5, 3] is -99.0, but a box is")):
        tk.match_boxes(scene.truth, scene.anchors)


@pytest.mark.parametrize("module", [tk.nn.SSDLoss, tk.nn.RetinaNetLoss])
@each_loss
def test_a_wrong_anchor_count_names_both_counts(loss, module):
    scene = generate([1])
    message = "anchors must be as many as the 108 that class_logits predicts for; got 100"
    with pytest.raises(ValueError, match=message):
        loss(*scene._replace(anchors=scene.anchors[:100], matches=scene.matches[:, :100]))
    with pytest.raises(ValueError, match=message):
        module()(*scene[:2], scene.truth, scene.anchors[:100])


@pytest.mark.parametrize(
    ("module", "options", "message"),
    [
        (tk.nn.SSDLoss, {"rule": "best"}, "rule must be one of 'threshold', .*; got 'best'"),
        (tk.nn.SSDLoss, {"threshold": 50}, "threshold must be above 0 and at most 1; got 50"),
        (tk.nn.SSDLoss, {"background_threshold": 0.6}, "background_threshold must be from 0 to threshold, 0.5"),
        (tk.nn.RetinaNetLoss, {"rule": "bipartite"}, "background_threshold must be None for rule='bipartite'"),
        (tk.nn.SSDLoss, {"negative_ratio": -1}, "negative_ratio must not be negative"),
        (tk.nn.SSDLoss, {"min_negatives": -1}, "min_negatives must not be negative"),
        (tk.nn.SSDLoss, {"background": -1}, "background must not be negative"),
        (tk.nn.SSDLoss, {"box_weights": (1, 1)}, "box_weights must be four numbers, .*; got 2"),
        (tk.nn.RetinaNetLoss, {"alpha": -1}, "alpha must be from 0 to 1; got -1"),
        (tk.nn.RetinaNetLoss, {"gamma": math.nan}, "gamma must be finite"),
        (tk.nn.RetinaNetLoss, {"box_weights": (1, 1, 1, math.inf)}, "box_weights must be finite"),
        (tk.nn.RetinaNetLoss, {"box_loss": "GIoU"}, "box_loss must be one of 'l1', 'smooth_l1', .*; got 'GIoU'"),
        (tk.nn.RetinaNetLoss, {"box_loss": "iou", "box_weights": (1, 1, 0, 1)}, "box_weights must not be 0 for"),
        (tk.nn.RetinaNetLoss, {"reduction": "average"}, "reduction must be"),
        (tk.nn.SSDLoss, {"reduction": "average"}, "reduction must be"),
    ],
)
def test_bad_options_are_refused_when_a_module_is_made(module, options, message):
    with pytest.raises(ValueError, match=message):
        module(**options)


def test_arguments_that_do_not_fit_each_other():
    scene = generate([1, 2])
    with pytest.raises(ValueError, match="background must be below the class count, 4; got 4"):
        tk.ssd_loss(*scene, background=4)
    with pytest.raises(ValueError, match="reduction must be 'none', 'sum' or 'mean'"):
        tk.retinanet_loss(*scene, reduction="average")
    with pytest.raises(TypeError, match=r"truth must be a tkernels\.GroundTruth; got tuple"):
        tk.match_boxes(tuple(scene.truth), scene.anchors)
    with pytest.raises(ValueError, match=r"or \[2, anchors, 4\] for 2 images; got \[3, 108, 4\]"):
        tk.match_boxes(scene.truth, scene.anchors.expand(3, -1, -1))
    with pytest.raises(ValueError, match="anchors gets no gradient"):
        tk.ssd_loss(*scene[:4], scene.anchors.requires_grad_())


@pytest.mark.parametrize(
    ("boxes", "labels", "message"),
    [
        ([(2, 4)], [], "must list the same images; got 1 and 0"),
        ([], [], "at least one image"),
        ([(2, 4), (0,)], [2, 0], r"boxes\[1\] must have shape \[boxes, 4\]; got \[0\]"),
        ([(2, 4), (1, 4)], [1, 2], r"labels\[0\] must have shape \[2\], one per box; got \[1\]"),
    ],
)
def test_from_lists_names_the_image_at_fault(boxes, labels, message):
    with pytest.raises(ValueError, match=message):
        tk.GroundTruth.from_lists([torch.ones(shape) for shape in boxes], [torch.ones(n).long() for n in labels])


@each_loss
def test_an_unchecked_bad_anchor_spoils_an_image_in_which_it_is_a_positive(backend, loss):
    scene = spoiled("matches", (0, 5), 0, backend.device)
    scene.anchors[5, 3] = -99
    for result in backend.run(step, loss, scene, reduction="none"):
        assert result[0].isnan().all()
        assert result[1].isfinite().all()


@pytest.mark.parametrize(("name", "image", "gradient"), [("class_logits", 1, 2), ("box_deltas", 0, 3)])
@each_loss
def test_a_nan_prediction_shows_in_its_gradient_too(backend, loss, name, image, gradient):
    """The second image has no positive, and so mines nothing."""
    scene = spoiled("matches", (0, 5), 0, backend.device)
    getattr(scene, name)[image, 5, 1] = math.nan
    assert backend.run(step, loss, scene)[gradient][image, 5, 1].isnan()


def declared(boxes, format):
    return BoundingBoxes(boxes, format=format, canvas_size=(64, 64))


@pytest.mark.parametrize("format", ["CXCYWH", "XYWH"])
def test_boxes_that_declare_another_format_are_refused_wherever_they_come_in(format):
    scene = generate([2], cells=2)
    boxes, labels, _ = scene.truth
    message = f" must have the format XYXY; got {format}"
    with pytest.raises(ValueError, match=re.escape(f"boxes[1]{message}")):
        tk.GroundTruth.from_lists([boxes, declared(boxes, format)], [labels, labels])
    for name, wrong in {
        "truth.boxes": scene._replace(truth=scene.truth._replace(boxes=declared(boxes, format))),
        "anchors": scene._replace(anchors=declared(scene.anchors, format)),
    }.items():
        for call in (*LOSSES, lambda *given: tk.match_boxes(*given[3:])):
            with tk.configure(check=False), pytest.raises(ValueError, match=re.escape(name + message)):
                call(*wrong)


def test_boxes_that_declare_corners_are_taken(backend):
    logits, deltas, _, truth, anchors = generate([2], cells=2).to(backend.device)
    as_declared = truth._replace(boxes=declared(truth.boxes, "XYXY")), declared(anchors, "XYXY")
    actual, expected = (step(tk.nn.SSDLoss(), (logits, deltas, *rest)) for rest in (as_declared, (truth, anchors)))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("box", "anchor"),
    [([40, 60, 200, 220], [0, 0, 1, 1]), ([0, 0, 200, 220], [0, 0, 1, 1]), ([0.1, 0.2, 0.7, 0.7], [0, 0, 32, 32])],
    ids=["apart", "touching at the origin", "boxes in fractions"],
)
def test_with_checks_on_anchors_at_another_scale_warn(backend, box, anchor):
    truth, anchors = truth_of([[], [box]], backend.device), backend.tensor([anchor], torch.float32)
    with tk.configure(check=True), pytest.warns(UserWarning, match=f"no box .* anchors run from 0 to {anchor[3]}:"):
        tk.match_boxes(truth, anchors, rule="ssd")


@pytest.mark.filterwarnings("error")
def test_one_box_near_an_anchor_no_boxes_or_no_checks_give_no_warning():
    far, near, anchors = [40, 60, 200, 220], [0, 0, 5, 5], torch.tensor([[0.0, 0, 1, 1]])
    for boxes, check in (([[far], [far, near]], True), ([[], []], True), ([[far], [far]], False)):
        with tk.configure(check=check):
            assert tk.match_boxes(truth_of(boxes), anchors).tolist() == [[-1], [-1]]


@pytest.mark.slow
def test_the_warning_stays_in_a_compiled_graph():
    torch.compiler.reset()
    compiled = torch.compile(tk.match_boxes, backend="aot_eager", fullgraph=True)
    with pytest.warns(UserWarning, match="no box"):
        compiled(truth_of([[[40, 60, 200, 220]]]), torch.tensor([[0.0, 0, 1, 1]]))
