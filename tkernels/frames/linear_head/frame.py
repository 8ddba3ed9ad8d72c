"""The schedules of `planner.py`, around the passes of a loss on rows, on either backend."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tkernels.frames.linear_head import chunked, planner, scaling, sliced
from tkernels.frames.linear_head.backward import linear_head_from_slopes, linear_head_from_sums
from tkernels.frames.linear_head.chunked import NO_OTHER, Other
from tkernels.frames.linear_head.graph import gradients_with_graph, whole_logits
from tkernels.frames.linear_head.layer import parse_layer, require_classes, require_labels
from tkernels.frames.linear_head.planner import EARLY, KEPT, RECOMPUTED, SLICED, Plan, Sizes, Wanted
from tkernels.frames.linear_head.products import Gradients, Layer, ignored_rows
from tkernels.frames.linear_head.reader import Reader
from tkernels.frames.linear_head.sums import empty_gradients, empty_sums, present, spread
from tkernels.frames.linear_head.tokens import tokens_of
from tkernels.frames.rows.batch import Batch, Common, Settings, balanced, parse_settings
from tkernels.frames.rows.frame import OptionsFor, RowLoss
from tkernels.frames.rows.passes import Passes
from tkernels.host import arguments, labels
from tkernels.host.operator import Differentiable, Operator, Outputs, Saved
from tkernels.host.reduction import parse_normalizer, reduce
from tkernels.launcher.layout import Number


class OneSweep(NamedTuple):
    """A kernel that reads a long row once, where the loss's own would read it twice.

    Attributes:
        applies: To these sizes, with these options.
        launch: Takes a batch, its losses and its factors. It overwrites each row with its slopes over its factor.
    """

    applies: Callable[[Sizes, Any], bool]
    launch: Callable[[Batch, Tensor, Tensor], None]


class Limits(NamedTuple):
    """The user's two, and for a sharded head the most classes that any rank has."""

    memory_budget: int | None = None
    skip_ignored: bool = False
    widest: int | None = None


class LinearHead:
    """row_loss(input @ linear_weight.T + linear_bias, target).

    Args:
        slope_bound: Takes the largest class weight, the largest |z| and the options, and bounds a slope in z.
            float16 needs it to store slopes as large as they can be.
        reader: Takes the batch and some names, with spaces between them, and makes what finds those values.
    """

    def __init__(
        self,
        row_loss: RowLoss,
        slope_bound: scaling.SlopeBound,
        one_sweep: OneSweep | None = None,
        reader: Callable[[Batch, str], Reader] | None = None,
    ) -> None:
        self.row_loss, self._slope_bound, self._one_sweep, self._reader = row_loss, slope_bound, one_sweep, reader
        name, options = f"linear_{row_loss.name}", row_loss.options
        forward = Operator(self._forward, name, options=options)
        self._loss = Differentiable(forward, self._save, self._gradients, self._differentiable_gradients)
        self._recomputed = Operator(self._backward, f"{name}_recomputed", options=options)
        self._divisors = Operator(self._count, f"{name}_divisors", options=options)

    def __call__(
        self,
        layer: tuple[Tensor, Tensor, Tensor | None],
        target: Tensor,
        weight: Tensor | None,
        settings: Settings,
        options: OptionsFor,
        memory_budget: int | None = None,
        skip_ignored: bool = False,
    ) -> Tensor:
        """`layer` is the input, the head's weight and its bias."""
        limits = Limits(memory_budget, skip_ignored)
        return self.with_values(parse_layer(*layer), target, weight, settings, options, limits)[0]

    def with_values(
        self,
        layer: Layer,
        target: Tensor | None,
        weight: Tensor | None,
        settings: Settings,
        options: OptionsFor,
        limits: Limits,
        other: Other = NO_OTHER,
        names: Sequence[str] = (),
    ) -> list[Tensor]:
        """The loss, and then the reader's values that are named. Only a loss with an `other` may have no target."""
        if target is not None or other.input is None:
            require_labels(layer, target, weight)
        require_classes(layer)
        input, classes = layer.input, layer.weight.shape[0]
        divisor, common = parse_settings(settings, input, 1)
        own = self.row_loss.fields.traceable(options(classes), input)
        if target is not None:
            target = labels.checked_labels(target, classes, common.ignore_index)
        if divisor is None and target is None:
            divisor = parse_normalizer(math.prod(input.shape[:-1]), "mean", input)
        elif divisor is None:
            (divisor,) = self._divisors(target, weight, classes, arguments.wide(input.dtype), common, own)
            if weight is not None and divisor.ndim:
                weight, divisor = balanced(weight, divisor)
        return self.run(layer, Batch(input, target, weight, divisor, common, own), weight, limits, other, names)

    def run(
        self,
        layer: Layer,
        batch: Batch,
        heaviest: Tensor | None,
        limits: Limits,
        other: Other = NO_OTHER,
        names: Sequence[str] = (),
    ) -> list[Tensor]:
        """For a batch that has its divisor, and whose logits go unused. No class weighs more than all of `heaviest`."""
        _, target, weight, divisor, common, options, _ = batch
        tokens = tokens_of(layer.input, target, common.ignore_index, limits.skip_ignored)
        layer, target = Layer(tokens.flat(layer.input), *layer[1:]), None if target is None else tokens.flat(target)
        second = None if other.input is None else tokens.flat(other.input)
        wanted = Wanted(*[x is not None and x.requires_grad and torch.is_grad_enabled() for x in layer])
        plan = self.plan(layer, other, limits, common, options, wanted, bool(names))
        lifted = layer.input.dtype == torch.float16 and plan.schedule in (KEPT, EARLY)
        gain = scaling.float16_gain(layer.input, heaviest, common, options, self._slope_bound) if lifted else None
        call = *layer, target, weight, divisor, gain, second, *other[1:], plan, wanted, common, options, " ".join(names)
        loss, *values = self._loss.outputs(*call)[: 1 + len(names)] if names else [self._loss(*call)]
        if common.reduction == "none":
            if target is not None and common.ignore_index is not None and loss.requires_grad:
                # This drops an ignored token's upstream gradient, which may be the NaN of a division by no tokens.
                loss = torch.where(target.long() == common.ignore_index, 0.0, loss)
            loss = tokens.restored(loss)
        return [loss, *map(tokens.restored, values)]

    def plan(
        self, layer: Layer, other: Other, limits: Limits, common: Common, options: Any, wanted: Wanted, is_read: bool
    ) -> Plan:
        (tokens, hidden, classes, dtype), widest = layer.sizes, limits.widest
        sizes = Sizes(tokens, hidden, widest or classes, dtype)
        wide, heads = other.input is not None and dtype.itemsize == 2, 1 if other.weight is None else 2
        budget = planner.parse_budget(limits.memory_budget, sizes.classes, planner.logit_bytes(dtype, wide, heads))
        if other.input is not None:
            return planner.choose_for_pairs(sizes, budget, common.reduction, wanted, wide, heads)
        can_slice = self.row_loss.can_merge(common) and (common.kernels or not is_read)
        plan = planner.choose(sizes, budget, common.reduction, wanted, can_slice, widest is not None)
        if self._one_sweep and common.kernels and common.group is None and plan.schedule in (KEPT, EARLY):
            return Plan(plan.schedule, plan.most_rows, plan.slice_bytes, self._one_sweep.applies(sizes, options))
        return plan

    def _count(
        self, target: Tensor, weight: Tensor | None, classes: int, dtype: torch.dtype, common: Common, options: Any
    ) -> Outputs:
        counted = target.new_empty(self.row_loss.divisor_shape(weight, options), dtype=dtype)
        yield [counted]
        self.row_loss.passes(common).count(target, weight, classes, common.ignore_index, counted)

    def _forward(
        self,
        input: Tensor,
        linear_weight: Tensor,
        linear_bias: Tensor | None,
        target: Tensor | None,
        weight: Tensor | None,
        divisor: Number,
        gain: Tensor | None,
        other_input: Tensor | None,
        other_weight: Tensor | None,
        other_bias: Tensor | None,
        plan: Plan,
        wanted: Wanted,
        common: Common,
        options: Any,
        names: str,
    ) -> Outputs:
        """The loss, the values that are named, and then what the schedule holds for the backward."""
        layer, tokens, schedule = Layer(input, linear_weight, linear_bias), input.shape[0], plan.schedule
        per_token = divisor if gain is None else 1.0, common._replace(reduction="none"), options
        batch = Batch(layer.unread_logits(plan.wide), target, weight, *per_token)
        reader = self._reader(batch, names) if self._reader and names else None
        losses = input.new_empty(tokens, dtype=arguments.wide(input.dtype))
        loss = losses if common.reduction == "none" else losses.new_empty(())
        held: list[Tensor] = []
        if schedule == KEPT:
            held = [layer.empty_logits(tokens)]
        elif schedule in (SLICED, RECOMPUTED):
            held = [losses.new_empty((tokens, self.row_loss.saved_count(common)))]
        elif schedule == EARLY:
            sums = empty_sums(layer, wanted, gain is not None, True, common.group)
            held = present(sums)
        factors = losses.new_empty((tokens, 1)) if plan.one_sweep else None
        yield [loss, *(reader.values if reader else []), *held, *([] if factors is None else [factors])]

        passes = self.row_loss.passes(common)
        if schedule == SLICED:
            return _forward_in_slices(passes, reader, layer, batch, plan, losses, held[0])
        room = held[0] if schedule == KEPT else chunked.empty_slopes(layer, plan) if schedule == EARLY else None
        ignored = ignored_rows(target, common.ignore_index) if schedule == EARLY and wanted.weight else None
        other = Other(other_input, other_weight, other_bias)
        for rows, part, slopes in chunked.chunks(layer, other, batch, plan, room):
            if reader:
                reader.read_chunk(rows, part.logits)
            if slopes is None:
                passes.forward(part, losses[rows], held[0][rows] if held else None, None)
                continue
            if self._one_sweep and factors is not None:
                self._one_sweep.launch(part, losses[rows], factors[rows])
            else:
                passes.fused(part, losses[rows], None, gain, 1.0, slopes)
            if schedule == EARLY:
                layer.pull_back(slopes, rows, sums, ignored, None if factors is None else factors[rows])
        if loss is not losses:
            loss.copy_(reduce(losses, common.reduction, divisor))

    def _backward(
        self,
        input: Tensor,
        linear_weight: Tensor,
        linear_bias: Tensor | None,
        target: Tensor | None,
        weight: Tensor | None,
        other_input: Tensor | None,
        other_weight: Tensor | None,
        other_bias: Tensor | None,
        saved: Tensor,
        upstream: Tensor,
        plan: Plan,
        wanted: Wanted,
        common: Common,
        options: Any,
    ) -> Outputs:
        layer = Layer(input, linear_weight, linear_bias)
        grads = empty_gradients(layer, wanted, (input.dtype,) * 3)
        yield present(grads)

        passes, saved = self.row_loss.passes(common), saved.contiguous()
        batch = Batch(layer.unread_logits(plan.wide), target, weight, 1.0, common, options)

        def of_slice(classes: slice, part: Batch, slopes: Tensor) -> None:
            passes.backward(part, saved, upstream, 1.0, slopes)

        def of_chunk(rows: slice, part: Batch, slopes: Tensor) -> None:
            passes.backward(part, saved[rows], upstream[rows], 1.0, slopes)

        if plan.schedule == SLICED:
            sliced.backward(layer, batch, plan, of_slice, grads)
        else:
            chunked.backward(layer, Other(other_input, other_weight, other_bias), batch, plan, of_chunk, grads)

    @staticmethod
    def _save(outputs: list[Tensor], *call: Any) -> Saved:
        layer, (target, weight, divisor, gain), other = call[:3], call[3:7], call[7:10]
        plan, wanted, common, options, names = call[10:]
        state = plan, wanted, common, options, layer[0].dtype
        if common.kernels and plan.schedule in (KEPT, EARLY):
            other = NO_OTHER
        if common.kernels and plan.schedule == EARLY:
            layer, target = (None,) * 3, None
        return (*layer, target, weight, *other, divisor, gain, *outputs[1 + len(names.split()) :]), state

    def _gradients(self, upstream: Tensor, saved: Sequence[Any], state: Any) -> Gradients:
        (divisor, gain, *held), (plan, wanted, common, options, dtype) = saved[8:], state
        if plan.schedule in (SLICED, RECOMPUTED):
            return spread(self._recomputed(*saved[:8], *held, upstream, plan, wanted, common, options), wanted)
        factors = remaining = scaling.remaining(upstream, gain, divisor)
        if plan.one_sweep:
            factors = remaining * held.pop()
        if plan.schedule == KEPT:
            return spread(linear_head_from_slopes(*saved[:4], *held, factors, wanted, common), wanted)
        return spread(linear_head_from_sums(*spread(held, wanted), factors, remaining, dtype, common), wanted)

    def _differentiable_gradients(self, upstream: Tensor, saved: Sequence[Any], state: Any) -> Gradients | None:
        plan, wanted, common, options, _ = state
        if common.kernels or common.group is not None:
            return None
        target, weight, other, divisor = saved[3], saved[4], Other(*saved[5:8]), saved[8]
        second = other.input if other.layer is None else whole_logits(other.layer, None, True)

        def loss(logits: Tensor) -> list[Tensor]:
            return [self.row_loss.expression(Batch(logits, target, weight, divisor, common, options, second))]

        ignored = ignored_rows(target, common.ignore_index)
        return gradients_with_graph(loss, Layer(*saved[:3]), ignored, plan.wide, [upstream], wanted)


def _forward_in_slices(
    passes: Passes, reader: Reader | None, layer: Layer, batch: Batch, plan: Plan, losses: Tensor, saved: Tensor
) -> None:
    stats = []
    for classes, part in sliced.slices(layer, batch, plan):
        stats.append(passes.partial_stats(part))
        if reader:
            reader.read_slice(classes, part)
    passes.merge(batch, torch.cat(stats), losses, saved, None)
    if reader:
        reader.merge_slices()
