"""Write the recipe that covers the calls of a real step."""

import inspect
import os
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

import tkernels
from tkernels._settings import configure
from tkernels._torch import tree_leaves, tree_map_only
from tkernels.catalog import OPS
from tkernels.catalog.spec import Arguments, Op
from tkernels.launcher import execute
from tkernels.launcher.choose import table_key
from tkernels.launcher.plan import H100
from tkernels.launcher.tables import Key
from tkernels.perf import folders
from tkernels.tuning import recipes, tasks
from tkernels.tuning.recipes import Job

# These change no key, or the shape of a job stands for them.
_LEFT_OUT = ("normalizer", "grad_output", "inplace", "skip_ignored")

Call = tuple[Op, Callable[..., Any], Arguments]


@contextmanager
def recording(path: str | os.PathLike[str]) -> Iterator[None]:
    """Write a recipe for the ops that this thread calls in the block, with their shapes, types and options.

    Give it to `tkernels tune --recipe` or `tkernels bench --recipe`. If `path` holds a recipe, the calls that it lacks
    are added. Compiled code runs eagerly in the block. A launch that no recipe can reach gives a warning.

    Raises:
        ValueError: If `path` cannot be written, holds a file that is no recipe, or the block calls no op.
    """
    path = Path(path)
    folders.require_writable(path.parent)
    if path.exists():
        recipes.load(path)
    with torch.compiler.set_stance("force_eager"), _Watcher() as watcher:
        yield
    if not watcher.calls:
        raise ValueError(f"the block called no op of tkernels on this thread, so {path} was not written")
    jobs: dict[Job, set[Key]] = {}
    for call in watcher.calls.values():
        _cover(call, jobs)
    if jobs:
        recipes.add(path, jobs)


class _Watcher(TorchFunctionMode):
    """A patch or a model may hold the ops themselves, so each is found on the stack as it first looks at a tensor.

    Python's hooks for calls would do too, but only by taking the place of a profiler or a debugger.
    """

    def __init__(self) -> None:
        functions = [(op, getattr(home, op.name, None)) for op in OPS.values() for home in (tkernels, tkernels.fused)]
        self._watched = {inspect.unwrap(function).__code__: (op, function) for op, function in functions if function}
        self._entered: list[FrameType] = []
        self.calls: dict[str, Call] = {}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        frames = [frame for frame, _ in traceback.walk_stack(inspect.currentframe()) if frame.f_code in self._watched]
        for frame in frames:
            if frame not in self._entered:
                self._note(frame)
        self._entered = frames
        return function(*args, **(kwargs or {}))

    def _note(self, frame: FrameType) -> None:
        op, function = self._watched[frame.f_code]
        given = {name: frame.f_locals[name] for name in inspect.signature(function).parameters}
        arguments = tree_map_only(Tensor, lambda tensor: _on_meta(op, tensor), given)
        arguments |= {"skip_ignored": False} if "skip_ignored" in given else {}
        kind = repr((function, {name: value for name, value in arguments.items() if name not in _LEFT_OUT}))
        self.calls[kind] = op, function, arguments


def _on_meta(op: Op, tensor: Tensor) -> Tensor:
    kind, dtype = tensor.device.type, tensor.dtype
    if "matmul" in op.traits and dtype == torch.float32 and kind != "meta" and torch.is_autocast_enabled(kind):
        dtype = torch.get_autocast_dtype(kind)
    sketch = torch.empty_strided(tensor.shape, tensor.stride(), dtype=dtype, device="meta")
    return sketch.requires_grad_(tensor.requires_grad and torch.is_grad_enabled())


def _cover(call: Call, jobs: dict[Job, set[Key]]) -> None:
    """Add the cases that reach the call's keys, until no case reaches another."""
    op = call[0]
    missing = _keys_of_call(*call[1:]).difference(*jobs.values())
    reached: dict[Job, set[Key]] = {}
    for job in _likely_jobs(*call) if missing else ():
        reached[job] = _keys_of_job(job)
        # A linear head's other cases take thousands of small tiles to try.
        if missing <= reached[job]:
            break
    while reached and missing & reached[best := max(reached, key=lambda job: len(missing & reached[job]))]:
        jobs[best] = reached[best]
        missing -= reached[best]
    if missing:
        names = ", ".join(sorted({key.kernel for key in missing}))
        warnings.warn(f"no recipe reaches {names} as {op.name} was called; autotune=True would tune it", stacklevel=4)


def _likely_jobs(op: Op, function: Callable[..., Any], arguments: Arguments) -> list[Job]:
    defaults = {name: parameter.default for name, parameter in inspect.signature(function).parameters.items()}
    options = {
        name: tuple(value) if isinstance(value, list) else value
        for name, value in arguments.items()
        if name not in (*_LEFT_OUT, *op.differentiable) and recipes.is_option(value) and value != defaults[name]
    }
    if op.shape_of is None:
        shape = torch.broadcast_shapes(*[x.shape for x in arguments.values() if isinstance(x, Tensor)])
    else:
        shape = op.shape_of(arguments)
        options.pop("dim", None)
    trained = [name for name in op.differentiable if getattr(arguments[name], "requires_grad", False)]
    frozen = tuple(name for name in op.differentiable if trained and name not in trained)
    floats = [x.dtype for x in tree_leaves(arguments) if isinstance(x, Tensor) and x.is_floating_point()]
    dtype = floats[0] if floats else torch.float32
    return [Job(op.name, case, dtype, tuple(shape) or (1,), tuple(options.items()), frozen) for case in op.cases]


def _keys_of_call(function: Callable[..., Any], arguments: Arguments) -> set[Key]:
    with (
        configure(backend="triton", check=False, autotune=False),
        torch.enable_grad(),
        tasks.untuned(H100),
        execute.recording(this_thread_only=True) as launches,
    ):
        if values := [x for x in tree_leaves(function(**arguments)) if x is not None and x.requires_grad]:
            torch.autograd.backward(values, [torch.empty_like(value) for value in values])
    return {table_key(launch.kernel, launch.plan.problem) for launch in launches}


def _keys_of_job(job: Job) -> set[Key]:
    try:
        with torch.enable_grad():
            return {task.key for task in tasks.discover([recipes.tried(job)], H100)}
    except ValueError:
        return set()
