"""The calls that go through the emulator. They come from the catalog, so a new op needs no entry here."""

import inspect
import math
from typing import NamedTuple

from tests.contract.test_layouts import LAYOUTS
from tests.support import is_detection, is_original, map_tensors, most_elements
from tkernels.ops.catalog import OPS
from tkernels.ops.spec import Op, Sampler

# Enough for several programs and loop steps.
ELEMENTS = 2**15
# Two rows of 128256 classes.
MOST_ELEMENTS = 2**18


class Call(NamedTuple):
    op: Op
    case: str
    shape: tuple[int, ...]
    layout: str | None = None

    def __str__(self):
        return f"{self.op.name}: {self.case} {list(self.shape)} {self.layout or 'dense'}"

    def arguments(self, dtype):
        arguments = self.op.cases[self.case].make(Sampler(dtype, "cpu"), self.shape)
        return arguments if self.layout is None else map_tensors(LAYOUTS[self.layout], arguments)

    @property
    def may_be_in_place(self):
        return "inplace" in inspect.signature(self.op.function).parameters


def own_shapes():
    return [Call(op, name, case.shape) for op in OPS.values() for name, case in op.cases.items()]


def benchmark_shapes():
    """The workloads with few rows. Of the vocabularies, registers hold one, one is streamed and one is split."""
    calls = [
        Call(op, workload.case, workload.shape(min(ELEMENTS, workload.most_counted or ELEMENTS)))
        for op in filter(is_original, OPS.values())
        for workload in op.workloads
    ]
    return [call for call in calls if math.prod(call.shape) <= MOST_ELEMENTS]


def stretched_shapes():
    """Each case with one axis in turn made long and odd, and the others cut to 3."""
    calls = []
    for call in own_shapes():
        for axis in range(len(call.shape)) if is_original(call.op) else ():
            others = [min(size, 3) for size in call.shape]
            length = most_elements(call.op) * others[axis] // math.prod(others) | 1
            # Every image has programs of its own.
            length = 9 if is_detection(call.op) and axis == 0 else length
            calls.append(call._replace(shape=(*others[:axis], length, *others[axis + 1 :])))
    return calls


def other_layouts():
    return [call._replace(layout=layout) for call in own_shapes() if is_original(call.op) for layout in LAYOUTS]
