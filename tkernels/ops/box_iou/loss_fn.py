"""Boxes are tuples (x1, y1, x2, y2), and sizes are tuples (width, height). The hull is the smallest box round both.

Areas are taken as what they add to the overlap. A box against itself then adds exactly 0, however products are fused.
"""

import math

from tkernels._triton import tl, triton
from tkernels.blocks.boxes import atan2
from tkernels.blocks.numerics import quotient

ASPECT_SCALE = tl.constexpr(4 / math.pi**2)


@triton.jit
def size_of(box):
    return box[2] - box[0], box[3] - box[1]


@triton.jit
def overlap_and_hull(box, target, AXIS: tl.constexpr):
    """Their lengths along one axis."""
    low, high, target_low, target_high = box[AXIS], box[AXIS + 2], target[AXIS], target[AXIS + 2]
    overlap = tl.minimum(high, target_high) - tl.maximum(low, target_low)
    return overlap, tl.maximum(high, target_high) - tl.minimum(low, target_low)


@triton.jit
def area_beyond(size, inner):
    return (size[0] - inner[0]) * size[1] + inner[0] * (size[1] - inner[1])


@triton.jit
def aspect_terms(size, target_size, miss, eps):
    """CIoU's term a * v, and its gradients in the width and the height with a held constant."""
    turn = atan2(size[0], size[1]) - atan2(target_size[0], target_size[1])
    v = turn * turn * ASPECT_SCALE
    a = tl.where(v == 0, 0.0, quotient(v, miss + v + eps))
    squared_diagonal = size[0] * size[0] + size[1] * size[1]
    pull = tl.where(squared_diagonal == 0, 0.0, quotient(2 * a * turn * ASPECT_SCALE, squared_diagonal))
    return a * v, (pull * size[1], -pull * size[0])


@triton.jit
def overlap_terms(box, target, eps, KIND: tl.constexpr):
    """The loss, and its gradient in each of the box's coordinates."""
    size, target_size = size_of(box), size_of(target)
    # This is 0 unless a box is not finite. A minimum or a choice would otherwise drop its NaN from some results.
    poison = ((size[0] + size[1]) + (target_size[0] + target_size[1])) * 0.0
    width, hull_width = overlap_and_hull(box, target, 0)
    height, hull_height = overlap_and_hull(box, target, 1)
    meet = (width > 0) & (height > 0)
    overlap, hull = (tl.where(meet, width, 0.0), tl.where(meet, height, 0.0)), (hull_width, hull_height)
    shared, unshared = overlap[0] * overlap[1], area_beyond(size, overlap) + area_beyond(target_size, overlap)
    union = shared + (unshared + eps)
    iou, loss = quotient(shared, union), quotient(unshared + eps, union)
    per_union = quotient(tl.full(union.shape, 1, union.dtype), union)

    if KIND == "giou":
        empty = area_beyond(hull, overlap) - unshared
        hull_area = union + empty
        per_hull, filled = quotient(tl.full(union.shape, 1, union.dtype), hull_area), quotient(union, hull_area)
        loss += empty * per_hull
    if KIND == "ciou":
        aspect, aspect_grads = aspect_terms(size, target_size, loss, eps)
        loss += aspect
    if KIND == "diou" or KIND == "ciou":
        shift = (
            ((box[0] - target[0]) + (box[2] - target[2])) * 0.5,
            ((box[1] - target[1]) + (box[3] - target[3])) * 0.5,
        )
        per_diagonal = quotient(tl.full(union.shape, 1, union.dtype), hull[0] * hull[0] + hull[1] * hull[1] + eps)
        distance = (shift[0] * shift[0] + shift[1] * shift[1]) * per_diagonal
        loss += distance

    grads = ()
    for edge in tl.static_range(4):
        # An edge that moves outwards widens either the hull or the overlap. In a tie, it widens each by half.
        outwards = 1 if edge >= 2 else -1
        overhang = (box[edge] - target[edge]) * outwards
        on_hull = tl.where(overhang > 0, 1.0, tl.where(overhang == 0, 0.5, 0.0))
        shared_grad = (1 - on_hull) * overlap[1 - edge % 2]
        union_grad = size[1 - edge % 2] - shared_grad
        grad = (iou * union_grad - shared_grad) * per_union
        if KIND == "giou":
            grad += (filled * on_hull * hull[1 - edge % 2] - union_grad) * per_hull
        if KIND == "diou" or KIND == "ciou":
            grad += (shift[edge % 2] * outwards - 2 * distance * on_hull * hull[edge % 2]) * per_diagonal
        if KIND == "ciou":
            grad += aspect_grads[edge % 2]
        grads += (tl.fma(grad, outwards * 1.0, poison),)
    return loss + poison, grads


@triton.jit
def is_bad_target(target):
    return (target[0] > target[2]) | (target[1] > target[3])


@triton.jit
def loss_and_grad(box, target, eps, FLAGS: tl.constexpr):
    KIND: tl.constexpr = FLAGS.kind
    return overlap_terms(box, [x.to(eps.dtype) for x in target], eps, KIND)
