"""Checks of labels, indices and other data in torch. Kernels make their own, with `blocks.checks`."""

import torch
from torch import Tensor

from tkernels import _torch
from tkernels._settings import checks_values, uses_kernels

_ERRORS = {"IndexError": IndexError, "ValueError": ValueError}


def checks_in_torch(values: Tensor) -> bool:
    """Whether `reject` has to look at them. Otherwise a kernel asserts, which costs no launch."""
    return checks_values(values) or not uses_kernels(values)


def reject(values: Tensor, bad: Tensor, error: str, name: str, rule: str, limit: Tensor | None = None) -> Tensor:
    """Stop the step if any of `values` is `bad`, or return them. `bad` may lack their last axis, as for boxes.

    With checks on, the host waits, and raises for the first. `limit` there fills the ", {}" in `rule`. With checks off,
    the device asserts.

    Use the result in place of `values`: under torch.compile, that is what keeps the check in the graph.
    """
    if not checks_values(values):
        whole = bad if torch.compiler.is_compiling() else torch.func.debug_unwrap(bad)
        _torch.assert_async(~whole.any(), f"tkernels: {name} holds a bad value, but {rule.replace(', {}', '')}")
        return values
    if torch.compiler.is_compiling():
        checked: Tensor = _reject_in_graph(values.detach(), bad, error, name, rule, limit)
        # The check has no gradient, so values that need one go around it.
        return torch.where(bad, checked, values) if values.requires_grad else checked
    _raise_for_first(values, bad, error, name, rule, limit)
    return values


def _raise_for_first(values: Tensor, bad: Tensor, error: str, name: str, rule: str, limit: Tensor | None) -> None:
    # Under vmap, only the whole batch can be looked at.
    whole = torch.func.debug_unwrap(bad)
    if not whole.any():
        return
    if whole.shape != bad.shape:
        raise _ERRORS[error](f"{name} holds a bad value in a batch of vmap, but {rule.replace(', {}', '')}")
    position = tuple(bad.nonzero()[0].tolist())
    if limit is not None:
        rule = rule.format(limit.expand(bad.shape)[position].item())
    raise _ERRORS[error](f"{name}{list(position) or ''} is {values[position].tolist()}, but {rule}")


@torch.library.custom_op("tkernels::reject", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _reject_in_graph(values: Tensor, bad: Tensor, error: str, name: str, rule: str, limit: Tensor | None) -> Tensor:
    _raise_for_first(values, bad, error, name, rule, limit)
    return values.clone()


_reject_in_graph.register_fake(lambda values, *rest: torch.empty_like(values))
