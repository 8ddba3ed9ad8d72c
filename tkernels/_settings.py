"""Process-wide settings. A value given to `configure` wins over its environment variable."""

import os
import threading
import weakref
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

from tkernels._torch import running_checkpoint
from tkernels._triton import HAS_TRITON

T = TypeVar("T")

_BACKENDS = {"auto": "auto", "triton": "triton", "reference": "reference"}
_SWITCH = {"0": False, "1": True, "false": False, "true": True, "off": False, "on": True}


class _Configured:
    backend: str | None = None
    check: bool | None = None
    autotune: bool | None = None


configured = _Configured()


class _Change(AbstractContextManager[None]):
    """One call of `configure`. If it heads a `with` block, it is undone at the block's end."""

    def __init__(self, changes: dict[str, object]) -> None:
        self._previous: dict[str, object] = {}
        self._entered = False
        if torch.compiler.is_compiling():
            self._apply(changes)
            return
        with _lock:
            self._thread = threading.get_ident()
            _changes[:] = [*(change for change in _changes if change()), weakref.ref(self)]
            self._apply(changes)

    def __enter__(self) -> None:
        self._entered = True

    def __exit__(self, *exception: object) -> None:
        if torch.compiler.is_compiling():
            self._undo([])
            return
        with _lock:
            living = [change for reference in _changes if (change := reference())]
            later = living[living.index(self) + 1 :] if self in living else []
            # Another thread may be between its call and the start of its block.
            self._undo([change for change in later if change._entered or change._thread != threading.get_ident()])
            _changes[:] = [weakref.ref(change) for change in living if change is not self]

    def _apply(self, changes: dict[str, object]) -> None:
        for name, value in changes.items():
            self._previous[name] = getattr(configured, name)
            setattr(configured, name, value)

    def _undo(self, open_blocks: list["_Change"]) -> None:
        """A block that began later and is still open keeps its setting, and will restore what this one found."""
        for name, value in self._previous.items():
            heirs = [block for block in open_blocks if name in block._previous]
            if heirs:
                heirs[0]._previous[name] = value
            else:
                setattr(configured, name, value)


# In the order in which they were made. A call that heads no block drops out by itself.
_changes: list[weakref.ref[_Change]] = []
_lock = threading.Lock()


def configure(
    *, backend: str | None = None, check: bool | None = None, autotune: bool | None = None
) -> AbstractContextManager[None]:
    """Change settings for the whole process, or, in a `with` statement, until the block ends.

    Args:
        backend: "auto" runs the kernels on GPU tensors and plain torch on all others. "triton" always runs
            the kernels, interpreted for CPU tensors. "reference" always runs plain torch.
            Overrides TKERNELS_BACKEND.
        check: How bad data stops the step. If True, the host waits for the device, and raises with the value and
            its position. If False, the device asserts. Until it is set, it is True for CPU tensors and False for GPU
            tensors. Overrides TKERNELS_CHECK.
        autotune: Whether to tune a size bucket that has no entry at its first use on a GPU, and keep the result.
            Off until it is set. Overrides TKERNELS_AUTOTUNE.

    Example:
        >>> with tk.configure(backend="triton"):
        ...     tk.mean(torch.tensor([1.0, 2.0]))
        tensor(1.5000)
    """
    changes: dict[str, object] = {}
    if backend is not None:
        changes["backend"] = choose("backend", backend, _BACKENDS)
    if check is not None:
        changes["check"] = choose("check", check, _SWITCH)
    if autotune is not None:
        changes["autotune"] = choose("autotune", autotune, _SWITCH)
    return _Change(changes)


def backend() -> str:
    return configured.backend or _from_environment("TKERNELS_BACKEND", _BACKENDS) or "auto"


def check() -> bool | None:
    """None leaves the choice to each tensor's device."""
    if configured.check is None:
        return _from_environment("TKERNELS_CHECK", _SWITCH)
    return configured.check


def autotune() -> bool:
    if configured.autotune is None:
        return bool(_from_environment("TKERNELS_AUTOTUNE", _SWITCH))
    return configured.autotune


def cache_dir() -> Path:
    if chosen := os.environ.get("TKERNELS_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "tkernels"


def uses_kernels(tensor: Tensor) -> bool:
    chosen = backend()
    if chosen == "triton" and not HAS_TRITON:
        raise RuntimeError("the 'triton' backend needs Triton, which is not installed; choose 'auto'")
    return _as_in_forward("backend", chosen == "triton" or (chosen == "auto" and HAS_TRITON and tensor.is_cuda))


def checks_values(tensor: Tensor) -> bool:
    chosen = check()
    return _as_in_forward("check", tensor.is_cpu if chosen is None else chosen)


def _as_in_forward(setting: str, choice: bool) -> bool:
    """`choice`, which a checkpointed forward notes down, and which its recomputation replaces with that note.

    The recomputation runs in the backward, when a `with configure(...)` block may have ended. Another backend would
    then fill the forward's graph with tensors that mean something else, and torch notices only if their shapes differ.
    """
    checkpoint = None if torch.compiler.is_compiling() else running_checkpoint()
    if checkpoint is None:
        return choice
    name = f"_tkernels_{setting}"
    choices = checkpoint.notes.setdefault(name, [])
    if checkpoint.recomputation is None:
        choices.append(choice)
        return choice
    return bool(next(checkpoint.recomputation.setdefault(name, iter(choices)), choice))


def _from_environment(variable: str, choices: Mapping[str, T]) -> T | None:
    text = os.environ.get(variable)
    return choose(variable, text, choices) if text else None


def choose(name: str, given: object, choices: Mapping[str, T]) -> T:
    """For a word that a user typed, in any case."""
    key = str(given).strip().lower()
    if key not in choices:
        raise ValueError(f"unknown {name} {given!r}; the known ones are {', '.join(map(repr, choices))}")
    return choices[key]
