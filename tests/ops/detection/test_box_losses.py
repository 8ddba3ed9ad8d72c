"""RetinaNet's choice of box loss."""

import math

import pytest
import torch
from torchvision.models.detection._utils import BoxCoder, _box_loss
from torchvision.ops import box_iou

import tkernels as tk
from tests.emulator.adapter import emulating
from tests.ops.detection.scenes import Scene, assert_agree, generate, step, targets_of, torchvision_matcher, truth_of
from tkernels.catalog import OPS
from tkernels.catalog.spec import Sampler
from tkernels.offline.compiler import compile_launch
from tkernels.perf.steps import launches_of

WEIGHTS = (8.0, 4.0, 2.0, 0.5)


def torchvisions(scene, box_loss, weights=(1.0, 1.0, 1.0, 1.0)):
    """The mean box loss and its gradient, in float64."""
    deltas, coder, losses = scene.box_deltas.double().requires_grad_(), BoxCoder(weights), []
    for own, matches, target in zip(deltas, scene.matches, targets_of(scene.truth), strict=True):
        positive = matches >= 0
        anchors, boxes = scene.anchors[positive].double(), target["boxes"][matches[positive]].double()
        if box_loss == "iou":
            total = (1 - box_iou(coder.decode_single(own[positive], anchors), boxes).diag()).sum()
        else:
            total = _box_loss(box_loss, coder, anchors, boxes, own[positive])
        losses.append(total / max(len(boxes), 1))
    loss = torch.stack(losses).mean()
    return loss.detach(), *torch.autograd.grad(loss, deltas)


def ours(backend, scene, box_loss, **options):
    """The box loss and its gradient."""
    return backend.run(step, tk.retinanet_loss, scene.to(backend.device), box_loss=box_loss, **options)[1::2]


def one_box(deltas, box=(1.0, 2.0, 9.0, 7.0), anchor=(0.0, 0.0, 8.0, 8.0)):
    """Each row of `deltas` belongs to a positive."""
    count = len(deltas)
    matches, anchors = torch.zeros(1, count, dtype=torch.long), torch.tensor([anchor] * count)
    return Scene(torch.zeros(1, count, 2), torch.tensor([deltas]), matches, truth_of([[box]]), anchors)


@pytest.mark.parametrize("box_loss", ["l1", "smooth_l1", "iou", "giou", "diou", "ciou"])
def test_the_loss_and_its_gradient_equal_torchvisions(backend, box_loss):
    scene = generate([9, 0], matcher=torchvision_matcher("low_quality", 0.5, 0.4))
    heights = scene.box_deltas[..., 3][scene.matches >= 0] / WEIGHTS[3]
    assert heights.min() < math.log(1000 / 16) < heights.max()
    assert_agree(ours(backend, scene, box_loss, box_weights=WEIGHTS), torchvisions(scene, box_loss, WEIGHTS))


@pytest.mark.compiled
def test_the_compiled_code_caps_sizes_and_keeps_a_nan():
    scene = generate([9, 0], matcher=torchvision_matcher("low_quality", 0.5, 0.4))
    with emulating("mixed") as reports:
        actual = step(tk.retinanet_loss, scene, box_loss="ciou", box_weights=WEIGHTS)[1::2]
        assert_agree(actual, torchvisions(scene, "ciou", WEIGHTS))
        scene.box_deltas[..., 3] = math.nan
        loss, grad = step(tk.retinanet_loss, scene, box_loss="ciou", box_weights=WEIGHTS)[1::2]
    assert reports
    assert loss.isnan()
    assert torch.equal(grad[..., 3].isnan(), scene.matches >= 0)


def test_a_size_past_the_cap_has_no_gradient_even_if_it_is_infinite(backend):
    scene = one_box([[0.1, 0.2, growth, -2.0] for growth in (4.13, 4.14, math.inf)])
    actual = ours(backend, scene, "giou")
    assert_agree(actual, torchvisions(scene, "giou"))
    assert (actual[1][0, :, 2] != 0).tolist() == [True, False, False]


def test_an_anchor_that_is_its_box_costs_nothing_and_stays(backend):
    box = (100.1, 200.7, 131.3, 222.9)
    loss, grad = ours(backend, one_box([[0.0] * 4], box, box), "ciou")
    assert max(loss, grad.abs().max()) < 1e-9


def test_a_small_box_far_from_the_origin_keeps_its_digits(backend):
    scene = one_box([[0.1, -0.2, 0.3, 0.1]], (50001.0, 50002.0, 50009.0, 50007.0), (5e4, 5e4, 50008.0, 50008.0))
    assert_agree(ours(backend, scene, "diou"), torchvisions(scene, "diou"), 2e-6)


@pytest.mark.parametrize("coordinate", [0, 3])
def test_a_nan_delta_shows_at_a_positive_and_nowhere_else(backend, coordinate):
    scene = one_box([[0.1] * 4] * 2)
    scene.box_deltas[0, 1, coordinate] = math.nan
    loss, grad = ours(backend, scene, "giou")
    assert [loss.isnan(), grad[0, 0].isnan().any(), grad[0, 1, coordinate].isnan()] == [True, False, True]

    scene.matches[0, 1], scene.anchors[1] = -1, math.nan
    loss, grad = ours(backend, scene, "giou")
    assert [loss.isfinite(), grad[0, 0].isfinite().all(), grad[0, 1].any()] == [True, True, False]


def test_a_module_passes_it_on():
    logits, deltas, _, truth, anchors = scene = generate([3], matcher=torchvision_matcher("low_quality", 0.5, 0.4))
    criterion = tk.nn.RetinaNetLoss(box_loss="diou")
    assert_agree(step(criterion, (logits, deltas, truth, anchors))[1::2], torchvisions(scene, "diou"))
    assert "box_loss='diou'" in repr(criterion)


@pytest.mark.slow
@pytest.mark.versions
@pytest.mark.parametrize(
    ("box_loss", "dtype"), [("smooth_l1", torch.float32), ("giou", torch.bfloat16), ("ciou", torch.float32)], ids=str
)
def test_nothing_spills_and_an_anchors_gradient_is_one_store(box_loss, dtype):
    op = OPS["retinanet_loss"]
    arguments = op.cases["giou"].make(Sampler(dtype, "meta"), (33, 8733, 5)) | {"box_loss": box_loss}
    launches = [launch for _, launch in launches_of(op, arguments) if "deltas" in launch.arguments]
    forward, backward = (compile_launch(launch, "sm_90") for launch in launches)
    assert forward.spill_bytes == backward.spill_bytes == 0
    assert dict(backward.stores) == {32 * dtype.itemsize: 1}
