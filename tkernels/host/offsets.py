"""Offsets that split stacked rows among the images of a batch."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tkernels.host import arguments
from tkernels.host.values import checks_in_torch, reject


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
