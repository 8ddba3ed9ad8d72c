"""The passes over a batch, by the kernels."""

import dataclasses
import importlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from tkernels.blocks.reduction import finish, partials_for
from tkernels.frames.options import number_arguments
from tkernels.frames.rows import sharding
from tkernels.frames.rows.batch import Batch, Common, Window
from tkernels.frames.rows.kernels import entry, tilings
from tkernels.frames.rows.kernels.records import Formula, Layout, Reads, Writes
from tkernels.frames.rows.kernels.totals import COUNT, TWO_MEANS
from tkernels.frames.rows.passes import Passes
from tkernels.host.arguments import wide
from tkernels.launcher.choose import plan_on
from tkernels.launcher.execute import launch_kernel
from tkernels.launcher.kernel import with_formula
from tkernels.launcher.layout import VECTOR_BYTES, Matrix, as_matrix, contiguous, flatten, operand, scalar
from tkernels.launcher.plan import Plan, Problem, Variant, ceil_div, gpu_for

if TYPE_CHECKING:
    from tkernels.frames.rows.declaration import RowFormula

# exp(60), summed over any vocabulary, is within float32.
MOST_BOUNDED_CAP = 60

# A tensor for each further value of a formula, or None for one that is not wanted.
Further = Sequence[Tensor | None]


class Described(NamedTuple):
    """A batch as the kernels see it. `grads` is where its gradient goes, and `arguments` are those that all share."""

    matrix: Matrix
    variant: Variant
    layout: Layout
    stats: int
    grads: Any
    arguments: dict[str, Any]


class Launches(Passes):
    """The frame's kernels with one loss's formulas."""

    def __init__(self, loss: "RowFormula") -> None:
        self._loss, self.saved_count = loss, loss.saved
        self._general = _load(loss.formula, loss.before)
        self._bounded = _load(loss.bounded_formula or loss.formula, None)
        functions = (*self._general[0][:-1], *self._bounded[0][:-1], *self._general[0].before[:-2])
        self.rows = with_formula(entry.whole_rows, tilings.WHOLE_ROWS, f"{loss.name}_rows", functions)
        gradients = with_formula(entry.gradients, tilings.GRADIENTS, f"{loss.name}_backward", functions)
        self.gradients = dataclasses.replace(gradients, sparse=_unread_logits)
        self.parts = with_formula(entry.parts_of_rows, tilings.PARTS, f"{loss.name}_parts", functions)
        self.merges = with_formula(entry.merge_parts, tilings.MERGE, f"{loss.name}_merge", functions)
        self._first_stats = [importlib.import_module(loss.before).STATS] if loss.before and loss.takes_tiles else []
        self.sweeps = len(self._first_stats) + 1 if loss.takes_tiles else 0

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
        walk, (walked,) = flatten(labels, labels)
        two_means = counted.ndim == 1
        plan = plan_on(COUNT, Problem((walk.total,), counted.dtype), labels.device)
        partials = counted.new_empty((2, *plan.grid)) if two_means else partials_for(counted, plan)
        launch_kernel(
            COUNT,
            plan,
            labels.device,
            labels=walked,
            weights=operand(weight),
            partials=partials,
            count=walk.total,
            sizes=walk.sizes,
            classes=classes,
            ignore_index=ignore_index,
            MEAN="both" if two_means else "weights",
        )
        return partials

    def forward(
        self, batch: Batch, loss: Tensor | None, saved: Tensor | None, counted: Tensor | None, further: Further = ()
    ) -> None:
        described, group = self.describe(batch), batch.common.group
        if not self._is_split(batch, described.matrix):
            return self._whole_rows(batch, described, 1.0, loss, saved, counted, further)
        stats = self._partial_stats(batch)
        self.merge(batch, [stats if group is None else sharding.gather(stats, group)], loss, saved, counted, further)

    def backward(
        self, batch: Batch, saved: Tensor, upstream: Tensor | None, scale: float, grad: Tensor, further: Further = ()
    ) -> None:
        matrix, variant, layout, _, grads, arguments = self.describe(batch, grad, upstream, further)
        plan = plan_on(self.gradients, Problem(matrix.shape, batch.logits.dtype, variant), grad.device)
        arguments |= {"saved": saved, "grads": grads, "scale": scale}
        launch_kernel(self.gradients, plan, grad.device, **arguments, LAYOUT=layout)

    def fused(
        self, batch: Batch, loss: Tensor, counted: Tensor | None, upstream: Tensor | None, scale: float, grad: Tensor
    ) -> None:
        divided = batch if counted is None else batch._replace(divisor=counted)
        described = self.describe(divided, grad, upstream)
        if self._is_split(batch, described.matrix):
            return super().fused(batch, loss, counted, upstream, scale, grad)
        if counted is not None:
            self.count(batch.target, batch.weight, batch.classes, batch.common.ignore_index, counted)
            described = described._replace(layout=described.layout._replace(checks=False))
        self._whole_rows(divided, described, scale, loss, None, counted if divided.has_two_divisors else None)

    def empty_stats(self, batch: Batch) -> list[Tensor]:
        counts = [*self._first_stats, self._formula(batch)[1]]
        return [batch.logits.new_empty((1, count + 2, *batch.rows), dtype=wide(batch.logits.dtype)) for count in counts]

    def add_stats(self, tile: Batch, stats: Sequence[Tensor]) -> None:
        self._partial_stats(tile, stats)

    def _partial_stats(self, batch: Batch, given: Sequence[Tensor] = ()) -> Tensor:
        """[parts, fields, *rows], or the last of those that are `given`."""
        logits, (matrix, variant, layout, fields, _, arguments) = batch.logits, self.describe(batch)
        # Ranks must send equally many parts, whatever their class counts, so each sends one.
        variant = variant._replace(direction=matrix.direction, unsplit=bool(given) or batch.common.group is not None)
        problem = Problem((matrix.rows.total, max(batch.classes, 1)), logits.dtype, variant)
        plan = plan_on(self.parts, problem, logits.device)
        stats = (
            given[-1] if given else logits.new_empty((plan.grid[1], fields + 2, *batch.rows), dtype=wide(logits.dtype))
        )
        del arguments["divisor"]
        if len(given) < self.sweeps and given:
            arguments["formula"] = arguments["formula"].before
        launch_kernel(
            self.parts,
            plan,
            logits.device,
            **arguments,
            partial_stats=stats,
            earlier=given[0] if len(given) > 1 else None,
            stride=stats.stride(1),
            ADDS=batch.window is not None and not batch.window.is_first,
            LAYOUT=layout._replace(few=0),
        )
        return stats

    def merge(
        self,
        batch: Batch,
        all_stats: Sequence[Tensor],
        loss: Tensor | None,
        saved: Tensor | None,
        counted: Tensor | None,
        further: Further = (),
    ) -> None:
        stats, earlier = all_stats[-1], all_stats[0] if len(all_stats) > 1 else None
        walk, (labels,) = flatten(contiguous(batch.rows), batch.labels)
        plan = plan_on(self.merges, Problem((walk.total, len(stats)), stats.dtype), stats.device)
        writes = Writes(*_loss_outputs(batch, plan, loss, counted), saved, None, _pointers(further))
        arguments = self.describe(batch).arguments
        reads = arguments["reads"]._replace(logits=stats, other=None, labels=labels, weights=None, class_weights=None)
        arguments |= {"reads": reads, "matrix": (walk.total, walk.sizes, len(stats), batch.good_labels)}
        constants = {"MEAN": self._mean(_are_two(counted)), "PARTS": plan.problem.bucket[1]}
        launch_kernel(self.merges, plan, stats.device, **arguments, writes=writes, earlier=earlier, **constants)
        _finish(batch, writes, loss, counted)

    def _whole_rows(
        self,
        batch: Batch,
        seen: Described,
        scale: float,
        loss: Tensor | None,
        saved: Tensor | None,
        counted: Tensor | None,
        further: Further = (),
    ) -> None:
        logits, (matrix, variant, layout, fields, grads, arguments) = batch.logits, seen
        if grads is not None:
            lean = self._is_lean(batch) and layout.form != "capped" and len(grads) == 1
            variant = variant._replace(gradient=True, rich=not lean)
        plan = plan_on(self.rows, Problem(matrix.shape, logits.dtype, variant), logits.device)
        columns = plan.keywords["COLUMNS"]
        if layout.checks and columns == tilings.WIDEST_TILE and batch.labels is not None:
            # Beside such a tile, the call that reports an assertion would make registers spill.
            unused = logits.new_empty((), dtype=wide(logits.dtype))
            self._count_parts(batch.labels, None, batch.classes, batch.common.ignore_index, unused)
            layout = layout._replace(checks=False)
        if "LAG" in plan.keywords and loss is not None:
            losses = loss if batch.common.reduction == "none" else loss.new_empty(batch.rows)
            stats = loss.new_empty((ceil_div(batch.classes, columns), fields + 2, *batch.rows))
            arrived = logits.new_zeros(losses.numel() + 1, dtype=torch.int32)
            writes = Writes(losses, None, None, None, grads, (), stats, arrived)
            layout = layout._replace(most_classes=plan.problem.bucket[1])
        else:
            writes = Writes(*_loss_outputs(batch, plan, loss, counted), saved, grads, _pointers(further))
            layout = layout._replace(one_tile=batch.classes <= columns, mean=self._mean(_are_two(counted)))
        launch_kernel(self.rows, plan, logits.device, **arguments, writes=writes, scale=scale, LAYOUT=layout, LAG=0)
        _finish(batch, writes, loss, counted)

    def bare_layout(self, batch: Batch) -> Layout:
        """For another kernel that reads single logits as these do."""
        return Layout(self._form(batch), 1, "across", 0, "weights", self.saved_count)

    def _is_split(self, batch: Batch, matrix: Matrix) -> bool:
        if batch.common.group is not None:
            return True
        gpu = gpu_for(batch.logits.device)
        return self._loss.before is None and tilings.should_split(matrix.shape, matrix.direction, gpu)

    def _mean(self, has_two_divisors: bool) -> str:
        return "both" if has_two_divisors else "rows" if self._loss.mean_counts_rows else "weights"

    def _is_lean(self, batch: Batch) -> bool:
        return self._loss.is_lean(batch.options) and batch.labels is not None

    def _form(self, batch: Batch) -> str:
        return form_of(batch.common, batch.logits.dtype, bool(self._loss.bounded_formula) and self._is_lean(batch))

    def _formula(self, batch: Batch) -> tuple[Formula, int]:
        return self._bounded if self._form(batch) == "bounded" else self._general

    def describe(
        self, batch: Batch, grad: Tensor | None = None, upstream: Tensor | None = None, further: Further = ()
    ) -> Described:
        logits, _, weight, divisor, common, options, second, window = batch
        first_class, _, label_logits = window or Window()
        second = batch.probabilities if second is None else second
        matrix, (labels, at_labels, factors, slots, other, grads, *more) = as_matrix(
            logits, (common.dim,), batch.labels, label_logits, upstream, contiguous(batch.rows), second, grad, *further
        )

        def second_matrix(by_row: Any) -> Any:
            """As `addresses_in` takes it."""
            tensor, *strides = by_row
            same = tensor.stride() == logits.stride()
            return (tensor,) if same else (tensor, tensor.stride(common.dim), *(strides or [0]))

        assert slots is not None
        fields, (number, pointer), form = self._loss.fields, scalar(divisor), self._form(batch)
        formula, stats = self._formula(batch)
        numbers, on_device = number_arguments([common.logit_scale, common.softcap, *fields.numbers(options)])
        weights = None if weight is None else (weight, weight.stride(0), batch.classes)
        class_weights = weights if other or self._loss.reads_every_weight(options) else None
        other, walks = other and second_matrix(other), matrix.arguments
        upstreams = tuple([each or () for each in more])
        arguments = {
            "reads": Reads(
                logits,
                other,
                labels,
                weights,
                class_weights,
                factors,
                common.ignore_index,
                on_device,
                pointer,
                upstreams,
                window and first_class,
                at_labels,
            ),
            "matrix": (walks["rows"], walks["columns"], slots[1:] or (0,)),
            "formula": formula,
            **numbers,
            "divisor": number,
            "FLAGS": fields.flags(options),
        }
        # A thread takes a whole row if that is short and not whole vectors.
        vectors = matrix.direction == "across" and matrix.vector * logits.itemsize == VECTOR_BYTES
        heavy = self._loss.is_heavy(options, logits.dtype)
        few = batch.classes if batch.classes <= tilings.most_few(logits.dtype, heavy) and not vectors else 0
        # Down a matrix, a vector would give each thread the state of several rows, and each row to several threads.
        vector = 1 if matrix.direction == "down" else matrix.vector
        variant = Variant("few" if few else matrix.direction, "heavy" if heavy else form * (form == "bounded"))
        mean, rereads = (
            self._mean(batch.has_two_divisors),
            self._loss.gradient_reads_logits or common.softcap is not None,
        )
        layout = Layout(form, vector, matrix.access, few, mean, self.saved_count, heavy, rereads)
        return Described(matrix, variant, layout, stats, grads and second_matrix(grads), arguments)


def form_of(common: Common, dtype: torch.dtype, may_bound: bool) -> str:
    """The `Layout.form` of logits of this type."""
    cap = common.softcap
    if cap is None:
        return "scaled" if common.is_scaled else "raw"
    is_low = isinstance(cap, float) and cap <= MOST_BOUNDED_CAP and dtype.itemsize == 2
    return "bounded" if is_low and may_bound else "capped"


def _load(name: str, before: str | None) -> tuple[Formula, int]:
    module = importlib.import_module(name)
    functions = [getattr(module, field) for field in Formula._fields[:-1]]
    return Formula._make([*functions, () if before is None else _load_first(before)]), module.STATS


def _load_first(name: str) -> Formula:
    """It has no gradient of its own."""
    module = importlib.import_module(name)
    return Formula(module.empty, module.of_tile, module.merge, module.finish, ())


def _unread_logits(arguments: Mapping[str, Any]) -> dict[str, int]:
    return {} if arguments["LAYOUT"].rereads else {"reads.logits": 0}


def _pointers(further: Further) -> tuple[tuple[Tensor, ...], ...]:
    return tuple([() if tensor is None else (tensor,) for tensor in further])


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
