"""Check a call's arguments once. They would pass again, and give the same operator call, if they are alike."""

import functools
import os
from collections.abc import Callable
from typing import Any, ParamSpec

import torch
from torch import Tensor

from tkernels._settings import checks_values, configured, uses_kernels
from tkernels.host.operator import PLAIN_TENSORS, applications, observers

P = ParamSpec("P")

MOST_KEYS = 1024
_SCALARS = (bool, int, float, str, type(None))


def checked_once(function: Callable[P, Tensor]) -> Callable[P, Tensor]:
    """For a function that looks at no tensor's values while checks are off, and ends in one `Differentiable`."""
    known: dict[tuple[Any, ...], tuple[Callable[..., Tensor], list[Any], list[int]] | None] = {}

    @functools.wraps(function)
    def call(*positional: P.args, **named: P.kwargs) -> Tensor:
        if (
            torch.compiler.is_compiling()
            or observers
            or torch._C._are_functorch_transforms_active()
            or torch._C._autograd._top_saved_tensors_default_hooks(False)
        ):
            return function(*positional, **named)
        backend = configured.backend or os.environ.get("TKERNELS_BACKEND")
        check = os.environ.get("TKERNELS_CHECK") if configured.check is None else configured.check
        given: list[Any] = [*positional, *named.values()]
        parts = [backend, check, torch.is_grad_enabled(), *named]
        for x in given:
            if type(x) in _SCALARS:
                parts.append((type(x), x))
            elif type(x) in PLAIN_TENSORS and x.layout is torch.strided and not (x.is_neg() or x._is_zerotensor()):
                parts.append((x.device, x.dtype, x.shape, x.stride(), x.requires_grad))
            else:
                return function(*positional, **named)
        if found := known.get(key := tuple(parts)):
            apply, constants, places = found
            return apply(*map((given + constants).__getitem__, places))
        if key in known:
            return function(*positional, **named)
        with applications() as applied:
            value = function(*positional, **named)
        if len(known) >= MOST_KEYS:
            known.clear()
        tensors = {id(x): index for index, x in enumerate(given) if isinstance(x, Tensor)}
        # One tensor in two roles would hide which of them the operator is given.
        if len(tensors) == sum(isinstance(x, Tensor) for x in given):
            known[key] = _template(given, tensors, applied, value)
        return value

    # torch.compile counts its graphs by code object.
    call.__code__ = call.__code__.replace(co_name=function.__name__)  # type: ignore[attr-defined]
    return call


def _template(
    given: list[Any], tensors: dict[int, int], applied: list[Any], value: Tensor
) -> tuple[Callable[..., Tensor], list[Any], list[int]] | None:
    """None unless the tensors went straight to the kernels. The places index `given`, and then the constants."""
    if len(applied) != 1 or any(checks_values(given[x]) or not uses_kernels(given[x]) for x in tensors.values()):
        return None
    apply, arguments, result = applied[0]
    if result is not value or any(isinstance(x, Tensor) and id(x) not in tensors for x in arguments):
        return None
    constants = [None if isinstance(x, Tensor) else x for x in arguments]
    return apply, constants, [tensors.get(id(x), len(given) + index) for index, x in enumerate(arguments)]
