"""Counted budgets, from matching to gradients, with checks off."""

import math

import pytest
import torch
from torchvision.ops import box_iou

import tkernels as tk
from tests.ops.detection.scenes import RULES, generate, greedy_matches, grid_anchors, step, truth_of
from tests.support import instructions_per_element
from tkernels.catalog import OPS
from tkernels.catalog.spec import Sampler
from tkernels.launcher.execute import executing_with
from tkernels.offline.compiler import compile_launch
from tkernels.offline.meter import Meter
from tkernels.ops.detection import reference
from tkernels.perf.steps import launches_of


def planned(function, *arguments):
    """The meter of a call whose kernels are planned and not run. No launch or allocation depends on a value."""
    with tk.configure(backend="triton", check=False), executing_with(lambda launch: None), Meter() as meter:
        function(*arguments)
    assert meter.syncs == 0
    return meter


def truth_with(images, boxes):
    rows = images * boxes
    return tk.GroundTruth(torch.ones(rows, 4), torch.ones(rows, dtype=torch.long), torch.arange(images + 1) * boxes)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("images", "boxes"), [(1, 100), (32, 7)])
@pytest.mark.parametrize(
    ("criterion", "launches"),
    [
        (tk.nn.SSDLoss(), 8),
        (tk.nn.SSDLoss(rule="per_prediction"), 9),
        (tk.nn.RetinaNetLoss(), 7),
        (tk.nn.RetinaNetLoss(box_loss="giou"), 7),
    ],
    ids=["ssd", "paddle", "retinanet", "giou"],
)
def test_launches_and_peak_memory_at_80_classes(criterion, launches, images, boxes, dtype):
    leaves = [torch.empty(images, 2000, size, dtype=dtype, requires_grad=True) for size in (80, 4)]
    truth, anchors, seed = truth_with(images, boxes), torch.ones(2000, 4), torch.ones(())
    meter = planned(lambda: torch.autograd.grad(criterion(*leaves, truth, anchors), leaves, (seed, seed)))
    assert meter.launches == meter.kernel_launches == launches
    assert leaves[0].nbytes < meter.peak_bytes <= 1.2 * leaves[0].nbytes


@pytest.mark.parametrize("rule", RULES)
def test_matching_takes_memory_linear_in_anchors_plus_boxes(rule):
    truth, anchors = truth_with(1, 2000), torch.ones(10**6, 4)
    meter = planned(lambda: tk.match_boxes(truth, anchors, rule=rule))
    assert 4 * 10**6 <= meter.peak_bytes <= 5 * 10**6 + 256 * 2000


def test_the_reference_holds_a_bounded_number_of_ious(monkeypatch):
    scene, held, whole = generate([40], cells=21), [], reference.pairwise_iou
    monkeypatch.setattr(reference, "MAX_PAIRS", 4000)
    monkeypatch.setattr(reference, "pairwise_iou", lambda *given: held.append(whole(*given)) or held[-1])
    assert torch.equal(tk.match_boxes(scene.truth, scene.anchors, rule="ssd"), scene.matches)
    assert 0 < max(iou.numel() for iou in held) <= 4000


@pytest.mark.parametrize("jitter", [0, 0.01], ids=["identical", "nearly identical"])
def test_the_references_pairing_is_linear_in_boxes_that_want_the_same_anchors(monkeypatch, jitter):
    searches, whole = [], reference.pairwise_iou
    monkeypatch.setattr(reference, "pairwise_iou", lambda *given: searches.append(1) or whole(*given))
    anchors = grid_anchors(16)
    for count in (10, 100):
        searches.clear()
        boxes = torch.tensor([20.0, 21, 43, 45]) + jitter * torch.arange(4.0 * count).view(-1, 4).sin()
        matches = tk.match_boxes(truth_of([boxes.tolist()]), anchors, rule="bipartite")
        assert torch.equal(matches[0], greedy_matches(box_iou(boxes, anchors), math.inf))
        assert 0 < len(searches) <= 4 * count


@pytest.mark.parametrize(("loss", "passes"), [(tk.ssd_loss, 2.6), (tk.retinanet_loss, 3.2)])
def test_the_logits_are_read_twice_and_ssds_backward_reads_only_the_chosen(interpreted, loss, passes):
    scene = generate([2], classes=80)
    interpreted.run(step, loss, scene)
    assert 2 * scene.class_logits.nbytes < interpreted.meter.bytes <= passes * scene.class_logits.nbytes


@pytest.mark.slow
@pytest.mark.versions
@pytest.mark.parametrize(("classes", "dtype"), [(80, torch.bfloat16), (91, torch.float32), (81, torch.float64)])
@pytest.mark.parametrize("name", ["ssd_loss", "retinanet_loss"])
def test_logits_and_their_gradient_move_128_bits_at_a_time(name, classes, dtype):
    op = OPS[name]
    arguments = op.cases["from boxes"].make(Sampler(dtype, "meta"), (33, 8733, classes))
    launches = [launch for _, launch in launches_of(op, arguments) if "logits" in launch.arguments]
    forward, backward = (compile_launch(launch, "sm_90") for launch in launches)
    # All of a thread's share of a tile. Only the ragged ends of rows are narrow.
    tile = launches[0].plan.keywords
    vectors = tile["ANCHORS"] * tile["CLASSES"] // (32 * tile["num_warps"]) * dtype.itemsize // 16
    # A tile of background anchors takes twice as many at a step.
    vectors *= 3 if launches[0].arguments.get("FLAT") else 1
    assert (forward.loads[128], backward.loads[128], backward.stores[128]) == (vectors,) * 3
    assert forward.spill_bytes == backward.spill_bytes == 0


@pytest.mark.parametrize("name", ["match_boxes", "ssd_loss", "retinanet_loss"])
def test_the_bytes_that_explain_prints_are_near_those_that_the_meter_counts(interpreted, name):
    """They cannot be equal: the count of positives, which it guesses, depends on the data."""
    op = OPS[name]
    case = op.cases[op.workloads[0].case]
    arguments = interpreted.arguments(case, shape=(1, 128, 80)[: len(case.shape)])
    interpreted.run(op.step, op.function, arguments, torch.ones(()))
    counted = sum(event.distinct for event in interpreted.meter.events if event.is_kernel)
    assert sum(launch.min_bytes for _, launch in launches_of(op, arguments)) == pytest.approx(counted, rel=0.15)
    assert op.min_traffic(arguments) <= counted


@pytest.mark.slow
@pytest.mark.versions
def test_instructions_for_each_background_logit_of_retinanet():
    op = OPS["retinanet_loss"]
    arguments = op.cases["from boxes"].make(Sampler(torch.bfloat16, "meta"), (8, 120087, 91))
    forward, backward = (launch for _, launch in launches_of(op, arguments) if "logits" in launch.arguments)
    assert instructions_per_element(forward, 2) <= 25
    assert instructions_per_element(backward, 2) <= 28
