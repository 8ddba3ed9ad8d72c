import contextlib
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tkernels as tk
from tkernels import _settings
from tkernels.launcher.execute import recording


def runs_kernels():
    with recording() as launches:
        tk.mean(torch.ones(2))
    return bool(launches)


def is_checked():
    with pytest.raises((ValueError, RuntimeError), match="a hinge label is") as stopped:
        tk.hinge_loss(torch.zeros(1), torch.tensor([2]))
    return stopped.type is ValueError


def test_cpu_tensors_get_the_reference_and_checks_by_default():
    assert not runs_kernels()
    assert is_checked()


def test_variables_set_the_defaults_and_configure_overrides_them(monkeypatch):
    monkeypatch.setenv("TKERNELS_BACKEND", " Triton")
    monkeypatch.setenv("TKERNELS_CHECK", "0")
    assert (runs_kernels(), is_checked()) == (True, False)
    with tk.configure(backend="auto", check=True):
        assert (runs_kernels(), is_checked()) == (False, True)
    assert (runs_kernels(), is_checked()) == (True, False)


def test_a_plain_call_stays_and_a_block_restores_even_after_an_error():
    with tk.configure(backend="auto"):
        tk.configure(backend="triton")
        with pytest.raises(KeyError), tk.configure(backend="reference"):
            raise KeyError
        assert runs_kernels()
    assert not runs_kernels()


def test_a_bad_value_is_named_and_changes_nothing(monkeypatch):
    with pytest.raises(ValueError, match=r"unknown check 'often'; the known ones are"):
        tk.configure(backend="triton", check="often")
    assert not runs_kernels()
    monkeypatch.setenv("TKERNELS_BACKEND", "cuda")
    with pytest.raises(ValueError, match="unknown TKERNELS_BACKEND 'cuda'; the known ones are 'auto', 'triton',"):
        runs_kernels()


def test_a_compiled_function_follows_the_settings():
    torch.compiler.reset()
    compiled = torch.compile(tk.mean, backend="aot_eager", fullgraph=True)
    for backend, launches in (("reference", 0), ("triton", 1), ("reference", 0)):
        with tk.configure(backend=backend), recording() as recorded:
            compiled(torch.ones(2))
        assert len(recorded) == launches


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
def test_blocks_that_overlap_in_threads_leave_the_settings_as_they_were(order):
    values = [False, True, False]
    with contextlib.ExitStack() as stack:
        threads = [stack.enter_context(ThreadPoolExecutor(1)) for _ in values]
        blocks = [x.submit(tk.configure, check=value).result() for x, value in zip(threads, values, strict=True)]
        still_open = [0, 1, 2]
        for index in order:
            assert is_checked() == values[still_open[-1]]
            threads[index].submit(blocks[index].__enter__).result()
            threads[index].submit(blocks[index].__exit__, None, None, None).result()
            still_open.remove(index)
    assert _settings.check() is None


def test_a_block_may_stand_in_a_compiled_function():
    def unchecked(scores, labels):
        with tk.configure(check=False):
            return tk.hinge_loss(scores, labels)

    torch.compiler.reset()
    with pytest.raises(RuntimeError, match="target holds a bad value"):
        torch.compile(unchecked, backend="aot_eager", fullgraph=True)(torch.zeros(1), torch.tensor([2]))
    assert is_checked()
