"""A record that the launcher did not look into would get a stale or wrong binary, without a word."""

from typing import Any, NamedTuple

import pytest
import torch
import triton
import triton.language as tl

from tests.support import HINGE, plainest
from tkernels.catalog import OPS
from tkernels.catalog.spec import Sampler
from tkernels.launcher.execute import launch_kernel, recording
from tkernels.launcher.gpu import _traits
from tkernels.launcher.kernel import Kernel, Launch
from tkernels.launcher.plan import Plan, Problem
from tkernels.launcher.tilings import STREAMING, config
from tkernels.offline.compiler import compile_launch
from tkernels.perf.steps import launches_of

CPU = torch.device("cpu")


class Record(NamedTuple):
    operand: Any
    other: Any = None


@triton.jit
def first(value):
    return value


@triton.jit
def second(value):
    return -value


@triton.jit
def store_other(record):
    tl.store(record.operand, record.other)


@triton.jit
def store_through(formula, out):
    tl.store(out, formula.operand(1.0))


def launch(function, **arguments):
    plan = Plan((1,), config(1), "override", Problem((1,), torch.float64))
    launch_kernel(Kernel(function, STREAMING), plan, CPU, **arguments)


def test_a_binarys_key_has_the_types_alignment_and_functions_inside_records():
    memory = torch.empty(64)
    records = [
        Record((memory, 1)),
        Record((memory, 2)),
        Record((memory[1:], 1)),
        Record((memory.half(), 1)),
        Record((memory, 1), ()),
        Record((memory, 1), (memory,)),
        Record(first),
        Record(second),
    ]
    assert len({tuple(_traits([record])) for record in records}) == len(records)
    assert _traits([Record((memory, 3))]) == _traits([Record((memory[4:], 5))])


def test_a_launchs_tensors_are_found_at_any_depth():
    x, y, z = torch.empty(1), torch.empty(2), torch.empty(3)
    found = Launch(HINGE, None, CPU, {"reads": Record((x, 1), Record(y, ((), (z,)))), "count": 3}).tensors
    assert {name: len(tensor) for name, tensor in found.items()} == {
        "reads.operand": 1,
        "reads.other.operand": 2,
        "reads.other.other.1": 3,
    }


def test_a_float_in_a_record_is_float32_as_on_a_gpu():
    out = torch.zeros(1, dtype=torch.float64)
    launch(store_other, record=Record(out, 0.1))
    assert out.item() == torch.tensor(0.1).item() != 0.1
    with recording() as launches:
        launch(store_other, record=Record(out, 0.1))
    assert ".param .f32" in compile_launch(launches[0], "sm_90").text("ptx")


def test_each_function_in_a_record_gets_a_binary_of_its_own():
    with recording() as launches:
        for function in (first, second):
            launch(store_through, formula=Record(function, function), out=torch.empty(1))
    one, minus_one = (compile_launch(each, "sm_90").text("ttir") for each in launches)
    assert ("-1.0" in one, "-1.0" in minus_one) == (False, True)


@pytest.mark.parametrize(("name", "kernel"), [("hinge_loss", "hinge_loss"), ("cross_entropy", "cross_entropy_rows")])
def test_a_templates_binary_has_its_losss_name_and_few_parameters(name, kernel):
    case = plainest(OPS[name])
    launches = [x for _, x in launches_of(OPS[name], case.make(Sampler(torch.float32, "meta"), case.shape))]
    assert f".entry {kernel}(" in compile_launch(launches[0], "sm_90").text("ptx")
    assert max(len(x.kernel.function.arg_names) for x in launches) <= 16
