"""`output.token_stats`: how the head finds them beside its loss, and how an output carries them."""

import dataclasses
import functools
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from transformers.utils.generic import ModelOutput

import tkernels as tk
from tkernels.lm_head import LocalHead

_DIFFERENTIABLE = ("log_prob", "entropy", "logsumexp")


def loss_with_stats(
    head: LocalHead, target: Tensor, names: tuple[str, ...], label_smoothing: float, z_loss: float, **shared: Any
) -> tuple[Tensor, tk.TokenStats]:
    """The mean loss and the named statistics. `shared` are the options that both ops take.

    A head runs matmuls of its backward early, for the one result that it expects to get a gradient. That is `log_prob`
    if it was asked for, as a plain cross entropy follows from it, and otherwise the loss. The rest pay only when used.
    """
    regularisers: dict[str, Any] = {"label_smoothing": label_smoothing, "z_loss": z_loss}
    if not names:
        return head.cross_entropy(target, **regularisers, **shared), tk.TokenStats()
    with_grad = [name for name in names if name in _DIFFERENTIABLE] if torch.is_grad_enabled() else []
    regularises = bool(label_smoothing or z_loss)
    # A compiled graph sends zeros back through what the loss does not use, so there everything is expected.
    if torch.compiler.is_compiling():
        expected = with_grad
    else:
        expected = ["log_prob"] if "log_prob" in with_grad and not regularises else []

    if not expected:
        loss, stats = head.cross_entropy(target, stats=names, **regularisers, **shared)
        return loss, _with_gradients(stats, with_grad, head, target, shared)
    used_in_loss = expected if regularises else ["log_prob", *expected]
    stats = head.token_stats(target, stats=names, used_in_loss=used_in_loss, **shared)
    if regularises:
        return head.cross_entropy(target, **regularisers, **shared), stats
    assert stats.log_prob is not None
    return -stats.log_prob.sum() / (target != shared["ignore_index"]).sum().clamp(min=1), stats


def _with_gradients(
    stats: tk.TokenStats, names: Sequence[str], head: LocalHead, target: Tensor, shared: dict[str, Any]
) -> tk.TokenStats:
    if not names:
        return stats

    def recompute(input: Tensor, weight: Tensor, bias: Tensor | None, used: Sequence[str]) -> tk.TokenStats:
        again = LocalHead(input, weight, bias, head.group, head.class_offset)
        return again.token_stats(target, stats=used, used_in_loss=used, **shared)

    values = {name: getattr(stats, name) for name in names}
    attached = _Recomputed.apply(head.input, head.weight, head.bias, values, recompute)
    return stats._replace(**dict(zip(names, attached, strict=True)))


class _Recomputed(torch.autograd.Function):
    """Gives gradients to statistics that were found without. Those that the loss uses are found again."""

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None, values: dict[str, Tensor], recompute: Any
    ) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(input, weight, bias)
        ctx.names = list(values)
        ctx.recompute = recompute
        device = input.device.type
        has_autocast = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
        ctx.autocast = torch.autocast(device, torch.get_autocast_dtype(device)) if has_autocast else nullcontext()
        return tuple(value.clone() for value in values.values())

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        # once_differentiable would let a gradient penalty through with its second derivative missing.
        if torch.is_grad_enabled():
            raise RuntimeError("token_stats have no double backward; for create_graph=True, unpatch the model")
        used = {name: grad for name, grad in zip(ctx.names, grad_outputs, strict=True) if grad is not None}
        leaves = [
            None if tensor is None else tensor.detach().requires_grad_(needs_grad)
            for tensor, needs_grad in zip(ctx.saved_tensors, ctx.needs_input_grad, strict=False)
        ]
        if used:
            with torch.enable_grad(), ctx.autocast:
                stats = ctx.recompute(*leaves, list(used))
            torch.autograd.backward([getattr(stats, name) for name in used], list(used.values()))
        return *(None if leaf is None else leaf.grad for leaf in leaves), None, None


def with_token_stats(output: Any, stats: tk.TokenStats) -> Any:
    """As a field, since accelerate, DDP and FSDP2 rebuild an output from its fields. In a tuple they come last."""
    if isinstance(output, tuple):
        return (*output, stats)
    return _class_with_stats(type(output))(**output, token_stats=stats)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _class_with_stats(stock: type[ModelOutput]) -> type[ModelOutput]:
    return _make_class_with_stats(stock)


@functools.cache
def _make_class_with_stats(stock: type[ModelOutput]) -> type[ModelOutput]:
    def items(output: ModelOutput) -> Any:
        # Trainer takes every item for a prediction, and would hand these to `compute_metrics` among the logits.
        if not torch.compiler.is_compiling() and sys._getframe(1).f_code.co_name == "prediction_step":
            return [(name, value) for name, value in stock.items(output) if name != "token_stats"]
        return stock.items(output)

    def reduce(output: Any) -> tuple[Any, ...]:
        others = {name: value for name, value in stock.items(output) if name != "token_stats"}
        return with_token_stats, (stock(**others), output.token_stats)

    field = ("token_stats", tk.TokenStats | None, dataclasses.field(default=None))
    methods = {"items": items, "__reduce__": reduce, "__module__": __name__}
    return dataclasses.make_dataclass(stock.__name__, [field], bases=(stock,), namespace=methods)
