"""One call as the schedules see it."""

import functools
import math
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tkernels.frames.linear_head import reference
from tkernels.frames.linear_head.layer import Gradients, Layer, Other
from tkernels.frames.linear_head.plan import Wanted, Work
from tkernels.frames.linear_head.scorer import Scorer
from tkernels.frames.linear_head.tokens import as_rows, counting
from tkernels.frames.rows.batch import Batch, Common
from tkernels.host.arguments import wide
from tkernels.host.reduction import grad_scale
from tkernels.launcher.layout import Number


class Setup(NamedTuple):
    """
    Attributes:
        dtype, other_dtype: Of the products of the head, and of a second head.
        wide: Whether 16-bit products write float32 logits.
        has_one_grad: Whether only the first value is expected to get a gradient.
        with_grad: A bit for each of the leading values that can get one.
        names: Of further values, with spaces between them.
    """

    dtype: torch.dtype
    other_dtype: torch.dtype
    of_input: bool
    of_weight: bool
    of_bias: bool
    budget: int
    wide: bool
    has_one_grad: bool
    with_grad: int
    names: str

    @property
    def wanted(self) -> Wanted:
        return Wanted(self.of_input, self.of_weight, self.of_bias)


# Takes a batch and its setup. The first scorer's first values can have a gradient.
Scorers = Callable[[Batch, Setup], list[Scorer]]


class Call:
    """`used` lists the tokens that are not skipped. `target` has only those. `gain` is that of `scaling.py`."""

    def __init__(
        self,
        scorers: Scorers,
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
    ) -> None:
        self.layer = Layer(input, linear_weight, linear_bias, setup.dtype)
        self.other = Other(other_input, other_weight, other_bias, setup.other_dtype)
        self.used, self.divisor, self.gain, self.setup, self.reduction = used, divisor, gain, setup, common.reduction
        self.tokens = math.prod(input.shape[:-1]) if used is None else used.shape[0]
        self.classes = linear_weight.shape[0]
        unread = input.new_empty((), dtype=wide(setup.dtype) if setup.wide else setup.dtype)
        self.common = common._replace(reduction="none")
        self.batch = Batch(unread.expand(self.tokens, self.classes), target, weight, 1.0, self.common, options)
        self.scorers = scorers(self.batch, setup)

    @functools.cached_property
    def steps(self) -> ModuleType:
        """`reference`, or the same functions by the kernels."""
        if not self.common.kernels:
            return reference
        from tkernels.frames.linear_head import launches

        return launches

    @functools.cached_property
    def counts(self) -> Tensor | None:
        return counting(self.batch.target, self.common.ignore_index)

    @property
    def readers(self) -> list[Scorer]:
        """The scorers that must see the early schedule's tiles."""
        return self.scorers if self.scorers[0].has_more else self.scorers[1:]

    @property
    def replaces_labels(self) -> bool:
        """Whether a label's rounded logit gives way to its dot product, which the early schedule has anyway.

        A policy ratio divides one schedule's probability by another's, and must be 1 for the same weights.
        """
        batch = self.batch
        # A GPU's float32 product may run in TF32.
        is_rounded = batch.logits.itemsize == 2 or (self.layer.dtype == torch.float32 and self.common.kernels)
        return is_rounded and self.other.input is None and batch.target is not None and batch.target.ndim == 1

    def work(self) -> Work:
        layer, setup, other = self.layer, self.setup, self.other
        layers = [layer] if other.layer is None else [layer, other.layer]
        staged = [x.input.shape[-1] * x.dtype.itemsize * self.must_stage(x.input, x.dtype) for x in layers]
        other_bytes = 0 if other.layer is None else wide(other.dtype).itemsize
        if other.input is not None and other.layer is None and self.must_stage(other.input, other.input.dtype):
            other_bytes = other.input.itemsize
        is_viewed = as_rows(layer.input, self.used) is not None
        sweeps = [scorer.sweeps for scorer in self.scorers]
        return Work(
            self.tokens,
            layer.weight.shape[1],
            self.classes,
            setup.wanted,
            itemsize=layer.dtype.itemsize,
            grad_size=layer.weight.itemsize,
            staged_bytes=sum(staged),
            stages_input=staged[0] > 0,
            cast_bytes=sum(x.weight.shape[1] * x.dtype.itemsize * (x.weight.dtype != x.dtype) for x in layers),
            logit_bytes=4 * (setup.wide or (self.replaces_labels and not self.common.kernels)) + other_bytes,
            wide=setup.wide,
            writes_input=is_viewed and self.common.group is None and layer.input.dtype != torch.float16,
            other_head=sum(x.weight.shape[1] for x in layers[1:]) / max(layer.weight.shape[1], 1),
            sweeps=max(sweeps) if min(sweeps) else 0,
            is_cross_entropy=self.scorers[0].terms is not None and all(reader.sweeps for reader in self.readers),
            has_one_grad=setup.has_one_grad,
            is_sure=setup.with_grad == 1,
            is_summed=self.reduction != "none",
            is_sharded=self.common.group is not None,
            lends=self._lends,
        )

    def must_stage(self, tensor: Tensor, dtype: torch.dtype) -> bool:
        return tensor.dtype != dtype or as_rows(tensor, self.used) is None

    def empty_gradients(self, wanted: Wanted, held: Gradients) -> Gradients:
        """Those that are not `held` already. A skipped token's row is never written."""
        (input, weight, bias, _), (of_input, of_weight, of_bias) = self.layer, held
        if wanted.input and of_input is None:
            of_input = torch.empty_like(input) if self.used is None else torch.zeros_like(input)
        if wanted.weight and of_weight is None:
            of_weight = weight.new_empty(weight.shape) if self._lends else torch.empty_like(weight)
        if wanted.bias and of_bias is None and bias is not None:
            of_bias = torch.empty_like(bias)
        return Gradients(of_input, of_weight, of_bias)

    def early_scale(self) -> Tensor:
        """The factor on gradients that are found before the upstream one is known."""
        return grad_scale(self._one(), self.divisor, None) if self.gain is None else self.gain

    def remaining_scale(self, upstream: Tensor) -> Tensor:
        """What those still lack."""
        return upstream if self.gain is None else grad_scale(1 / self.gain, self.divisor, upstream)

    def whole_scale(self, upstream: Tensor) -> Tensor:
        """For each token."""
        is_one = not isinstance(self.divisor, Tensor) and self.divisor == 1
        scale = upstream if is_one else grad_scale(self._one(), self.divisor, upstream)
        return scale.expand(self.tokens) if scale.ndim == 0 else scale

    @property
    def _lends(self) -> bool:
        """A transposed head's gradient is transposed too, or `.grad` would take a copy of it."""
        return self.layer.weight.is_contiguous() or not self.layer.weight.T.is_contiguous()

    def _one(self) -> Tensor:
        return self.layer.input.new_ones((), dtype=wide(self.layer.dtype))
