"""The template: from a loss's device functions and its reference to a differentiable call and a fused one."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tkernels.host import arguments, labels
from tkernels.host.fused import split_grad_output
from tkernels.host.operator import Operator, Outputs
from tkernels.host.reduction import grad_scale, parse_normalizer
from tkernels.launcher.layout import Number
from tkernels.templates.rows.autograd_backend import AutogradBackend, Reference, adjusted
from tkernels.templates.rows.backend import Backend
from tkernels.templates.rows.batch import Batch, ParsedRowOptions, RowOptions, parse_row_options
from tkernels.templates.rows.operators import (
    GradOutputs,
    RowOperators,
    RowStats,
    empty_gradient,
    may_overwrite,
    needs_expression,
    overwritten,
)
from tkernels.templates.rows.triton_backend import RowSpec, never

# Gives a loss's options for a number of classes, which is a tensor if ranks had to add it up.
OptionsFor = Callable[[int | Tensor], Any]

_TARGETS = arguments.Types(
    f"an integer type for labels, or {arguments.FLOATS.description} for probabilities",
    arguments.INTEGERS.members | arguments.FLOATS.members,
)


class RowLoss(RowOperators):
    """A loss for each row of logits. docs/internals/adding-an-op.md builds one.

    A row's loss is a weighted term, whose mean divides by the summed weights of the labels, plus an unweighted one,
    whose mean divides by the rows that count.

    Args:
        reference: Takes z [..., classes], the target, the class weights, the options and any teacher's logits, and
            gives the two terms of each row. The second may be None. Labels are safe to index with.
        has_unweighted_term: Whether it has one, with these options.
        target_grads: For a loss that takes probabilities in place of labels: its gradient in them, from z, the class
            weights and the options.
        torch_backend: For the reference backend, one that is quicker than autograd, or that can be sharded.
    """

    def __init__(
        self,
        spec: RowSpec,
        reference: Reference,
        *,
        has_unweighted_term: Callable[[Any], bool] = never,
        target_grads: Callable[[Tensor, Tensor | None, Any], Tensor] | None = None,
        torch_backend: Backend | None = None,
    ) -> None:
        super().__init__(spec.name, spec.options)
        self.spec = spec
        self.has_unweighted_term = has_unweighted_term
        self._target_grads = target_grads
        self._autograd_backend = AutogradBackend(reference, spec.mean_counts_rows)
        self._torch_backend = torch_backend or self._autograd_backend
        self._fused = Operator(self._fused_steps, f"{spec.name}_fused", options=spec.options, window=type(None))

    def backend(self, common: ParsedRowOptions) -> Backend:
        return self.spec.triton_backend if common.kernels else self._torch_backend

    def divisor_shape(self, weight: Tensor | None, options: Any) -> tuple[int, ...]:
        """For a mean without a normalizer."""
        return (2,) if weight is not None and self.has_unweighted_term(options) else ()

    def batch(
        self,
        input: Tensor,
        target: Tensor | None,
        weight: Tensor | None,
        dim: int,
        row_options: RowOptions,
        options_for: OptionsFor,
        teacher_logits: Tensor | None = None,
    ) -> Batch:
        """Check a call's arguments, but for the teacher's logits. Only a loss that has those may lack a target."""
        arguments.require_tensor("input", input, arguments.FLOATS)
        if target is not None or teacher_logits is None:
            arguments.require_tensor("target", target, _TARGETS if self._target_grads else arguments.INTEGERS, input)
        dim = labels.parse_class_axis(input, dim)
        classes = input.shape[dim]
        labels.require_classes(input, dim)
        labels.require_class_weights(weight, classes, input)
        divisor, common = parse_row_options(row_options, input, dim)
        options = self.spec.fields.traceable(options_for(classes), input)
        if target is not None and not target.is_floating_point():
            labels.require_label_shape(target, input, dim)
            target = labels.checked_labels(target, classes, common.ignore_index)
            return Batch(input, target, weight, divisor, common, options, teacher_logits)

        if target is not None and not arguments.same_shape(target.shape, input.shape):
            raise ValueError(
                f"target must have input's shape {list(input.shape)} if it holds probabilities, and an integer type if "
                f"it holds labels; got {target.dtype} of shape {list(target.shape)}"
            )
        if target is not None:
            labels.require_no_ignore_index(common.ignore_index, "with probabilities")
        batch = Batch(input, target, weight, divisor, common, options, teacher_logits)
        if divisor is not None:
            return batch
        return batch._replace(divisor=parse_normalizer(math.prod(batch.rows), "mean", input))

    def __call__(self, batch: Batch, inplace: bool = False) -> Tensor:
        inplace = may_overwrite(batch, inplace)
        if needs_expression(batch):
            return self._autograd_backend(batch)
        return self.values(batch, batch.logits.requires_grad and torch.is_grad_enabled(), inplace)

    def fused(self, batch: Batch, grad_output: Number, inplace: bool = False) -> tuple[Tensor, Tensor]:
        """Call this, and `batch`, under torch.no_grad."""
        inplace = may_overwrite(batch, inplace)
        shape = batch.rows if batch.common.reduction == "none" else ()
        grad_tensor, scale = split_grad_output(grad_output, batch.logits, shape)
        if needs_expression(batch, grad_tensor):
            return self._autograd_backend.with_gradient(batch, grad_tensor, scale)
        if inplace and self._fused.may_bypass(batch, grad_tensor, scale):
            loss, counted = self._empty_results(batch)
            self.backend(batch.common).fused(batch, loss, counted, grad_tensor, scale, batch.logits)
            return loss, overwritten(batch.logits)
        loss, grad = self._fused(batch, grad_tensor, scale)
        return loss, grad

    def expression(self, batch: Batch, grad_outputs: GradOutputs) -> list[Tensor]:
        return [self._autograd_backend(batch)]

    def _empty_results(self, batch: Batch) -> tuple[Tensor, Tensor | None]:
        """Room for the loss, and for the divisors if they have to be counted."""
        shape = batch.rows if batch.common.reduction == "none" else ()
        loss = batch.logits.new_empty(shape, dtype=arguments.acc_dtype(batch.logits.dtype))
        return loss, loss.new_empty(self.divisor_shape(batch.weight, batch.options)) if batch.divisor is None else None

    def _forward(self, batch: Batch, saves: bool) -> Outputs:
        backend = self.backend(batch.common)
        loss, counted = self._empty_results(batch)
        saved = loss.new_empty((*batch.rows, backend.saved_count)) if saves else None
        yield [tensor for tensor in (loss, saved, counted) if tensor is not None]
        backend.forward(batch, loss, saved, counted)

    def _for_backward(self, batch: Batch, outputs: list[Tensor], saves: bool) -> tuple[Batch, RowStats]:
        divided = batch._replace(divisor=outputs[-1]) if batch.divisor is None else batch
        return divided, RowStats(outputs[1] if saves else None)

    def _backward(self, batch: Batch, stats: RowStats, grad_outputs: GradOutputs, grad: Tensor) -> None:
        assert stats.numbers is not None
        self.backend(batch.common).backward(batch, stats.numbers, grad_outputs.first, 1.0, grad)

    def _fused_steps(self, batch: Batch, grad_output: Tensor | None, scale: float) -> Outputs:
        loss, counted = self._empty_results(batch)
        grad = empty_gradient(batch.logits)
        yield [loss, grad]
        self.backend(batch.common).fused(batch, loss, counted, grad_output, scale, grad)

    def _target_gradient(self, batch: Batch, grad_outputs: GradOutputs) -> Tensor | None:
        """For probabilities that require one. That is rare enough for the kernels to leave it to torch."""
        target, grad_output, dim = batch.target, grad_outputs.first, batch.common.dim
        if self._target_grads is None or target is None or grad_output is None or not target.requires_grad:
            return None
        z = adjusted(batch.logits.movedim(dim, -1).to(grad_output.dtype), batch.common)
        factor = grad_scale(grad_output.new_ones(()), batch.divisor, grad_output)
        grads = self._target_grads(z, batch.weight, batch.options) * factor[..., None]
        return grads.movedim(-1, dim).to(target.dtype)
