"""From tiles of logits to the layer's gradients. All three schedules end here."""

from collections.abc import Callable, Iterator

from torch import Tensor

from tkernels.frames.linear_head.call import Call
from tkernels.frames.linear_head.layer import Gradients
from tkernels.frames.linear_head.plan import Tiling, cover, parts
from tkernels.frames.linear_head.scorer import Tile
from tkernels.frames.linear_head.sums import HeadSums, InputSums
from tkernels.frames.linear_head.tiles import Tiles

# Writes a tile's gradient into the tensor that it is given.
GradWriter = Callable[[Tile, Tensor], None]


def pull_back(
    call: Call,
    tiles: Tiles,
    tiling: Tiling,
    rounds: list[tuple[slice, int]],
    write_grads: GradWriter,
    grads: Gradients,
    input_sums: InputSums | None,
    waits: bool = False,
) -> Iterator[HeadSums]:
    """Yields each round's sums, which must be settled before the next begins, unless the only one `waits`."""
    chunks = cover(call.tokens, tiling.rows)
    for index, (summed, own) in enumerate(rounds):
        head_sums = HeadSums(grads, summed, own, is_direct=len(chunks) == 1 and not waits)
        # Whole rows give the input's gradient in their first round, and tiles in their last.
        to_input = None if tiling.is_whole and index > 0 else input_sums
        slices = [slice(0, call.classes)] if tiling.is_whole else parts(summed.stop, tiling.width, summed.start)
        for rows in chunks:
            for classes in slices or [summed]:
                tile, tile_grads = tiles.build(rows, classes), tiles.room("grads", rows, classes)
                write_grads(tile, tile_grads)
                if to_input is not None:
                    tiles.head.pull_back(tile_grads, classes, to_input.of(rows), first=classes.start == 0)
                if grads.weight is not None or grads.bias is not None:
                    head_sums.add(tile_grads, classes, tiles.head.states(rows), None, first=rows.start == 0)
            if to_input is not None and (tiling.is_whole or index == len(rounds) - 1):
                to_input.store(rows)
        yield head_sums
