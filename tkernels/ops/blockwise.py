"""Let a reference work on a few rows at a time, so that its temporaries stay small beside its input."""

from torch import Tensor

# Elements in a block. A CPU's stay in its cache; other devices want fewer launches.
CPU_BLOCK, DEVICE_BLOCK = 2**17, 2**24


def row_blocks(rows: Tensor) -> list[slice]:
    """Slices that cover the first axis, each with about a block of elements, and with at least one row."""
    row_size = max(rows.numel() // max(len(rows), 1), 1)
    step = max((CPU_BLOCK if rows.is_cpu else DEVICE_BLOCK) // row_size, 1)
    return [slice(start, start + step) for start in range(0, len(rows), step)]
