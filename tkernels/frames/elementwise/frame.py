import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tkernels._settings import uses_kernels
from tkernels.frames.options import SLOTS, Fields
from tkernels.host import arguments
from tkernels.host.fused import split_grad_output, value_and_gradient
from tkernels.host.operator import Differentiable, Operator, Outputs, Saved
from tkernels.host.reduction import empty_loss, parse_normalizer, parse_reduction, reduce
from tkernels.launcher.layout import Number

if TYPE_CHECKING:
    from tkernels.frames.elementwise.launches import Launches


class Elementwise:
    """The loss weight * formula(input, target), for an input and a target of one shape.

    Args:
        name: Of the operators and the kernel.
        options: A NamedTuple. Its fields of type Number may change at every step without a new binary or graph.
        reference: Takes the input in the wide type, the target and the options, and gives each element's loss.
        formula: A module with the device function `terms(input, target, *numbers, FLAGS) -> loss, slope`. It is
            imported at the first launch, so that a declaration needs no Triton.
        byte_slope: Whether, with these options, each slope is -1, 0, 1 or NaN. The forward then saves it in a byte,
            and the backward need not read the input and the target again.
    """

    def __init__(
        self,
        name: str,
        options: type[Any],
        reference: Callable[[Tensor, Tensor, Any], Tensor],
        formula: str,
        byte_slope: Callable[[Any], bool] = lambda options: False,
    ) -> None:
        self._name, self._reference, self._formula, self._byte_slope = name, reference, formula, byte_slope
        self._fields = Fields(options, len(SLOTS))
        self._loss = Differentiable(Operator(self._forward, name, options=options), self._save, self._gradients)
        self._fused = Operator(self._forward_and_backward, f"{name}_fused", options=options)
        self._recomputed = Operator(self._backward, f"{name}_backward", options=options)
        self._from_slopes = Operator(self._backward_from_slopes, f"{name}_backward_from_slopes")

    @functools.cached_property
    def launches(self) -> "Launches":
        from tkernels.frames.elementwise.launches import Launches

        return Launches(self._name, self._formula, self._fields)

    def __call__(
        self,
        input: Tensor,
        target: Tensor,
        options: Any,
        weight: Tensor | None,
        reduction: str,
        normalizer: Number | None,
    ) -> Tensor:
        parsed = self._parse(input, target, options, weight, reduction, normalizer)
        if not uses_kernels(input):
            return self._reduced(input, *parsed)
        saves = input.requires_grad and torch.is_grad_enabled() and self._byte_slope(options)
        return self._loss(input, *parsed, saves)

    def fused(
        self,
        input: Tensor,
        target: Tensor,
        options: Any,
        weight: Tensor | None,
        reduction: str,
        normalizer: Number | None,
        grad_output: Number,
    ) -> tuple[Tensor, Tensor]:
        with torch.no_grad():
            parsed = self._parse(input, target, options, weight, reduction, normalizer)
            upstream, scale = split_grad_output(grad_output, input, input.shape if parsed[3] == "none" else ())
            if not uses_kernels(input):
                return value_and_gradient(lambda values: self._reduced(values, *parsed), input, upstream, scale)
            loss, grad = self._fused(input, *parsed, upstream, scale)
            return loss, grad

    def _parse(
        self,
        input: Tensor,
        target: Tensor,
        options: Any,
        weight: Tensor | None,
        reduction: str,
        normalizer: Number | None,
    ) -> tuple[Tensor, Tensor | None, Number | None, str, Any]:
        arguments.require_tensor("input", input, arguments.FLOATS)
        arguments.require_tensor("target", target, arguments.REALS, input)
        if not arguments.same_shape(target.shape, input.shape):
            raise ValueError(
                f"target must have input's shape {list(input.shape)}; got {list(target.shape)}. Labels are not "
                "broadcast, which would pair scores with other examples' labels: reshape one of the two"
            )
        if weight is not None:
            arguments.require_tensor("weight", weight, arguments.REALS, input)
            arguments.require_broadcast("weight", weight, input.shape, "input's")
            arguments.require_constant("weight", weight)
        reduction = parse_reduction(reduction)
        # The kernels give the target no gradient, so the reference must not.
        target = arguments.signed(target.detach() if target.requires_grad else target)
        divisor = parse_normalizer(normalizer, reduction, input)
        return target, weight, divisor, reduction, self._fields.traceable(options, input)

    def _reduced(
        self, input: Tensor, target: Tensor, weight: Tensor | None, divisor: Number | None, reduction: str, options: Any
    ) -> Tensor:
        dtype = arguments.wide(input.dtype)
        losses = self._reference(input.to(dtype), target, options).to(dtype)
        if weight is not None:
            # Autograd cannot save a tensor that was made in inference mode, but it can save a copy.
            losses = losses * weight.to(dtype, copy=True)
        return reduce(losses, reduction, divisor, input.numel())

    def _forward(
        self,
        input: Tensor,
        target: Tensor,
        weight: Tensor | None,
        divisor: Number | None,
        reduction: str,
        options: Any,
        saves_slopes: bool,
    ) -> Outputs:
        loss = empty_loss(input, input, reduction)
        slopes = torch.empty_like(input, dtype=torch.uint8) if saves_slopes else None
        yield [loss] if slopes is None else [loss, slopes]
        self.launches.one_pass((input, target, weight), divisor, reduction, options, loss=loss, slopes=slopes)

    def _forward_and_backward(
        self,
        input: Tensor,
        target: Tensor,
        weight: Tensor | None,
        divisor: Number | None,
        reduction: str,
        options: Any,
        upstream: Tensor | None,
        scale: float,
    ) -> Outputs:
        loss, grad = empty_loss(input, input, reduction), torch.empty_like(input)
        yield [loss, grad]
        self.launches.one_pass(
            (input, target, weight), divisor, reduction, options, loss=loss, grad=grad, upstream=upstream, scale=scale
        )

    def _backward(
        self,
        input: Tensor,
        target: Tensor,
        weight: Tensor | None,
        divisor: Number | None,
        upstream: Tensor,
        options: Any,
    ) -> Outputs:
        grad = torch.empty_like(input)
        yield [grad]
        self.launches.one_pass((input, target, weight), divisor, "none", options, grad=grad, upstream=upstream)

    def _backward_from_slopes(
        self, slopes: Tensor, weight: Tensor | None, divisor: Number | None, upstream: Tensor, dtype: torch.dtype
    ) -> Outputs:
        grad = torch.empty_like(slopes, dtype=dtype)
        yield [grad]
        self.launches.from_slopes(slopes, weight, divisor, upstream, grad)

    @staticmethod
    def _save(outputs: list[Tensor], *call: Any) -> Saved:
        input, target, weight, divisor, _, options, saves_slopes = call
        if saves_slopes:
            return (outputs[1], weight, divisor), input.dtype
        return (input, target, weight, divisor), options

    def _gradients(self, upstream: Tensor, saved: Sequence[Any], state: Any) -> list[Tensor]:
        return (self._from_slopes if isinstance(state, torch.dtype) else self._recomputed)(*saved, upstream, state)
