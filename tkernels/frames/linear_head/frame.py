"""The schedules of `planner.py`, around the passes of a loss on rows, on either backend."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tkernels.frames.linear_head import planner, scaling, sliced
from tkernels.frames.linear_head.backward import linear_head_from_slopes, linear_head_from_sums
from tkernels.frames.linear_head.layer import parse_layer
from tkernels.frames.linear_head.planner import EARLY, KEPT, LOSS_ONLY, RECOMPUTED, SLICED, Plan, Sizes, Wanted
from tkernels.frames.linear_head.products import Gradients, Layer, ignored_rows
from tkernels.frames.linear_head.sums import empty_gradients, empty_sums, present, settle, spread
from tkernels.frames.rows.batch import Batch, Common, Settings, balanced, parse_settings
from tkernels.frames.rows.frame import OptionsFor, RowLoss
from tkernels.host import arguments, labels
from tkernels.host.operator import Differentiable, Operator, Outputs, Saved
from tkernels.host.reduction import reduce
from tkernels.launcher.layout import Number


class OneSweep(NamedTuple):
    """A kernel that reads a long row once, where the loss's own would read it twice.

    Attributes:
        applies: To these sizes, with these options.
        launch: Takes a batch, its losses and its factors. It overwrites each row with its slopes over its factor.
    """

    applies: Callable[[Sizes, Any], bool]
    launch: Callable[[Batch, Tensor, Tensor], None]


class LinearHead:
    """row_loss(input @ linear_weight.T + linear_bias, target).

    Args:
        slope_bound: Takes the largest class weight, the largest |z| and the options, and bounds a slope in z.
            float16 needs it to store slopes as large as they can be.
    """

    def __init__(self, row_loss: RowLoss, slope_bound: scaling.SlopeBound, one_sweep: OneSweep | None = None) -> None:
        self.row_loss, self._slope_bound, self._one_sweep = row_loss, slope_bound, one_sweep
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
        layer = parse_layer(*layer, target, weight)
        input, classes = layer.input, layer.weight.shape[0]
        if classes == 0:
            raise ValueError(f"linear_weight must have at least one class; got shape {list(layer.weight.shape)}")
        divisor, common = parse_settings(settings, input, 1)
        own = self.row_loss.fields.traceable(options(classes), input)
        budget = planner.parse_budget(memory_budget, classes, input.dtype.itemsize)
        target = labels.checked_labels(target, classes, common.ignore_index)
        if divisor is None:
            (divisor,) = self._divisors(target, weight, classes, arguments.wide(input.dtype), common, own)
            if weight is not None and divisor.ndim:
                weight, divisor = balanced(weight, divisor)
        return self.run(layer, Batch(input, target, weight, divisor, common, own), weight, budget, skip_ignored)

    def run(
        self,
        layer: Layer,
        batch: Batch,
        heaviest: Tensor | None,
        budget: int | None,
        skip_ignored: bool,
        widest: int | None = None,
    ) -> Tensor:
        """For a batch that has its divisor, and whose logits go unused.

        No class weighs more than all of `heaviest`, and no rank has more classes than `widest`.
        """
        _, target, weight, divisor, common, options = batch
        input, flat, used = layer.input.reshape(target.numel(), layer.weight.shape[1]), target.reshape(-1), None
        skips = arguments.flag("skip_ignored", skip_ignored) and not torch.compiler.is_compiling() and not flat.is_meta
        if skips and common.ignore_index is not None:
            used = (flat.long() != common.ignore_index).nonzero()[:, 0]
            input, flat = input.index_select(0, used), flat.long()[used]

        wanted = Wanted(*[x is not None and x.requires_grad and torch.is_grad_enabled() for x in layer])
        sizes = Sizes(flat.shape[0], layer.weight.shape[1], widest or layer.weight.shape[0], input.dtype)
        plan = planner.choose(
            sizes, budget, common.reduction, wanted, self.row_loss.can_merge(common), widest is not None
        )
        if self._one_sweep and common.kernels and common.group is None and plan.schedule in (KEPT, EARLY):
            plan = Plan(plan.schedule, plan.most_rows, plan.slice_bytes, self._one_sweep.applies(sizes, options))
        lifted = input.dtype == torch.float16 and plan.schedule in (KEPT, EARLY)
        gain = scaling.float16_gain(input, heaviest, common, options, self._slope_bound) if lifted else None
        loss = self._loss(input, layer.weight, layer.bias, flat, weight, divisor, gain, plan, wanted, common, options)
        if common.reduction != "none":
            return loss
        if common.ignore_index is not None and loss.requires_grad:
            # This drops an ignored token's upstream gradient, which may be the NaN of a division by no tokens.
            loss = torch.where(flat.long() == common.ignore_index, 0.0, loss)
        return (loss if used is None else loss.new_zeros(target.numel()).index_copy(0, used, loss)).view(target.shape)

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
        target: Tensor,
        weight: Tensor | None,
        divisor: Number,
        gain: Tensor | None,
        plan: Plan,
        wanted: Wanted,
        common: Common,
        options: Any,
    ) -> Outputs:
        """The loss, then what the schedule holds for the backward."""
        layer, tokens, schedule = Layer(input, linear_weight, linear_bias), input.shape[0], plan.schedule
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
        yield [loss, *held] if factors is None else [loss, *held, factors]

        passes = self.row_loss.passes(common)
        per_token = divisor if gain is None else 1.0, common._replace(reduction="none"), options
        if schedule == SLICED:
            sliced.forward(passes, layer, Batch(input, target, weight, *per_token), plan, losses, held[0])
            return
        chunks = [slice(0, tokens)] if schedule == KEPT else planner.chunks(tokens, plan.most_rows)
        workspace = held[0] if schedule == KEPT else layer.empty_logits(chunks[0].stop)
        ignored = ignored_rows(target, common.ignore_index) if schedule == EARLY and wanted.weight else None
        for rows in chunks:
            logits = layer.logits(rows, workspace)
            batch = Batch(logits, target[rows], weight, *per_token)
            if schedule in (LOSS_ONLY, RECOMPUTED):
                passes.forward(batch, losses[rows], held[0][rows] if held else None, None)
            elif self._one_sweep and factors is not None:
                self._one_sweep.launch(batch, losses[rows], factors[rows])
            else:
                passes.fused(batch, losses[rows], None, gain, 1.0, logits)
            if schedule == EARLY:
                layer.pull_back(logits, rows, sums, ignored, None if factors is None else factors[rows])
        if loss is not losses:
            loss.copy_(reduce(losses, common.reduction, divisor))

    def _backward(
        self,
        input: Tensor,
        linear_weight: Tensor,
        linear_bias: Tensor | None,
        target: Tensor,
        weight: Tensor | None,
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
        if plan.schedule == SLICED:
            sliced.backward(
                passes, layer, Batch(input, target, weight, 1.0, common, options), plan, saved, upstream, grads
            )
            return
        chunks = planner.chunks(len(input), plan.most_rows)
        sums = empty_sums(layer, wanted, False, True, common.group, unless=grads)
        workspace = layer.empty_logits(chunks[0].stop)
        ignored = ignored_rows(target, common.ignore_index) if wanted.weight else None
        for rows in chunks:
            logits = layer.logits(rows, workspace)
            batch = Batch(logits, target[rows], weight, 1.0, common, options)
            passes.backward(batch, saved[rows], upstream[rows], 1.0, logits)
            layer.pull_back(logits, rows, sums, ignored)
        settle(sums, grads, None, None, common.group)

    @staticmethod
    def _save(outputs: list[Tensor], *call: Any) -> Saved:
        *layer, target, weight, divisor, gain, plan, wanted, common, options = call
        state = plan, wanted, common, options, layer[0].dtype
        if plan.schedule == EARLY and common.kernels:
            layer, target = [None] * 3, None
        return (*layer, target, weight, divisor, gain, *outputs[1:]), state

    def _gradients(self, upstream: Tensor, saved: Sequence[Any], state: Any) -> Gradients:
        layer, (target, weight, divisor, gain, *held) = saved[:3], saved[3:]
        plan, wanted, common, options, dtype = state
        if plan.schedule in (SLICED, RECOMPUTED):
            return spread(
                self._recomputed(*layer, target, weight, *held, upstream, plan, wanted, common, options), wanted
            )
        factors = remaining = scaling.remaining(upstream, gain, divisor)
        if plan.one_sweep:
            factors = remaining * held.pop()
        if plan.schedule == KEPT:
            return spread(linear_head_from_slopes(*layer, target, *held, factors, wanted, common), wanted)
        return spread(linear_head_from_sums(*spread(held, wanted), factors, remaining, dtype, common), wanted)

    def _differentiable_gradients(self, upstream: Tensor, saved: Sequence[Any], state: Any) -> Gradients | None:
        """A graph of the gradients has to hold all the logits."""
        _, wanted, common, options, _ = state
        if common.kernels or common.group is not None:
            return None
        # Aliases keep the roles apart if one tensor has two of them.
        layer: list[Any] = [None if tensor is None else tensor.view_as(tensor) for tensor in saved[:3]]
        ignored = ignored_rows(saved[3], common.ignore_index)
        input = layer[0] if ignored is None else torch.where(ignored, 0, layer[0])
        with torch.autocast(upstream.device.type, enabled=False):
            logits = torch.nn.functional.linear(input, *layer[1:])
            loss = self.row_loss.expression(Batch._make((logits, *saved[3:6], common, options)))
        leaves = [tensor for tensor, want in zip(layer, wanted, strict=True) if want and tensor is not None]
        return spread(torch.autograd.grad(loss, leaves, upstream, create_graph=True), wanted)
