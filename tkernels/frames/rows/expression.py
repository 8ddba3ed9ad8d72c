"""A loss's reference as one expression, which torch can differentiate again, transform and compile."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tkernels.frames.rows.batch import Batch, Common
from tkernels.frames.rows.passes import Passes
from tkernels.host.arguments import wide
from tkernels.host.fused import value_and_gradient
from tkernels.host.labels import classify, weights_of
from tkernels.host.reduction import reduce

Reference = Callable[[Tensor, Tensor, Tensor, Any], tuple[Tensor, Tensor | None]]


def adjusted(logits: Tensor, common: Common) -> Tensor:
    z = logits * common.logit_scale if common.is_scaled else logits
    return z if common.softcap is None else common.softcap * torch.tanh(z / common.softcap)


class Expression(Passes):
    """It also serves as the passes of a loss that has none of its own in torch."""

    def __init__(self, reference: Reference) -> None:
        self._reference = reference

    def __call__(self, batch: Batch) -> Tensor:
        input, target, weight, _, common, options = batch
        dtype = wide(input.dtype)
        logits = input.movedim(common.dim, -1).to(dtype)
        weight = logits.new_ones(batch.classes) if weight is None else weight.to(dtype)
        if batch.labels is None:
            terms = self._reference(adjusted(logits, common), target.movedim(common.dim, -1).to(dtype), weight, options)
            return self._total(terms, batch, (math.nan, math.nan))
        counts, bad = classify(target, batch.classes, common.ignore_index)
        wanted, label = counts | bad, torch.where(counts, target.long(), 0)
        # An ignored row may hold anything, and a bad one is marked in its whole gradient.
        logits = torch.where(wanted[..., None], logits, 0.0) * torch.where(bad, math.nan, 1.0)[..., None].to(dtype)
        terms = self._reference(adjusted(logits, common), label, weight, options)
        counted = torch.where(counts, weights_of(label, weight), 0.0).sum(), counts.sum()
        return self._total([None if term is None else torch.where(wanted, term, 0.0) for term in terms], batch, counted)

    @staticmethod
    def _total(terms: Sequence[Tensor | None], batch: Batch, counted: Sequence[Any]) -> Tensor:
        # Two divisors are those that were counted, and so are counted again.
        divisor, dtype = None if batch.has_two_divisors else batch.divisor, wide(batch.logits.dtype)
        weighted, *unweighted = [
            reduce(term.to(dtype), batch.common.reduction, divisor, count)
            for term, count in zip(terms, counted, strict=True)
            if term is not None
        ]
        return weighted + unweighted[0] if unweighted else weighted

    def with_gradient(self, batch: Batch, upstream: Tensor | None, scale: float) -> tuple[Tensor, Tensor]:
        constant = batch._replace(target=batch.target.detach())
        return value_and_gradient(lambda z: self(constant._replace(logits=z)), batch.logits, upstream, scale)

    def gradients(self, batch: Batch, upstream: Tensor, for_target: bool) -> list[Tensor | None]:
        """In a backward, and with a graph of their own if it has create_graph=True."""
        create_graph, wanted = torch.is_grad_enabled(), (batch.logits.requires_grad, for_target)
        with torch.enable_grad():
            # Aliases keep the roles apart if the probabilities come from the logits.
            logits, target = (tensor.view_as(tensor) for tensor in batch[:2])
            loss = self(batch._replace(logits=logits, target=target))
        leaves = [tensor for tensor, want in zip((logits, target), wanted, strict=True) if want]
        grads = iter(torch.autograd.grad(loss, leaves, upstream, create_graph=create_graph))
        return [next(grads) if want else None for want in wanted]

    def forward(self, batch: Batch, loss: Tensor, saved: Tensor | None, counted: Tensor | None) -> None:
        """Only a linear head calls these two. Its batches have a divisor, and one for each row."""
        loss.copy_(self(batch))

    def backward(self, batch: Batch, saved: Tensor, upstream: Tensor | None, scale: float, grad: Tensor) -> None:
        factor = reduce(saved.new_full((), scale), "sum", batch.divisor)
        grad.copy_(self.with_gradient(batch, factor if upstream is None else factor * upstream, 1.0)[1])
