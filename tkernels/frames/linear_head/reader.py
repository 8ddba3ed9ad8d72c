from typing import Protocol

from torch import Tensor

from tkernels.frames.rows.batch import Batch


class Reader(Protocol):
    """Takes values for each token from the logits as they go by: all in chunks, or all in slices."""

    @property
    def values(self) -> list[Tensor]: ...

    def read_chunk(self, rows: slice, logits: Tensor) -> None: ...

    def read_slice(self, classes: slice, part: Batch) -> None: ...

    def merge_slices(self) -> None: ...
