"""Add up the partial sums in a fixed order, and leave the divisor of each image for the backward."""

from tkernels._triton import tl, triton
from tkernels.blocks.numerics import quotient
from tkernels.blocks.strided import count_tiles, positions
from tkernels.launcher.kernel import Kernel
from tkernels.ops.detection.kernels.tilings import TOTALS


@triton.jit
def row_sums(partials, parts, row, live, PARTS: tl.constexpr):
    """Of some rows of a contiguous [rows, parts]."""
    total = tl.zeros((row.shape[0], PARTS), partials.dtype.element_ty)
    for tile in range(count_tiles(parts, PARTS)):
        part = positions(tile, parts, PARTS)[None, :]
        total += tl.load(partials + row.to(tl.int64)[:, None] * parts + part, live[:, None] & (part < parts), other=0.0)
    return tl.sum(total, 1)


@triton.jit
def batch_positives(positives, parts, images, IMAGES: tl.constexpr, PARTS: tl.constexpr):
    total = tl.zeros((IMAGES,), positives.dtype.element_ty)
    for tile in range(count_tiles(images, IMAGES)):
        image = positions(tile, images, IMAGES)
        total += row_sums(positives, parts, image, image < images, PARTS)
    return tl.sum(total)


@triton.jit
def total_losses(
    class_partials,  # [images, class_parts]
    mined_totals,  # [images], or None
    box_partials,  # [images, box_parts]
    positives,  # [images, box_parts]
    classification,  # [images] or []
    regression,  # [images] or []
    divisors,  # [images]
    images,
    class_parts,
    box_parts,
    REDUCTION: tl.constexpr,
    IMAGES: tl.constexpr,
    PARTS: tl.constexpr,
):
    """REDUCTION is "none", "sum", or what a mean divides by: the positives of the "batch", or of each "image"."""
    DTYPE: tl.constexpr = divisors.dtype.element_ty
    common = tl.full((), 1, DTYPE)
    if REDUCTION == "batch":
        common = tl.maximum(batch_positives(positives, box_parts, images, IMAGES, PARTS), 1.0)

    class_total, box_total = tl.zeros((IMAGES,), DTYPE), tl.zeros((IMAGES,), DTYPE)
    for tile in range(count_tiles(images, IMAGES)):
        image = positions(tile, images, IMAGES)
        live = image < images
        divisor = tl.broadcast_to(common, (IMAGES,))
        if REDUCTION == "image":
            divisor = tl.maximum(row_sums(positives, box_parts, image, live, PARTS), 1.0) * images
        tl.store(divisors + image, divisor, live)

        class_loss = row_sums(class_partials, class_parts, image, live, PARTS)
        if mined_totals is not None:
            class_loss += tl.load(mined_totals + image, live, other=0.0)
        class_loss = quotient(class_loss, divisor)
        box_loss = quotient(row_sums(box_partials, box_parts, image, live, PARTS), divisor)
        if REDUCTION == "none":
            tl.store(classification + image, class_loss, live)
            tl.store(regression + image, box_loss, live)
        class_total += class_loss
        box_total += box_loss
    if REDUCTION != "none":
        tl.store(classification, tl.sum(class_total))
        tl.store(regression, tl.sum(box_total))


TOTAL_LOSSES = Kernel(total_losses, TOTALS)
