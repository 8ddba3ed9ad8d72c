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
def test_unchecked_bad_input_stops_the_step(backend, loss, fault):
    with backend.stops(fault.split()[-1]):
        backend.run(loss, *spoiled(*FAULTS[fault][:3], backend.device))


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
        (tk.nn.SSDLoss, {"rule": "bipartite", "threshold": 0.3}, "threshold has no effect with rule='bipartite'"),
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


def test_a_stored_module_with_an_idle_threshold_keeps_its_loss():
    scene, module = generate([1], cells=2), tk.nn.SSDLoss(rule="bipartite")
    stored = tk.nn.SSDLoss()
    # The last release's state is the module's attributes, without a version.
    stored.__setstate__(vars(module) | {"threshold": 0.3})
    assert stored(*scene[:2], *scene[3:]) == module(*scene[:2], *scene[3:])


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
def test_a_bad_anchor_stops_a_loss_only_where_it_is_a_positive(backend, loss):
    scene = spoiled("matches", (0, 5), -1, backend.device)
    scene.anchors[5, 3] = -99
    with tk.configure(check=True):
        assert all(term.isfinite() for term in loss(*scene))
    scene.matches[0, 5] = 0
    with backend.stops("anchor"):
        backend.run(loss, *scene)


@each_loss
def test_anchors_that_do_not_count_get_no_gradient_whatever_grad_output_is(backend, loss):
    scene = generate([1], cells=2).to(backend.device)
    scene.matches.fill_(-2)
    leaves = [prediction.requires_grad_() for prediction in scene[:2]]
    grads = torch.autograd.grad(loss(*scene), leaves, [backend.tensor(math.inf), backend.tensor(math.nan)])
    assert not any(grad.any() for grad in grads)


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


UNIT, PIXELS, FRACTION = [0, 0, 1, 1], [40, 60, 200, 220], [0.1, 0.2, 0.7, 0.7]


@pytest.mark.parametrize(
    ("box", "anchor", "which"),
    [(PIXELS, UNIT, "boxes"), ([0, 0, 200, 220], [-0.2, 0, 1.3, 1], "boxes"), (FRACTION, [0, 0, 32, 32], "anchors")],
    ids=["apart", "touching at the origin", "boxes in fractions"],
)
def test_anchors_at_another_scale_stop_the_step(backend, box, anchor, which):
    truth, anchors = truth_of([[], [box]], backend.device), backend.tensor([anchor], torch.float32)
    with tk.configure(check=True), pytest.raises(ValueError, match=rf"^truth.boxes\[0\] is .* {which} are in pixels"):
        tk.match_boxes(truth, anchors)
    with backend.stops(f"{which} are in pixels"):
        backend.run(tk.match_boxes, truth, anchors)


VALID_SCALES = {
    "tiny boxes": ([[[100, 100, 100.5, 100.5]], []], [[0, 0, 512, 512]]),
    "slivers and placeholders in the first pixel": ([[[0, 0.2, 0.5, 0.9]], [UNIT, [0.5] * 4]], [PIXELS]),
    "a speck beside a real box": ([[FRACTION], [PIXELS]], [PIXELS]),
    "fractions": ([[FRACTION], [[-0.5, 0, 1.5, 1]]], [[-0.4, -0.4, 1.4, 1.4]]),
    "no boxes": ([[], []], [UNIT]),
    "anchors that are padding": ([[PIXELS], []], [[0] * 4]),
    "one anchor in pixels, last of all": ([[PIXELS], []], [[UNIT] * 257, [UNIT] * 256 + [PIXELS]]),
}


@pytest.mark.parametrize(("boxes", "anchors"), VALID_SCALES.values(), ids=VALID_SCALES)
def test_a_valid_batch_at_an_odd_scale_goes_on(backend, boxes, anchors):
    truth = truth_of(boxes, backend.device)
    # Rows past the last offset are padding, and have no say.
    padding = backend.tensor([PIXELS, FRACTION])
    truth = tk.GroundTruth(torch.cat([truth.boxes, padding]), truth.labels.new_zeros(len(truth.boxes) + 2), truth[2])
    assert backend.run(tk.match_boxes, truth, backend.tensor(anchors, torch.float32)).min() >= -1


@pytest.mark.slow
@pytest.mark.parametrize("check", [False, True])
def test_the_check_of_the_scale_stays_in_a_compiled_graph(check):
    torch.compiler.reset()
    compiled = torch.compile(tk.match_boxes, backend="aot_eager", fullgraph=True)
    with tk.configure(check=check), pytest.raises(ValueError if check else RuntimeError, match="boxes are in pixels"):
        compiled(truth_of([[PIXELS]]), torch.tensor([UNIT], dtype=torch.float32))
