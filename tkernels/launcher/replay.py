"""Repeat a call's allocations and launches, without working them out again.

The second time that a call comes with one key, it is watched. If it only allocates and launches, what it did is kept
as a table of values, in which the next call's tensors take the place of this one's.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tkernels import _torch
from tkernels._torch import TorchDispatchMode
from tkernels._triton import triton
from tkernels.launcher import execute, gpu
from tkernels.launcher.choose import replays
from tkernels.launcher.kernel import Launch

MAX_KEYS = 4096
SEEN, CANNOT = "seen", "cannot"
ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}

Compute = Callable[..., list[Tensor]]


class Replay(NamedTuple):
    """The table holds the call's arguments, the allocations, the constants and then the tuples, which index it."""

    device: torch.device
    allocations: list[tuple[torch.Size, tuple[int, ...], torch.dtype]]
    constants: list[Any]
    tuples: list[list[int]]
    launches: list[tuple[Callable[..., None], int]]
    outputs: list[int]


def call(compute: Compute, arguments: Sequence[Any]) -> list[Tensor]:
    """compute(*arguments), whose launches must follow from its tensors' layouts and its other arguments' values."""
    key: list[Any] = [compute]
    for value in arguments:
        if isinstance(value, Tensor):
            device = value.device
            key.append((device, value.dtype, value.shape, value.stride(), value.data_ptr() % 16))
        elif isinstance(value, tuple) and Tensor in map(type, value):
            # A number that torch.compile has made a tensor. A key would keep it alive, and never come again.
            return compute(*arguments)
        else:
            key.append(value)
    # A dispatch mode must see the same ops in every call: selective checkpointing matches them one by one.
    if not execute.reaches_gpu(device) or _torch.in_dispatch_mode():
        return compute(*arguments)
    replay = replays.get(whole_key := tuple(key))
    if isinstance(replay, Replay):
        table = [*arguments]
        for shape, strides, dtype in replay.allocations:
            table.append(torch.empty_strided(shape, strides, dtype=dtype, device=replay.device))
        table += replay.constants
        for indices in replay.tuples:
            table.append(tuple(map(table.__getitem__, indices)))
        stream = triton.runtime.driver.active.get_current_stream(device.index)
        for run, index in replay.launches:
            run(*table[index], stream=stream)
        return list(map(table.__getitem__, replay.outputs))
    if replay is SEEN:
        outputs, replays[whole_key] = _watch(compute, arguments, device)
        return outputs
    if len(replays) >= MAX_KEYS:
        replays.clear()
    replays.setdefault(whole_key, SEEN)
    return compute(*arguments)


class _Watcher(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.allocations: list[Tensor] = []
        self.only_allocates = True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        name = op.overloadpacket.__name__
        if name == "detach" and self.allocations and args[0] is self.allocations[-1]:
            # torch hands out an alias of a new tensor that something else holds.
            self.allocations[-1] = result
        elif name not in ALLOCATIONS and name != "promote_types":
            # Holding on to a matmul's workspaces would raise the peak.
            self.only_allocates = False
            self.allocations = []
        elif self.only_allocates and name in ALLOCATIONS and not result.is_meta:
            self.allocations.append(result)
        return result


def _watch(compute: Compute, arguments: Sequence[Any], device: torch.device) -> tuple[list[Tensor], Replay | str]:
    launches: list[Launch] = []

    def run(launch: Launch) -> None:
        run_now(launch)
        if watcher.only_allocates:
            launches.append(launch)

    with execute.executing_with(run, this_thread_only=True) as run_now, _Watcher() as watcher:
        outputs = compute(*arguments)
    given = [value for value in arguments if isinstance(value, Tensor)]
    # One tensor in two roles would hide which of them a launch reads.
    if len(set(map(id, given))) < len(given):
        return outputs, SEEN
    if not watcher.only_allocates or any(tensor.device != device for tensor in (*given, *watcher.allocations)):
        return outputs, CANNOT
    try:
        return outputs, _tabulate(arguments, watcher.allocations, [gpu.bound(x) for x in launches], outputs, device)
    except KeyError:
        return outputs, CANNOT


def _tabulate(
    arguments: Sequence[Any],
    allocations: list[Tensor],
    launches: list[tuple[Callable[..., None], tuple[Any, ...]]],
    outputs: list[Tensor],
    device: torch.device,
) -> Replay:
    """It raises KeyError for a tensor that is neither given nor allocated."""
    places = {id(value): index for index, value in enumerate((*arguments, *allocations)) if isinstance(value, Tensor)}
    constants: list[Any] = []
    tuples: list[tuple[Any, ...]] = []
    for _, values in launches:
        _collect(values, constants, tuples)
    for index, value in enumerate((*constants, *tuples), len(arguments) + len(allocations)):
        places.setdefault(id(value), index)
    return Replay(
        device,
        [(tensor.shape, tensor.stride(), tensor.dtype) for tensor in allocations],
        constants,
        [[places[id(item)] for item in value] for value in tuples],
        [(run, places[id(values)]) for run, values in launches],
        [places[id(tensor)] for tensor in outputs],
    )


def _collect(value: Any, constants: list[Any], tuples: list[tuple[Any, ...]]) -> bool:
    """Whether `value` holds a tensor. A tuple that does comes after its items.

    As a closure that called itself, this would be a cycle, which keeps the call's tensors until the collector runs.
    """
    if not isinstance(value, tuple):
        return isinstance(value, Tensor)
    varies = [_collect(item, constants, tuples) for item in value]
    if any(varies):
        constants.extend(item for item, item_varies in zip(value, varies, strict=True) if not item_varies)
        tuples.append(value)
    return any(varies)
