"""The calls that go through the emulator. They come from the catalog, so a new op needs no entry here."""

import inspect
import math
from typing import NamedTuple

import torch

from tests.contract.test_layouts import LAYOUTS
from tests.support import has_matmul, is_detection, is_original, map_tensors, max_elements
from tkernels.catalog import OPS
from tkernels.catalog.spec import Op, Options, Sampler
from tkernels.perf.steps import launches_of
from tkernels.templates.rows.kernels.tilings import LONGEST_UNSPLIT

# Enough for several programs and loop steps.
ELEMENTS = 2**15
# Two rows of 128256 classes.
MAX_ELEMENTS = 2**18


class Call(NamedTuple):
    op: Op
    case: str
    shape: tuple[int, ...]
    layout: str | None = None
    options: Options = ()

    def __str__(self):
        return f"{self.op.name}: {self.case} {list(self.shape)} {self.layout or 'dense'}"

    def arguments(self, dtype):
        arguments = self.op.make(self.case, Sampler(dtype, "cpu"), self.shape, self.options)
        return arguments if self.layout is None else map_tensors(LAYOUTS[self.layout], arguments)

    @property
    def may_be_in_place(self):
        return "inplace" in inspect.signature(self.op.function).parameters


def own_shapes():
    return [Call(op, name, case.shape) for op in OPS.values() for name, case in op.cases.items()]


def benchmark_shapes():
    """Few rows of each workload, with its type. Registers hold one vocabulary, one is streamed and one is split."""
    calls = []
    for op in filter(is_original, OPS.values()):
        for workload in op.workloads:
            shape = workload.shape(min(ELEMENTS, workload.max_counted or ELEMENTS))
            shape = op.few_rows(shape) if op.elements(shape) > MAX_ELEMENTS else shape
            if op.elements(shape) <= MAX_ELEMENTS and not workload.frozen:
                calls.append((Call(op, workload.case, shape, options=workload.options), workload.dtype))
    return calls


def kernels(call, dtype):
    arguments = call.op.make(call.case, Sampler(dtype, "meta"), call.shape, call.options)
    return {launch.kernel.name for _, launch in launches_of(call.op, arguments)}


def with_new_kernels(calls, others, dtype):
    """Those of the calls that launch a kernel which no earlier one does, nor any of the `others`."""
    reached, chosen = set().union(*(kernels(call, dtype) for call in others)), []
    for call in calls:
        if new := kernels(call, dtype) - reached:
            reached |= new
            chosen.append(call)
    return chosen


def split_rows(others):
    """Two rows that are long enough to be split, of each case that then needs a kernel which the `others` do not."""

    def has_rows(call):
        return len(call.shape) == 2 and not has_matmul(call.op) and "classes" in call.op.axes

    long = [call._replace(shape=(2, LONGEST_UNSPLIT + 5)) for call in own_shapes() if has_rows(call)]
    return with_new_kernels(long, filter(has_rows, others), torch.float32)


def with_a_tensor_normalizer():
    return [Call(OPS["hinge_loss"], "float labels", (40,), options=(("normalizer", torch.tensor(3)),))]


def stretched_shapes():
    """Each case with one axis in turn made long and odd, and the others cut to 3."""
    calls = []
    for call in own_shapes():
        for axis in range(len(call.shape)) if is_original(call.op) else ():
            others = [min(size, 3) for size in call.shape]
            length = max_elements(call.op) * others[axis] // math.prod(others) | 1
            # Every image has programs of its own.
            length = 9 if is_detection(call.op) and axis == 0 else length
            calls.append(call._replace(shape=(*others[:axis], length, *others[axis + 1 :])))
    return calls


def other_layouts():
    return [call._replace(layout=layout) for call in own_shapes() if is_original(call.op) for layout in LAYOUTS]
