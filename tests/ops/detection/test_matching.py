import itertools
import math
import re

import pytest
import torch
from torchvision.models.detection._utils import SSDMatcher
from torchvision.ops import box_iou

import tkernels as tk
from tests.ops.detection.scenes import (
    RULES,
    generate,
    greedy_matches,
    targets_of,
    torchvision_matcher,
    torchvision_matches,
    truth_of,
)
from tkernels.launcher.execute import recording
from tkernels.offline.compiler import compile_launch
from tkernels.ops.detection import reference

each_rule = pytest.mark.parametrize("rule", RULES)


def match(backend, boxes, anchors, **options):
    anchors = backend.tensor(anchors, torch.float32)
    return backend.run(tk.match_boxes, truth_of(boxes, backend.device), anchors, **options).tolist()


@pytest.mark.parametrize(
    ("rule", "threshold", "background_threshold", "dtype"),
    [
        ("threshold", 0.5, 0.4, torch.float32),
        ("low_quality", 0.7, 0.3, torch.float32),
        ("ssd", 0.5, None, torch.float32),
        pytest.param("low_quality", 0.5, 0.4, torch.float64, marks=pytest.mark.slow),
        pytest.param("ssd", 0.45, None, torch.float64, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_indices_equal_torchvisions(backend, rule, threshold, background_threshold, dtype, monkeypatch):
    monkeypatch.setattr(reference, "MAX_PAIRS", 4000)
    options = {"rule": rule, "threshold": threshold, "background_threshold": background_threshold}
    scene = generate([10, 0, 1], cells=21, dtype=dtype, matcher=torchvision_matcher(**options))
    iou = box_iou(scene.truth.boxes, scene.anchors)
    tied = iou == iou.amax(1, keepdim=True)
    assert (tied.sum(1) > 1).any()
    scene = scene.to(backend.device)
    matches = backend.run(tk.match_boxes, scene.truth, scene.anchors, **options)
    assert matches.dtype == torch.int32
    assert torch.equal(matches, scene.matches)


@pytest.mark.parametrize(
    ("rule", "counts", "cells"),
    [
        ("bipartite", [6, 0], 3),
        ("per_prediction", [5], 21),
        pytest.param("bipartite", [5], 1, id="more boxes than anchors"),
        pytest.param("per_prediction", [70], 8, marks=pytest.mark.slow),
    ],
)
def test_paddles_rules_pair_from_the_highest_iou_down(backend, rule, counts, cells):
    scene = generate(counts, cells)
    threshold = 0.3 if rule == "per_prediction" else math.inf
    expected = [greedy_matches(box_iou(own["boxes"], scene.anchors), threshold) for own in targets_of(scene.truth)]
    scene = scene.to(backend.device)
    options = {} if rule == "bipartite" else {"threshold": 0.3}
    matches = backend.run(tk.match_boxes, scene.truth, scene.anchors, rule=rule, **options)
    assert torch.equal(matches.cpu(), torch.stack(expected))


def test_the_references_pairing_on_crowds_with_many_ties():
    generator = torch.Generator().manual_seed(0)
    for _ in range(40):
        corners = torch.randint(6, (2, 12, 2), generator=generator).float()
        boxes, anchors = torch.cat([corners, corners + torch.randint(1, 4, (2, 12, 2), generator=generator)], 2)
        matches = tk.match_boxes(truth_of([boxes.tolist()]), anchors, rule="bipartite")
        assert torch.equal(matches[0], greedy_matches(box_iou(boxes, anchors), math.inf))


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("threshold", [0, -1, 0, 0]),
        ("low_quality", [0, -1, 0, 0]),
        ("ssd", [1, -1, 0, 0]),
        ("bipartite", [0, -1, 1, -1]),
        ("per_prediction", [0, -1, 1, 0]),
    ],
)
def test_two_boxes_with_one_best_anchor(backend, rule, expected):
    # The IoUs are 0.9, 0.45, 0.56 and 0.53 for the first box, and 0.4, 0.2, 0.25 and 0.24 for the second.
    boxes = [[0, 0, 10, 9], [0, 0, 10, 4]]
    anchors = [[0, 0, 10, 10], [0, 0, 10, 20], [0, 0, 10, 16], [0, 0, 10, 17]]
    assert match(backend, [boxes], anchors, rule=rule) == [expected]


@each_rule
def test_a_box_that_overlaps_no_anchor_matches_nothing(backend, rule):
    far, point, near = [50, 50, 60, 60], [2, 2, 2, 2], [10, 0, 20, 9]
    anchors = [[0, 0, 10, 10], [10, 0, 20, 10], [2, 2, 2, 2]]
    assert match(backend, [[far, point, near]], anchors, rule=rule) == [[-1, 2, -1]]


def test_thresholds_include_their_own_value_in_the_type_of_the_boxes(backend):
    # In float32, 7/10 is under the double 0.7.
    anchors = [[0, 0, 10, 7], [0, 0, 10, 4], [0, 0, 10, 3]]
    assert match(backend, [[[0, 0, 10, 10]]], anchors, threshold=0.7, background_threshold=0.4) == [[0, -2, -1]]


def test_paddles_rules_keep_its_epsilon_and_its_least_iou(backend):
    speck, dot = [0, 0, 1e-5, 1e-5], [5, 5, 5.001, 5.001]
    # Paddle's 1e-10 halves the IoU of the speck with itself. The dot's is 1e-8.
    arguments = [[speck, dot]], [speck, speck, [1, 1, 11, 11]]
    assert match(backend, *arguments, rule="per_prediction", threshold=0.6) == [[0, -1, -1]]
    assert match(backend, *arguments, rule="ssd", threshold=0.6) == [[0, 0, 1]]


@pytest.mark.parametrize("rule", ["low_quality", "per_prediction"])
def test_a_batch_without_boxes_is_all_background(backend, rule):
    assert match(backend, [[], []], [[0, 0, 1, 1]], rule=rule, background_threshold=0.0) == [[-1], [-1]]


def test_images_may_have_anchors_of_their_own_in_half_precision(backend):
    scene = generate([3, 2])
    anchors = torch.stack([scene.anchors, scene.anchors.flip(0)]).bfloat16()
    expected = torchvision_matches(scene.truth, anchors, SSDMatcher(0.5))
    actual = backend.run(tk.match_boxes, scene.to(backend.device).truth, anchors.to(backend.device), rule="ssd")
    assert torch.equal(actual.cpu(), expected)


def test_rows_outside_the_offsets_are_padding(backend):
    boxes = backend.tensor([[math.nan] * 4, [0, 0, 1, 1], [1, 1, 0, 0]])
    truth = tk.GroundTruth(boxes, backend.tensor([-5, 1, -5]), backend.tensor([1, 2]))
    predictions = boxes.new_zeros(1, 1, 2), boxes.new_zeros(1, 1, 4)
    for check in (False, True):
        with tk.configure(check=check):
            losses = tk.nn.RetinaNetLoss()(*predictions, truth, boxes[1:2])
        assert [float(loss) for loss in losses] == pytest.approx([math.log(2) / 4, 0])


@pytest.mark.parametrize("rule", ["threshold", "bipartite"])
@pytest.mark.parametrize("fault", ["box", "anchor", "offsets"])
def test_unchecked_bad_input_stops_the_step(backend, rule, fault):
    good, inverted, lost = [0, 0, 4, 4], [4, 0, 0, 4], [0, math.nan, 4, 4]
    truth = truth_of([[good], [good], [lost if fault == "box" else good]], backend.device)
    truth = truth._replace(offsets=backend.tensor([0, 2, 1, 3])) if fault == "offsets" else truth
    anchors = backend.tensor([good, inverted if fault == "anchor" else good], torch.float32)
    with backend.stops(fault):
        backend.run(tk.match_boxes, truth, anchors, rule=rule)


def launches(rule, dtype=torch.float32):
    truth = tk.GroundTruth(*(tensor.to("meta") for tensor in truth_of([[[0, 0, 1, 1]] * 7] * 3)))
    with tk.configure(backend="triton"), recording() as recorded:
        tk.match_boxes(truth, torch.empty(8732, 4, dtype=dtype, device="meta"), rule=rule)
    return recorded


def inexact_instructions(launch):
    """Without a rounding mode, ptxas is free to fuse a multiply and an add itself, so those count too."""
    ptx = compile_launch(launch, "sm_90").text("ptx")
    assert re.search(r"\bdiv\.rn\.f(32|64)", ptx)
    return set(
        re.findall(r"\b(?:(?:fma|mad|rcp)\.[\w.]*f|div\.(?:full|approx)[\w.]*f|(?:mul|add|sub)\.f)(?:32|64)", ptx)
    )


@pytest.mark.versions
@pytest.mark.parametrize(
    ("rule", "dtype"),
    [
        ("low_quality", torch.float32),
        *(pytest.param(rule, torch.float32, marks=pytest.mark.slow) for rule in RULES if rule != "low_quality"),
        pytest.param("per_prediction", torch.float64, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_iou_has_no_fused_multiply_add_and_no_approximate_division(rule, dtype):
    assert [inexact_instructions(launch) for launch in launches(rule, dtype)] == [set()] * len(launches(rule))


@pytest.mark.slow
@pytest.mark.versions
def test_the_ptx_check_would_notice_fusion():
    (launch,) = launches("threshold")
    fused = launch._replace(arguments={**launch.arguments, "enable_fp_fusion": True})
    assert "fma.rn.f32" in inexact_instructions(fused)


@pytest.mark.slow
@pytest.mark.versions
def test_the_pairings_threads_wait_for_each_other_between_every_load_and_store():
    """The interpreter has no threads, so only the compiled code can show this."""
    code = compile_launch(launches("bipartite")[-1], "sm_90").text("ttgir")
    found = re.findall(r"(?:tt\.(load|store)|(?:gpu|ttg)\.(barrier))\b", code)
    steps = [step for step, _ in itertools.groupby("".join(names) for names in found)]
    assert steps == ["load", "store", "barrier", "load", "barrier", "store", "load", "store", "barrier", "load"]
