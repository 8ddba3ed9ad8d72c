"""Labels, class weights, ignore_index and a ragged batch's offsets, which mean the same for every op."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tkernels.host import arguments
from tkernels.host.values import checks_in_torch, reject


def parse_class_axis(input: Tensor, dim: int) -> int:
    if input.ndim == 0:
        raise ValueError("input must have a class axis; got a 0-d tensor")
    return 0 if input.ndim == 1 and dim == 1 else arguments.axis("dim", dim, input.ndim)


def require_label_shape(target: Tensor, input: Tensor, dim: int) -> None:
    shape = input.shape
    rows = shape[:dim] + shape[dim + 1 :]
    if not arguments.same_shape(target.shape, rows):
        raise ValueError(
            f"target must have shape {list(rows)}, which is input's {list(shape)} without its class axis "
            f"dim={dim}; got {list(target.shape)}"
        )


def require_classes(input: Tensor, dim: int) -> None:
    if input.shape[dim] == 0 and all(size > 0 for axis, size in enumerate(input.shape) if axis != dim):
        raise ValueError(f"input must have at least one class on axis {dim}; got shape {list(input.shape)}")


def require_class_weights(weight: Tensor | None, classes: int, input: Tensor) -> None:
    if weight is not None:
        arguments.require_tensor("weight", weight, arguments.FLOATS, input)
        arguments.require_constant("weight", weight)
        if weight.shape != (classes,):
            raise ValueError(f"weight must have shape [{classes}], one per class; got {list(weight.shape)}")


def parse_ignore_index(ignore_index: object) -> int | None:
    return None if ignore_index is None else arguments.integer("ignore_index", ignore_index)


def require_no_ignore_index(ignore_index: object, where: str) -> None:
    """Without labels, one that could be a class would be dropped in silence. The default is negative."""
    ignored = parse_ignore_index(ignore_index)
    if ignored is not None and ignored >= 0:
        raise ValueError(f"ignore_index needs labels as target; got {ignored} {where}")


def checked_labels(target: Tensor, classes: int, ignore_index: int | None, name: str = "target") -> Tensor:
    """The labels, for a kernel or a reference. A bad one stops the step, here or in the kernel."""
    if checks_in_torch(target):
        _, bad = classify(target, classes, ignore_index)
        rule = f"a label is from 0 to below the class count, {{}}, or is ignore_index={ignore_index}"
        target = reject(target, bad, "IndexError", name, rule, torch.full((), classes, device="cpu"))
    return arguments.signed(target)


def classify(target: Tensor, classes: int, ignore_index: int | None) -> tuple[Tensor, Tensor]:
    """Which labels count, and which are bad. The rest are ignored."""
    label = arguments.signed(target).long()
    wanted = torch.ones_like(label, dtype=torch.bool) if ignore_index is None else label != ignore_index
    in_range = (label >= 0) & (label < classes)
    return wanted & in_range, wanted & ~in_range


def weights_of(label: Tensor, weight: Tensor) -> Tensor:
    """weight[label]. As an index, a 0-d label would be read on the host, which vmap and torch.compile cannot do."""
    return weight.index_select(0, label.flatten()).view(label.shape)


def parse_offsets(
    name: str, offsets: Tensor | Sequence[int], images: int, rows: int, input: Tensor, whose: str = "input"
) -> Tensor:
    """The offsets as a tensor on `input`'s device. Rows before the first and from the last are padding."""
    if not isinstance(offsets, Tensor):
        if not isinstance(offsets, (list, tuple, range, np.ndarray)):
            raise TypeError(f"{name} must be a tensor or a sequence of integers; got {type(offsets).__name__}")
        offsets = torch.tensor([arguments.integer(name, offset) for offset in offsets], dtype=torch.int64, device="cpu")
    arguments.require_tensor(name, offsets, arguments.INTEGERS)
    if offsets.shape != (images + 1,):
        raise ValueError(f"{name} must have shape [{images + 1}] for {images} images; got {list(offsets.shape)}")
    if checks_in_torch(offsets):
        starts = offsets.long()
        bad = (starts < torch.nn.functional.pad(starts[:-1], (1, 0))) | (starts > rows)
        rule = "offsets never decrease, and lie from 0 to the row count, {}"
        offsets = reject(offsets, bad, "ValueError", name, rule, torch.full((), rows, device="cpu"))
    return arguments.on_device_of(input, name, offsets, whose)
