import importlib
from typing import Any

from torch import Tensor

from tkernels.blocks.reduction import finish, partials_for
from tkernels.frames.elementwise import kernels
from tkernels.frames.options import Fields, number_arguments
from tkernels.launcher.choose import plan_on
from tkernels.launcher.execute import launch_kernel
from tkernels.launcher.kernel import with_formula
from tkernels.launcher.layout import Number, flatten, scalar
from tkernels.launcher.plan import Problem, Variant
from tkernels.launcher.tilings import STREAMING

_FORWARD, _GRADIENT = Variant(), Variant(gradient=True)


class Launches:
    """The frame's kernel with one loss's formula."""

    def __init__(self, name: str, formula: str, fields: Fields) -> None:
        self._terms, self._fields = importlib.import_module(formula).terms, fields
        self.kernel = with_formula(kernels.elementwise, STREAMING, name, (self._terms,))

    def one_pass(
        self,
        tensors: tuple[Tensor, Tensor, Tensor | None],
        divisor: Number | None,
        reduction: str,
        options: Any,
        *,
        loss: Tensor | None = None,
        slopes: Tensor | None = None,
        grad: Tensor | None = None,
        upstream: Tensor | None = None,
        scale: float = 1.0,
    ) -> None:
        input = tensors[0]
        losses, total = (loss, None) if reduction == "none" else (None, loss)
        # The outputs are dense and share one memory order, so walking any of them makes all of them flat.
        lead = next(tensor for tensor in (grad, slopes, losses, input) if tensor is not None)
        walk, (inputs, targets, weights, factors) = flatten(lead, *tensors, upstream)
        problem = Problem((walk.total,), input.dtype, _FORWARD if grad is None else _GRADIENT)
        plan, divisor = plan_on(self.kernel, problem, input.device), float(walk.total) if divisor is None else divisor
        partials, (number, pointer) = partials_for(total, plan), scalar(divisor)
        slots, on_device = number_arguments(self._fields.numbers(options))
        launch_kernel(
            self.kernel,
            plan,
            input.device,
            reads=kernels.Reads(inputs, targets, weights, factors, on_device, pointer),
            writes=kernels.Writes(losses, partials, slopes, grad),
            count=walk.total,
            sizes=walk.sizes,
            **slots,
            scale=scale,
            divisor=number,
            TERMS=self._terms,
            FLAGS=self._fields.flags(options),
        )
        finish(partials, total, divisor)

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
