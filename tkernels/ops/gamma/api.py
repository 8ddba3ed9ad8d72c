import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tkernels._settings import uses_kernels
from tkernels.host import arguments
from tkernels.host.blockwise import Result
from tkernels.host.fused import split_grad_output
from tkernels.host.reduction import parse_normalizer, parse_reduction, reduce
from tkernels.host.values import checks_in_torch, reject
from tkernels.ops.gamma import operators
from tkernels.ops.gamma.operands import LossOptions, Operands, TailOptions, parse_operands
from tkernels.ops.gamma.reference import calls as reference

Operand = Tensor | float
Fused = tuple[Tensor, Tensor | None, Tensor | None]

# Each argument of the loss, what is bad for it, and the rule. A model's parameter may underflow to 0 or overflow, which
# gives a NaN loss for a loss scaler to skip.
_RANGES: tuple[tuple[str, Callable[[Any], Any], str], ...] = (
    ("concentration", lambda value: (value < 0) & (value > -math.inf), "a concentration is positive"),
    ("rate", lambda value: (value < 0) & (value > -math.inf), "a rate is positive"),
    ("time", lambda value: (_signed(value) < 0) | (value != value), "a time is a number that is not negative"),
    ("event", lambda value: (value != 0) & (value != 1), "an event is 1 or True if observed, and 0 or False if not"),
)


def gammaincc(a: Operand, x: Operand) -> Tensor:
    """The regularised upper incomplete gamma function: Q(a, x) = Gamma(a, x) / Gamma(a).

    It is the probability that a gamma variable of shape `a` exceeds `x`, and is differentiable in both.
    Q(a, 0) = Q(inf, x) = 1 and Q(0, x) = Q(a, inf) = 0. A negative or NaN argument, (0, 0) and (inf, inf) give NaN.

    Args:
        a: The shape: a floating-point tensor or a number.
        x: The lower limit of the integral, likewise. The two broadcast.

    Returns:
        A tensor of the type to which torch would promote the arguments.

    Example:
        >>> tk.gammaincc(2, torch.tensor([0.0, 1.0, 5.0]))
        tensor([1.0000, 0.7358, 0.0404])
    """
    return _tail(a, x, upper=True, log=False)


def gammainc(a: Operand, x: Operand) -> Tensor:
    """The regularised lower incomplete gamma function: P(a, x) = 1 - Q(a, x), accurate where it is tiny too.

    Its arguments and result are as for `gammaincc`.

    Example:
        >>> tk.gammainc(2, torch.tensor([1e-10, 1.0]))
        tensor([5.0000e-21, 2.6424e-01])
    """
    return _tail(a, x, upper=False, log=False)


def log_gammaincc(a: Operand, x: Operand) -> Tensor:
    """log Q(a, x), which stays accurate, as do its gradients, where Q underflows or rounds to 1.

    Its arguments and result are as for `gammaincc`.

    Example:
        >>> tk.log_gammaincc(2, torch.tensor(800.0, dtype=torch.float64))
        tensor(-793.3141, dtype=torch.float64)
    """
    return _tail(a, x, upper=True, log=True)


def log_gammainc(a: Operand, x: Operand) -> Tensor:
    """log P(a, x), which stays accurate, as do its gradients, where P underflows or rounds to 1.

    Its arguments and result are as for `gammaincc`.

    Example:
        >>> tk.log_gammainc(torch.tensor(100.0), 1)
        tensor(-364.7294)
    """
    return _tail(a, x, upper=False, log=True)


@torch.no_grad()
def fused_gammaincc(a: Operand, x: Operand, *, grad_output: Operand = 1.0) -> Fused:
    """`gammaincc` and its gradients in `a` and `x`, times `grad_output`, from one pass. A number's is None.

    Example:
        >>> tk.fused.gammaincc(torch.tensor(2.0), torch.tensor(1.0))
        (tensor(0.7358), tensor(0.2762), tensor(-0.3679))
    """
    operands = parse_operands({"a": a, "x": x})
    grad_tensor, scale = split_grad_output(grad_output, operands.primary, operands.shape)
    if not uses_kernels(operands.primary):
        result = Result(tuple(operands.shape), operands.dtype)
        value, *grads = reference.value_and_gradients(
            operands, "Q", result, scale if grad_tensor is None else grad_tensor
        )
        return _by_argument(value, grads, a, x)
    options = TailOptions(operands.numbers[0], operands.numbers[1], operands.dtype, upper=True, log=False)
    value, *grads = operators.incomplete_gamma_fused(*operands.tensors, grad_tensor, scale, options)
    return _by_argument(value, grads, a, x)


def gamma_nll_loss(
    concentration: Operand,
    rate: Operand,
    time: Operand,
    event: Tensor | None = None,
    *,
    weight: Tensor | None = None,
    reduction: str = "mean",
    normalizer: Operand | None = None,
) -> Tensor:
    """The negative log likelihood of times that follow a gamma distribution and may be right-censored.

    An observed time costs -log pdf(time), and a censored one -log Q(concentration, rate * time). The four
    arguments broadcast, but one of shape [N, 1] against one of shape [N] raises ValueError. A negative value, a time of
    NaN or any other event stops the step, with ValueError if checks are on. A parameter of 0 or NaN gives NaN.

    Args:
        concentration: The shape, which is positive: a floating-point tensor or a number.
        rate: One over the scale, likewise.
        time: When the event came, or observation stopped. It is not negative, may have an integer type, and gets
            no gradient.
        event: 1 or True where the event was observed, and 0 or False where it had not come by `time`.
            None means that all were observed.
        weight: A factor for each sample's loss, which broadcasts to the shape of the losses and gets no gradient.
            A sample of weight 0 may hold anything.
        reduction: "none", "sum" or "mean". The mean divides by the element count, whatever the weights, and is 0
            if that is 0.
        normalizer: A number or 0-d tensor that replaces the mean's divisor, for gradient accumulation.

    Returns:
        The loss in float32, or in float64 if the arguments promote to that.

    Example:
        >>> tk.gamma_nll_loss(2, 0.5, torch.tensor([2.0, 2.0]), torch.tensor([True, False]), reduction="none")
        tensor([1.6931, 0.3069])
    """
    operands, divisor, options = _parse_loss(concentration, rate, time, event, weight, reduction, normalizer)
    if not uses_kernels(operands.primary):
        result = Result(tuple(operands.shape) if options.reduction == "none" else (), options.dtype)
        total = reference.value(operands, _loss_formula(weight), result)
        return reduce(total, options.reduction, divisor, math.prod(operands.shape))
    return operators.LOSS(*_loss_tensors(operands, event, weight), divisor, *_wanted_grads(operands), options)


@torch.no_grad()
def fused_gamma_nll_loss(
    concentration: Operand,
    rate: Operand,
    time: Operand,
    event: Tensor | None = None,
    *,
    weight: Tensor | None = None,
    reduction: str = "mean",
    normalizer: Operand | None = None,
    grad_output: Operand = 1.0,
) -> Fused:
    """`gamma_nll_loss` and its gradients in `concentration` and `rate`, times `grad_output`. A number's is None.

    Example:
        >>> tk.fused.gamma_nll_loss(torch.tensor(1.0), torch.tensor(1.0), torch.tensor([1.0, 3.0]))
        (tensor(2.), tensor(-1.1265), tensor(1.))
    """
    operands, divisor, options = _parse_loss(concentration, rate, time, event, weight, reduction, normalizer)
    shape = operands.shape if options.reduction == "none" else ()
    grad_tensor, scale = split_grad_output(grad_output, operands.primary, shape)
    if uses_kernels(operands.primary):
        loss, *grads = operators.gamma_nll_loss_fused(
            *_loss_tensors(operands, event, weight), divisor, grad_tensor, scale, options
        )
        return _by_argument(loss, grads, concentration, rate)
    reducing = options.reduction, divisor, math.prod(operands.shape)
    factor = (
        operands.primary.new_ones((), dtype=options.dtype) * scale
        if grad_tensor is None
        else grad_tensor.to(options.dtype)
    )
    # An element's share of the loss is what the reduction makes of it alone.
    factor = torch.where(reduce(torch.ones_like(factor), *reducing) == 0, 0.0, reduce(factor, *reducing))
    result = Result(tuple(shape), options.dtype)
    total, *grads = reference.value_and_gradients(operands, _loss_formula(weight), result, factor)
    return _by_argument(reduce(total, *reducing), grads, concentration, rate)


def _tail(a: Operand, x: Operand, upper: bool, log: bool) -> Tensor:
    operands = parse_operands({"a": a, "x": x})
    if not uses_kernels(operands.primary):
        formula = ("log " if log else "") + ("Q" if upper else "P")
        return reference.value(operands, formula, Result(tuple(operands.shape), operands.dtype))
    options = TailOptions(operands.numbers[0], operands.numbers[1], operands.dtype, upper, log)
    return operators.INCOMPLETE_GAMMA(*operands.tensors, *_wanted_grads(operands), options)


def _parse_loss(
    concentration: Operand,
    rate: Operand,
    time: Operand,
    event: Tensor | None,
    weight: Tensor | None,
    reduction: str,
    normalizer: Operand | None,
) -> tuple[Operands, Operand | None, LossOptions]:
    operands = parse_operands({"concentration": concentration, "rate": rate, "time": time}, event, weight)
    if isinstance(time, Tensor):
        arguments.require_constant("time", time)
    reduction = parse_reduction(reduction)
    divisor = parse_normalizer(normalizer, reduction, operands.primary)
    checking = checks_in_torch(operands.primary)
    for index, (name, is_bad, rule) in enumerate(_RANGES[: 3 if event is None else 4]):
        tensor, number = operands.tensors[index], operands.numbers[index]
        if tensor is None and (is_bad(number) or (name != "time" and number <= 0)):
            raise ValueError(f"{name} is {number}, but {rule}")
        if tensor is not None and checking:
            bad = is_bad(tensor)
            if weight is not None:
                bad = (bad & (operands.tensors[-1] != 0)).sum_to_size(tensor.shape) != 0
            operands.tensors[index] = reject(tensor, bad, "ValueError", name, rule)
    numbers = operands.numbers
    dtype = arguments.acc_dtype(operands.dtype)
    return operands, divisor, LossOptions(numbers[0], numbers[1], numbers[2], dtype, reduction)


def _signed(time: Operand) -> Operand:
    """Torch cannot order most unsigned types."""
    return time.float() if isinstance(time, Tensor) and not time.dtype.is_signed else time


def _loss_formula(weight: Tensor | None) -> str:
    return "loss" if weight is None else "weighted loss"


def _loss_tensors(operands: Operands, event: Tensor | None, weight: Tensor | None) -> list[Tensor | None]:
    """All five, with None for those that are absent."""
    tensors = operands.tensors
    return [*tensors[:3], None if event is None else tensors[3], None if weight is None else tensors[-1]]


def _wanted_grads(operands: Operands) -> list[bool]:
    return [tensor is not None and tensor.requires_grad and torch.is_grad_enabled() for tensor in operands.tensors[:2]]


def _by_argument(value: Tensor, grads: Sequence[Tensor], first: Operand, second: Operand) -> Fused:
    return value, grads[0] if isinstance(first, Tensor) else None, grads[-1] if isinstance(second, Tensor) else None
