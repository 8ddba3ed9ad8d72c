import importlib
from typing import TYPE_CHECKING

from torch import Tensor

from tkernels.blocks.reduction import finish, partials_for
from tkernels.frames.elementwise import kernels, one_hot
from tkernels.frames.elementwise.batch import Batch
from tkernels.frames.options import number_arguments
from tkernels.launcher.choose import plan_on
from tkernels.launcher.execute import launch_kernel
from tkernels.launcher.kernel import with_formula
from tkernels.launcher.layout import Number, contiguous, flatten, scalar
from tkernels.launcher.plan import Problem, Variant, next_power_of_2
from tkernels.launcher.tilings import STREAMING

if TYPE_CHECKING:
    from tkernels.frames.elementwise.declaration import ElementFormula

# Longer rows share a binary, as a block then has few labels to read anyway.
LONG_ROW = 64


class Launches:
    """The frame's kernel with one loss's formula."""

    def __init__(self, loss: "ElementFormula") -> None:
        formula = importlib.import_module(loss.formula)
        self._loss, self._terms, self._is_bad = loss, formula.terms, loss.target_rule and formula.is_bad_target
        functions = tuple(filter(None, (self._terms, self._is_bad)))
        self.kernel = with_formula(kernels.elementwise, STREAMING, loss.name, functions)

    def one_pass(
        self,
        batch: Batch,
        *,
        loss: Tensor | None = None,
        counted: Tensor | None = None,
        slopes: Tensor | None = None,
        grad: Tensor | None = None,
        upstream: Tensor | None = None,
        scale: float = 1.0,
    ) -> None:
        """`counted` takes the divisor of a batch whose labels decide it."""
        input, target, weight, other, divisor, reduction, _, options = batch
        losses, total = (loss, None) if reduction == "none" else (None, loss)
        labels, least_classes = None, 0
        if self._loss.width > 1:
            # An element's numbers must be neighbours, so this walk is in the order of the axes, whatever the memory's.
            walk, (inputs, targets, others, grads) = flatten(contiguous(input.shape), input, target, other, grad)
            elements, (weights, factors) = flatten(contiguous(input.shape[:-1]), weight, upstream)
        else:
            # The outputs are dense and share one memory order, so walking any of them makes all of them flat.
            lead = next(tensor for tensor in (grad, slopes, losses, input) if tensor is not None)
            target, column = (target[..., None], contiguous(input.shape[-1:])) if batch.has_labels else (target, None)
            walk, operands = flatten(lead, input, target, other, weight, upstream, column)
            inputs, targets, others, weights, factors, columns = operands
            elements, grads = walk, None if grad is None else (grad, 1)
            if columns is not None:
                counts = None if counted is None or grad is None else self._count_rows(batch, counted)
                labels = one_hot.Labels(columns[1:] or (0,), input.shape[-1], batch.ignore_index, counts)
                if labels.column_strides[-1] and labels.classes > 1:
                    least_classes = min(next_power_of_2(labels.classes + 1) // 2, LONG_ROW)

        variant = Variant(
            formula="" if labels is None else "labels", gradient=grad is not None, rich=self._loss.is_heavy
        )
        plan = plan_on(self.kernel, Problem((walk.total,), input.dtype, variant), input.device)
        divisor = float(elements.total) if divisor is None else divisor
        partials, partial_counts = (
            partials_for(total, plan),
            counted if counted is None else partials_for(counted, plan),
        )
        (number, pointer), (slots, on_device) = scalar(divisor), number_arguments(self._loss.fields.numbers(options))
        # A pass without a loss is a backward, whose forward has looked.
        complaint = "" if loss is None else self._complaint(batch)
        launch_kernel(
            self.kernel,
            plan,
            input.device,
            reads=kernels.Reads(inputs, targets, others, weights, factors, on_device, pointer),
            writes=kernels.Writes(losses, partials, partial_counts, slopes, grads),
            labels=labels,
            walk=(walk.total, walk.sizes, elements.sizes),
            **slots,
            scale=scale,
            divisor=number,
            TERMS=self._terms,
            IS_BAD=self._is_bad,
            FLAGS=self._loss.fields.flags(options),
            LAYOUT=kernels.Layout(self._loss.width, complaint, labels is not None, least_classes),
        )
        finish(partials, total, divisor, partial_counts, counted)

    def _complaint(self, batch: Batch) -> str:
        if batch.has_labels:
            return "tkernels: a label is outside the classes, and is neither -1 nor ignore_index"
        rule = self._loss.target_rule
        return "" if rule is None else f"tkernels: target holds a bad value, but {rule.text}"

    @staticmethod
    def _count_rows(batch: Batch, like: Tensor) -> Tensor:
        """A gradient that is written in the forward needs the divisor beforehand."""
        walk, (labels,) = flatten(batch.target, batch.target)
        counts = like.new_empty(one_hot.COUNTERS.value)
        plan = plan_on(one_hot.COUNT_ROWS, Problem((walk.total,), like.dtype), like.device)
        arguments = {"labels": labels, "counts": counts, "count": walk.total, "sizes": walk.sizes}
        launch_kernel(one_hot.COUNT_ROWS, plan, like.device, **arguments, ignore_index=batch.ignore_index)
        return counts

    @staticmethod
    def from_slopes(
        slopes: Tensor, weight: Tensor | None, divisor: Number | None, upstream: Tensor, grad: Tensor
    ) -> None:
        walk, (weights, factors) = flatten(grad, weight, upstream)
        number, pointer = scalar(float(walk.total) if divisor is None else divisor)
        launch_kernel(
            kernels.FROM_BYTE_SLOPES,
            plan_on(kernels.FROM_BYTE_SLOPES, Problem((walk.total,), grad.dtype), grad.device),
            grad.device,
            slopes=slopes,
            weights=weights,
            upstream=factors,
            grads=grad,
            count=walk.total,
            sizes=walk.sizes,
            divisor=number,
            divisor_pointer=pointer,
        )
