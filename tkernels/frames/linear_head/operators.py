"""A formula's forward and backward on a linear head, by whichever schedule the planner chooses.

The plan is made inside the operators, from real sizes, so a compiled graph has no guard on it.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tkernels.frames.linear_head import early, held, late, planner, rows
from tkernels.frames.linear_head.call import Call, Scorers, Setup
from tkernels.frames.linear_head.graph import gradients_with_graph
from tkernels.frames.linear_head.layer import Gradients, Layer, Other, parse_budget
from tkernels.frames.linear_head.plan import EARLY, LATE, ROWS, Plan, Wanted, Work
from tkernels.frames.linear_head.scaling import SlopeBound, float16_gain
from tkernels.frames.linear_head.scorer import Upstreams
from tkernels.frames.linear_head.tokens import tokens_of
from tkernels.frames.rows.batch import Batch, Common
from tkernels.host.operator import Differentiable, Operator, Outputs, Saved
from tkernels.host.reduction import reduce
from tkernels.launcher.layout import Number

_SCHEDULES: dict[str, Any] = {EARLY: early, ROWS: rows, LATE: late}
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


class Outcome(NamedTuple):
    """What a call asks for. `Setup` explains them. No class weighs more than all of `heaviest`."""

    wide: bool = False
    has_one_grad: bool = True
    names: Sequence[str] = ()
    with_grad: tuple[bool, ...] = (True,)
    heaviest: Tensor | None = None


class HeadOperators:
    """The first `differentiable` values of the first scorer can have a gradient."""

    def __init__(
        self, name: str, options: Any, scorers: Scorers, slope_bound: SlopeBound, differentiable: int = 1
    ) -> None:
        self._scorers, self._slope_bound = scorers, slope_bound
        forward = Operator(self._forward, name, tags=_TAGS, options=options)
        self._values = Differentiable(forward, self._save, self._gradients, self._with_graph, differentiable)
        self._backward_operator = Operator(self._backward, f"{name}_backward", tags=_TAGS, options=options)

    def __call__(self, layer: Layer, batch: Batch, other: Other, limits: Limits, outcome: Outcome) -> list[Tensor]:
        """The scorers' values, for a batch that has been checked and has its divisor."""
        common, has_grad = batch.common, torch.is_grad_enabled() and any(outcome.with_grad)
        tokens = tokens_of(layer.input, batch.target, common.ignore_index, limits.skip_ignored)
        wanted = [isinstance(x, Tensor) and x.requires_grad and has_grad for x in layer[:3]]
        wide, budget = outcome.wide and layer.dtype.itemsize == 2, parse_budget(limits.memory_budget)
        with_grad = sum(has << index for index, has in enumerate(outcome.with_grad))
        asked = outcome.has_one_grad, with_grad, " ".join(outcome.names)
        setup = Setup._make((layer.dtype, other.dtype, *wanted, budget, wide, *asked))
        gain = None
        if layer.dtype == torch.float16 and any(wanted):
            gain = float16_gain(layer.input, outcome.heaviest, common, batch.options, self._slope_bound)
        target = None if batch.target is None else tokens.flat(batch.target)
        operands = *layer[:3], tokens.used, target, batch.weight, batch.divisor, gain, *other[:3]
        *values, _ = self._values.outputs(*operands, setup, common, batch.options)
        first, *rest = [x if with_grad >> index & 1 else x.detach() for index, x in enumerate(values)]
        return [tokens.restored(first) if common.reduction == "none" else first, *map(tokens.restored, rest)]

    def _forward(
        self,
        input: Tensor,
        linear_weight: Tensor,
        linear_bias: Tensor | None,
        used: Tensor | None,
        target: Tensor | None,
        weight: Tensor | None,
        divisor: Number,
        gain: Tensor | None,
        other_input: Tensor | None,
        other_weight: Tensor | None,
        other_bias: Tensor | None,
        setup: Setup,
        common: Common,
        options: Any,
    ) -> Outputs:
        layer, other = (input, linear_weight, linear_bias), (other_input, other_weight, other_bias)
        call = Call(self._scorers, *layer, used, target, weight, divisor, gain, *other, setup, common, options)
        first, *rest = [value for scorer in call.scorers for value in scorer.values]
        total = first if common.reduction == "none" else first.new_empty(())
        ticket = first.new_empty(1 if any(setup.wanted) else 0)
        yield [total, *rest, ticket]

        work = call.work()
        plan = planner.choose(work, setup.budget)
        for plans in _observers:
            plans.append((work, plan))
        # A gradient that is small beside the budget is not worth a product.
        is_large = plan.holds_head and 2 * work.grad_bytes > setup.budget
        if is_large:
            held.make_way(linear_weight)
        left = _SCHEDULES[plan.schedule].forward(call, work, plan, _held_by(call, plan, Gradients()))
        if total is not first:
            total.copy_(reduce(first, common.reduction, divisor))
        if any(setup.wanted):
            held.leave(ticket.zero_(), left, linear_weight if is_large else None)

    def _backward(
        self,
        ticket: Tensor,
        of_first: Tensor | None,
        of_second: Tensor | None,
        of_third: Tensor | None,
        input: Tensor,
        linear_weight: Tensor,
        linear_bias: Tensor | None,
        used: Tensor | None,
        target: Tensor | None,
        weight: Tensor | None,
        divisor: Number,
        gain: Tensor | None,
        other_input: Tensor | None,
        other_weight: Tensor | None,
        other_bias: Tensor | None,
        setup: Setup,
        common: Common,
        options: Any,
    ) -> Outputs:
        layer, other = (input, linear_weight, linear_bias), (other_input, other_weight, other_bias)
        call = Call(self._scorers, *layer, used, target, weight, divisor, gain, *other, setup, common, options)
        left, gave_way = held.take(ticket)
        if setup.of_weight:
            held.make_way(linear_weight)
        grads = call.empty_gradients(setup.wanted, Gradients() if left is None else left.grads)
        yield [grad for grad in grads if grad is not None]

        work = call.work()
        plan = planner.choose(work, setup.budget)
        if left is None:
            left = _SCHEDULES[plan.schedule].forward(call, work, plan, _held_by(call, plan, grads))
            if gave_way:
                left = left.without_head() or left
        if plan.schedule == LATE or of_second is not None or of_third is not None:
            left.stores.clear()
            late.backward(call, work, plan, left, (of_first, of_second, of_third), grads)
        else:
            _SCHEDULES[plan.schedule].backward(call, work, plan, left, of_first, grads)

    @staticmethod
    def _save(outputs: list[Tensor], *call: Any) -> Saved:
        return (outputs[-1], *call[:-3]), call[-3:]

    def _gradients(self, upstream: Any, saved: Sequence[Any], state: Any) -> Gradients:
        (ticket, *operands), upstreams = saved, _given(upstream, state[0])
        if all(x is None for x in upstreams) or not any(state[0].wanted):
            return Gradients()
        return _spread(self._backward_operator(ticket, *upstreams, *operands, *state), state[0].wanted)

    def _with_graph(self, upstream: Any, saved: Sequence[Any], state: Any) -> Gradients | None:
        (setup, common, _), upstreams = state, _given(upstream, state[0])
        if common.kernels or common.group is not None:
            return None
        if all(x is None for x in upstreams) or not any(setup.wanted):
            return Gradients()
        return _spread(gradients_with_graph(Call(self._scorers, *saved[1:], *state), upstreams), setup.wanted)


def _held_by(call: Call, plan: Plan, grads: Gradients) -> Gradients:
    """The gradients that the plan's forward writes to. It allocates those that are not among `grads`."""
    asked = call.setup.wanted
    wanted = Wanted(asked.input and plan.schedule != LATE, *[want and plan.holds_head for want in asked[1:]])
    return call.empty_gradients(
        wanted, Gradients(*[x if want else None for x, want in zip(grads, wanted, strict=True)])
    )


def _given(upstream: Any, setup: Setup) -> Upstreams:
    """One for each of three values. A compiled graph also sends zeros for those that can have none."""
    given = (*upstream, None, None) if isinstance(upstream, (tuple, list)) else (upstream, None, None)
    return [x if setup.with_grad >> index & 1 else None for index, x in enumerate(given[:3])]


def _spread(tensors: Sequence[Tensor], wanted: Wanted) -> Gradients:
    remaining = iter(tensors)
    return Gradients(*[next(remaining) if want else None for want in wanted])
