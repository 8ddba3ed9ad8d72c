"""A repeated call skips its checks and its planning, and must launch just what it would have with them."""

import functools
import gc
import sys
import weakref
from types import SimpleNamespace

import pytest
import torch
import triton
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import tkernels as tk
from scripts.gpu_visit.stub_driver import StubDriver
from tests.contract.test_layouts import LAYOUTS
from tests.support import HINGE, all_cases, map_tensors
from tkernels.catalog import OPS
from tkernels.catalog.spec import Sampler
from tkernels.launcher import gpu
from tkernels.launcher.choose import forget_plans, override, replays
from tkernels.launcher.execute import executing_with
from tkernels.launcher.replay import Replay
from tkernels.launcher.tilings import config
from tkernels.offline.compiler import active_driver


@pytest.fixture
def driver(monkeypatch):
    """A CPU tensor's device has no index, so this makes it the current one."""
    monkeypatch.setattr(torch.cuda, "current_device", type(None))
    monkeypatch.setattr(gpu, "REMEMBERS", True)
    stub = StubDriver()
    with active_driver(stub), executing_with(gpu.run_on_gpu), tk.configure(backend="triton", check=False):
        yield stub
    forget_plans()


@pytest.fixture
def launched(driver, monkeypatch):
    """Nothing is compiled: a binary is all that Triton would compile it for."""
    log = []

    class Binary(SimpleNamespace):
        def __getitem__(self, grid):
            return lambda *values, stream=None: log.append((self.key, grid, values))

    def run(function, grid, warmup, **named):
        values = [named[name] for name in function.arg_names]
        binary = Binary(key=(function, named["num_warps"], named["enable_fp_fusion"], *gpu._traits(values)))
        binary[(*grid, 1, 1)[:3]](*values)
        return binary

    monkeypatch.setattr(triton.JITFunction, "run", run)
    forget_plans()
    return log


def described(log, step, arguments):
    """The launches and results of a step. A tensor is its layout, and which argument or allocation it is."""
    log.clear()
    results = step(arguments)
    owners = {x.untyped_storage()._cdata: name for name, x in arguments.items() if torch.is_tensor(x)}

    def describe(value):
        if torch.is_tensor(value):
            owner = owners.setdefault(value.untyped_storage()._cdata, len(owners))
            return owner, value.dtype, value.shape, value.stride(), value.storage_offset()
        return [*map(describe, value)] if isinstance(value, tuple) else value

    return [(key, grid, describe(values)) for key, grid, values in log], describe(tuple(results))


CHANGES = {
    **{name: lambda given, change=change: map_tensors(change, given) for name, change in LAYOUTS.items()},
    "none": lambda given: given,
    "half": lambda given: map_tensors(lambda x: x.half() if x.is_floating_point() else x, given),
    "int32": lambda given: map_tensors(lambda x: x.int() if x.dtype == torch.int64 else x, given),
    "misaligned": lambda given: map_tensors(lambda x: x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x), given),
}
CASES = [(op, case) for op, case, _, _ in all_cases(lambda op: "variant" not in op.traits)]


@pytest.mark.parametrize(("op", "case"), CASES, ids=lambda value: getattr(value, "name", ""))
@given(data=st.data())
def test_a_repeated_call_launches_what_a_first_one_would(launched, op, case, data):
    """The examples share what is remembered, so a key that missed a difference would meet another's launches."""
    shape = (data.draw(st.sampled_from([case.shape[0], 16])), *case.shape[1:])
    options = {name: data.draw(st.sampled_from(x)) for name, x in op.options.items() if data.draw(st.booleans())}
    change, trains = data.draw(st.sampled_from(list(CHANGES))), data.draw(st.booleans()) and op.differentiable

    def step(arguments):
        if trains:
            value = op.function(**arguments | {name: arguments[name].requires_grad_() for name in op.differentiable})
            return value, *torch.autograd.grad(value, [arguments[x] for x in op.differentiable], torch.ones_like(value))
        return value if isinstance(value := op.function(**arguments), tuple) else (value,)

    def fresh():
        return CHANGES[change](case.make(Sampler(torch.float32, "cpu"), shape) | options)

    with executing_with(lambda launch: gpu.run_on_gpu(launch)):
        expected = described(launched, step, fresh())
    for _ in range(3):
        assert described(launched, step, fresh()) == expected


def test_a_tensor_in_two_roles_is_not_taken_for_the_rule(launched):
    x, y = torch.ones(333), torch.ones(333)
    for _ in range(3):
        tk.hinge_loss(x, x, margin=0.125)
    for _ in range(3):
        tk.hinge_loss(x, y, margin=0.125)
        reads = launched[-1][2][0]
        assert (reads[0][0] is x, reads[1][0] is y) == (True, True)


def test_a_new_override_setting_or_kind_of_argument_is_heeded(launched, monkeypatch):
    x, bad = torch.ones(9000), torch.full((9000,), 7.0)
    for _ in range(3):
        tk.hinge_loss(x, bad, squared=True)
    with override(HINGE, config(1, BLOCK=1024)):
        tk.hinge_loss(x, bad, squared=True)
    assert launched[-2][1] == (9, 1, 1)
    with tk.configure(check=True), pytest.raises(ValueError, match=r"target\[0\] is 7"):
        tk.hinge_loss(x, bad, squared=True)
    with tk.configure(backend="reference"), pytest.raises(RuntimeError, match="target holds a bad value"):
        tk.hinge_loss(x, bad, squared=True)
    with pytest.raises(ValueError, match="target must have input's shape"):
        tk.hinge_loss(x, bad[:, None], squared=True)
    tk.mean(x, dim=0)
    with pytest.raises(TypeError, match="dim must be an integer"):
        tk.mean(x, dim=False)


def test_a_watched_call_lets_go_of_its_tensors(launched):
    def step():
        logits = torch.zeros(64, 1000, requires_grad=True)
        tk.cross_entropy(logits, torch.zeros(64, dtype=torch.long)).backward()
        launched.clear()
        return weakref.ref(logits.untyped_storage()), weakref.ref(logits.grad.untyped_storage())

    # A first call imports, and that leaves cycles of its own.
    step(), forget_plans(), gc.disable()
    try:
        assert [memory() for _ in range(3) for memory in step()] == [None] * 6
    finally:
        gc.enable()
    assert all(isinstance(replay, Replay) for replay in replays.values())


def test_selective_checkpointing_meets_the_same_ops_in_both_passes(launched):
    keep_products = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    hidden, head = torch.randn(32, 8), torch.randn(50, 8, requires_grad=True)

    def loss(states):
        return tk.cross_entropy(states @ head.T, torch.zeros(8, dtype=torch.long))

    sum(checkpoint(loss, part, use_reentrant=False, context_fn=keep_products) for part in hidden.chunk(4)).backward()
    # Each part launches in its forward, its recomputation and its backward.
    assert len(launched) == 4 * 3


def test_an_untested_triton_gets_its_own_call_every_time(launched, monkeypatch):
    monkeypatch.setattr(gpu, "REMEMBERS", False)
    run, calls = triton.JITFunction.run, []
    monkeypatch.setattr(triton.JITFunction, "run", lambda *args, **named: (calls.append(1), run(*args, **named))[1])
    for _ in range(4):
        tk.hinge_loss(torch.ones(333), torch.ones(333))
    assert len(calls) == len(launched) == 4


def test_checks_stay_on_for_a_repeated_call(interpreted):
    target = torch.tensor([0, 1])
    with tk.configure(check=True):
        for _ in range(3):
            tk.nll_loss(torch.zeros(2, 3), target)
        with pytest.raises(IndexError, match=r"target\[1\] is 3"):
            tk.nll_loss(torch.zeros(2, 3), 3 * target)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "case", "shape", "most"),
    [
        ("hinge_loss", "float labels", (4096,), 150),
        ("mean", "whole", (4096,), 120),
        ("nll_loss", "rows", (64, 64), 150),
        ("cross_entropy", "rows", (64, 64), 225),
        ("ssd_loss", "from boxes", (2, 37, 65), 470),
    ],
)
def test_python_calls_of_a_repeated_step(driver, name, case, shape, most):
    """They include those of torch's autograd, and of Triton's launcher."""
    op, events, grad_output = OPS[name], [], torch.ones(())
    arguments = op.cases[case].make(Sampler(torch.float32, "cpu"), shape)
    for _ in range(2):
        op.step(op.function, arguments, grad_output)
    sys.setprofile(lambda frame, event, _: events.append(event))
    try:
        op.step(op.function, arguments, grad_output)
    finally:
        sys.setprofile(None)
    assert events.count("call") <= most
    assert all(isinstance(replay, Replay) for replay in replays.values())
