"""The passes over a batch, by the kernels."""

import functools
import importlib
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tkernels.blocks.reduction import finish, partials_for
from tkernels.frames.options import number_arguments
from tkernels.frames.rows import sharding
from tkernels.frames.rows.batch import Batch
from tkernels.frames.rows.kernels import entry, tilings
from tkernels.frames.rows.kernels.records import Formula, Layout, Reads, Writes
from tkernels.frames.rows.kernels.totals import COUNT, TWO_MEANS
from tkernels.frames.rows.passes import Passes
from tkernels.host.arguments import wide
from tkernels.launcher.choose import plan_on
from tkernels.launcher.execute import launch_kernel
from tkernels.launcher.kernel import with_formula
from tkernels.launcher.layout import VECTOR_BYTES, Matrix, as_matrix, flatten, operand, scalar
from tkernels.launcher.plan import Plan, Problem, Variant, gpu_for

if TYPE_CHECKING:
    from tkernels.frames.rows.frame import RowLoss


class Launches(Passes):
    """The frame's kernels with one loss's formula."""

    def __init__(self, loss: "RowLoss") -> None:
        module = importlib.import_module(loss.formula)
        self._loss, self.saved_count = loss, loss.saved
        self._formula = formula = Formula._make(getattr(module, name) for name in Formula._fields)
        self.rows = with_formula(entry.whole_rows, tilings.WHOLE_ROWS, f"{loss.name}_rows", formula)
        self.gradients = with_formula(entry.gradients, tilings.GRADIENTS, f"{loss.name}_backward", formula)
        self.parts = with_formula(entry.parts_of_rows, tilings.PARTS, f"{loss.name}_parts", formula)
        self.merge = with_formula(entry.merge_parts, tilings.MERGE, f"{loss.name}_merge", formula)

    def count(
        self, labels: Tensor, weight: Tensor | None, classes: int, ignore_index: int | None, counted: Tensor
    ) -> None:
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
            TWO_MEANS=two_means,
        )
        if two_means:
            _finish_two_means(None, partials, None, counted)
        else:
            finish(partials, counted, 1.0)

    def forward(self, batch: Batch, loss: Tensor, saved: Tensor | None, counted: Tensor | None) -> None:
        matrix, _, arguments = self._describe(batch)
        if _is_split(batch, matrix):
            self._merge_parts(batch, self._partial_stats(batch, matrix, arguments), arguments, loss, saved, counted)
        else:
            self._whole_rows(batch, matrix, None, arguments | {"scale": 1.0}, loss, saved, counted)

    def backward(self, batch: Batch, saved: Tensor, upstream: Tensor | None, scale: float, grad: Tensor) -> None:
        matrix, grads, arguments = self._describe(batch, grad, upstream)
        direction, layout = _layout(batch, matrix, batch.has_two_divisors, self.saved_count)
        plan = plan_on(self.gradients, Problem(matrix.shape, grad.dtype, Variant(direction)), grad.device)
        launch_kernel(
            self.gradients, plan, grad.device, **arguments, saved=saved, grads=grads, scale=scale, LAYOUT=layout
        )

    def fused(
        self, batch: Batch, loss: Tensor, counted: Tensor | None, upstream: Tensor | None, scale: float, grad: Tensor
    ) -> None:
        divided = batch if counted is None else batch._replace(divisor=counted)
        matrix, grads, arguments = self._describe(divided, grad, upstream)
        if _is_split(batch, matrix):
            return super().fused(batch, loss, counted, upstream, scale, grad)
        if counted is not None:
            self.count(batch.target, batch.weight, batch.classes, batch.common.ignore_index, counted)
        recounted = counted if divided.has_two_divisors else None
        self._whole_rows(divided, matrix, grads, arguments | {"scale": scale}, loss, None, recounted)

    def _whole_rows(
        self,
        batch: Batch,
        matrix: Matrix,
        grads: Any,
        arguments: dict[str, Any],
        loss: Tensor,
        saved: Tensor | None,
        counted: Tensor | None,
    ) -> None:
        logits, (direction, layout) = batch.logits, _layout(batch, matrix, _are_two(counted), self.saved_count)
        lean = self._loss.is_lean(batch.options) and batch.common.softcap is None and batch.labels is not None
        variant = Variant(direction, gradient=grads is not None, rich=bool(grads and (not lean or len(grads) > 1)))
        plan = plan_on(self.rows, Problem(matrix.shape, logits.dtype, variant), logits.device)
        writes = Writes(*_loss_outputs(batch, plan, loss, counted), saved, grads)
        layout = layout._replace(one_tile=batch.classes <= plan.keywords["COLUMNS"])
        launch_kernel(self.rows, plan, logits.device, **arguments, writes=writes, LAYOUT=layout)
        _finish(batch, writes, loss, counted)

    def _partial_stats(self, batch: Batch, matrix: Matrix, arguments: dict[str, Any]) -> Tensor:
        logits, group = batch.logits, batch.common.group
        # Ranks must send equally many parts, whatever their class counts, so each sends one.
        variant = Variant(matrix.direction, unsplit=group is not None)
        problem = Problem((matrix.rows.total, max(batch.classes, 1)), logits.dtype, variant)
        plan, layout = plan_on(self.parts, problem, logits.device), _layout(batch, matrix, False, 0)[1]
        stats = logits.new_empty((plan.grid[1], self._loss.stats + 2, *batch.rows), dtype=wide(logits.dtype))
        given = {name: value for name, value in arguments.items() if name != "divisor"}
        launch_kernel(self.parts, plan, logits.device, **given, partial_stats=stats, LAYOUT=layout._replace(few=0))
        return stats if group is None else sharding.gather(stats, group)

    def _merge_parts(
        self,
        batch: Batch,
        stats: Tensor,
        arguments: dict[str, Any],
        loss: Tensor,
        saved: Tensor | None,
        counted: Tensor | None,
    ) -> None:
        walk, (labels,) = flatten(_contiguous(batch.rows), batch.labels)
        plan = plan_on(self.merge, Problem((walk.total, len(stats)), stats.dtype), stats.device)
        writes = Writes(*_loss_outputs(batch, plan, loss, counted), saved, None)
        reads = arguments["reads"]._replace(logits=stats, other=None, labels=labels, weights=None, class_weights=None)
        launch_kernel(
            self.merge,
            plan,
            stats.device,
            **arguments | {"reads": reads, "matrix": (walk.total, walk.sizes, len(stats), batch.good_labels)},
            writes=writes,
            TWO_MEANS=_are_two(counted),
            PARTS=plan.problem.bucket[1],
        )
        _finish(batch, writes, loss, counted)

    def _describe(
        self, batch: Batch, grad: Tensor | None = None, upstream: Tensor | None = None
    ) -> tuple[Matrix, Any, dict[str, Any]]:
        """The matrix, where its gradient goes, and the arguments that the kernels share."""
        logits, _, weight, divisor, common, options = batch
        matrix, (labels, factors, slots, other, grads) = as_matrix(
            logits, (common.dim,), batch.labels, upstream, _contiguous(batch.rows), batch.probabilities, grad
        )

        def second_matrix(by_row: Any) -> Any:
            """As `addresses_in` takes it."""
            tensor, *strides = by_row
            same = tensor.stride() == logits.stride()
            return (tensor,) if same else (tensor, tensor.stride(common.dim), *(strides or [0]))

        assert slots is not None
        fields, (number, pointer) = self._loss.fields, scalar(divisor)
        numbers, on_device = number_arguments([common.logit_scale, common.softcap, *fields.numbers(options)])
        weights = None if weight is None else (weight, weight.stride(0), batch.classes)
        class_weights = weights if other or self._loss.reads_every_weight(options) else None
        other = other and second_matrix(other)
        reads = Reads(logits, other, labels, weights, class_weights, factors, common.ignore_index, on_device, pointer)
        walks = matrix.arguments
        shared = {
            "reads": reads,
            "matrix": (walks["rows"], walks["columns"], slots[1:] or (0,)),
            "formula": self._formula,
            **numbers,
            "divisor": number,
            "FLAGS": fields.flags(options),
        }
        return matrix, grads and second_matrix(grads), shared


def _is_split(batch: Batch, matrix: Matrix) -> bool:
    gpu = gpu_for(batch.logits.device)
    return batch.common.group is not None or tilings.should_split(matrix.shape, matrix.direction, gpu)


def _layout(batch: Batch, matrix: Matrix, two_means: bool, saved_count: int) -> tuple[str, Layout]:
    """With a plan's direction. A thread takes a whole row if that is short and not whole vectors."""
    common, direction = batch.common, matrix.direction
    vectors = direction == "across" and matrix.vector * batch.logits.itemsize == VECTOR_BYTES
    few = batch.classes if batch.classes <= tilings.most_few(batch.logits.dtype) and not vectors else 0
    form = "capped" if common.softcap is not None else "scaled" if common.is_scaled else "raw"
    # Down a matrix, a vector would give each thread the state of several rows, and each row to several threads.
    vector = 1 if direction == "down" else matrix.vector
    return "few" if few else direction, Layout(form, vector, matrix.access, few, False, two_means, saved_count)


@functools.lru_cache(maxsize=256)
def _contiguous(shape: tuple[int, ...]) -> Tensor:
    return torch.empty(shape, device="meta")


def _are_two(counted: Tensor | None) -> bool:
    return counted is not None and counted.ndim == 1


def _loss_outputs(batch: Batch, plan: Plan, loss: Tensor, counted: Tensor | None) -> tuple[Any, Any, Any]:
    """The losses, the partial sums and the partial counts."""
    if _are_two(counted):
        return None, loss.new_empty((2, *plan.grid)), loss.new_empty((2, *plan.grid))
    losses, total = (loss, None) if batch.common.reduction == "none" else (None, loss)
    return losses, partials_for(total, plan), partials_for(counted, plan)


def _finish(batch: Batch, writes: Writes, loss: Tensor, counted: Tensor | None) -> None:
    if _are_two(counted):
        _finish_two_means(writes.partials, writes.partial_counts, loss, counted)
    else:
        finish(writes.partials, loss, batch.divisor, writes.partial_counts, counted)


def _finish_two_means(partials: Any, partial_counts: Any, loss: Tensor | None, counted: Tensor | None) -> None:
    count, device = partial_counts.shape[1], partial_counts.device
    plan = plan_on(TWO_MEANS, Problem((max(count, 1),), partial_counts.dtype), device)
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
