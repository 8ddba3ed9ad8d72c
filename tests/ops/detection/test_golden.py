"""Outputs of torchvision and Paddle, some on real COCO boxes. They are not in this repository."""

import functools
import os
from pathlib import Path

import numpy as np
import pytest
import torch

import tkernels as tk
from tests.ops.detection.scenes import Scene, step
from tests.support import assert_matches_golden

FOLDER = os.environ.get("TKERNELS_GOLDEN_DIR")
pytestmark = pytest.mark.skipif(not FOLDER, reason="TKERNELS_GOLDEN_DIR does not name the folder of detection goldens")

TYPES = {"f32": torch.float32, "f64": torch.float64}
MATCHERS = {
    "ssd": {"rule": "ssd"},
    "retina": {"rule": "low_quality", "background_threshold": 0.4},
    "rpn": {"rule": "low_quality", "threshold": 0.7, "background_threshold": 0.3},
    "plain": {"rule": "threshold", "background_threshold": 0.4},
}
SCENES = ["coco", "coco_unit", "coco_81", "coco_fpn", "ties", "crowded", "empty", "flat", "saturated"]
each_type = pytest.mark.parametrize("kind", ["f32", pytest.param("f64", marks=pytest.mark.slow)])


def each_case(quick, *others):
    return pytest.mark.parametrize("case", [quick, *(pytest.param(x, marks=pytest.mark.slow) for x in others)])


@functools.cache
def load(name, case):
    with np.load(Path(FOLDER) / f"{name}.npz") as file:
        fields = {key.split(".")[1]: file[key] for key in file if key.startswith(f"{case}.")}
    return {
        field: value.item() if value.dtype.kind == "U" else torch.from_numpy(value) for field, value in fields.items()
    }


def scene_of(name, dtype, device, images=None):
    fields = load("scenes", name)
    counts = fields["gt_offsets"].diff().tolist()
    images = list(range(len(counts))) if images is None else images
    labels = fields.get("gt_labels", torch.ones(sum(counts), dtype=torch.long))
    lists = (
        [tensor.split(counts)[image].to(device) for image in images]
        for tensor in (fields["gt_boxes"].to(dtype), labels)
    )
    logits, deltas = (
        fields[key][images].to(device, dtype) if key in fields else None for key in ("cls_logits", "box_pred")
    )
    return Scene(logits, deltas, None, tk.GroundTruth.from_lists(*lists), fields["anchors"].to(device, dtype))


def matched(scene, expected, **options):
    matches = tk.match_boxes(scene.truth, scene.anchors, **options)
    assert torch.equal(matches.cpu(), expected)
    return scene._replace(matches=matches)


def assert_step_matches(actual, golden, kind, skipping=()):
    for result, field in zip(actual, ("cls_loss", "box_loss", "grad_cls", "grad_box"), strict=True):
        if field not in skipping:
            assert_matches_golden(result, golden[f"{field}_{kind}"].view(result.shape))


@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.parametrize("matcher", MATCHERS)
def test_the_reference_gives_torchvisions_matches_on_every_scene(matcher, kind):
    for case in [*SCENES, "ssd300", "retina"]:
        expected = load("tv_matcher", case)[f"{matcher}_{kind}"]
        matched(scene_of(case, TYPES[kind], "cpu"), expected, **MATCHERS[matcher])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "matcher"),
    [*(("ties", matcher) for matcher in MATCHERS), ("coco", "rpn"), ("ssd300", "ssd"), ("retina", "retina")],
)
def test_the_kernels_give_torchvisions_matches(kernels, case, matcher):
    expected = load("tv_matcher", case)[f"{matcher}_f32"]
    # The interpreter takes about two seconds for an image of these two.
    images = list(range(4 if case in ("ssd300", "retina") and kernels.name == "interpreted" else len(expected)))
    matched(scene_of(case, torch.float32, kernels.device, images), expected[images], **MATCHERS[matcher])


@each_type
@each_case("coco_81", "coco", "coco_unit", "ties", "empty", "flat", "saturated", "coco_unit_alt")
def test_torchvisions_ssd_loss(backend, case, kind):
    golden = load("tv_ssd_loss", case)
    scene = scene_of(golden["scene"], TYPES[kind], backend.device)
    scene = matched(scene, golden[f"match_{kind}"], rule="ssd", threshold=golden["iou_thresh"].item())
    actual = step(tk.ssd_loss, scene, negative_ratio=golden["neg_to_pos_ratio"].item(), ceil_mode=True)
    # All the negatives of `flat` tie, and torchvision's choice among them is arbitrary.
    assert_step_matches(actual, golden, kind, ["grad_cls"] * (case == "flat"))


@each_type
@each_case("saturated", "coco_fpn", "ties", "empty", "crowded_alt")
def test_torchvisions_retinanet_loss(backend, case, kind):
    golden = load("tv_retinanet_loss", case)
    thresholds = {"threshold": golden["high"].item(), "background_threshold": golden["low"].item()}
    scene = scene_of(golden["scene"], TYPES[kind], backend.device)
    scene = matched(scene, golden[f"match_{kind}"], rule="low_quality", **thresholds)
    assert_step_matches(step(tk.retinanet_loss, scene), golden, kind)


def paddle_step(backend, case):
    """The golden, and our loss and gradients in its terms."""
    golden = load("paddle_ssd_loss", case)
    scene = scene_of(golden["scene"], torch.float32, backend.device, golden["images"].tolist())
    scene = matched(scene, golden["match"], rule=golden["match_type"], threshold=golden["overlap_threshold"].item())
    divisor = max((scene.matches >= 0).sum().item(), 1) if golden["normalize"] else 1
    weights = [golden[name].item() / divisor for name in ("conf_loss_weight", "loc_loss_weight")]
    classification, regression, *grads = step(
        tk.ssd_loss,
        scene,
        weights,
        negative_ratio=golden["neg_pos_ratio"].item(),
        background=golden["background_label"].item(),
        box_weights=(1 / golden["variance"]).tolist(),
        reduction="none",
    )
    return golden, (weights[0] * classification + weights[1] * regression)[:, None], *grads


@each_case(
    "coco_81",
    *("coco", "coco_unit", "ties", "far", "crowded", "flat"),
    *("coco_bipartite", "ties_bipartite", "no_match_raw", "coco_unit_alt"),
)
def test_paddles_ssd_loss(backend, case):
    golden, loss, grad_cls, grad_box = paddle_step(backend, case)
    assert_matches_golden(loss, golden["loss"])
    assert_matches_golden(grad_box, golden["grad_box"])
    if case != "flat":
        assert_matches_golden(grad_cls, golden["grad_cls"])


@pytest.mark.slow
def test_paddle_differs_by_its_cap_on_cross_entropy_and_its_nan_without_a_match(backend):
    golden, loss, _, grad_box = paddle_step(backend, "saturated")
    assert (loss.cpu() > golden["loss"] + 1).all()
    assert_matches_golden(grad_box, golden["grad_box"])
    golden, loss, *_ = paddle_step(backend, "no_match")
    assert golden["loss"].isnan().all()
    assert not loss.any()


@pytest.mark.slow
def test_torchvision_differs_by_matching_far_boxes_and_counting_positives_twice(backend):
    far = scene_of("far", torch.float32, backend.device)
    for matcher in ("ssd", "retina"):
        assert (load("tv_matcher", "far")[f"{matcher}_f32"][1] >= 0).any()
        assert tk.match_boxes(far.truth, far.anchors, **MATCHERS[matcher])[1].eq(-1).all()
    # Given its matches, the losses are torchvision's.
    golden = load("tv_retinanet_loss", "far")
    assert_step_matches(
        step(tk.retinanet_loss, far._replace(matches=backend.tensor(golden["match_f32"]))), golden, "f32"
    )

    golden = load("tv_ssd_loss", "crowded")
    crowded = matched(scene_of("crowded", torch.float32, backend.device), golden["match_f32"], rule="ssd")
    actual = step(tk.ssd_loss, crowded, ceil_mode=True)
    assert actual[0].cpu() < golden["cls_loss_f32"] - 0.1
    assert_step_matches(actual, golden, "f32", ["cls_loss", "grad_cls"])
