import torch

from scripts.gpu_visit.fake_timer import FAKE_GPU
from tkernels.offline.compiler import TARGETS
from tkernels.offline.machine_code import NvidiaBinary
from tkernels.tuning import tasks
from tkernels.tuning.recipes import Job

SM_90 = TARGETS["sm_90"]


def screen(target=SM_90):
    task, outcome = next(iter(tasks.discover([Job("mean", "whole", torch.float32, (4096,))], FAKE_GPU).items()))
    return tasks.screen(task, outcome.candidates[0], target, FAKE_GPU)


def test_each_key_is_one_task_however_many_jobs_reach_it():
    jobs = [Job("hinge_loss", "float labels", torch.float32, (size,)) for size in (10**6, 900_000)]
    assert [(task.key.kernel, task.key.variant, task.passes) for task in tasks.discover(jobs, FAKE_GPU)] == [
        ("hinge_loss", "", "forward+backward"),
        ("finish_loss", "", "forward+backward"),
        ("from_byte_grads", "", "forward+backward"),
        ("hinge_loss", "gradient", "fused"),
        ("finish_loss", "", "fused"),
    ]


def test_a_forward_that_needs_no_gradient_is_tuned_too():
    found = tasks.discover([Job("gammaincc", "mixed", torch.float32, (10**6,))], FAKE_GPU)
    assert ("value", "forward") in [(task.key.variant, task.passes) for task in found]


def test_odd_and_even_lengths_of_a_bucket_share_their_keys():
    even, odd = (
        tasks.discover([Job("mean", "whole", torch.float32, (size,))], FAKE_GPU) for size in (10**6, 10**6 + 1)
    )
    assert [task.key for task in even] == [task.key for task in odd]


def test_screening_says_why_a_candidate_fell(monkeypatch):
    assert screen().status == "screened"
    cramped = screen(SM_90._replace(shared_bytes=0))
    assert (cramped.status, "bytes of shared memory" in cramped.note) == ("too large", True)
    monkeypatch.setattr(NvidiaBinary, "spill_bytes", 24)
    assert (screen().status, screen().note) == ("spills", "24 bytes a thread")
    monkeypatch.setattr(tasks, "compile_launch", lambda launch, target: 1 / 0)
    assert (screen().status, screen().note) == ("does not compile", "ZeroDivisionError: division by zero")
