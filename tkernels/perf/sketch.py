"""Count a call that is too large to interpret.

Meta tensors of its shape give the launches, syncs, products, peak memory and the bytes of torch's ops. The bytes of its
kernels come from a few rows of the real length.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from tkernels.catalog.spec import Op, Shape
from tkernels.launcher.execute import executing_with
from tkernels.launcher.kernel import Launch
from tkernels.launcher.plan import H100, Gpu
from tkernels.offline.meter import Meter
from tkernels.perf.as_on_cuda import as_on_cuda
from tkernels.perf.results import Counts

MAX_INTERPRETED = 2**19
# Two rows are to this GPU what thousands are to an H100: enough not to be split.
SMALL_GPU = Gpu(H100.name, 1)


class Metered(NamedTuple):
    """`min_bytes` has, for each kernel, what its launches would move if each operand moved once."""

    meter: Meter
    min_bytes: Counter[str]


def small_shape(op: Op, shape: Shape) -> Shape:
    """A few rows. If those are still too many elements, the further axes of an image are cut, and then the rows."""
    sizes = list(op.few_rows(shape))
    while op.elements(sizes) > MAX_INTERPRETED:
        extra_outputs = [axis for axis in range(2, len(sizes)) if sizes[axis] > 16]
        longest = max(extra_outputs or range(len(sizes)), key=sizes.__getitem__)
        sizes[longest] = -(-sizes[longest] // 2)
    return tuple(sizes)


@contextmanager
def metering() -> Iterator[Metered]:
    def add_up(launch: Launch) -> None:
        min_bytes[launch.kernel.name] += launch.min_bytes
        execute(launch)

    min_bytes = Counter[str]()
    with Meter() as meter, executing_with(add_up) as execute:
        yield Metered(meter, min_bytes)


def meter_whole(prepare: Callable[[], Callable[[], object]]) -> Metered:
    with as_on_cuda():
        step = prepare()
        with metering() as metered:
            step()
    return metered


def counts(whole: Metered, few: Metered, scale: float | None) -> Counts:
    """`scale` is how many times as large the whole is. If both are one, this is what was counted.

    A linear head has none, since a few rows take another schedule. Each of its kernels is scaled by its own operands,
    and one that the few rows did not launch is taken to move each operand once.
    """
    parts = [(event, 1.0) for event in whole.meter.events if not event.is_kernel]
    parts += [
        (event, scale or whole.min_bytes[event.name] / few.min_bytes[event.name])
        for event in few.meter.events
        if event.is_kernel
    ]
    unseen = 0 if scale else sum(size for name, size in whole.min_bytes.items() if name not in few.min_bytes)
    moved = unseen + sum((event.read + event.written) * factor for event, factor in parts)
    distinct = unseen + sum(event.distinct * factor for event, factor in parts)
    return Counts(round(moved), round(distinct), whole.meter.launches, whole.meter.syncs, whole.meter.matmul_flops)
