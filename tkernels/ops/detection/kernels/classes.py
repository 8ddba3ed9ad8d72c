"""Sweep the classes of a tile of anchors, with `blocks.matrix`, so that 81 or 91 still move 128 bits at a time.

A kernel states its work once, and is compiled for the bodies of the rows and for their ragged ends:

    for ENDS in tl.static_range(2 if ACCESS == "peeled" else 1):
        for tile in range(1 if ENDS else count_tiles(classes, CLASSES)):
            offset, column, mask = class_tile(...)
"""

from tkernels._triton import tl, triton
from tkernels.blocks.matrix import body_tile, ends_tile


@triton.jit
def class_tile(
    primary,
    image,
    anchor,
    live,
    classes,
    tile,
    ENDS: tl.constexpr,
    CLASSES: tl.constexpr,
    VECTOR: tl.constexpr,
    ACCESS: tl.constexpr,
):
    """Offsets into `primary`, class numbers and the mask of an [anchors, classes] tile."""
    first, columns = image * primary[1] + anchor * primary[2], (classes, (classes,), (primary[3],))
    if ENDS:
        offset, column, mask = ends_tile(first, live, columns, VECTOR)
    else:
        offset, column, mask = body_tile(first, live, columns, tile, CLASSES, VECTOR, ACCESS)
    return offset, column, mask


@triton.jit
def addresses_in(logits, offset, image, anchor, column):
    """Where the logits of a tile of gradients are. They come without strides if they have the gradient's."""
    if len(logits) > 1:
        offset = (image * logits[1] + anchor * logits[2])[:, None] + column.to(tl.int64) * logits[3]
    return logits[0] + offset
