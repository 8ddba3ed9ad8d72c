import torch
from torch import Tensor

from tkernels.blocks.reduction import finish, partials_for
from tkernels.host.operator import Differentiable, Operator, Outputs
from tkernels.launcher.choose import plan_on
from tkernels.launcher.execute import launch_kernel
from tkernels.launcher.layout import Number, flatten, scalar
from tkernels.launcher.plan import Problem, Variant
from tkernels.ops.gamma.gradients import (
    Pair,
    broadcast_layout,
    empty_gradients,
    empty_local_grads,
    from_local_grads,
    present,
    save_local_grads,
    summing,
)
from tkernels.ops.gamma.kernels.entry import LIKELIHOOD, TAIL
from tkernels.ops.gamma.operands import LossOptions, TailOptions


@Operator
def incomplete_gamma(a: Tensor | None, x: Tensor | None, by_a: bool, by_x: bool, options: TailOptions) -> Outputs:
    value = torch.empty_like(broadcast_layout(a, x), dtype=options.dtype)
    local_grads = empty_local_grads(value, options.dtype, by_a, by_x)
    yield present(value, *local_grads)
    _tail_pass(a, x, options, value, local_grads)


@Operator
def incomplete_gamma_fused(
    a: Tensor | None, x: Tensor | None, grad_output: Tensor | None, scale: float, options: TailOptions
) -> Outputs:
    value = torch.empty_like(broadcast_layout(a, x), dtype=options.dtype)
    grads = empty_gradients(value, a, x)
    yield present(value, *grads)
    with summing(grads, value, options.dtype) as terms:
        _tail_pass(a, x, options, value, terms, grad_output, scale)


@Operator
def gamma_nll_loss(
    concentration: Tensor | None,
    rate: Tensor | None,
    time: Tensor | None,
    event: Tensor | None,
    weight: Tensor | None,
    divisor: Number | None,
    by_concentration: bool,
    by_rate: bool,
    options: LossOptions,
) -> Outputs:
    inputs = concentration, rate, time, event, weight
    layout = broadcast_layout(*inputs)
    loss = _empty_loss(layout, options)
    local_grads = empty_local_grads(layout, options.dtype, by_concentration, by_rate)
    yield present(loss, *local_grads)
    _loss_pass(inputs, layout, divisor, options, loss, local_grads)


@Operator
def gamma_nll_loss_fused(
    concentration: Tensor | None,
    rate: Tensor | None,
    time: Tensor | None,
    event: Tensor | None,
    weight: Tensor | None,
    divisor: Number | None,
    grad_output: Tensor | None,
    scale: float,
    options: LossOptions,
) -> Outputs:
    inputs = concentration, rate, time, event, weight
    layout = broadcast_layout(*inputs)
    loss = _empty_loss(layout, options)
    grads = empty_gradients(layout, concentration, rate)
    yield present(loss, *grads)
    with summing(grads, layout, options.dtype) as terms:
        _loss_pass(inputs, layout, divisor, options, loss, terms, grad_output, scale)


def _empty_loss(layout: Tensor, options: LossOptions) -> Tensor:
    if options.reduction == "none":
        return torch.empty_like(layout, dtype=options.dtype)
    return layout.new_empty((), dtype=options.dtype)


def _variant(formula: str, grads: Pair) -> Variant:
    """The gradient in a is what adds registers."""
    return Variant(mode=formula, register_pressure="low" if grads[0] is None else "high")


def _tail_pass(
    a: Tensor | None,
    x: Tensor | None,
    options: TailOptions,
    value: Tensor,
    grads: Pair,
    grad_output: Tensor | None = None,
    scale: float = 1.0,
) -> None:
    iteration_space, (shapes, points, factors) = flatten(value, a, x, grad_output)
    problem = Problem((iteration_space.total,), options.dtype, _variant("log" if options.log else "value", grads))
    launch_kernel(
        TAIL,
        plan_on(TAIL, problem, value.device),
        value.device,
        shapes=shapes,
        points=points,
        grad_output=factors,
        values=value,
        first_grads=grads[0],
        second_grads=grads[1],
        count=iteration_space.total,
        sizes=iteration_space.sizes,
        a_number=options.a_number,
        x_number=options.x_number,
        side=1.0 if options.upper else -1.0,
        scale=scale,
        LOG=options.log,
    )


def _loss_pass(
    inputs: tuple[Tensor | None, ...],
    layout: Tensor,
    divisor: Number | None,
    options: LossOptions,
    loss: Tensor,
    grads: Pair,
    grad_output: Tensor | None = None,
    scale: float = 1.0,
) -> None:
    losses, total = (loss, None) if options.reduction == "none" else (None, loss)
    # The outputs are dense and share one memory order, so walking any of them makes all of them flat.
    iteration_space, (concentrations, rates, times, events, weights, factors) = flatten(
        present(*grads, losses, layout)[0], *inputs, grad_output
    )
    problem = Problem(
        (iteration_space.total,), options.dtype, _variant("observed" if events is None else "censored", grads)
    )
    plan = plan_on(LIKELIHOOD, problem, loss.device)
    partials = partials_for(total, plan)
    divisor = float(iteration_space.total) if divisor is None else divisor
    number, pointer = scalar(divisor)
    launch_kernel(
        LIKELIHOOD,
        plan,
        loss.device,
        concentrations=concentrations,
        rates=rates,
        times=times,
        events=events,
        weights=weights,
        grad_output=factors,
        losses=losses if total is None else partials,
        first_grads=grads[0],
        second_grads=grads[1],
        count=iteration_space.total,
        sizes=iteration_space.sizes,
        concentration_number=options.concentration_number,
        rate_number=options.rate_number,
        time_number=options.time_number,
        scale=scale,
        divisor=number,
        divisor_pointer=pointer,
        REDUCE=total is not None,
    )
    finish(partials, total, divisor)


INCOMPLETE_GAMMA = Differentiable(incomplete_gamma, save_local_grads, from_local_grads)
LOSS = Differentiable(gamma_nll_loss, save_local_grads, from_local_grads)
