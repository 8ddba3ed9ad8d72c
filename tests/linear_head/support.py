"""Steps through the linear heads: counted on meta tensors, and run in a schedule that the test picks."""

import contextlib
from typing import NamedTuple

import torch

import tkernels as tk
from tkernels.offline.meter import Meter
from tkernels.templates.linear_head import planner
from tkernels.templates.linear_head.template import planning

BFLOAT16, MB = torch.bfloat16, 10**6
LLAMA, GEMMA, GPT2 = (4096, 128256), (1152, 262144), (768, 50257)
QWEN_SMALL, QWEN_06B, QWEN_8B = (896, 151936), (1024, 151936), (4096, 151936)


class Count(NamedTuple):
    over_floor: int
    matmuls: float
    launches: int
    plans: list


def sketch(*shape, dtype=BFLOAT16):
    return torch.empty(shape, dtype=dtype, device="meta")


@contextlib.contextmanager
def autocast(dtype=BFLOAT16):
    """Meta tensors follow CUDA's, which torch.autocast refuses to switch on without a GPU."""
    previous = torch.get_autocast_dtype("cuda")
    torch.set_autocast_dtype("cuda", dtype or previous), torch.set_autocast_enabled("cuda", dtype is not None)
    try:
        yield
    finally:
        torch.set_autocast_dtype("cuda", previous), torch.set_autocast_enabled("cuda", False)


def counted(loss, input, weight, trained=("input", "weight"), bias=None, **options):
    """`loss` takes the input, the head and the labels, and gives one tensor or several."""
    given = {"input": input, "weight": weight, "bias": bias}
    leaves = [given[name].requires_grad_() for name in trained]
    target = sketch(*input.shape[:-1], dtype=torch.long)
    options |= {} if bias is None else {"linear_bias": bias}
    with tk.configure(backend="triton", check=False), planning() as plans, Meter() as meter:
        values = loss(input, weight, target, **options)
        if leaves:
            values = values if isinstance(values, tuple) else (values,)
            torch.autograd.grad(values, leaves, [value.detach() for value in values])
    assert meter.syncs == 0
    over_floor = meter.peak_bytes - sum(leaf.nbytes for leaf in leaves)
    return Count(over_floor, meter.matmul_flops / max(2 * input.numel() * len(weight), 1), meter.launches, plans)


def cross_entropy(input, weight, target, **options):
    return tk.linear_cross_entropy(input, weight, target, **{"reduction": "sum", **options})


def log_probs(input, weight, target, **options):
    return tk.linear_token_stats(input, weight, target, **options).log_prob


def with_entropy(input, weight, target, **options):
    options = {"stats": ["entropy"], "used_in_loss": ["log_prob", "entropy"], **options}
    return tuple(tk.linear_token_stats(input, weight, target, **options)[:2])


def distilled(hidden, tokens, classes, dtype=BFLOAT16):
    """From a teacher that exists already, and so is not counted."""
    teacher = tk.LinearTeacher(sketch(tokens, hidden, dtype=dtype), sketch(classes, hidden, dtype=dtype))
    return lambda input, weight, target, **options: tk.linear_distill_loss(input, weight, teacher, target, **options)


def forcing(monkeypatch, name):
    """Makes the planner take one of its options, wherever that applies. The budget then only sizes it."""
    monkeypatch.setattr(planner, "MIN_ROWS", 1)
    choose = planner.choose.__wrapped__

    def chosen(work, budget):
        cast = choose(work, budget).cast
        in_forward = work.is_cross_entropy and work.has_one_grad and any(work.wanted) and work.tokens > 0
        if name in ("keeping", "adding") and not in_forward:
            return choose(work, budget)
        plan = getattr(planner._Candidates(work, budget, cast, None), name)()
        plan = plan[-1] if isinstance(plan, list) and plan else plan
        return plan._replace(cast=cast) if plan else choose(work, budget)

    monkeypatch.setattr(planner, "choose", chosen)
