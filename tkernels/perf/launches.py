"""The launches that a call would make."""

import torch

from tkernels._settings import configure
from tkernels.launcher.execute import recording
from tkernels.launcher.kernel import Launch
from tkernels.ops.spec import Arguments, Op


def launches_of(op: Op, arguments: Arguments) -> list[tuple[str, Launch]]:
    """Each launch with its pass: "forward", "backward" or "fused". None runs, so meta tensors will do."""
    leaves = {name: arguments[name].detach().requires_grad_() for name in op.differentiable}
    passes = {}
    with configure(backend="triton", check=False, autotune=False):
        with recording() as passes["forward"]:
            value = op.function(**{**arguments, **leaves})
        if leaves:
            with recording() as passes["backward"]:
                torch.autograd.grad(value, list(leaves.values()), torch.empty_like(value))
        if op.fused is not None:
            with recording() as passes["fused"]:
                op.fused(**arguments)
    return [(name, launch) for name, launches in passes.items() for launch in launches]
