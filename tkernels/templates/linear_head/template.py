"""The template: a loss on rows, from a linear head's hidden states, by whichever schedule the planner chooses.

The plan is made inside the operators, from real sizes, so a compiled graph has no guard on it.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tkernels.host import arguments, labels
from tkernels.host.operator import Differentiable, Operator, Outputs
from tkernels.host.reduction import parse_normalizer, reduce
from tkernels.templates.linear_head import held, planner
from tkernels.templates.linear_head.call import Call, GradBound, Operands, Scorers, Setup, float16_grad_scale
from tkernels.templates.linear_head.layer import (
    NO_TEACHER,
    Layer,
    LayerGrads,
    Teacher,
    Tokens,
    parse_budget,
    parse_token_weight,
    require_classes,
    require_labels,
    tokens_of,
)
from tkernels.templates.linear_head.plan import RECOMPUTE, Plan, Wanted, Work
from tkernels.templates.linear_head.schedules import SCHEDULES
from tkernels.templates.linear_head.scorer import LossScorer, Scorer
from tkernels.templates.linear_head.state import Terms
from tkernels.templates.rows import RowLoss, RowOptions, RowSpec
from tkernels.templates.rows.batch import Batch, ParsedRowOptions, balanced, parse_row_options
from tkernels.templates.rows.operators import GradOutputs
from tkernels.templates.rows.template import OptionsFor

# Buffers outlive the forward where a graph cannot see them, so Inductor must leave it out of its own CUDA graphs.
_TAGS = (torch.Tag.cudagraph_unsafe,)

_observers: list[list[tuple[Work, Plan]]] = []


@contextmanager
def planning() -> Iterator[list[tuple[Work, Plan]]]:
    """Collect the work and the plan of each forward in the block."""
    _observers.append([])
    try:
        yield _observers[-1]
    finally:
        _observers.pop()


class Limits(NamedTuple):
    memory_budget: int | None = None
    skip_ignored: bool = False


class Request(NamedTuple):
    """What a call asks for beside its batch. `Setup` explains the first four.

    Attributes:
        all_class_weights: Where the batch has only one rank's, a tensor that holds the largest of any rank.
    """

    fp32_logits: bool = False
    has_one_grad: bool = True
    differentiable: tuple[int, ...] = (0,)
    names: Sequence[str] = ()
    token_weight: Tensor | None = None
    all_class_weights: Tensor | None = None


class _Saved(NamedTuple):
    ticket: Tensor
    operands: Operands


class HeadOperators:
    """The first `values` of the first scorer can have a gradient."""

    def __init__(self, name: str, options: Any, scorers: Scorers, grad_bound: GradBound, values: int = 1) -> None:
        self._scorers = scorers
        self._grad_bound = grad_bound
        forward = Operator(self._forward, name, tags=_TAGS, options=options)
        self._values = Differentiable(forward, self._save, self._gradients, self._gradients_with_graph, values)
        self._backward_operator = Operator(self._backward, f"{name}_backward", tags=_TAGS, options=options)

    def __call__(self, layer: Layer, batch: Batch, teacher: Teacher, limits: Limits, request: Request) -> list[Tensor]:
        """The scorers' values, for a batch that has been checked and has its divisor."""
        assert batch.divisor is not None
        tokens = tokens_of(layer.input, batch.target, batch.common.ignore_index, limits.skip_ignored)
        has_grad = torch.is_grad_enabled() and len(request.differentiable) > 0
        wanted = [x is not None and x.requires_grad and has_grad for x in (layer.input, layer.weight, layer.bias)]
        setup = Setup(
            wanted=Wanted(*wanted),
            budget=parse_budget(limits.memory_budget),
            fp32_logits=request.fp32_logits and layer.dtype.itemsize == 2,
            has_one_grad=request.has_one_grad,
            differentiable=request.differentiable,
            names=" ".join(request.names),
        )
        token_weight = parse_token_weight(request.token_weight, batch.target, batch.common.ignore_index)
        fp16_scale = None
        if layer.dtype == torch.float16 and any(wanted):
            class_weights = batch.weight if request.all_class_weights is None else request.all_class_weights
            fp16_scale = float16_grad_scale(batch, class_weights, token_weight, self._grad_bound)
        if token_weight is not None:
            token_weight = tokens.flat(token_weight).to(arguments.acc_dtype(layer.dtype))
        operands = Operands(
            layer=layer,
            teacher=teacher,
            used=tokens.used,
            target=None if batch.target is None else tokens.flat(batch.target),
            weight=batch.weight,
            token_weight=token_weight,
            divisor=batch.divisor,
            fp16_scale=fp16_scale,
            setup=setup,
            common=batch.common.map_rows(tokens.flat),
            options=batch.options,
        )
        *values, _ = self._values.outputs(operands)
        first, *rest = [x if place in request.differentiable else x.detach() for place, x in enumerate(values)]
        return [tokens.restored(first) if batch.common.reduction == "none" else first, *map(tokens.restored, rest)]

    def _forward(self, operands: Operands) -> Outputs:
        call = Call(self._scorers, operands)
        setup = operands.setup
        reduction = operands.common.reduction
        first, *rest = [value for scorer in call.scorers for value in scorer.values]
        total = first if reduction == "none" else first.new_empty(())
        ticket = first.new_empty(1 if any(setup.wanted) else 0)
        yield [total, *rest, ticket]

        work = call.work()
        plan = planner.choose(work, setup.budget)
        for plans in _observers:
            plans.append((work, plan))
        # A gradient that is small beside the budget is not worth a matmul.
        is_large = plan.holds_head and 2 * work.grad_bytes > setup.budget
        if is_large:
            held.make_way(call.layer.weight)
        left = SCHEDULES[plan.schedule].forward(call, work, plan, _held_by(call, plan, LayerGrads()))
        if operands.token_weight is not None:
            first.mul_(operands.token_weight)
        if total is not first:
            total.copy_(reduce(first, reduction, operands.divisor))
        if any(setup.wanted):
            held.leave(ticket.zero_(), left, call.layer.weight if is_large else None)

    def _backward(self, ticket: Tensor, operands: Operands, grad_outputs: GradOutputs) -> Outputs:
        call = Call(self._scorers, operands)
        setup = operands.setup
        left, gave_way = held.take(ticket)
        if setup.wanted.weight:
            held.make_way(call.layer.weight)
        grads = call.empty_gradients(setup.wanted, LayerGrads() if left is None else left.grads)
        yield [grad for grad in grads if grad is not None]

        work = call.work()
        plan = planner.choose(work, setup.budget)
        schedule = SCHEDULES[plan.schedule]
        if left is None:
            left = schedule.forward(call, work, plan, _held_by(call, plan, grads))
            if gave_way:
                left = left.without_head() or left
        if grad_outputs.second is not None or grad_outputs.third is not None:
            # What the forward found is for the first value alone.
            left.stores.clear()
            schedule = SCHEDULES[RECOMPUTE]
        schedule.backward(call, work, plan, left, grad_outputs, grads)

    @staticmethod
    def _save(outputs: list[Tensor], operands: Operands) -> _Saved:
        return _Saved(outputs[-1], operands)

    def _gradients(self, grad_output: Any, saved: _Saved) -> LayerGrads:
        setup = saved.operands.setup
        grad_outputs = GradOutputs.of(grad_output, setup.differentiable)
        if not grad_outputs.given or not any(setup.wanted):
            return LayerGrads()
        return _spread(self._backward_operator(saved.ticket, saved.operands, grad_outputs), setup.wanted)

    def _gradients_with_graph(self, grad_output: Any, saved: _Saved) -> LayerGrads | None:
        """On the reference backend. Their graph has to hold all the logits."""
        call = Call(self._scorers, saved.operands)
        if call.common.kernels or call.common.group is not None:
            return None
        grad_outputs = GradOutputs.of(grad_output, call.setup.differentiable)
        wanted = call.setup.wanted
        if not grad_outputs.given or not any(wanted):
            return LayerGrads()
        tokens = Tokens(tuple(call.layer.input.shape[:-1]), call.used)
        teacher = call.teacher
        # Aliases keep the roles apart if one tensor has two of them.
        aliases = [x.view_as(x) if isinstance(x, Tensor) else x for x in call.layer]
        teacher_logits = None if teacher.input is None else tokens.flat(teacher.input)
        if teacher.layer is not None:
            teacher_logits = _whole_logits(teacher.layer, tokens, None, fp32_logits=True)
        logits = _whole_logits(Layer._make(aliases), tokens, call.counts, call.setup.fp32_logits)
        values = call.scorers[0].expression(
            call.batch._replace(logits=logits, teacher_logits=teacher_logits), grad_outputs
        )
        leaves = [x for x, want in zip(aliases, wanted, strict=False) if want and isinstance(x, Tensor)]
        scales = [call.whole_scale(x) for x in grad_outputs.given]
        return _spread(torch.autograd.grad(values, leaves, scales, create_graph=True), wanted)


class LinearHead:
    """row_loss(input @ linear_weight.T + linear_bias, target).

    Args:
        grad_bound: float16 needs it to store the logits' gradient as large as it can be.
        terms: Gives those of a batch whose loss is a cross entropy that grad_in_forward can find.
        beside: Takes the batch and some names, and makes what finds those values.
        in_tiles: For some options, another way to the same loss, which takes fewer passes over a row in tiles.
    """

    def __init__(
        self,
        row_loss: RowLoss,
        grad_bound: GradBound,
        terms: Callable[[Batch], Terms | None] = lambda batch: None,
        beside: Callable[[Batch, Sequence[str]], Scorer] | None = None,
        in_tiles: Callable[[Any], RowSpec | None] = lambda options: None,
    ) -> None:
        self._row_loss = row_loss
        self._terms = terms
        self._beside = beside
        self._in_tiles = in_tiles
        name = f"linear_{row_loss.spec.name}"
        options = row_loss.spec.options
        self.operators = HeadOperators(name, options, self._scorers, grad_bound)
        self._divisors = Operator(self._count, f"{name}_divisors", options=options)

    def __call__(
        self,
        layer: Layer,
        target: Tensor | None,
        weight: Tensor | None,
        row_options: RowOptions,
        options_for: OptionsFor,
        limits: Limits,
        request: Request,
        teacher: Teacher = NO_TEACHER,
    ) -> list[Tensor]:
        """The loss, and then the values beside it that are named. Only a loss with a teacher may have no target."""
        if target is not None or teacher.input is None:
            require_labels(layer, target, weight)
        require_classes(layer)
        input, classes = layer.input, layer.weight.shape[0]
        divisor, common = parse_row_options(row_options, input, 1)
        options = self._row_loss.spec.fields.traceable(options_for(classes), input)
        if target is not None:
            target = labels.checked_labels(target, classes, common.ignore_index)
        if divisor is None and target is None:
            divisor = parse_normalizer(math.prod(input.shape[:-1]), "mean", input)
        elif divisor is None:
            (divisor,) = self._divisors(target, weight, classes, arguments.acc_dtype(input.dtype), common, options)
            if weight is not None and divisor.ndim:
                weight, divisor = balanced(weight, divisor)
        return self.operators(layer, Batch(input, target, weight, divisor, common, options), teacher, limits, request)

    def _scorers(self, batch: Batch, setup: Setup) -> list[Scorer]:
        spec = self._in_tiles(batch.options) if batch.common.kernels else None
        in_tiles = None if spec is None else spec.triton_backend
        loss = LossScorer(self._row_loss, batch, any(setup.wanted), self._terms(batch), in_tiles)
        return [loss, self._beside(batch, setup.names.split())] if self._beside and setup.names else [loss]

    def _count(
        self,
        target: Tensor,
        weight: Tensor | None,
        classes: int,
        dtype: torch.dtype,
        common: ParsedRowOptions,
        options: Any,
    ) -> Outputs:
        counted = target.new_empty(self._row_loss.divisor_shape(weight, options), dtype=dtype)
        yield [counted]
        self._row_loss.backend(common).count(target, weight, classes, common.ignore_index, counted)


def _held_by(call: Call, plan: Plan, grads: LayerGrads) -> LayerGrads:
    """The gradients that the plan's forward writes to. It allocates those that are not among `grads`."""
    asked = call.setup.wanted
    wanted = Wanted(
        asked.input and plan.schedule != RECOMPUTE, asked.weight and plan.holds_head, asked.bias and plan.holds_head
    )
    return call.empty_gradients(
        wanted, LayerGrads(*[x if want else None for x, want in zip(grads, wanted, strict=True)])
    )


def _spread(tensors: Sequence[Tensor], wanted: Wanted) -> LayerGrads:
    remaining = iter(tensors)
    return LayerGrads(*[next(remaining) if want else None for want in wanted])


def _whole_logits(layer: Layer, tokens: Tokens, counts: Tensor | None, fp32_logits: bool) -> Tensor:
    dtype = arguments.acc_dtype(layer.dtype) if fp32_logits else layer.dtype
    input = tokens.flat(layer.input)
    input = input if counts is None else torch.where(counts[:, None], input, 0)
    input, weight, *bias = [x.to(layer.dtype).to(dtype) for x in (input, layer.weight, layer.bias) if x is not None]
    with torch.autocast(input.device.type, enabled=False):
        return torch.nn.functional.linear(input, weight, *bias)
