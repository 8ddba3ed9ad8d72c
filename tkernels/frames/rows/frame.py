import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tkernels.frames.rows.batch import Batch, Common, Settings, parse_settings
from tkernels.frames.rows.declaration import RowFormula, never
from tkernels.frames.rows.expression import Expression, adjusted, is_transformed
from tkernels.frames.rows.in_place import empty_gradient, may_overwrite, overwritten
from tkernels.frames.rows.passes import Passes
from tkernels.host import arguments, labels
from tkernels.host.fused import split_grad_output
from tkernels.host.operator import Differentiable, Operator, Outputs, Saved, needs_dispatcher
from tkernels.host.reduction import grad_scale, parse_normalizer
from tkernels.launcher.layout import Number

# Gives a loss's options for a number of classes, which is a tensor if ranks had to add it up.
OptionsFor = Callable[[int | Tensor], Any]

_TARGETS = arguments.Types(
    f"an integer type for labels, or {arguments.FLOATS.description} for probabilities",
    arguments.INTEGERS.members | arguments.FLOATS.members,
)


@dataclass(eq=False, kw_only=True)
class RowLoss(RowFormula):
    """A loss for each row of logits. docs/adding-an-op.md builds one.

    A row's loss is a weighted term, whose mean divides by the summed weights of the labels, plus an unweighted one,
    whose mean divides by the rows that count.

    The `reference` takes z [..., classes], the target, the class weights, the options and any second matrix, and gives
    the two terms of each row. The second may be None. Labels are safe to index with.

    Attributes:
        has_unweighted_term: Whether it has one, with these options.
        target_slopes: For a loss that takes probabilities in place of labels: its slopes in them, from z, the class
            weights and the options.
        torch_passes: Passes for the reference backend that are quicker than the expression, or that can be sharded.
    """

    has_unweighted_term: Callable[[Any], bool] = never
    target_slopes: Callable[[Tensor, Tensor | None, Any], Tensor] | None = None
    torch_passes: Passes | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        name, options, self.expression = self.name, self.options, Expression(self.reference, self.mean_counts_rows)
        forward = Operator(self._forward, name, options=options)
        self._loss = Differentiable(forward, self._save, self._gradients, self._differentiable_gradients)
        self._backward_operator = Operator(self._backward, f"{name}_backward", options=options)
        self._fused_operator = Operator(self._forward_and_backward, f"{name}_fused", options=options)

    def passes(self, common: Common) -> Passes:
        return self.launches if common.kernels else self.torch_passes or self.expression

    def saved_count(self, common: Common) -> int:
        return self.passes(common).saved_count

    def divisor_shape(self, weight: Tensor | None, options: Any) -> tuple[int, ...]:
        """For a mean without a normalizer."""
        return (2,) if weight is not None and self.has_unweighted_term(options) else ()

    def batch(
        self,
        input: Tensor,
        target: Tensor | None,
        weight: Tensor | None,
        dim: int,
        settings: Settings,
        options: OptionsFor,
        other: Tensor | None = None,
    ) -> Batch:
        """Check a call's arguments, but for the second matrix. Only a loss that has one may go without a target."""
        arguments.require_tensor("input", input, arguments.FLOATS)
        if target is not None or other is None:
            arguments.require_tensor("target", target, _TARGETS if self.target_slopes else arguments.INTEGERS, input)
        dim = labels.parse_class_axis(input, dim)
        classes = input.shape[dim]
        labels.require_classes(input, dim)
        labels.require_class_weights(weight, classes, input)
        (divisor, common), own = parse_settings(settings, input, dim), self.fields.traceable(options(classes), input)
        if target is not None and not target.is_floating_point():
            labels.require_label_shape(target, input, dim)
            target = labels.checked_labels(target, classes, common.ignore_index)
            return Batch(input, target, weight, divisor, common, own, other)

        if target is not None and not arguments.same_shape(target.shape, input.shape):
            raise ValueError(
                f"target must have input's shape {list(input.shape)} if it holds probabilities, and an integer type if "
                f"it holds labels; got {target.dtype} of shape {list(target.shape)}"
            )
        if target is not None:
            labels.require_no_ignore_index(common.ignore_index, "with probabilities")
        batch = Batch(input, target, weight, divisor, common, own, other)
        if divisor is not None:
            return batch
        return batch._replace(divisor=parse_normalizer(math.prod(batch.rows), "mean", input))

    def __call__(self, batch: Batch, inplace: bool = False) -> Tensor:
        inplace = may_overwrite(batch.logits, inplace, batch.other)
        if self._needs_expression(batch):
            return self.expression(batch)
        return self._loss(*batch.operands, batch.logits.requires_grad and torch.is_grad_enabled(), inplace)

    def fused(self, batch: Batch, grad_output: Number, inplace: bool = False) -> tuple[Tensor, Tensor]:
        """Call this, and `batch`, under torch.no_grad."""
        inplace = may_overwrite(batch.logits, inplace, batch.other)
        shape = batch.rows if batch.common.reduction == "none" else ()
        upstream, scale = split_grad_output(grad_output, batch.logits, shape)
        if self._needs_expression(batch, upstream):
            return self.expression.with_gradient(batch, upstream, scale)
        call = (*batch.operands, upstream, scale)
        if not inplace or needs_dispatcher(call):
            loss, grad = self._fused_operator(*call)
            return loss, grad
        self._fused_operator.prepare(*call)
        loss, counted = self._empty_results(batch)
        self.passes(batch.common).fused(batch, loss, counted, upstream, scale, batch.logits)
        return loss, overwritten(batch.logits)

    def _needs_expression(self, batch: Batch, upstream: Tensor | None = None) -> bool:
        return not batch.common.kernels and batch.common.group is None and is_transformed(*batch.operands, upstream)

    def _empty_results(self, batch: Batch) -> tuple[Tensor, Tensor | None]:
        """Room for the loss, and for the divisors if they have to be counted."""
        shape = batch.rows if batch.common.reduction == "none" else ()
        loss = batch.logits.new_empty(shape, dtype=arguments.wide(batch.logits.dtype))
        return loss, loss.new_empty(self.divisor_shape(batch.weight, batch.options)) if batch.divisor is None else None

    def _forward(
        self,
        input: Tensor,
        target: Tensor | None,
        weight: Tensor | None,
        divisor: Number | None,
        common: Common,
        options: Any,
        other: Tensor | None,
        saves: bool,
        inplace: bool,
    ) -> Outputs:
        batch = Batch(input, target, weight, divisor, common, options, other)
        loss, counted = self._empty_results(batch)
        saved = loss.new_empty((*batch.rows, self.saved_count(common))) if saves else None
        yield [tensor for tensor in (loss, saved, counted) if tensor is not None]
        self.passes(common).forward(batch, loss, saved, counted)

    def _backward(
        self,
        input: Tensor,
        target: Tensor | None,
        weight: Tensor | None,
        divisor: Number | None,
        common: Common,
        options: Any,
        other: Tensor | None,
        saved: Tensor,
        upstream: Tensor,
    ) -> Outputs:
        batch, grad = Batch(input, target, weight, divisor, common, options, other), empty_gradient(input)
        yield [grad]
        self.passes(common).backward(batch, saved.contiguous(), upstream, 1.0, grad)

    def _forward_and_backward(
        self,
        input: Tensor,
        target: Tensor | None,
        weight: Tensor | None,
        divisor: Number | None,
        common: Common,
        options: Any,
        other: Tensor | None,
        upstream: Tensor | None,
        scale: float,
    ) -> Outputs:
        batch = Batch(input, target, weight, divisor, common, options, other)
        (loss, counted), grad = self._empty_results(batch), empty_gradient(input)
        yield [loss, grad]
        self.passes(common).fused(batch, loss, counted, upstream, scale, grad)

    @staticmethod
    def _save(outputs: list[Tensor], *call: Any) -> Saved:
        input, target, weight, divisor, common, options, other, saves, inplace = call
        divisor, for_target = outputs[-1] if divisor is None else divisor, target is not None and target.requires_grad
        tensors = input, target, weight, divisor, other, outputs[1] if saves else None
        return tensors, (common, options, inplace, for_target)

    def _gradients(self, upstream: Tensor, tensors: Sequence[Any], state: Any) -> list[Tensor | None]:
        (*leading, other, saved), (common, options, inplace, for_target) = tensors, state
        batch = Batch._make((*leading, common, options, other, None))
        if self._needs_expression(batch, upstream):
            return self.expression.gradients(batch, upstream, for_target)
        target_grad = self._target_gradient(batch, upstream) if for_target else None
        if saved is None:
            return [None, target_grad]
        call = (*batch.operands, saved, upstream)
        if not inplace or needs_dispatcher(call):
            return [*self._backward_operator(*call), target_grad]
        self._backward_operator.prepare(*call)
        self.passes(common).backward(batch, saved, upstream, 1.0, batch.logits.detach())
        return [overwritten(batch.logits), target_grad]

    def _differentiable_gradients(
        self, upstream: Tensor, tensors: Sequence[Any], state: Any
    ) -> list[Tensor | None] | None:
        common, options, _, for_target = state
        if common.kernels or common.group is not None:
            return None
        return self.expression.gradients(
            Batch._make((*tensors[:4], common, options, tensors[4], None)), upstream, for_target
        )

    def _target_gradient(self, batch: Batch, upstream: Tensor) -> Tensor:
        """For probabilities that require one. That is rare enough for the kernels to leave it to torch."""
        input, target, weight, divisor, common, options, *_ = batch
        assert self.target_slopes is not None
        assert target is not None
        z = adjusted(input.movedim(common.dim, -1).to(upstream.dtype), common)
        factor = grad_scale(upstream.new_ones(()), divisor, upstream)
        return (self.target_slopes(z, weight, options) * factor[..., None]).movedim(-1, common.dim).to(target.dtype)
