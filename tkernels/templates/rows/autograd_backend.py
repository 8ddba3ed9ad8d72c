"""A loss's reference as one expression, which torch can differentiate again, transform and compile."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tkernels.host.arguments import acc_dtype
from tkernels.host.blockwise import places
from tkernels.host.fused import value_and_gradient
from tkernels.host.labels import classify, weights_of
from tkernels.host.reduction import grad_scale, reduce
from tkernels.launcher.layout import Number
from tkernels.templates.rows.backend import Backend
from tkernels.templates.rows.batch import Batch, ParsedRowOptions, balanced

Reference = Callable[..., tuple[Tensor, Tensor | None]]


def adjusted(logits: Tensor, common: ParsedRowOptions) -> Tensor:
    """z, for classes that come last."""
    common = common.beside(logits)
    z = logits * common.logit_scale if common.is_scaled else logits
    return z if common.softcap is None else common.softcap * torch.tanh(z / common.softcap)


class AutogradBackend(Backend):
    """A block of rows at a time, it also serves as the passes of a loss that has none of its own in torch."""

    def __init__(self, reference: Reference, mean_counts_rows: bool) -> None:
        self._reference = reference
        self._mean_counts_rows = mean_counts_rows

    def __call__(self, batch: Batch) -> Tensor:
        input, target, weight, _, common, options, teacher_logits, _ = batch
        dtype = acc_dtype(input.dtype)
        logits = input.movedim(common.dim, -1).to(dtype)
        weight = logits.new_ones(batch.classes) if weight is None else weight.to(dtype)
        teachers = [] if teacher_logits is None else [teacher_logits.movedim(common.dim, -1).to(dtype)]
        if target is None or target.is_floating_point():
            target = None if target is None else target.movedim(common.dim, -1).to(dtype)
            terms = self._reference(adjusted(logits, common), target, weight, options, *teachers)
            return self._total(terms, batch, (math.nan, math.nan))
        counts, _ = classify(target, batch.classes, common.ignore_index)
        # An ignored row may hold anything.
        logits, *teachers = [torch.where(counts[..., None], x, 0.0) for x in (logits, *teachers)]
        label = torch.where(counts, target.long(), 0)
        terms = self._reference(adjusted(logits, common), label, weight, options, *teachers)
        shares = counts if self._mean_counts_rows else torch.where(counts, weights_of(label, weight), 0.0)
        counted = shares.sum(), counts.sum()
        return self._total([None if term is None else torch.where(counts, term, 0.0) for term in terms], batch, counted)

    @staticmethod
    def _total(terms: Sequence[Tensor | None], batch: Batch, counted: Sequence[Any]) -> Tensor:
        # Two divisors are those that were counted, and so are counted again.
        divisor = None if batch.has_two_divisors else batch.divisor
        dtype = acc_dtype(batch.logits.dtype)
        weighted, *unweighted = [
            reduce(term.to(dtype), batch.common.reduction, divisor, count)
            for term, count in zip(terms, counted, strict=True)
            if term is not None
        ]
        return weighted + unweighted[0] if unweighted else weighted

    def with_gradient(self, batch: Batch, grad_output: Tensor | None, scale: float) -> tuple[Tensor, Tensor]:
        constant = batch if batch.target is None else batch._replace(target=batch.target.detach())
        return value_and_gradient(lambda z: self(constant._replace(logits=z)), batch.logits, grad_output, scale)

    def count(
        self, labels: Tensor | None, weight: Tensor | None, classes: int, ignore_index: int | None, counted: Tensor
    ) -> None:
        super().count(labels, None if self._mean_counts_rows else weight, classes, ignore_index, counted)

    def forward(self, batch: Batch, loss: Tensor, saved: Tensor | None, counted: Tensor | None) -> None:
        if counted is not None:
            self.count(batch.target, batch.weight, batch.classes, batch.common.ignore_index, counted)
        each, divisor = _row_by_row(batch if counted is None else batch._replace(divisor=counted))
        losses = loss if batch.common.reduction == "none" else loss.new_empty(batch.rows)
        for place in places(each.logits):
            losses[place] = self(each.part(place))
        if losses is not loss:
            loss.copy_(reduce(losses, batch.common.reduction, divisor))

    def backward(self, batch: Batch, saved: Tensor, grad_output: Tensor | None, scale: float, grad: Tensor) -> None:
        each, divisor = _row_by_row(batch)
        grad = grad.movedim(batch.common.dim, -1)
        factors = grad_scale(saved.new_full((), scale), divisor, grad_output).expand(batch.rows)
        for place in places(each.logits):
            grad[place] = self.with_gradient(each.part(place), factors[place], 1.0)[1]


def _row_by_row(batch: Batch) -> tuple[Batch, Number | None]:
    """The batch unreduced and with its classes last, and its one divisor."""
    logits, target, weight, divisor, common, options, teacher_logits, _ = batch
    if weight is not None and isinstance(divisor, Tensor) and batch.has_two_divisors:
        weight, divisor = balanced(weight, divisor)
    if batch.probabilities is not None:
        target = batch.probabilities.movedim(common.dim, -1)
    logits = logits.movedim(common.dim, -1)
    teacher_logits = None if teacher_logits is None else teacher_logits.movedim(common.dim, -1)
    common = common._replace(dim=logits.ndim - 1, reduction="none")
    return Batch(logits, target, weight, 1.0, common, options, teacher_logits), divisor
