"""Launch the template's kernels with one loss's device functions."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tkernels.blocks.reduction import finish, partials_for
from tkernels.host.arguments import acc_dtype
from tkernels.launcher.choose import plan_on
from tkernels.launcher.execute import launch_kernel
from tkernels.launcher.kernel import specialised
from tkernels.launcher.layout import VECTOR_BYTES, Matrix, Operand, as_matrix, contiguous, flatten, operand, scalar
from tkernels.launcher.plan import Plan, Pressure, Problem, Variant, ceil_div, gpu_for
from tkernels.templates.options import SLOTS, Fields, number_arguments
from tkernels.templates.rows import sharding
from tkernels.templates.rows.backend import Backend
from tkernels.templates.rows.batch import Batch, ParsedRowOptions
from tkernels.templates.rows.kernels import entry, tilings
from tkernels.templates.rows.kernels.records import Layout, LossFn, Reads, Writes
from tkernels.templates.rows.kernels.totals import COUNT, TWO_MEANS

# exp(60), summed over any vocabulary, is within float32.
MAX_BOUNDED_CAP = 60

# A tensor for each extra output of a loss, or None for one that is not wanted.
ExtraOutputs = Sequence[Tensor | None]


def never(options: Any) -> bool:
    return False


@dataclasses.dataclass(eq=False)
class RowSpec:
    """Values for each row of logits, which the template has scaled and capped. This is all that the kernels need.

    Attributes:
        name: Of the operators and the kernels.
        options: A NamedTuple. Up to three fields of type Number may change at every step.
        saved: How many numbers of a row its gradient needs.
        reads_every_weight: Whether it needs the weights of all classes, and not only the label's.
        gradient_reads_logits: False if the saved numbers are all that the gradient needs. Its tiles then hold zeros.
        mean_counts_rows: Whether a mean divides by the rows that count, even with class weights.
        register_pressure: For these options and logits of this type. If it is "low", registers can hold a row of 64 kB
            for its gradient, so that the fused form reads it once. If it is "high", a thread takes half as many logits.
        bounded_loss_fn: A shorter one for low pressure and 16-bit logits under a cap of at most 60. Its z is good to
            cap * 2^-20, and is not -inf outside a tile's mask.
        takes_tiles: Whether a linear head may give it a row in parts, which saves matmuls. Its `of_tile` and
            `gradient` must then do without the label's logit, and without a column's number among all the classes.
    """

    name: str
    options: type[Any]
    loss_fn: LossFn
    _: dataclasses.KW_ONLY
    saved: int
    reads_every_weight: Callable[[Any], bool] = never
    gradient_reads_logits: bool = True
    mean_counts_rows: bool = False
    register_pressure: Callable[[Any, torch.dtype], Pressure] = lambda options, dtype: "medium"
    bounded_loss_fn: LossFn | None = None
    takes_tiles: bool = False

    def __post_init__(self) -> None:
        self.fields = Fields(self.options, len(SLOTS) - 2)

    @functools.cached_property
    def triton_backend(self) -> "TritonBackend":
        return TritonBackend(self)


class KernelArgs(NamedTuple):
    """A batch as the kernels see it. `grads` is where its gradient goes, and `arguments` are those that all share."""

    matrix: Matrix
    variant: Variant
    layout: Layout
    grads: Any
    arguments: dict[str, Any]


class TritonBackend(Backend):
    def __init__(self, loss: RowSpec) -> None:
        self._loss = loss
        self.saved_count = loss.saved
        parts = (*loss.loss_fn, *loss.loss_fn.before, *(loss.bounded_loss_fn or ()))
        functions = tuple(part for part in parts if callable(part))
        self.rows = specialised(entry.whole_rows, tilings.WHOLE_ROWS, f"{loss.name}_rows", functions)
        gradients = specialised(entry.gradients, tilings.GRADIENTS, f"{loss.name}_backward", functions)
        self.gradients = dataclasses.replace(gradients, sparse=_unread_logits)
        self.parts = specialised(entry.parts_of_rows, tilings.PARTS, f"{loss.name}_parts", functions)
        self.merges = specialised(entry.merge_parts, tilings.MERGE, f"{loss.name}_merge", functions)
        self.passes = 0 if not loss.takes_tiles else 2 if loss.loss_fn.before else 1

    def count(
        self, labels: Tensor | None, weight: Tensor | None, classes: int, ignore_index: int | None, counted: Tensor
    ) -> None:
        partials = self._count_parts(labels, weight, classes, ignore_index, counted)
        if counted.ndim == 1:
            _finish_two_means(None, partials, None, counted)
        else:
            finish(partials, counted, 1.0)

    def _count_parts(
        self, labels: Tensor | None, weight: Tensor | None, classes: int, ignore_index: int | None, counted: Tensor
    ) -> Tensor | None:
        """One launch, which also stops on a bad label."""
        assert labels is not None
        weight = None if self._loss.mean_counts_rows else weight
        iteration_space, (walked,) = flatten(labels, labels)
        two_means = counted.ndim == 1
        plan = plan_on(COUNT, Problem((iteration_space.total,), counted.dtype), labels.device)
        partials = counted.new_empty((2, *plan.grid)) if two_means else partials_for(counted, plan)
        launch_kernel(
            COUNT,
            plan,
            labels.device,
            labels=walked,
            weights=operand(weight),
            partials=partials,
            count=iteration_space.total,
            sizes=iteration_space.sizes,
            classes=classes,
            ignore_index=ignore_index,
            MEAN="both" if two_means else "weights",
        )
        return partials

    def forward(
        self,
        batch: Batch,
        loss: Tensor | None,
        saved: Tensor | None,
        counted: Tensor | None,
        extra_outputs: ExtraOutputs = (),
    ) -> None:
        args = self.describe(batch)
        group = batch.common.group
        if not self._is_split(batch, args.matrix):
            return self._whole_rows(batch, args, 1.0, loss, saved, counted, extra_outputs)
        stats = self._partial_stats(batch)
        self.merge(
            batch, [stats if group is None else sharding.gather(stats, group)], loss, saved, counted, extra_outputs
        )

    def backward(
        self,
        batch: Batch,
        saved: Tensor,
        grad_output: Tensor | None,
        scale: float,
        grad: Tensor,
        extra_grad_outputs: ExtraOutputs = (),
    ) -> None:
        matrix, variant, layout, grads, arguments = self.describe(batch, grad, grad_output, extra_grad_outputs)
        plan = plan_on(self.gradients, Problem(matrix.shape, batch.logits.dtype, variant), grad.device)
        arguments |= {"saved": saved, "grads": grads, "scale": scale}
        launch_kernel(self.gradients, plan, grad.device, **arguments, LAYOUT=layout)

    def fused(
        self, batch: Batch, loss: Tensor, counted: Tensor | None, grad_output: Tensor | None, scale: float, grad: Tensor
    ) -> None:
        divided = batch if counted is None else batch._replace(divisor=counted)
        args = self.describe(divided, grad, grad_output)
        if self._is_split(batch, args.matrix):
            return super().fused(batch, loss, counted, grad_output, scale, grad)
        if counted is not None:
            self.count(batch.target, batch.weight, batch.classes, batch.common.ignore_index, counted)
            args = args._replace(layout=args.layout._replace(checks=False))
        self._whole_rows(divided, args, scale, loss, None, counted if divided.has_two_divisors else None)

    def empty_stats(self, batch: Batch) -> list[Tensor]:
        loss_fn = self._loss_fn(batch)
        counts = [loss_fn.before.stats, loss_fn.stats] if loss_fn.before else [loss_fn.stats]
        return [
            batch.logits.new_empty((1, count + 2, *batch.rows), dtype=acc_dtype(batch.logits.dtype)) for count in counts
        ]

    def add_stats(self, tile: Batch, stats: Sequence[Tensor]) -> None:
        self._partial_stats(tile, stats)

    def _partial_stats(self, batch: Batch, given: Sequence[Tensor] = ()) -> Tensor:
        """[parts, fields, *rows], or the last of those that are `given`."""
        logits = batch.logits
        matrix, variant, layout, _, arguments = self.describe(batch)
        # Ranks must send equally many parts, whatever their class counts, so each sends one.
        variant = variant._replace(direction=matrix.direction, unsplit=bool(given) or batch.common.group is not None)
        problem = Problem((matrix.rows.total, max(batch.classes, 1)), logits.dtype, variant)
        plan = plan_on(self.parts, problem, logits.device)
        shape = plan.grid[1], self._loss_fn(batch).stats + 2, *batch.rows
        stats = given[-1] if given else logits.new_empty(shape, dtype=acc_dtype(logits.dtype))
        del arguments["divisor"]
        if len(given) < self.passes and given:
            arguments["loss_fn"] = arguments["loss_fn"].before
        launch_kernel(
            self.parts,
            plan,
            logits.device,
            **arguments,
            partial_stats=stats,
            earlier=given[0] if len(given) > 1 else None,
            stride=stats.stride(1),
            ADDS=batch.window is not None and not batch.window.is_first,
            LAYOUT=layout._replace(row_per_thread=0),
        )
        return stats

    def merge(
        self,
        batch: Batch,
        all_stats: Sequence[Tensor],
        loss: Tensor | None,
        saved: Tensor | None,
        counted: Tensor | None,
        extra_outputs: ExtraOutputs = (),
    ) -> None:
        stats = all_stats[-1]
        earlier = all_stats[0] if len(all_stats) > 1 else None
        iteration_space, (labels,) = flatten(contiguous(batch.rows), batch.labels)
        plan = plan_on(self.merges, Problem((iteration_space.total, len(stats)), stats.dtype), stats.device)
        writes = Writes(*_loss_outputs(batch, plan, loss, counted), saved, None, _pointers(extra_outputs))
        arguments = self.describe(batch).arguments
        reads = arguments["reads"]._replace(logits=stats, other=None, labels=labels, weights=None, class_weights=None)
        arguments |= {
            "reads": reads,
            "matrix": (iteration_space.total, iteration_space.sizes, len(stats), batch.good_labels),
        }
        constants = {"MEAN": self._mean(_are_two(counted)), "PARTS": plan.problem.bucket[1]}
        launch_kernel(self.merges, plan, stats.device, **arguments, writes=writes, earlier=earlier, **constants)
        _finish(batch, writes, loss, counted)

    def _whole_rows(
        self,
        batch: Batch,
        args: KernelArgs,
        scale: float,
        loss: Tensor | None,
        saved: Tensor | None,
        counted: Tensor | None,
        extra_outputs: ExtraOutputs = (),
    ) -> None:
        logits = batch.logits
        matrix, variant, layout, grads, arguments = args
        if grads is not None:
            pressure = self._pressure(batch)
            if pressure == "low" and (layout.form == "capped" or len(grads) > 1):
                pressure = "medium"
            variant = variant._replace(gradient=True, register_pressure=pressure)
        plan = plan_on(self.rows, Problem(matrix.shape, logits.dtype, variant), logits.device)
        columns = plan.keywords["COLUMNS"]
        if layout.checks and columns == tilings.WIDEST_TILE and batch.labels is not None:
            # Beside such a tile, the call that reports an assertion would make registers spill.
            unused = logits.new_empty((), dtype=acc_dtype(logits.dtype))
            self._count_parts(batch.labels, None, batch.classes, batch.common.ignore_index, unused)
            layout = layout._replace(checks=False)
        if "LAG" in plan.keywords and loss is not None:
            losses = loss if batch.common.reduction == "none" else loss.new_empty(batch.rows)
            stats = loss.new_empty((ceil_div(batch.classes, columns), self._loss_fn(batch).stats + 2, *batch.rows))
            arrived = logits.new_zeros(losses.numel() + 1, dtype=torch.int32)
            writes = Writes(losses, None, None, None, grads, (), stats, arrived)
            layout = layout._replace(max_classes=plan.problem.bucket[1])
        else:
            writes = Writes(*_loss_outputs(batch, plan, loss, counted), saved, grads, _pointers(extra_outputs))
            layout = layout._replace(one_tile=batch.classes <= columns, mean=self._mean(_are_two(counted)))
        launch_kernel(self.rows, plan, logits.device, **arguments, writes=writes, scale=scale, LAYOUT=layout, LAG=0)
        _finish(batch, writes, loss, counted)

    def bare_layout(self, batch: Batch) -> Layout:
        """For another kernel that reads single logits as these do."""
        return Layout(self._form(batch), 1, "row_major", 0, "weights", self.saved_count)

    def _is_split(self, batch: Batch, matrix: Matrix) -> bool:
        if batch.common.group is not None:
            return True
        gpu = gpu_for(batch.logits.device)
        return not self._loss.loss_fn.before and tilings.should_split(matrix.shape, matrix.direction, gpu)

    def _mean(self, has_two_divisors: bool) -> str:
        return "both" if has_two_divisors else "rows" if self._loss.mean_counts_rows else "weights"

    def _pressure(self, batch: Batch) -> Pressure:
        pressure = self._loss.register_pressure(batch.options, batch.logits.dtype)
        return "medium" if pressure == "low" and batch.labels is None else pressure

    def _form(self, batch: Batch) -> str:
        may_bound = self._loss.bounded_loss_fn is not None and self._pressure(batch) == "low"
        return form_of(batch.common, batch.logits.dtype, may_bound)

    def _loss_fn(self, batch: Batch) -> LossFn:
        bounded = self._loss.bounded_loss_fn
        return bounded if bounded is not None and self._form(batch) == "bounded" else self._loss.loss_fn

    def describe(
        self,
        batch: Batch,
        grad: Tensor | None = None,
        grad_output: Tensor | None = None,
        extra_grad_outputs: ExtraOutputs = (),
    ) -> KernelArgs:
        logits, common, window = batch.logits, batch.common, batch.window
        second = batch.probabilities if batch.teacher_logits is None else batch.teacher_logits
        label_logits = None if window is None else window.label_logits
        by_row = batch.labels, label_logits, grad_output, contiguous(batch.rows), second, grad, *extra_grad_outputs
        matrix, (labels, at_labels, factors, slots, other, grads, *extras) = as_matrix(logits, (common.dim,), *by_row)
        assert slots is not None

        def second_matrix(rows: Operand | None) -> tuple[Any, ...] | None:
            """As `addresses_in` takes it."""
            if rows is None:
                return None
            tensor, *strides = rows
            is_alike = tensor.stride() == logits.stride()
            return (tensor,) if is_alike else (tensor, tensor.stride(common.dim), *(strides or [0]))

        fields = self._loss.fields
        form = self._form(batch)
        divisor, divisor_pointer = scalar(batch.divisor)
        numbers, on_device = number_arguments([common.logit_scale, common.softcap, *fields.numbers(batch.options)])
        weights = None if batch.weight is None else (batch.weight, batch.weight.stride(0), batch.classes)
        reads = Reads(
            logits=logits,
            other=second_matrix(other),
            labels=labels,
            weights=weights,
            class_weights=weights if other or self._loss.reads_every_weight(batch.options) else None,
            grad_output=factors,
            ignore_index=common.ignore_index,
            numbers=on_device,
            divisor=divisor_pointer,
            grad_outputs=tuple([extra or () for extra in extras]),
            first_class=None if window is None else window.first_class,
            label_logits=at_labels,
        )
        axes = matrix.arguments
        arguments = {
            "reads": reads,
            "matrix": (axes["rows"], axes["columns"], slots[1:] or (0,)),
            "loss_fn": self._loss_fn(batch),
            **numbers,
            "divisor": divisor,
            "FLAGS": fields.flags(batch.options),
        }

        # A thread takes a whole row if that is short and not whole vectors.
        is_vectors = matrix.direction == "row_major" and matrix.vector * logits.itemsize == VECTOR_BYTES
        high_pressure = self._pressure(batch) == "high"
        is_short = batch.classes <= tilings.max_row_per_thread(logits.dtype, high_pressure)
        row_per_thread = batch.classes if is_short and not is_vectors else 0
        variant = Variant(
            direction="row_per_thread" if row_per_thread else matrix.direction,
            mode="bounded" if form == "bounded" else "",
            register_pressure="high" if high_pressure else "low",
        )
        layout = Layout(
            form=form,
            # Down a column, a vector would give each thread the state of several rows, and each row to several threads.
            vector=1 if matrix.direction == "column_major" else matrix.vector,
            access=matrix.access,
            row_per_thread=row_per_thread,
            mean=self._mean(batch.has_two_divisors),
            saved_count=self.saved_count,
            high_pressure=high_pressure,
            rereads=self._loss.gradient_reads_logits or common.softcap is not None,
        )
        return KernelArgs(matrix, variant, layout, second_matrix(grads), arguments)


def form_of(common: ParsedRowOptions, dtype: torch.dtype, may_bound: bool) -> str:
    """The `Layout.form` of logits of this type."""
    cap = common.softcap
    if cap is None:
        return "scaled" if common.is_scaled else "raw"
    is_low = isinstance(cap, float) and cap <= MAX_BOUNDED_CAP and dtype.itemsize == 2
    return "bounded" if is_low and may_bound else "capped"


def _unread_logits(arguments: Mapping[str, Any]) -> dict[str, int]:
    return {} if arguments["LAYOUT"].rereads else {"reads.logits": 0}


def _pointers(extra_outputs: ExtraOutputs) -> tuple[tuple[Tensor, ...], ...]:
    return tuple([() if tensor is None else (tensor,) for tensor in extra_outputs])


def _are_two(counted: Tensor | None) -> bool:
    return counted is not None and counted.ndim == 1


def _loss_outputs(batch: Batch, plan: Plan, loss: Tensor | None, counted: Tensor | None) -> tuple[Any, Any, Any]:
    """The losses, the partial sums and the partial counts."""
    if loss is not None and _are_two(counted):
        return None, loss.new_empty((2, *plan.grid)), loss.new_empty((2, *plan.grid))
    losses, total = (loss, None) if batch.common.reduction == "none" else (None, loss)
    return losses, partials_for(total, plan), partials_for(counted, plan)


def _finish(batch: Batch, writes: Writes, loss: Tensor | None, counted: Tensor | None) -> None:
    if _are_two(counted):
        _finish_two_means(writes.partials, writes.partial_counts, loss, counted)
    elif writes.arrived is not None:
        finish(writes.losses, loss, batch.divisor)
    else:
        finish(writes.partials, loss, batch.divisor, writes.partial_counts, counted)


def _finish_two_means(partials: Any, partial_counts: Any, loss: Tensor | None, counted: Tensor | None) -> None:
    count, device = partial_counts.shape[1], partial_counts.device
    if count == 0:
        for result in (loss, counted):
            if result is not None:
                result.zero_()
        return
    plan = plan_on(TWO_MEANS, Problem((count,), partial_counts.dtype), device)
    launch_kernel(
        TWO_MEANS,
        plan,
        device,
        partials=partials,
        partial_counts=partial_counts,
        loss=loss,
        counted=counted,
        count=count,
    )
