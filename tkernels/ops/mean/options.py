from collections.abc import Sequence
from typing import NamedTuple


class Options(NamedTuple):
    dims: tuple[int, ...]
    keepdim: bool

    def result_shape(self, shape: Sequence[int]) -> list[int]:
        if self.keepdim:
            return [1 if dim in self.dims else size for dim, size in enumerate(shape)]
        return [size for dim, size in enumerate(shape) if dim not in self.dims]
