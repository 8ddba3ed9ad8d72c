"""Launch the template's kernel with one loss's device function."""

from torch import Tensor

from tkernels._triton import tl
from tkernels.blocks.reduction import finish, partials_for
from tkernels.launcher.choose import plan_on
from tkernels.launcher.execute import launch_kernel
from tkernels.launcher.kernel import specialised
from tkernels.launcher.layout import Number, contiguous, flatten, scalar
from tkernels.launcher.plan import Problem, Variant, next_power_of_2
from tkernels.launcher.tilings import STREAMING
from tkernels.templates.elementwise import kernels, one_hot
from tkernels.templates.elementwise.batch import Batch, ElementSpec
from tkernels.templates.options import number_arguments

# Longer rows share a binary, as a block then has few labels to read anyway.
LONG_ROW = 64


class TritonBackend:
    def __init__(self, loss: ElementSpec) -> None:
        self._loss = loss
        self._is_bad = None if loss.target_rule is None else loss.target_rule.is_bad
        functions = tuple(filter(None, (loss.loss_fn, self._is_bad)))
        self.kernel = specialised(kernels.elementwise, STREAMING, loss.name, functions)

    def one_pass(
        self,
        batch: Batch,
        *,
        loss: Tensor | None = None,
        counted: Tensor | None = None,
        local_grads: Tensor | None = None,
        grad: Tensor | None = None,
        grad_output: Tensor | None = None,
        scale: float = 1.0,
    ) -> None:
        """`counted` takes the divisor of a batch whose labels decide it."""
        input, target, weight, other, divisor, reduction, _, options = batch
        losses, total = (loss, None) if reduction == "none" else (None, loss)
        labels, min_classes = None, 0
        if self._loss.width > 1:
            # An element's numbers must be neighbours, so this walk is in the order of the axes, whatever the memory's.
            iteration_space, (inputs, targets, others, grads) = flatten(
                contiguous(input.shape), input, target, other, grad
            )
            elements, (weights, factors) = flatten(contiguous(input.shape[:-1]), weight, grad_output)
        else:
            # The outputs are dense and share one memory order, so walking any of them makes all of them flat.
            primary = next(tensor for tensor in (grad, local_grads, losses, input) if tensor is not None)
            target, column = (target[..., None], contiguous(input.shape[-1:])) if batch.has_labels else (target, None)
            iteration_space, operands = flatten(primary, input, target, other, weight, grad_output, column)
            inputs, targets, others, weights, factors, columns = operands
            elements = iteration_space
            grads = None if grad is None else (grad, 1)
            if columns is not None:
                counts = None if counted is None or grad is None else self._count_rows(batch, counted)
                labels = one_hot.Labels(columns[1:] or (0,), input.shape[-1], batch.ignore_index, counts)
                if labels.column_strides[-1] and labels.classes > 1:
                    min_classes = min(next_power_of_2(labels.classes + 1) // 2, LONG_ROW)

        variant = Variant(
            mode="" if labels is None else "labels",
            gradient=grad is not None,
            register_pressure=self._loss.register_pressure,
        )
        plan = plan_on(self.kernel, Problem((iteration_space.total,), input.dtype, variant), input.device)
        divisor = float(elements.total) if divisor is None else divisor
        partials = partials_for(total, plan)
        partial_counts = counted if counted is None else partials_for(counted, plan)
        number, pointer = scalar(divisor)
        slots, on_device = number_arguments(self._loss.fields.numbers(options))
        is_custom = self._loss.is_custom
        flags = [tl.constexpr(option) for option in options if is_custom and isinstance(option, bool)]
        # A pass without a loss is a backward, whose forward has looked.
        complaint = "" if loss is None else self._complaint(batch)
        launch_kernel(
            self.kernel,
            plan,
            input.device,
            reads=kernels.Reads(inputs, targets, others, weights, factors, on_device, pointer, tuple(flags)),
            writes=kernels.Writes(losses, partials, partial_counts, local_grads, grads),
            labels=labels,
            iteration_space=(iteration_space.total, iteration_space.sizes, elements.sizes),
            **slots,
            scale=scale,
            divisor=number,
            LOSS_FN=self._loss.loss_fn,
            IS_BAD=self._is_bad,
            FLAGS=self._loss.fields.flags(options),
            LAYOUT=kernels.Layout(self._loss.width, complaint, labels is not None, min_classes, is_custom),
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
        iteration_space, (labels,) = flatten(batch.target, batch.target)
        counts = like.new_empty(one_hot.COUNTERS.value)
        plan = plan_on(one_hot.COUNT_ROWS, Problem((iteration_space.total,), like.dtype), like.device)
        arguments = {"labels": labels, "counts": counts, "count": iteration_space.total, "sizes": iteration_space.sizes}
        launch_kernel(one_hot.COUNT_ROWS, plan, like.device, **arguments, ignore_index=batch.ignore_index)
        return counts

    @staticmethod
    def from_local_grads(
        local_grads: Tensor, weight: Tensor | None, divisor: Number | None, grad_output: Tensor, grad: Tensor
    ) -> None:
        iteration_space, (weights, factors) = flatten(grad, weight, grad_output)
        number, pointer = scalar(float(iteration_space.total) if divisor is None else divisor)
        launch_kernel(
            kernels.FROM_BYTE_GRADS,
            plan_on(kernels.FROM_BYTE_GRADS, Problem((iteration_space.total,), grad.dtype), grad.device),
            grad.device,
            local_grads=local_grads,
            weights=weights,
            grad_output=factors,
            grads=grad,
            count=iteration_space.total,
            sizes=iteration_space.sizes,
            divisor=number,
            divisor_pointer=pointer,
        )
