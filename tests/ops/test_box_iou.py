import math

import mpmath
import pytest
import torch
from torchvision import ops, tv_tensors

import tkernels as tk
from tests.support import each_dtype
from tkernels.catalog import OPS

each_kind = pytest.mark.parametrize("kind", ["iou", "giou", "diou", "ciou"])
TORCHVISION = {
    "iou": lambda a, b: ops.diou_loss._diou_iou_loss(a, b)[1].neg() + 1,
    "giou": ops.generalized_box_iou_loss,
    "diou": ops.distance_box_iou_loss,
    "ciou": ops.complete_box_iou_loss,
}


def step(backend, input, target, **options):
    return backend.value_and_grad(tk.box_iou_loss, input, target, **{"reduction": "none", **options})


def grid_boxes(seed, count):
    """On a coarse grid, so that edges often tie or touch."""
    generator = torch.Generator().manual_seed(seed)
    corner, size = (
        torch.randint(0, 5, (count, 2), generator=generator),
        torch.randint(1, 5, (count, 2), generator=generator),
    )
    return torch.cat([corner, corner + size], 1).double()


def exact(box, target, kind):
    """The loss, and its slopes by central differences, which split a tie evenly. Boxes that only touch do not meet."""
    meet = all(min(box[axis + 2], target[axis + 2]) > max(box[axis], target[axis]) for axis in (0, 1))

    def terms(x1, y1, x2, y2):
        left, top, right, bottom = target
        shared = meet * (min(x2, right) - max(x1, left)) * (min(y2, bottom) - max(y1, top))
        union = (x2 - x1) * (y2 - y1) + (right - left) * (bottom - top) - shared
        width, height = max(x2, right) - min(x1, left), max(y2, bottom) - min(y1, top)
        miss = 1 - shared / (union + eps)
        distance = ((x1 + x2 - left - right) ** 2 + (y1 + y2 - top - bottom) ** 2) / 4 / (width**2 + height**2 + eps)
        extra = {"iou": 0, "giou": (width * height - union) / (width * height + eps)}.get(kind, distance)
        v = (2 / mpmath.pi * (mpmath.atan2(x2 - x1, y2 - y1) - mpmath.atan2(right - left, bottom - top))) ** 2
        return miss + extra, v, v / (miss + v + eps) if kind == "ciou" else 0

    with mpmath.workdps(80):
        box, eps, nudge = [mpmath.mpf(x) for x in box], mpmath.mpf("1e-7"), mpmath.mpf("1e-30")
        plain, v, a = terms(*box)
        is_point, grads = box[:2] == box[2:], []
        for edge in range(4):
            above, below = (terms(*[x + sign * nudge * (i == edge) for i, x in enumerate(box)]) for sign in (1, -1))
            grads.append(float((above[0] - below[0] + (0 if is_point else a * (above[1] - below[1]))) / (2 * nudge)))
        return float(plain + a * v), grads


@each_kind
def test_values_and_gradients_are_torchvisions_with_ties_and_inverted_boxes(backend, kind):
    input, target = grid_boxes(0, 500), grid_boxes(1, 500)
    # A negative height would turn torchvision's angle by half a circle.
    input[::5] = input[::5, [2, 1, 0, 3] if kind == "ciou" else [2, 3, 0, 1]] + 0.125
    leaf = input.clone().requires_grad_()
    expected = TORCHVISION[kind](leaf, target)
    # Some inverted boxes leave a union or a hull of about eps.
    kept = expected.abs() < 100
    actual = step(backend, input.to(backend.device), target.to(backend.device), kind=kind)
    for got, wanted in zip(actual, (expected, *torch.autograd.grad(expected.sum(), leaf)), strict=True):
        torch.testing.assert_close(got.cpu()[kept], wanted[kept], rtol=1e-11, atol=1e-13)
    assert kept.sum() > 490


@each_dtype
@each_kind
def test_a_box_against_itself_has_no_loss_and_no_slope(backend, kind, dtype):
    boxes = (37.3 * grid_boxes(2, 100) + 0.7).to(backend.device, dtype)
    losses, grad = step(backend, boxes, boxes, kind=kind, eps=0)
    assert not losses.any()
    assert not grad.any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    "box",
    [(1, 2, 4, 2), (1, 2, 1, 5), (2, 2, 2, 2), (9, 9, 9, 9), (1, 4, 3, 1), (3, 4, 1, 1), (3, 1, 1, 4), (0, 0, 5, 7)],
    ids=str,
)
def test_ciou_of_boxes_without_a_size_or_inside_out(backend, box, dtype):
    target = (0, 0, 5, 7)
    actual = step(backend, backend.tensor(box, dtype), backend.tensor(target, dtype), kind="ciou")
    expected = tuple(backend.tensor(x, dtype) for x in exact(box, target, "ciou"))
    eps = torch.finfo(dtype).eps
    torch.testing.assert_close(actual, expected, rtol=8 * eps, atol=eps / 4)


@each_kind
def test_float16_boxes_whose_areas_overflow_float16(backend, kind):
    box, target = (100, 200, 900, 1100), (150, 120, 1000, 1000)
    loss, grad = step(backend, backend.tensor(box, torch.float16), backend.tensor(target, torch.float16), kind=kind)
    wanted, grads = exact(box, target, kind)
    assert loss.item() == pytest.approx(wanted, rel=4e-7)
    torch.testing.assert_close(grad, backend.tensor(grads, torch.float16), rtol=2**-10, atol=0)


def test_giou_of_a_box_that_dwarfs_its_target(backend):
    box, target = (-1000.0, -1000.0, 1000.0, 1000.0), (0.0, 0.0, 2.0, 2.0)
    _, grad = step(backend, backend.tensor(box), backend.tensor(target))
    torch.testing.assert_close(grad, backend.tensor(exact(box, target, "giou")[1]), rtol=5e-7, atol=0)


def test_boxes_that_declare_a_format(backend):
    plain = grid_boxes(7, 3).to(backend.device)
    corners, sized = (tv_tensors.BoundingBoxes(plain, format=x, canvas_size=(9, 9)) for x in ("XYXY", "XYWH"))
    torch.testing.assert_close(step(backend, plain + 1, corners), step(backend, plain + 1, plain), rtol=0, atol=0)
    with pytest.raises(ValueError, match="target must have the format XYXY; got XYWH"):
        tk.box_iou_loss(plain, sized)


def test_the_kernel_keeps_the_digits_of_a_near_miss(kernels):
    box, target = (0, 0, 300 + 2**-14, 700), (0, 0, 300, 700)
    loss, _ = step(kernels, kernels.tensor(box), kernels.tensor(target), kind="iou")
    assert loss.item() == pytest.approx(exact(box, target, "iou")[0], rel=4e-7)


@each_kind
def test_padding_of_weight_0_may_hold_anything(backend, kind):
    input, target = grid_boxes(3, 6).to(backend.device), grid_boxes(4, 6).to(backend.device)
    weight = backend.tensor([True, False, True, False, False, True])
    loss, grad = step(backend, input[weight], target[weight], kind=kind, reduction="sum")
    input[1], target[3], input[4], target[4] = math.nan, math.inf, 0, 0
    expected = loss / 6, torch.zeros_like(input).index_put((weight,), grad / 6)
    for actual in (
        step(backend, input, target, kind=kind, weight=weight, reduction="mean"),
        tk.fused.box_iou_loss(input, target, kind=kind, weight=weight),
    ):
        torch.testing.assert_close(actual, expected, rtol=1e-14, atol=0)


@each_kind
@pytest.mark.parametrize("coordinate", range(8))
def test_any_nan_coordinate_reaches_the_loss_and_the_gradient(backend, kind, coordinate):
    pair = backend.tensor([0.0, 0.0, 2.0, 2.0, 1.0, 1.0, 3.0, 3.0])
    pair[coordinate] = math.nan
    loss, grad = step(backend, pair[:4], pair[4:], kind=kind)
    assert loss.isnan()
    assert grad.isnan().any()


def test_the_references_second_derivative_of_ciou_is_torchs():
    input, target = (
        grid_boxes(5, 20) + torch.rand(20, 4, generator=torch.Generator().manual_seed(0)) / 2,
        grid_boxes(6, 20),
    )
    with tk.configure(backend="reference"):
        ours, theirs = (
            torch.autograd.functional.hessian(lambda x, loss=loss: loss(x, target, kind="ciou"), input)
            for loss in (tk.box_iou_loss, OPS["box_iou_loss"].eager)
        )
    torch.testing.assert_close(ours, theirs, rtol=1e-10, atol=1e-14)


@pytest.mark.parametrize(
    ("input", "target", "options", "message"),
    [
        ((3, 5), (3, 5), {}, r"input must have shape \[..., 4\]; got \[3, 5\]"),
        ((), (), {}, r"input must have shape \[..., 4\]; got \[\]"),
        ((3, 4), (1, 4), {}, r"target must have input's shape \[3, 4\]"),
        ((3, 4), (3, 4), {"weight": torch.ones(3, 1)}, r"weight must broadcast to .* shape \[3\]; got \[3, 1\]"),
        ((3, 4), (3, 4), {"kind": "GIoU"}, "kind must be 'iou', 'giou', 'diou' or 'ciou'; got 'GIoU'"),
        ((3, 4), (3, 4), {"eps": -1e-7}, "eps must not be negative"),
    ],
)
def test_mistakes_are_named(input, target, options, message):
    with pytest.raises(ValueError, match=message):
        tk.box_iou_loss(torch.zeros(input), torch.zeros(target), **options)


def test_an_inverted_target_stops_the_step_unless_it_is_padding(backend):
    input, target = backend.tensor([[0.6, 0.6, 0.1, 0.1]] * 2), backend.tensor([[0.5, 0.5, 0.5, 0.5], [0.5, 3, 1, 2]])
    assert tk.box_iou_loss(input, target, weight=backend.tensor([1, 0])).isfinite()
    with (
        tk.configure(check=True),
        pytest.raises(ValueError, match=r"target\[1\] is \[0.5, 3.0, 1.0, 2.0\], but a true"),
    ):
        tk.box_iou_loss(input, target)
    with backend.stops("a true box"):
        tk.box_iou_loss(input, target)


@each_kind
def test_an_infinite_box_gives_nan_in_its_loss_and_its_whole_gradient(backend, kind):
    input = backend.tensor([[0, 0, math.inf, 1], [0, -math.inf, 1, 1], [0, 0, 1, 1], [0, 0, 1, 1]])
    target = backend.tensor([[0, 0, 2, 2], [0, 0, 2, 2], [0, 0, 2, math.inf], [0, 0, 2, 2]])
    loss, grad = step(backend, input, target, kind=kind)
    assert loss.isnan().tolist() == grad.isnan().all(1).tolist() == [True, True, True, False]
