"""Run an ordinary `@triton.jit` kernel on CPU tensors, and leave it compilable afterwards.

TRITON_INTERPRET=1 decides for the whole process at import. Here Triton's interpreter is set up around one
launch and taken down after it, whether or not that variable is set.
"""

import dataclasses
import functools
import inspect
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np
import triton
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.errors import InterpreterError

from tkernels.launcher.interpreter import gpu_arithmetic, hints

# Interpreting rewrites `triton.language` for every thread, so launches and compiles take turns.
LANGUAGE_LOCK = threading.RLock()


class DeviceAssertionError(RuntimeError):
    """A kernel found bad data. On a GPU this is a device-side assertion, which torch raises as a RuntimeError too."""


def interpret(kernel: Any, grid: tuple[int, ...], arguments: Mapping[str, Any]) -> None:
    """Run `kernel[grid](**arguments)`. Launch options such as num_warps reach the interpreter too."""
    with LANGUAGE_LOCK, np.errstate(all="ignore"), _interpreted_language():
        twin = _twin(kernel.fn)
        annotations = inspect.get_annotations(kernel.fn)
        typed = {name: _typed(value, annotations.get(name)) for name, value in arguments.items()}
        try:
            interpreter.GridExecutor(twin.rewrite(), twin.arg_names, grid)(**typed)
        except InterpreterError as error:
            if isinstance(error.__cause__, DeviceAssertionError):
                raise error.__cause__ from None
            raise


def _assert(condition: Any, message: str) -> None:
    if not condition.data.all():
        raise DeviceAssertionError(message)


@functools.cache
def _twin(function: Callable[..., Any]) -> Any:
    return interpreter.InterpretedFunction(function)


def _typed(value: Any, annotation: Any) -> Any:
    """Give a scalar the type that it has on a GPU: as annotated, or else float32 for a float, in a tuple too."""
    if isinstance(annotation, tl.dtype):
        return gpu_arithmetic.scalar(value, annotation)
    if annotation is tl.constexpr:
        return value
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)([_typed(item, None) for item in value])
    return gpu_arithmetic.scalar(value, tl.float32) if isinstance(value, float) else value


def _call_device_function(function: Any, *args: Any, **kwargs: Any) -> Any:
    # Calling the twin itself would patch the language again and never restore it.
    return _twin(function.fn).rewrite()(*args, **kwargs)


@contextmanager
def _interpreted_language() -> Iterator[None]:
    # GridExecutor patches `tl` for the kernel. Triton's own device functions, such as tl.sum, see `core`.
    patches = interpreter._patch_lang(SimpleNamespace(__globals__={"core": tl.core}))
    try:
        for kind in (triton.JITFunction, interpreter.InterpretedFunction):
            patches.set_attr(kind, "__call__", _call_device_function)
        for name, method in list(vars(tl.tensor).items()):
            if isinstance(method, triton.KernelInterface):
                patches.set_attr(tl.tensor, name, _as_method(method))
        patches.set_attr(interpreter, "_patch_lang_tensor", _with_conversions(interpreter._patch_lang_tensor))
        patches.set_attr(interpreter, "_patch_lang_core", hints.verifying(interpreter._patch_lang_core))
        builder = interpreter.interpreter_builder
        patches.set_attr(builder, "options", dataclasses.replace(builder.options, debug=True, sanitize_overflow=False))
        patches.set_attr(builder, "create_assert", _assert)
        gpu_arithmetic.install(patches.set_attr)
        yield
    finally:
        patches.restore()


def _as_method(function: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: _call_device_function(function, *args, **kwargs)


def _with_conversions(patch_tensor: Callable[[Any, Any], None]) -> Callable[[Any, Any], None]:
    def patch(tensor: Any, patches: Any) -> None:
        patch_tensor(tensor, patches)
        # Triton 3.6 turns a loop bound into an int in a way that NumPy 2.4 refuses.
        patches.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))
        # tl.load asks `if other`, which would take a tile of one 0 for no `other` at all.
        patches.set_attr(tensor, "__bool__", lambda self: self.type.is_block() or bool(self.handle.data.item()))

    return patch
