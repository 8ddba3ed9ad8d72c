from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tkernels import _torch
from tkernels.host import arguments, labels
from tkernels.host.fused import split_grad_output, value_and_gradient
from tkernels.ops.distill import top_k
from tkernels.ops.distill.declaration import DISTILL, HEAD
from tkernels.ops.distill.reference import DistillOptions, parse_distill_options
from tkernels.ops.token_stats import operators
from tkernels.ops.token_stats.options import beside, names_beside, options_for, tempered
from tkernels.records import LinearTeacher, TopKTeacher
from tkernels.templates.linear_head import Limits, Request, Teacher
from tkernels.templates.linear_head.layer import parse_layer, require_classes, require_labels
from tkernels.templates.rows.batch import Batch, ParsedRowOptions, RowOptions, parse_row_options


def distill_loss(
    input: Tensor,
    teacher: Tensor | TopKTeacher,
    target: Tensor | None = None,
    *,
    divergence: str = "kl",
    beta: float | None = None,
    temperature: float = 1.0,
    hard_weight: float = 0.0,
    stats: Sequence[str] = (),
    ignore_index: int | None = -100,
    reduction: str = "mean",
    logit_scale: float = 1.0,
    softcap: float | None = None,
    normalizer: float | Tensor | None = None,
    inplace: bool = False,
) -> Any:
    """(1 - hard_weight) * divergence + hard_weight * cross entropy, for each token.

    p is the student's softmax and q the teacher's, both at `temperature`. The cross entropy is at temperature 1. There
    is no factor of temperature^2: multiply the loss by it for Hinton's form. A divergence is never negative, and is
    exactly 0 for equal logits. A class that both give a logit of -inf adds nothing.

    Args:
        input: The student's logits, [..., classes].
        teacher: Its logits or log-probabilities in that shape, or a `TopKTeacher`. It never gets a gradient.
        target: Integer labels, [...], which mark the tokens that count. With None, all do.
        divergence: "kl" is KL(q || p), and "reverse_kl" KL(p || q). Each is +inf where only its second distribution is
            0. "jsd" is beta * KL(q || m) + (1 - beta) * KL(p || m), with m = beta * q + (1 - beta) * p. "tvd" is
            sum(|p - q|) / 2.
        beta: The teacher's share in the mixture of "jsd", strictly between 0 and 1, and 0.5 by default. The other
            divergences refuse it.
        temperature: It must be 1 with a `TopKTeacher`.
        hard_weight: The share of the cross entropy with `target`, from 0 to 1.
        stats: Names of the student's `TokenStats` to return too, at `temperature` and without gradient.
        reduction: "none", "sum" or "mean". The mean divides by the tokens that count, never by the classes.
        logit_scale: A factor on the student's logits. It and `softcap` are as in `cross_entropy`, as are
            `ignore_index`, `normalizer` and `inplace`.

    Returns:
        The loss in float32, or in float64 for a float64 input. With `stats`, the loss and a `TokenStats`.

    Example:
        >>> tk.distill_loss(torch.zeros(1, 2), torch.tensor([[0.0, -torch.inf]]))
        tensor(0.6931)
    """
    row_options = RowOptions(ignore_index, reduction, normalizer, logit_scale, softcap)
    options = _parse(input, teacher, target, ignore_index, divergence, beta, temperature, hard_weight)
    names = names_beside(stats, target, input.shape[-1])
    if isinstance(teacher, TopKTeacher):
        return beside(names, *_of_logits_at_top_k(input, teacher, target, row_options, options, names, inplace))
    batch = _batch(input, teacher, target, row_options, options)
    return beside(names, DISTILL(batch, inplace), *_stats(batch, names))


@torch.no_grad()
def fused_distill_loss(
    input: Tensor,
    teacher: Tensor | TopKTeacher,
    target: Tensor | None = None,
    *,
    divergence: str = "kl",
    beta: float | None = None,
    temperature: float = 1.0,
    hard_weight: float = 0.0,
    stats: Sequence[str] = (),
    ignore_index: int | None = -100,
    reduction: str = "mean",
    logit_scale: float = 1.0,
    softcap: float | None = None,
    normalizer: float | Tensor | None = None,
    inplace: bool = False,
    grad_output: float | Tensor = 1.0,
) -> tuple[Any, Tensor]:
    """What `distill_loss` returns, and its gradient for `input` times `grad_output`.

    With `inplace` and a tensor as teacher, the gradient overwrites `input`. With a `TopKTeacher` this is no quicker
    than `distill_loss`, and breaks a compiled graph.

    Example:
        >>> tk.fused.distill_loss(torch.zeros(1, 2), torch.tensor([[0.0, -torch.inf]]))
        (tensor(0.6931), tensor([[-0.5000,  0.5000]]))
    """
    row_options = RowOptions(ignore_index, reduction, normalizer, logit_scale, softcap)
    options = _parse(input, teacher, target, ignore_index, divergence, beta, temperature, hard_weight)
    names = names_beside(stats, target, input.shape[-1])
    if isinstance(teacher, TopKTeacher):
        loss, grad, *values = _fused_at_top_k(input, teacher, target, row_options, options, names, inplace, grad_output)
    else:
        batch = _batch(input, teacher, target, row_options, options)
        values = _stats(batch, names)
        loss, grad = DISTILL.fused(batch, grad_output, inplace)
    return beside(names, loss, *values), grad


def linear_distill_loss(
    input: Tensor,
    linear_weight: Tensor,
    teacher: Tensor | LinearTeacher | TopKTeacher,
    target: Tensor | None = None,
    *,
    linear_bias: Tensor | None = None,
    divergence: str = "kl",
    beta: float | None = None,
    temperature: float = 1.0,
    hard_weight: float = 0.0,
    stats: Sequence[str] = (),
    ignore_index: int | None = -100,
    reduction: str = "mean",
    logit_scale: float = 1.0,
    softcap: float | None = None,
    normalizer: float | Tensor | None = None,
    memory_budget: int | None = None,
    skip_ignored: bool = False,
) -> Any:
    """distill_loss(input @ linear_weight.T + linear_bias, teacher, target), holding only some of the logits at a time.

    The other options are those of `distill_loss` and `linear_cross_entropy`. A 16-bit head writes float32 logits, since
    rounding them would drown a small divergence.

    Args:
        input: The student's hidden states, [..., hidden]. Those of ignored tokens may hold anything, NaN too.
        linear_weight: The student's head, [classes, hidden].
        teacher: A `LinearTeacher`, a `TopKTeacher`, or its logits, [..., classes].

    Example:
        >>> hidden, head = torch.ones(3, 16), torch.eye(4, 16)
        >>> tk.linear_distill_loss(hidden, head, tk.LinearTeacher(hidden, head), divergence="jsd")
        tensor(0.)
    """
    layer = parse_layer(input, linear_weight, linear_bias)
    require_classes(layer)
    classes = linear_weight.shape[0]
    limits = Limits(memory_budget, skip_ignored)
    row_options = RowOptions(ignore_index, reduction, normalizer, logit_scale, softcap)
    options = _parse(input, teacher, target, ignore_index, divergence, beta, temperature, hard_weight)
    names = names_beside(stats, target, classes)
    if isinstance(teacher, TopKTeacher):
        parsed = parse_row_options(row_options, input, 1)
        if target is not None:
            require_labels(layer, target)
            target = labels.checked_labels(target, classes, parsed[1].ignore_index)

        def stats_at(indices: Tensor, common: ParsedRowOptions, wanted: Sequence[str]) -> list[Tensor]:
            return operators.of_head(layer, indices, common, options_for(wanted), True, limits)

        return beside(names, *top_k.loss(stats_at, teacher, target, input, classes, parsed, options, names))
    if isinstance(teacher, LinearTeacher):
        teacher_logits, options = _parse_teacher_head(teacher, input, classes, options)
    else:
        teacher_logits = Teacher(_parse_teacher_logits(teacher, input, classes))
    # Rounded logits would drown a small difference from the teacher's.
    request = Request(fp32_logits=True, names=names)
    return beside(names, *HEAD(layer, target, None, row_options, lambda _: options, limits, request, teacher_logits))


def _parse(
    input: Tensor,
    teacher: object,
    target: Tensor | None,
    ignore_index: int | None,
    divergence: str,
    beta: float | None,
    temperature: float,
    hard: float,
) -> DistillOptions:
    arguments.require_tensor("input", input, arguments.FLOATS)
    labels.parse_class_axis(input, -1)
    options = parse_distill_options(divergence, beta, temperature, hard, input)
    if options.hard_weight is not None and target is None:
        if not arguments.holds(arguments.number("hard_weight", hard) == 0):
            raise ValueError(f"hard_weight needs labels as target; got {hard} with target=None")
        options = options._replace(hard_weight=None)
    if target is None:
        labels.require_no_ignore_index(ignore_index, "with target=None. A TopKTeacher's padding is negative")
    if isinstance(teacher, TopKTeacher) and not arguments.holds(arguments.number("temperature", temperature) == 1):
        raise ValueError(
            f"temperature must be 1 with a TopKTeacher, whose other classes are unknown; got {temperature}"
        )
    return options


def _batch(
    input: Tensor, teacher: object, target: Tensor | None, row_options: RowOptions, options: DistillOptions
) -> Batch:
    if isinstance(teacher, LinearTeacher):
        raise TypeError(
            "teacher must be a tensor or a TopKTeacher; got a LinearTeacher, which linear_distill_loss takes"
        )
    teacher_logits = _parse_teacher_logits(teacher, input, input.shape[-1])
    return DISTILL.batch(input, target, None, -1, row_options, lambda _: options, teacher_logits)


def _stats(batch: Batch, names: Sequence[str]) -> list[Tensor]:
    if not names:
        return []
    common = tempered(batch.common._replace(reduction="none"), batch.options.inverse_temperature)
    return operators.of_logits(batch.logits.detach(), batch.target, common, options_for(names), False)


def _of_logits_at_top_k(
    input: Tensor,
    teacher: TopKTeacher,
    target: Tensor | None,
    row_options: RowOptions,
    options: DistillOptions,
    names: Sequence[str],
    inplace: bool,
) -> list[Tensor]:
    dim = input.ndim - 1
    classes = input.shape[-1]
    labels.require_classes(input, dim)
    parsed = parse_row_options(row_options, input, dim)
    if target is not None:
        arguments.require_tensor("target", target, arguments.INTEGERS, input)
        labels.require_label_shape(target, input, dim)
        target = labels.checked_labels(target, classes, parsed[1].ignore_index)

    def stats_at(indices: Tensor, common: ParsedRowOptions, wanted: Sequence[str]) -> list[Tensor]:
        return operators.of_logits(input, indices, common, options_for(wanted), inplace)

    return top_k.loss(stats_at, teacher, target, input, classes, parsed, options, names)


@_torch.disable_compiler
def _fused_at_top_k(
    input: Tensor,
    teacher: TopKTeacher,
    target: Tensor | None,
    row_options: RowOptions,
    options: DistillOptions,
    names: Sequence[str],
    inplace: bool,
    grad_output: float | Tensor,
) -> list[Tensor]:
    """This form has no kernel of its own, so goes through autograd, which a graph cannot hold."""
    values: list[Tensor] = []

    def through_autograd(logits: Tensor) -> Tensor:
        loss, *values[:] = _of_logits_at_top_k(logits, teacher, target, row_options, options, names, inplace)
        return loss

    shape = input.shape[:-1] if parse_row_options(row_options, input, 0)[1].reduction == "none" else ()
    return [*value_and_gradient(through_autograd, input, *split_grad_output(grad_output, input, shape)), *values]


def _parse_teacher_logits(teacher: object, input: Tensor, classes: int) -> Tensor:
    if not isinstance(teacher, Tensor):
        raise TypeError(f"teacher must be a tensor, a LinearTeacher or a TopKTeacher; got {type(teacher).__name__}")
    arguments.require_tensor("teacher", teacher, arguments.FLOATS, input)
    if not arguments.same_shape(teacher.shape, (*input.shape[:-1], classes)):
        raise ValueError(
            f"teacher must have the shape of the student's logits, {[*input.shape[:-1], classes]}; "
            f"got {list(teacher.shape)}"
        )
    return _savable(teacher)


def _parse_teacher_head(
    teacher: LinearTeacher, input: Tensor, classes: int, options: DistillOptions
) -> tuple[Teacher, DistillOptions]:
    arguments.require_tensor("teacher.input", teacher.input, arguments.FLOATS, input)
    if teacher.input.ndim != input.ndim or not arguments.same_shape(teacher.input.shape[:-1], input.shape[:-1]):
        raise ValueError(
            f"teacher.input must have input's tokens, {list(input.shape[:-1])}, and then a hidden axis; "
            f"got {list(teacher.input.shape)}"
        )
    layer = parse_layer(teacher.input, teacher.linear_weight, teacher.linear_bias, owner="teacher.")
    if layer.weight.shape[0] != classes:
        raise ValueError(
            f"teacher.linear_weight must have the student's {classes} classes; got shape {list(layer.weight.shape)}"
        )
    scale = arguments.finite_number("teacher.logit_scale", teacher.logit_scale)
    cap = None if teacher.softcap is None else arguments.finite_number("teacher.softcap", teacher.softcap)
    if cap is not None and not arguments.holds(cap > 0):
        raise ValueError(f"teacher.softcap must be positive, or None; got {cap}")
    bias = None if layer.bias is None else _savable(layer.bias, copy=False)
    head = Teacher(_savable(layer.input), _savable(layer.weight, copy=False), bias, layer.dtype)
    return head, options._replace(teacher_scale=scale, teacher_cap=0.0 if cap is None else cap)


def _savable(tensor: Tensor, copy: bool = True) -> Tensor:
    """Detached, and fit to be saved for the backward even if it was made in inference mode.

    Autograd cannot see a later write to such a tensor. An output's buffer may well be reused, so it is copied. A head's
    weight stays as it is during a step, and a copy of it would outweigh the logits that are held.
    """
    if torch.compiler.is_compiling() or not (torch.is_grad_enabled() and tensor.is_inference()):
        return tensor.detach()
    if copy or type(tensor) not in (Tensor, torch.nn.Parameter):
        return tensor.detach().clone()
    return tensor.new_empty(0).set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
