"""What the kernels do and leave undone, counted in the interpreter and read from the compiled code."""

import re
import struct
from collections import Counter

import pytest
import torch
import triton
from triton.runtime.interpreter import InterpreterBuilder

import tkernels as tk
from tkernels.catalog import OPS
from tkernels.catalog.spec import Sampler
from tkernels.launcher.execute import recording
from tkernels.offline.compiler import compile_launch
from tkernels.ops.gamma import borders, coefficients
from tkernels.perf.steps import launches_of

BRANCHES = {"small": (0.5, 0.5), "temme": (30.0, 31.0), "series": (3.0, 0.5), "fraction": (3.0, 20.0)}


@pytest.fixture
def operations(interpreted, monkeypatch):
    """Counts the floating-point multiplications and divisions that a call interprets."""
    counts = Counter()

    def counting(name, original):
        return lambda *operands: counts.update([name]) or original(*operands)

    for name in ("create_fmul", "create_fdiv"):
        monkeypatch.setattr(InterpreterBuilder, name, counting(name, getattr(InterpreterBuilder, name)))

    def count(function, points, requires_grad=(False, False)):
        counts.clear()
        function(*map(torch.Tensor.requires_grad_, map(torch.tensor, zip(*points, strict=True)), requires_grad))
        return counts.copy()

    return count


def test_a_block_runs_only_the_branches_that_it_needs(operations):
    everything = operations(tk.gammaincc, BRANCHES.values())
    depths = borders.SMALL_DEPTH, borders.TEMME_DEPTH, borders.SERIES_DEPTH, borders.FRACTION_DEPTH
    for skipped, (depth, _) in zip(BRANCHES, depths, strict=True):
        rest = operations(tk.gammaincc, [point for name, point in BRANCHES.items() if name != skipped])
        assert everything.total() - rest.total() >= 2 * depth


def test_steps_do_not_grow_with_the_shape(operations):
    assert operations(tk.gammaincc, [(1e7, 1e7)]) == operations(tk.gammaincc, [(10.0, 10.0)]) != Counter()


@pytest.mark.parametrize("branch", BRANCHES)
def test_the_slope_in_a_is_computed_only_on_request(operations, branch):
    value, by_x, by_a = (
        operations(tk.gammaincc, [BRANCHES[branch]], wanted).total()
        for wanted in ((False, False), (False, True), (True, False))
    )
    assert by_x <= value + 1
    assert by_a >= value + 20


def test_observed_times_need_no_tail(operations):
    def loss(event):
        return lambda a, time: tk.gamma_nll_loss(a, 1.0, time, torch.tensor(event))

    assert operations(loss(True), BRANCHES.values()).total() < operations(loss(False), BRANCHES.values()).total() / 3


def float64_launch(function, inputs):
    tensor = torch.empty(4099, dtype=torch.float64, device="meta", requires_grad=True)
    with tk.configure(backend="triton"), recording() as launches:
        function(*inputs(tensor))
    return launches[0]


@pytest.mark.slow
@pytest.mark.versions
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_weights_with_censoring_do_not_spill(dtype):
    op = OPS["gamma_nll_loss"]
    arguments = op.cases["censored"].make(Sampler(dtype, "meta"), (2**22 + 1,))
    (_, forward), *_ = launches_of(op, arguments | {"weight": torch.empty_like(arguments["time"])})
    assert compile_launch(forward, "sm_90").spill_bytes == 0


@pytest.mark.slow
@pytest.mark.versions
@pytest.mark.parametrize(
    ("function", "inputs"),
    [
        (tk.log_gammaincc, lambda tensor: (tensor, 0.1)),
        (tk.gammaincc, lambda tensor: (0.1, tensor)),
        (tk.gamma_nll_loss, lambda tensor: (tensor, 0.1, 0.3, tensor.bool())),
    ],
    ids=["log_gammaincc", "gammaincc", "gamma_nll_loss"],
)
def test_float64_code_rounds_no_constant_or_argument_to_float32(function, inputs):
    binary = compile_launch(float64_launch(function, inputs), "sm_90")
    # The one known spill: Triton 3.9's ptxas gives up two registers here to fit one more block on a multiprocessor.
    assert binary.spill_bytes <= (8 if function is tk.log_gammaincc and triton.__version__.startswith("3.9") else 0)
    code = binary.text("ttir")
    assert "truncf" not in code
    assert not re.search(r"%\w+: f32", code)

    def parse(text):
        return struct.unpack(">d", bytes.fromhex(text[2:]))[0] if text.startswith("0x") else float(text)

    constants = {parse(text) for text in re.findall(r"arith.constant (?:dense<)?([-+.\w]+)>? : \S*f64", code)}
    assert {*coefficients.STIRLING[1], *coefficients.ERFCX[1], *coefficients.TEMME[1:]} <= constants
    # A float64 constant that was rounded on its way fills most of a float32's significand, and none of the rest.
    fractions = {constant: int.from_bytes(struct.pack(">d", constant)) % 2**52 for constant in constants}
    assert [c for c, bits in fractions.items() if bits % 2**29 == 0 and bits % 2**42] == []
    narrow = re.findall(r"arith.constant (?:dense<)?([-+.\w]+)>? : \S*f32", code)
    assert all(text.startswith("0x") or (16 * float(text)).is_integer() for text in narrow), narrow


@pytest.mark.slow
@pytest.mark.versions
@pytest.mark.parametrize("name", ["gammaincc", "gamma_nll_loss"])
def test_both_slopes_take_at_most_80_registers(name):
    case = next(iter(OPS[name].cases.values()))
    (_, forward), *_ = launches_of(OPS[name], case.make(Sampler(torch.float32, "meta"), (2**24,)))
    binary = compile_launch(forward, "sm_90")
    assert (binary.registers <= 80, binary.spill_bytes) == (True, 0)
