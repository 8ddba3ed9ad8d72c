"""Counted budgets: forward plus backward in float32, with a mean, checks off and the upstream gradient given."""

import pytest
import torch

from tkernels.catalog import OPS


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "case", "shape", "fused", "bytes_per_element", "launches"),
    [
        ("hinge_loss", "float labels", (50_001,), False, 14.5, 3),
        ("hinge_loss", "float labels", (50_001,), True, 12.2, 2),
        ("hinge_loss", "float labels", (4096,), False, 14.5, 2),
        ("hinge_loss", "float labels", (4096,), True, 12.2, 1),
        ("gammaincc", "transition", (2001,), False, 40.1, 2),
        ("gammaincc", "transition", (2001,), True, 24.1, 1),
        ("gamma_nll_loss", "censored", (251,), False, 37.1, 2),
        ("gamma_nll_loss", "censored", (251,), True, 21.1, 1),
        ("mean", "whole", (50_001,), False, 8.2, 3),
        ("mean", "whole", (50_001,), True, 8.2, 2),
        ("mean", "last axis", (13, 5001), False, 8.2, 3),
        ("mean", "first axis", (513, 130), False, 8.2, 3),
        ("nll_loss", "rows", (67, 1000), False, 4.2, 2),
        ("nll_loss", "rows", (67, 1000), True, 4.2, 2),
        ("nll_loss", "rows", (5001, 10), False, 6.1, 3),
        ("binary_cross_entropy_with_logits", "probabilities", (50_001,), False, 20.5, 3),
        ("binary_cross_entropy_with_logits", "probabilities", (50_001,), True, 12.2, 2),
        ("sigmoid_focal_loss", "probabilities", (50_001,), False, 20.5, 3),
        ("sigmoid_focal_loss", "probabilities", (50_001,), True, 12.2, 2),
        ("sigmoid_focal_loss", "labels", (501, 91), False, 12.3, 3),
        ("sigmoid_focal_loss", "labels", (501, 91), True, 8.4, 3),
        ("box_iou_loss", "giou", (10_001,), False, 82 / 4, 3),
        ("box_iou_loss", "ciou", (10_001,), True, 49 / 4, 2),
        ("multi_margin_loss", "sum", (67, 1000), False, 12.2, 3),
        ("multi_margin_loss", "sum", (67, 1000), True, 8.2, 3),
        ("multi_margin_loss", "max", (67, 1000), False, 8.2, 3),
        ("multi_margin_loss", "max", (67, 1000), True, 8.2, 3),
        ("multi_margin_loss", "max", (9, 50257), True, 8.2, 3),
    ],
    ids=str,
)
def test_bytes_and_launches(interpreted, name, case, shape, fused, bytes_per_element, launches):
    op = OPS[name]
    arguments = interpreted.arguments(op.cases[case], shape=shape)
    grad_output = torch.full_like(op.eager(**arguments), 0.3)
    if fused:
        interpreted.run(op.fused, **arguments, grad_output=grad_output)
    else:
        interpreted.run(op.step, op.function, arguments, grad_output)
    assert op.min_traffic(arguments) <= interpreted.meter.bytes <= bytes_per_element * arguments[op.primary].numel()
    assert interpreted.meter.launches <= launches


def test_hinge_reads_an_expanded_upstream_once(interpreted):
    op = OPS["hinge_loss"]
    arguments = {**interpreted.arguments(op.cases["float labels"], shape=(9001,)), "reduction": "none"}
    interpreted.run(op.step, op.function, arguments, torch.ones(()).expand(9001))
    assert interpreted.meter.events[-1].read < 1.01 * 9001


@pytest.mark.parametrize("images", [1, 40])
def test_target_assign_takes_two_launches_for_any_batch(kernels, images):
    op = OPS["target_assign"]
    kernels.run(op.function, **kernels.arguments(op.cases["negatives"], shape=(images, 50, 4)))
    assert kernels.meter.launches == 2
