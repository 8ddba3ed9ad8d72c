from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tkernels._settings import uses_kernels
from tkernels.frames.elementwise.batch import BACKGROUND, Batch
from tkernels.frames.elementwise.declaration import ElementFormula
from tkernels.frames.elementwise.expression import reference_loss
from tkernels.host import arguments, labels
from tkernels.host.fused import split_grad_output, value_and_gradient
from tkernels.host.operator import Differentiable, Operator, Outputs, Saved
from tkernels.host.reduction import empty_loss, parse_normalizer, parse_reduction
from tkernels.host.values import checks_in_torch, reject
from tkernels.launcher.layout import Number


class Elementwise(ElementFormula):
    """The loss weight * formula(input, target). docs/adding-an-op.md builds one."""

    def __post_init__(self) -> None:
        super().__post_init__()
        name, options = self.name, self.options
        self._loss = Differentiable(Operator(self._forward, name, options=options), self._save, self._gradients)
        self._fused = Operator(self._forward_and_backward, f"{name}_fused", options=options)
        self._recomputed = Operator(self._backward, f"{name}_backward", options=options)
        self._from_slopes = Operator(self._backward_from_slopes, f"{name}_backward_from_slopes")

    def batch(
        self,
        input: Tensor,
        target: Tensor,
        options: Any,
        weight: Tensor | None,
        reduction: str,
        normalizer: Number | None,
        *,
        other: Tensor | None = None,
        ignore_index: int | None = None,
    ) -> Batch:
        """Check a call's arguments, but for `other`, which must broadcast to the input."""
        arguments.require_tensor("input", input, arguments.FLOATS)
        arguments.require_tensor("target", target, arguments.REALS, input)
        if self.width > 1 and input.shape[-1:] != (self.width,):
            raise ValueError(f"input must have shape [..., {self.width}]; got {list(input.shape)}")
        ignore_index = labels.parse_ignore_index(ignore_index)
        if self.takes_labels and target.ndim == input.ndim - 1 and target.dtype in arguments.INTEGERS.members:
            labels.require_label_shape(target, input, input.ndim - 1)
        elif arguments.same_shape(target.shape, input.shape):
            labels.require_no_ignore_index(ignore_index, "with one of input's shape")
            ignore_index = None
        else:
            alternative = f", or hold integer labels of shape {list(input.shape[:-1])}" * self.takes_labels
            raise ValueError(
                f"target must have input's shape {list(input.shape)}{alternative}; got {list(target.shape)}. Labels "
                "are not broadcast, which would pair scores with other examples' labels: reshape one of the two"
            )
        if weight is not None:
            arguments.require_tensor("weight", weight, arguments.REALS, input)
            arguments.require_broadcast("weight", weight, self.elements(input), "the unreduced loss's")
            arguments.require_constant("weight", weight)
        reduction = parse_reduction(reduction)
        # The kernels give the target no gradient, so the reference must not.
        target = target.detach() if target.requires_grad else target
        target = arguments.signed(self._checked_target(target, input, weight, ignore_index))
        divisor, options = parse_normalizer(normalizer, reduction, input), self.fields.traceable(options, input)
        return Batch(input, target, weight, other, divisor, reduction, ignore_index, options)

    def _checked_target(self, target: Tensor, input: Tensor, weight: Tensor | None, ignore_index: int | None) -> Tensor:
        has_labels = target.ndim < input.ndim
        if not (has_labels or self.target_rule) or not checks_in_torch(target):
            return target
        if has_labels:
            return _checked_labels(target, input, weight, ignore_index)
        assert self.target_rule is not None
        bad = self.target_rule.is_broken(target)
        bad = bad if weight is None else bad & weight.bool()
        return reject(target, bad, "ValueError", "target", self.target_rule.text)

    def __call__(self, batch: Batch) -> Tensor:
        if not uses_kernels(batch.input):
            return reference_loss(self, batch)
        saves = batch.input.requires_grad and torch.is_grad_enabled() and self.byte_slope(batch.options)
        return self._loss(*batch, saves)

    def fused(self, batch: Batch, grad_output: Number) -> tuple[Tensor, Tensor]:
        """Call this, and `batch`, under torch.no_grad."""
        input = batch.input
        upstream, scale = split_grad_output(
            grad_output, input, self.elements(input) if batch.reduction == "none" else ()
        )
        if not uses_kernels(input):
            return value_and_gradient(lambda x: reference_loss(self, batch._replace(input=x)), input, upstream, scale)
        loss, grad = self._fused(*batch, upstream, scale)
        return loss, grad

    def _empty_loss(self, input: Tensor, reduction: str) -> Tensor:
        if self.width > 1 and reduction == "none":
            return input.new_empty(input.shape[:-1], dtype=arguments.wide(input.dtype))
        return empty_loss(input, input, reduction)

    def _forward(
        self,
        input: Tensor,
        target: Tensor,
        weight: Tensor | None,
        other: Tensor | None,
        divisor: Number | None,
        reduction: str,
        ignore_index: int | None,
        options: Any,
        saves_slopes: bool,
    ) -> Outputs:
        batch = Batch(input, target, weight, other, divisor, reduction, ignore_index, options)
        loss = self._empty_loss(input, reduction)
        slopes = torch.empty_like(input, dtype=torch.uint8) if saves_slopes else None
        counted = torch.empty_like(loss) if batch.is_counted else None
        yield [tensor for tensor in (loss, slopes, counted) if tensor is not None]
        self.launches.one_pass(batch, loss=loss, counted=counted, slopes=slopes)

    def _forward_and_backward(
        self,
        input: Tensor,
        target: Tensor,
        weight: Tensor | None,
        other: Tensor | None,
        divisor: Number | None,
        reduction: str,
        ignore_index: int | None,
        options: Any,
        upstream: Tensor | None,
        scale: float,
    ) -> Outputs:
        batch = Batch(input, target, weight, other, divisor, reduction, ignore_index, options)
        loss, grad = self._empty_loss(input, reduction), torch.empty_like(input)
        yield [loss, grad]
        counted = torch.empty_like(loss) if batch.is_counted else None
        self.launches.one_pass(batch, loss=loss, counted=counted, grad=grad, upstream=upstream, scale=scale)

    def _backward(
        self,
        input: Tensor,
        target: Tensor,
        weight: Tensor | None,
        other: Tensor | None,
        divisor: Number | None,
        upstream: Tensor,
        ignore_index: int | None,
        options: Any,
    ) -> Outputs:
        grad = torch.empty_like(input)
        yield [grad]
        batch = Batch(input, target, weight, other, divisor, "none", ignore_index, options)
        self.launches.one_pass(batch, grad=grad, upstream=upstream)

    def _backward_from_slopes(
        self, slopes: Tensor, weight: Tensor | None, divisor: Number | None, upstream: Tensor, dtype: torch.dtype
    ) -> Outputs:
        grad = torch.empty_like(slopes, dtype=dtype)
        yield [grad]
        self.launches.from_slopes(slopes, weight, divisor, upstream, grad)

    @staticmethod
    def _save(outputs: list[Tensor], *call: Any) -> Saved:
        input, target, weight, other, divisor, _, ignore_index, options, saves_slopes = call
        divisor = outputs[-1] if len(outputs) > 1 + saves_slopes else divisor
        if saves_slopes:
            return (outputs[1], weight, divisor), (input.dtype,)
        return (input, target, weight, other, divisor), (ignore_index, options)

    def _gradients(self, upstream: Tensor, saved: Sequence[Any], state: Any) -> list[Tensor]:
        return (self._from_slopes if len(state) == 1 else self._recomputed)(*saved, upstream, *state)


def _checked_labels(target: Tensor, input: Tensor, weight: Tensor | None, ignore_index: int | None) -> Tensor:
    label, classes = arguments.signed(target).long(), input.shape[-1]
    bad = (label < BACKGROUND) | (label >= classes)
    rule = f"a label is from 0 to below the class count, {{}}, or is -1 for background, or {ignore_index=}"
    bad = bad if ignore_index is None else bad & (label != ignore_index)
    bad = bad if weight is None else bad & weight.bool().expand(input.shape).any(-1)
    return reject(target, bad, "IndexError", "target", rule, torch.full((), classes, device="cpu"))
