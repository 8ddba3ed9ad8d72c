import math
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter

import tkernels as tk
from tests.offline.toys import apply, launch, launch_copy
from tkernels.launcher.execute import recording
from tkernels.offline.compiler import compile_launch


def applied(function, left, right, dtype=None):
    out = torch.empty_like(left, dtype=dtype)
    launch(apply, left=left, right=right, out=out, FUNCTION=function, COUNT=len(left))
    return out


@triton.jit
def arithmetic(x, y):
    return tl.where(x > y, -x * y, x + y)


@triton.jit
def total(x, y):
    return x.sum() + 0 * y


@triton.jit
def rounded(x, y):
    return x.to(tl.bfloat16, fp_downcast_rounding="rtne")


@triton.jit
def product(x, y):
    return tl.dot(x.reshape(16, 16), y.reshape(16, 16)).reshape(256)


@triton.jit
def plain_maximum(x, y):
    return tl.maximum(x, y)


@triton.jit
def nan_maximum(x, y):
    return tl.maximum(x, y, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def exponential(x, y):
    return tl.exp(x)


@triton.jit
def square_plus(x, y):
    return tl.fma(x, x, y)


@triton.jit
def scalars(out, plain, annotated: tl.float64, large):
    tl.store(out, tl.full((), 1, tl.float64) * plain)
    tl.store(out + 1, annotated)
    tl.store(out + 2, large + large)


@triton.jit
def masked_lane(source, out):
    lane = tl.arange(0, 2)
    tl.store(out + lane, tl.load(source + lane, lane < 1))


@triton.jit
def promised(x, y):
    return tl.max_contiguous(tl.multiple_of(x, 4), 4) + tl.max_constancy(y, 4)


@pytest.mark.parametrize(
    ("x", "y", "hint"),
    [
        ([5, 6, 7, 8], [0, 0, 0, 0], "multiple_of"),
        ([4, 8, 12, 16], [0, 0, 0, 0], "max_contiguous"),
        ([4, 5, 6, 7], [0, 0, 0, 1], "max_constancy"),
    ],
)
def test_a_false_promise_to_the_compiler_raises(x, y, hint):
    assert applied(promised, torch.arange(4, 8), torch.ones(4, dtype=torch.int64)).tolist() == [5, 6, 7, 8]
    with pytest.raises(triton.runtime.errors.InterpreterError, match=f"{hint} is false"):
        applied(promised, torch.tensor(x), torch.tensor(y))


def test_float32_rounds_to_the_nearest_bfloat16():
    ties = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, math.inf, -3.4e38, math.nan, 1e-40, -0.0, 65536.0])
    values = torch.cat([ties, torch.randn(4088, generator=torch.Generator().manual_seed(0))])
    stored = torch.empty(4096, dtype=torch.bfloat16)
    launch_copy(values, stored, count=4096, block=4096)
    for actual in (stored, applied(rounded, values, values, torch.bfloat16)):
        torch.testing.assert_close(actual, values.bfloat16(), rtol=0, atol=0, equal_nan=True)


def test_bfloat16_arithmetic_is_torchs():
    x, y = torch.randn(2, 256, generator=torch.Generator().manual_seed(0)).bfloat16()
    assert torch.equal(applied(arithmetic, x, y), torch.where(x > y, -x * y, x + y))
    assert applied(total, x, y)[0] == x.sum()
    expected = x.float().view(16, 16) @ y.float().view(16, 16)
    torch.testing.assert_close(applied(product, x, y, torch.float32), expected.flatten())


def test_a_plain_maximum_drops_nan_as_a_gpu_does():
    x, zeros = torch.tensor([math.nan, 1.0]), torch.zeros(2)
    assert applied(plain_maximum, x, zeros).tolist() == [0, 1]
    assert applied(nan_maximum, x, zeros).isnan().tolist() == [True, False]


def test_fma_rounds_once():
    x = torch.tensor([1 + 2**-20])
    assert applied(square_plus, x, -x * x).item() == 2**-40


def test_exp_rounds_its_exponent_as_the_compiled_code_does():
    x = torch.linspace(-80, 80, 128)
    with recording() as launches:
        applied(exponential, x, x)
    ptx = compile_launch(*launches, "sm_90").text("ptx")
    assert re.search(r"mul.f32\s+(%\w+), %\w+, 0f3FB8AA3B;\s+ex2\S+\s+%\w+, \1;", ptx)
    torch.testing.assert_close(applied(exponential, x, x), (x * math.log2(math.e)).exp2(), rtol=3e-7, atol=0)


def test_scalar_arguments_have_their_gpu_types():
    out = torch.empty(3, dtype=torch.float64)
    launch(scalars, out=out, plain=0.1, annotated=0.1, large=2**31 + 1)
    assert out.tolist() == [torch.tensor(0.1).item(), 0.1, 2**32 + 2]


def test_masked_lanes_are_poisoned():
    out = torch.zeros(2)
    launch(masked_lane, source=torch.ones(2), out=out)
    assert out.isnan().tolist() == [False, True]


def test_launch_options_reach_the_grid_executor(interpreted, monkeypatch):
    seen = []
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", lambda self, **named: seen.append((self.grid, named)))
    tk.hinge_loss(torch.zeros(4096), torch.zeros(4096))
    ((grid, named),) = seen
    assert (grid, named["BLOCK"], named["num_warps"], named["num_stages"]) == ((1,), 4096, 8, 1)


def test_no_patch_outlives_a_launch_even_one_that_fails():
    owners = [
        tl,
        tl.core,
        tl.math,
        tl.tensor,
        triton.JITFunction,
        interpreter,
        interpreter.InterpreterBuilder,
    ]
    before = [dict(vars(owner)) for owner in owners]
    with pytest.raises(triton.runtime.errors.InterpreterError):
        launch_copy(torch.zeros(3), torch.zeros(3), block=3)
    assert [
        [name for name in old if vars(owner)[name] is not old[name]] for owner, old in zip(owners, before, strict=True)
    ] == [[]] * len(owners)


def test_threads_take_turns(interpreted):
    with ThreadPoolExecutor(4) as pool:
        means = pool.map(lambda value: tk.mean(torch.full((9000,), float(value))).item(), range(8))
    assert list(means) == list(range(8))
