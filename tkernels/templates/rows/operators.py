"""What every op on rows of logits shares: its backward, which may write over the logits, and its second derivative."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tkernels import _torch
from tkernels.host import arguments
from tkernels.host.operator import Differentiable, Gradients, Operator, Outputs, is_transformed, needs_dispatcher
from tkernels.templates.rows.batch import Batch


class GradOutputs(NamedTuple):
    """Of the values that can have a gradient. None is for one that goes unused."""

    first: Tensor | None = None
    second: Tensor | None = None
    third: Tensor | None = None

    @classmethod
    def of(cls, grad_output: Tensor | Sequence[Tensor | None], differentiable: Sequence[int]) -> "GradOutputs":
        """A compiled graph also sends zeros for the values that are not among the `differentiable`."""
        given = [grad_output] if isinstance(grad_output, Tensor) else grad_output
        return cls(*[x if index in differentiable else None for index, x in enumerate(given)])

    @property
    def given(self) -> list[Tensor]:
        return [x for x in self if x is not None]

    def part(self, rows: tuple[slice, ...] | slice) -> "GradOutputs":
        return GradOutputs(*[None if x is None else x[rows] for x in self])


class RowStats(NamedTuple):
    """What a forward leaves of each row. The last two serve several labels a row."""

    numbers: Tensor | None = None
    picked: Tensor | None = None
    row_labels: Tensor | None = None


class _Saved(NamedTuple):
    batch: Batch
    stats: RowStats
    inplace: bool


class RowOperators(ABC):
    """The first `values` outputs of the forward can have a gradient."""

    def __init__(self, name: str, options: type[Any], values: int = 1) -> None:
        kinds: dict[str, Any] = {"options": options, "window": type(None)}
        forward = Operator(self._forward_steps, name, **kinds)
        self.values = Differentiable(forward, self._save, self._gradients, self._gradients_with_graph, values)
        self._backward_operator = Operator(self._backward_steps, f"{name}_backward", **kinds)

    @abstractmethod
    def _forward(self, batch: Batch, saves: bool) -> Outputs: ...

    @abstractmethod
    def _for_backward(self, batch: Batch, outputs: list[Tensor], saves: bool) -> tuple[Batch, RowStats]: ...

    @abstractmethod
    def _backward(self, batch: Batch, stats: RowStats, grad_outputs: GradOutputs, grad: Tensor) -> None:
        """`grad` may be the logits."""

    @abstractmethod
    def expression(self, batch: Batch, grad_outputs: GradOutputs) -> list[Tensor]:
        """The values that have a `grad_output`, in differentiable torch."""

    def _differentiable(self, batch: Batch) -> Sequence[int]:
        return (0,)

    def _target_gradient(self, batch: Batch, grad_outputs: GradOutputs) -> Tensor | None:
        return None

    def _forward_steps(self, batch: Batch, saves: bool, inplace: bool) -> Outputs:
        return self._forward(batch, saves)

    def _backward_steps(self, batch: Batch, stats: RowStats, grad_outputs: GradOutputs) -> Outputs:
        grad = empty_gradient(batch.logits)
        yield [grad]
        self._backward(batch, RowStats(*[None if x is None else x.contiguous() for x in stats]), grad_outputs, grad)

    def _save(self, outputs: list[Tensor], batch: Batch, saves: bool, inplace: bool) -> _Saved:
        return _Saved(*self._for_backward(batch, outputs, saves), inplace)

    def _gradients(self, grad_output: Any, saved: _Saved) -> Gradients:
        batch, stats, inplace = saved
        grad_outputs = GradOutputs.of(grad_output, self._differentiable(batch))
        if not grad_outputs.given or needs_expression(batch, *grad_outputs):
            return self._by_autograd(batch, grad_outputs)
        target_grad = self._target_gradient(batch, grad_outputs)
        if stats.numbers is None:
            return None, target_grad
        if inplace and self._backward_operator.may_bypass(batch, stats, grad_outputs):
            self._backward(batch, stats, grad_outputs, batch.logits.detach())
            return overwritten(batch.logits), target_grad
        return *self._backward_operator(batch, stats, grad_outputs), target_grad

    def _gradients_with_graph(self, grad_output: Any, saved: _Saved) -> Gradients | None:
        batch = saved.batch
        if batch.common.kernels or batch.common.group is not None:
            return None
        return self._by_autograd(batch, GradOutputs.of(grad_output, self._differentiable(batch)))

    def _by_autograd(self, batch: Batch, grad_outputs: GradOutputs) -> Gradients:
        """The gradients get a graph of their own if the backward has create_graph=True."""
        if not grad_outputs.given:
            return ()
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            # Aliases keep the roles apart if the probabilities come from the logits.
            logits = batch.logits.view_as(batch.logits)
            target = None if batch.target is None else batch.target.view_as(batch.target)
            values = self.expression(batch._replace(logits=logits, target=target), grad_outputs)
        leaves = [x if x is not None and x.requires_grad else None for x in (logits, target)]
        wanted = [x for x in leaves if x is not None]
        grads = iter(torch.autograd.grad(values, wanted, grad_outputs.given, create_graph=create_graph))
        return [None if x is None else next(grads) for x in leaves]


def needs_expression(batch: Batch, *others: Tensor | None) -> bool:
    """Tracing and transforms cannot see through the reference backend's blocks, which write in place."""
    if batch.common.kernels or batch.common.group is not None:
        return False
    values = *batch, *others
    return is_transformed(*values) or needs_dispatcher(values)


def may_overwrite(batch: Batch, inplace: bool) -> bool:
    # A compiler plans memory itself.
    if not arguments.flag("inplace", inplace) or is_transformed():
        return False
    # Autograd checks no version of a tensor that hooks have saved, as under checkpointing, and would not notice.
    if _torch.pack_hook() is not None:
        return False
    teacher = batch.teacher_logits
    is_read = teacher is not None and teacher.untyped_storage() is batch.logits.untyped_storage()
    return not is_read and _span(batch.logits) is not None


def overwritten(input: Tensor) -> Tensor:
    if not input.is_inference():
        torch.autograd.graph.increment_version(input)
    return input.detach()


def empty_gradient(input: Tensor) -> Tensor:
    """A slice such as logits[:, :-1] keeps its gaps, so that its rows and their gradients are aligned alike."""
    if not input.is_contiguous() and input.stride(-1) == 1:
        reach = _span(input)
        if reach is not None and reach < 2 * input.numel():
            return input.new_empty_strided(input.shape, input.stride())
    return torch.empty_like(input)


def _span(tensor: Tensor) -> int | None:
    """Elements from a tensor's first to its last, or None if two of them may share memory."""
    reach = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1:
            if stride < reach:
                return None
            reach += stride * (size - 1)
    return reach
