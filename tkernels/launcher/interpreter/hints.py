"""Hold a kernel to what it promises the compiler.

The stock interpreter ignores tl.multiple_of, tl.max_contiguous and tl.max_constancy. A false one would pass every
test, and on a GPU give a misaligned access or a wrong answer.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np


class FalseHintError(RuntimeError):
    pass


def verifying(patch_language: Callable[[Any, Any], None]) -> Callable[[Any, Any], None]:
    """Wrap the interpreter's function that installs the hints."""

    def patch(language: Any, patches: Any) -> None:
        patch_language(language, patches)
        for name in ("multiple_of", "max_contiguous", "max_constancy"):
            patches.set_attr(language, name, functools.partial(_verify, name, getattr(language, name)))

    return patch


def _verify(name: str, hint: Callable[[Any, Any], Any], input: Any, values: Any) -> Any:
    result = hint(input, values)
    if not hasattr(input, "handle"):
        return result
    data = input.handle.data.astype(np.int64)
    claims = input.handle.attr
    for axis in range(data.ndim):
        line = np.moveaxis(data, axis, -1)
        if name == "multiple_of":
            # The claim is about where each run of consecutive values starts.
            starts = np.diff(line, prepend=line[..., :1]) != 1
            holds = not (line[starts] % claims["tt.divisibility"][axis]).any()
        elif name == "max_contiguous":
            # No access is wider than its alignment, so contiguity beyond that only orders the threads.
            run = min(claims["tt.contiguity"][axis], claims.get("tt.divisibility", claims["tt.contiguity"])[axis])
            holds = bool((np.diff(line.reshape(-1, run)) == 1).all())
        else:
            holds = not np.diff(line.reshape(-1, claims["tt.constancy"][axis])).any()
        if not holds:
            raise FalseHintError(f"tl.{name} is false along axis {axis}")
    return result
