import json
import threading
import warnings

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import tkernels as tk
from scripts.gpu_visit.fake_timer import FAKE_GPU, FakeGpuTimer
from tkernels.launcher import tables
from tkernels.launcher.choose import forget_plans
from tkernels.launcher.execute import recording
from tkernels.launcher.plan import planning_for
from tkernels.tuning import first_use


class Counting(FakeGpuTimer):
    timings = 0

    def device_us(self, step, milliseconds):
        self.timings += 1
        return super().device_us(step, milliseconds)


@pytest.fixture
def timer(interpreted, monkeypatch, tmp_path):
    timer = Counting()
    monkeypatch.setenv("TKERNELS_AUTOTUNE", "1")
    monkeypatch.setenv("TKERNELS_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(first_use, "timer_for", lambda device: timer)
    monkeypatch.setattr(first_use, "SECONDS_PER_BUCKET", 0)
    monkeypatch.setattr(first_use, "_attempted", set())
    monkeypatch.setattr(first_use, "_settled_signatures", set())
    # The one rival that always runs is then the faster.
    monkeypatch.setattr(timer, "made_up_us", lambda launch: 9 * (launch.plan.keywords == HEURISTIC))
    with planning_for(FAKE_GPU):
        yield timer
    forget_plans()


HEURISTIC = {"BLOCK": 2048, "num_warps": 4, "num_ctas": 1, "num_stages": 1}


def loss(length):
    scores = torch.full((length,), 0.25)
    value = tk.hinge_loss(scores, torch.ones(length))
    assert (value.item(), scores.unique().tolist()) == (0.75, [0.25])


def planned(length):
    with tk.configure(autotune=False), recording() as launches:
        tk.hinge_loss(torch.empty(length), torch.empty(length))
    return launches[0].plan


def test_a_bucket_is_tuned_once_and_serves_nearby_lengths(timer):
    loss(600)
    assert (planned(1000).source, planned(1000).keywords != HEURISTIC) == ("user cache", True)
    assert len(json.loads(tables.user_table(FAKE_GPU).read_text())["entries"]) == 1
    spent = timer.timings
    loss(600), loss(777)
    assert timer.timings == spent > 0


def test_nothing_is_tuned_unless_asked_or_during_capture(timer, monkeypatch):
    with tk.configure(autotune=False):
        loss(600)
    with monkeypatch.context() as patch:
        patch.setattr(timer, "is_capturing", lambda: True)
        loss(600)
    assert timer.timings == 0
    loss(600)
    assert timer.timings > 0


def test_cpu_tensors_are_not_tuned_even_behind_a_number(interpreted):
    with tk.configure(autotune=True):
        assert tk.gammaincc(2.0, torch.zeros(1)) == 1
    assert first_use.timer_for(torch.device("cpu")) is None


def test_what_another_rank_has_stored_is_not_tuned_again(timer):
    loss(600)
    spent = timer.timings
    tables.read(tables.user_table(FAKE_GPU)).clear()
    forget_plans(), first_use._attempted.clear(), first_use._settled_signatures.clear()
    loss(600)
    assert (timer.timings, planned(600).source) == (spent, "user cache")


def test_a_damaged_cache_warns_once_is_left_alone_and_training_goes_on(timer):
    tables.user_table(FAKE_GPU).write_text("{ half a fi")
    with warnings.catch_warnings(record=True, action="always") as caught:
        loss(600), loss(300)
    assert [tables.user_table(FAKE_GPU).name in str(warning.message) for warning in caught] == [True]
    assert tables.user_table(FAKE_GPU).read_text() == "{ half a fi"
    assert planned(600).source == "user cache"


def test_a_failure_while_tuning_warns_once_and_training_goes_on(timer, monkeypatch):
    def out_of_memory(step, milliseconds):
        raise torch.OutOfMemoryError("no room")

    monkeypatch.setattr(timer, "device_us", out_of_memory)
    with pytest.warns(UserWarning, match="could not tune hinge_loss: OutOfMemoryError: no room") as caught:
        loss(600), loss(601)
    assert (len(caught), planned(600).source) == (1, "heuristic")


def test_looking_at_a_call_never_swallows_another_threads_launches(interpreted):
    results = []
    with recording(this_thread_only=True) as launches:
        thread = threading.Thread(target=lambda: results.append(tk.mean(torch.ones(3)).item()))
        thread.start()
        thread.join()
    assert (results, launches) == ([1], [])


def test_a_bucket_that_only_borrows_an_entry_is_tuned_too(timer):
    loss(20_000)
    assert planned(40_000).origin == "user cache (bucket [32768])"
    loss(40_000)
    assert planned(40_000).origin == "user cache"


class RealProducts(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += op is torch.ops.aten.mm.out and not args[0].is_meta
        return op(*args, **(kwargs or {}))


@pytest.mark.slow
def test_a_new_token_count_runs_the_linear_losss_products_once(timer):
    def products_for(tokens):
        with RealProducts() as products:
            tk.linear_cross_entropy(torch.ones(tokens, 4), torch.ones(8, 4), torch.zeros(tokens, dtype=torch.long))
        return products.count

    products_for(5)
    assert products_for(6) == 1
