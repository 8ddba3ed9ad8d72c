"""The template: from a device function and a reference to a differentiable call and a fused one."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tkernels._settings import uses_kernels
from tkernels.host import arguments, labels
from tkernels.host.fused import split_grad_output, value_and_gradient
from tkernels.host.operator import Differentiable, Operator, Outputs
from tkernels.host.reduction import empty_loss, parse_normalizer, parse_reduction
from tkernels.host.values import checks_in_torch, reject
from tkernels.launcher.layout import Number
from tkernels.templates.elementwise.batch import BACKGROUND, Batch, ElementSpec
from tkernels.templates.elementwise.reference import reference_loss
from tkernels.templates.elementwise.triton_backend import TritonBackend


class _ByteGrads(NamedTuple):
    """What stands for the batch in the backward, if the forward has saved each gradient in a byte."""

    local_grads: Tensor
    weight: Tensor | None
    divisor: Number | None
    dtype: torch.dtype


class Elementwise(ElementSpec):
    """The loss weight * loss_fn(input, target). docs/internals/adding-an-op.md builds one."""

    def __post_init__(self) -> None:
        super().__post_init__()
        namespace = "tkernels_custom" if self.is_custom else "tkernels"
        operator = functools.partial(Operator, namespace=namespace, options=self.options)
        self._loss = Differentiable(operator(self._forward, self.name), self._save, self._gradients)
        self._fused = operator(self._forward_and_backward, f"{self.name}_fused")
        self._recompute = operator(self._backward, f"{self.name}_backward")
        self._from_bytes = operator(self._backward_from_bytes, f"{self.name}_backward_from_bytes")

    @functools.cached_property
    def triton_backend(self) -> TritonBackend:
        return TritonBackend(self)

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
            alternative = f", or hold integer labels of shape {list(input.shape[:-1])}" if self.takes_labels else ""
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
        divisor = parse_normalizer(normalizer, reduction, input)
        # A user's torch function may pass a number to where torch takes no tensor, as in huber_loss.
        if not self.is_custom or uses_kernels(input):
            options = self.fields.traceable(options, input)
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
        saves = batch.input.requires_grad and torch.is_grad_enabled() and self.byte_grad(batch.options)
        return self._loss(batch, saves)

    def fused(self, batch: Batch, grad_output: Number) -> tuple[Tensor, Tensor]:
        """Call this, and `batch`, under torch.no_grad."""
        input = batch.input
        shape = self.elements(input) if batch.reduction == "none" else ()
        grad_tensor, scale = split_grad_output(grad_output, input, shape)
        if not uses_kernels(input):
            return value_and_gradient(
                lambda x: reference_loss(self, batch._replace(input=x)), input, grad_tensor, scale
            )
        loss, grad = self._fused(batch, grad_tensor, scale)
        return loss, grad

    def _empty_loss(self, batch: Batch) -> Tensor:
        input = batch.input
        if self.width > 1 and batch.reduction == "none":
            return input.new_empty(input.shape[:-1], dtype=arguments.acc_dtype(input.dtype))
        return empty_loss(input, input, batch.reduction)

    def _forward(self, batch: Batch, saves_bytes: bool) -> Outputs:
        loss = self._empty_loss(batch)
        local_grads = torch.empty_like(batch.input, dtype=torch.uint8) if saves_bytes else None
        counted = torch.empty_like(loss) if batch.is_counted else None
        yield [tensor for tensor in (loss, local_grads, counted) if tensor is not None]
        self.triton_backend.one_pass(batch, loss=loss, counted=counted, local_grads=local_grads)

    def _forward_and_backward(self, batch: Batch, grad_output: Tensor | None, scale: float) -> Outputs:
        loss = self._empty_loss(batch)
        grad = torch.empty_like(batch.input)
        yield [loss, grad]
        counted = torch.empty_like(loss) if batch.is_counted else None
        self.triton_backend.one_pass(batch, loss=loss, counted=counted, grad=grad, grad_output=grad_output, scale=scale)

    def _backward(self, batch: Batch, grad_output: Tensor) -> Outputs:
        grad = torch.empty_like(batch.input)
        yield [grad]
        self.triton_backend.one_pass(batch, grad=grad, grad_output=grad_output)

    def _backward_from_bytes(self, saved: _ByteGrads, grad_output: Tensor) -> Outputs:
        grad = torch.empty_like(saved.local_grads, dtype=saved.dtype)
        yield [grad]
        self.triton_backend.from_local_grads(saved.local_grads, saved.weight, saved.divisor, grad_output, grad)

    @staticmethod
    def _save(outputs: list[Tensor], batch: Batch, saves_bytes: bool) -> Batch | _ByteGrads:
        if batch.is_counted:
            batch = batch._replace(divisor=outputs[-1])
        return _ByteGrads(outputs[1], batch.weight, batch.divisor, batch.input.dtype) if saves_bytes else batch

    def _gradients(self, grad_output: Tensor, saved: Batch | _ByteGrads) -> list[Tensor]:
        return (self._recompute if isinstance(saved, Batch) else self._from_bytes)(saved, grad_output)


def _checked_labels(target: Tensor, input: Tensor, weight: Tensor | None, ignore_index: int | None) -> Tensor:
    label = arguments.signed(target).long()
    classes = input.shape[-1]
    bad = (label < BACKGROUND) | (label >= classes)
    rule = f"a label is from 0 to below the class count, {{}}, or is -1 for background, or {ignore_index=}"
    bad = bad if ignore_index is None else bad & (label != ignore_index)
    bad = bad if weight is None else bad & weight.bool().expand(input.shape).any(-1)
    return reject(target, bad, "IndexError", "target", rule, torch.full((), classes, device="cpu"))
