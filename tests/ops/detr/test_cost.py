"""Counted budgets with checks off, at batch 16 with 1 to 100 boxes an image, 300 queries and 80 classes."""

import pytest
import torch
from transformers import RTDetrConfig

import tkernels as tk
from tests.ops.detr.scenes import generate
from tkernels.integrations.detr import rt_detr_loss
from tkernels.launcher.execute import executing_with, recording
from tkernels.offline.compiler import compile_launch
from tkernels.offline.meter import Meter

IMAGES, QUERIES, CLASSES, LAYERS = 16, 300, 80, 6
COUNTS = torch.linspace(1, 100, IMAGES).int().tolist()
CLASS_LOSSES = ["focal", "varifocal", "softmax"]


def planned(function):
    """The meter of a call whose kernels are planned and not run. No launch or allocation depends on a value."""
    with tk.configure(backend="triton", check=False), executing_with(lambda launch: None), Meter() as meter:
        function()
    assert meter.syncs == 0
    return meter


def leaves(*shape, classes=CLASSES, dtype=torch.float32):
    return [torch.empty(*shape, size, dtype=dtype, device="meta", requires_grad=True) for size in (classes, 4)]


def targets_of(counts):
    return generate(counts, dtype=torch.float32, device="meta")


def test_linear_assignment_is_one_launch_and_allocates_only_its_result():
    cost, offsets = torch.empty(LAYERS, sum(COUNTS), QUERIES, device="meta"), targets_of(COUNTS).truth.offsets
    meter = planned(lambda: tk.linear_assignment(cost, offsets))
    assert (meter.launches, meter.peak_bytes) == (1, 4 * LAYERS * IMAGES * QUERIES)


@pytest.mark.parametrize("class_cost", ["focal", "softmax"])
def test_match_queries_is_two_launches_and_has_no_costs_across_images(class_cost):
    predictions, truth = leaves(LAYERS, IMAGES, QUERIES), targets_of(COUNTS).truth
    meter = planned(lambda: tk.match_queries(*predictions, truth, class_cost=class_cost))
    assert (meter.launches, meter.peak_bytes) == (2, 4 * LAYERS * (sum(COUNTS) + IMAGES) * QUERIES)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("class_loss", CLASS_LOSSES)
def test_detr_loss_is_four_launches_and_holds_little_beside_its_gradients(class_loss, dtype):
    predictions, truth = leaves(LAYERS, IMAGES, QUERIES, dtype=dtype), targets_of(COUNTS).truth
    matches = torch.empty(LAYERS, IMAGES, QUERIES, dtype=torch.int32, device="meta")
    seeds = [torch.empty(LAYERS, device="meta")] * 3
    meter = planned(
        lambda: torch.autograd.grad(
            tk.detr_loss(*predictions, matches, truth, class_loss=class_loss), predictions, seeds
        )
    )
    assert meter.launches == 4
    assert predictions[0].nbytes < meter.peak_bytes <= 1.2 * predictions[0].nbytes


def rt_detr_step(counts, classes=CLASSES, dtype=torch.float32):
    """A function that takes the patched loss both ways, from what the model would give it."""
    groups = max(100 // max(counts), 1)
    noisy = 2 * groups * max(counts)
    layers = leaves(len(counts), LAYERS, noisy + QUERIES, classes=classes, dtype=dtype)
    encoder = leaves(len(counts), QUERIES, classes=classes, dtype=dtype)
    labels, config = targets_of(counts).targets, RTDetrConfig(num_labels=classes)
    denoising = {"dn_num_group": groups, "dn_num_split": [noisy, QUERIES]}

    def step():
        logits, pred_boxes = (tensor[:, -1] for tensor in layers)
        loss, loss_dict, _ = rt_detr_loss(logits, labels, "meta", pred_boxes, config, *layers, *encoder, denoising)
        assert len(loss_dict) == 3 * (2 * LAYERS + 1)
        torch.autograd.grad(loss, [*layers, *encoder])

    return step


def test_the_patched_rt_detr_takes_60_launches_no_wait_and_120_megabytes():
    meter = planned(rt_detr_step(COUNTS))
    assert meter.kernel_launches == 10
    assert meter.launches <= 60
    assert meter.peak_bytes <= 120e6


@pytest.mark.slow
@pytest.mark.versions
def test_new_counts_of_boxes_and_of_denoising_queries_compile_nothing():
    """With 91 classes in 16 bits, a slice of the queries may start at any alignment."""

    def binaries(counts):
        with tk.configure(backend="triton", check=False), recording() as launches:
            rt_detr_step(counts, classes=91, dtype=torch.bfloat16)()
        return {(launch.kernel.name, hash(compile_launch(launch, "sm_90").text("ptx"))) for launch in launches}

    first = binaries([7, 3])
    for counts in ([1, 0], [16, 16], [33, 2], [700, 4], [5]):
        assert binaries(counts) == first
