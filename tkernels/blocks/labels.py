"""Class labels, class weights and ignore_index, as every classification loss reads them."""

from tkernels._triton import tl, triton
from tkernels.blocks.numerics import upcast
from tkernels.blocks.strided import load


@triton.jit
def read_labels(labels, weights, row, sizes, mask, classes, ignore_index, first_class=None):
    """Each row's label and weight, whether it counts, and whether it is bad. If it does not count, it weighs 0.

    Only a label that counts is safe to index with.
    """
    label = load(labels, row, sizes, mask).to(tl.int64)
    if ignore_index is not None:
        mask &= label != ignore_index
    if first_class is not None:
        label -= first_class
    counts = mask & (label >= 0) & (label < classes)
    if weights is not None:
        weight = upcast(tl.load(weights[0] + label * weights[1], counts, other=0.0))
    else:
        weight = counts.to(tl.float32)
    return label, weight, counts, mask & ~counts
