"""One call as the schedules see it."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tkernels.host.arguments import acc_dtype, surely
from tkernels.host.reduction import grad_scale
from tkernels.launcher.layout import Number
from tkernels.templates.linear_head import reference, triton_backend
from tkernels.templates.linear_head.layer import Layer, LayerGrads, Teacher, as_rows, counting
from tkernels.templates.linear_head.plan import Wanted, Work
from tkernels.templates.linear_head.scorer import Scorer
from tkernels.templates.rows.batch import Batch, ParsedRowOptions

# Takes the largest class weight, the largest |z| and the options, and bounds a token's gradient in z.
GradBound = Callable[[Tensor, Number, Any], Tensor]

MAX_FLOAT16_GRAD = 2.0**15


class Setup(NamedTuple):
    """
    Attributes:
        fp32_logits: Whether 16-bit matmuls write float32 logits.
        has_one_grad: Whether only the first value is expected to get a gradient.
        differentiable: The places of the values that can get one.
        names: Of extra outputs, with spaces between them.
    """

    wanted: Wanted
    budget: int
    fp32_logits: bool
    has_one_grad: bool
    differentiable: tuple[int, ...]
    names: str


class Operands(NamedTuple):
    """All that both operators take.

    Attributes:
        used: Lists the tokens that are not skipped. Whatever has a value for each token has only theirs, on one axis.
        fp16_scale: That of `float16_grad_scale`.
    """

    layer: Layer
    teacher: Teacher
    used: Tensor | None
    target: Tensor | None
    weight: Tensor | None
    token_weight: Tensor | None
    divisor: Number
    fp16_scale: Tensor | None
    setup: Setup
    common: ParsedRowOptions
    options: Any


# The first scorer's first values can have a gradient.
Scorers = Callable[[Batch, Setup], list[Scorer]]


class Call:
    def __init__(self, scorers: Scorers, operands: Operands) -> None:
        layer, used, setup = operands.layer, operands.used, operands.setup
        self.operands = operands
        self.layer = layer
        self.teacher = operands.teacher
        self.used = used
        self.setup = setup
        self.tokens = math.prod(layer.input.shape[:-1]) if used is None else used.shape[0]
        self.classes = layer.weight.shape[0]
        self.common = operands.common._replace(reduction="none")
        self.steps = triton_backend.STEPS if self.common.kernels else reference.STEPS
        unread = layer.input.new_empty((), dtype=acc_dtype(layer.dtype) if setup.fp32_logits else layer.dtype)
        logits = unread.expand(self.tokens, self.classes)
        self.batch = Batch(logits, operands.target, operands.weight, 1.0, self.common, operands.options)
        self.scorers = scorers(self.batch, setup)

    @functools.cached_property
    def counts(self) -> Tensor | None:
        return counting(self.batch.target, self.common.ignore_index)

    @property
    def readers(self) -> list[Scorer]:
        """The scorers that must see the tiles of grad_in_forward."""
        return self.scorers if self.scorers[0].has_more else self.scorers[1:]

    @property
    def replaces_labels(self) -> bool:
        """Whether a label's rounded logit gives way to its dot product, which grad_in_forward has anyway.

        A policy ratio divides one schedule's probability by another's, and must be 1 for the same weights.
        """
        batch = self.batch
        # A GPU's float32 matmul may run in TF32.
        is_rounded = batch.logits.itemsize == 2 or (self.layer.dtype == torch.float32 and self.common.kernels)
        return is_rounded and self.teacher.input is None and batch.target is not None and batch.target.ndim == 1

    def work(self) -> Work:
        layer, setup, teacher = self.layer, self.setup, self.teacher
        layers = [layer] if teacher.layer is None else [layer, teacher.layer]
        staged = [x.input.shape[-1] * x.dtype.itemsize if self.must_stage(x.input, x.dtype) else 0 for x in layers]
        teacher_bytes = 0 if teacher.layer is None else acc_dtype(teacher.dtype).itemsize
        if teacher.input is not None and teacher.layer is None and self.must_stage(teacher.input, teacher.input.dtype):
            teacher_bytes = teacher.input.itemsize
        has_fp32_copy = setup.fp32_logits or (self.replaces_labels and not self.common.kernels)
        is_viewed = as_rows(layer.input, self.used) is not None
        passes = [scorer.passes for scorer in self.scorers]
        return Work(
            self.tokens,
            layer.weight.shape[1],
            self.classes,
            setup.wanted,
            itemsize=layer.dtype.itemsize,
            grad_size=layer.weight.itemsize,
            staged_bytes=sum(staged),
            stages_input=staged[0] > 0,
            cast_bytes=sum(x.weight.shape[1] * x.dtype.itemsize for x in layers if x.weight.dtype != x.dtype),
            logit_bytes=(4 if has_fp32_copy else 0) + teacher_bytes,
            fp32_logits=setup.fp32_logits,
            writes_input=is_viewed and self.common.group is None and layer.input.dtype != torch.float16,
            teacher_matmuls=sum(x.weight.shape[1] for x in layers[1:]) / max(layer.weight.shape[1], 1),
            passes=max(passes) if min(passes) else 0,
            is_cross_entropy=self.scorers[0].terms is not None and all(reader.passes for reader in self.readers),
            has_one_grad=setup.has_one_grad,
            is_sure=setup.differentiable == (0,),
            is_summed=self.operands.common.reduction != "none",
            is_sharded=self.common.group is not None,
            lends=self._lends,
        )

    def must_stage(self, tensor: Tensor, dtype: torch.dtype) -> bool:
        return tensor.dtype != dtype or as_rows(tensor, self.used) is None

    def empty_gradients(self, wanted: Wanted, held: LayerGrads) -> LayerGrads:
        """Those that are not `held` already. A skipped token's row is never written."""
        input, weight, bias, _ = self.layer
        of_input, of_weight, of_bias = held
        if wanted.input and of_input is None:
            of_input = torch.empty_like(input) if self.used is None else torch.zeros_like(input)
        if wanted.weight and of_weight is None:
            of_weight = weight.new_empty(weight.shape) if self._lends else torch.empty_like(weight)
        if wanted.bias and of_bias is None and bias is not None:
            of_bias = torch.empty_like(bias)
        return LayerGrads(of_input, of_weight, of_bias)

    def forward_scale(self) -> Tensor:
        """For each token, the factor on gradients that are found before `grad_output` is known.

        With 1 / divisor, the usual `grad_output` of 1 is exact.
        """
        scale = self.operands.fp16_scale
        return self._by_token(grad_scale(self._one(), self.operands.divisor, None) if scale is None else scale)

    def remaining_scale(self, grad_output: Tensor) -> Tensor:
        """What those still lack."""
        scale = self.operands.fp16_scale
        return grad_output if scale is None else grad_scale(1 / scale, self.operands.divisor, grad_output)

    def whole_scale(self, grad_output: Tensor) -> Tensor:
        """For each token, the factor on gradients that are found afterwards."""
        divisor = self.operands.divisor
        is_one = not isinstance(divisor, Tensor) and divisor == 1
        return self._by_token(grad_output if is_one else grad_scale(self._one(), divisor, grad_output))

    def _by_token(self, scale: Tensor) -> Tensor:
        if self.operands.token_weight is not None:
            return scale * self.operands.token_weight
        return scale.expand(self.tokens) if scale.ndim == 0 else scale

    @property
    def _lends(self) -> bool:
        """A transposed head's gradient is transposed too, or `.grad` would take a copy of it."""
        return self.layer.weight.is_contiguous() or not self.layer.weight.T.is_contiguous()

    def _one(self) -> Tensor:
        return self.layer.input.new_ones((), dtype=acc_dtype(self.layer.dtype))


def float16_grad_scale(batch: Batch, weight: Tensor | None, token_weight: Tensor | None, bound: GradBound) -> Tensor:
    """A power of two that brings the bound on the logits' gradient to just under MAX_FLOAT16_GRAD.

    In float16, 1 / divisor would flush nearly every probability to zero, and the loss scale that prevents it comes only
    later. So that gradient is stored as large as it safely can be, and the divisor waits for the backward.
    """

    def largest(numbers: Number | None) -> Tensor:
        if isinstance(numbers, Tensor) and not surely(numbers.numel() == 0):
            return numbers.abs().amax().float()
        one = batch.logits.new_ones((), dtype=torch.float32)
        return one if numbers is None or isinstance(numbers, Tensor) else one * abs(numbers)

    scale, cap = batch.common.logit_scale, batch.common.softcap
    largest_z = largest(scale) * torch.finfo(torch.float16).max if cap is None else largest(cap)
    limit = largest(scale) * bound(largest(weight), largest_z, batch.options)
    limit = limit if token_weight is None else limit * largest(token_weight)
    return (MAX_FLOAT16_GRAD / limit.clamp(min=2.0**-64)).log2().floor().exp2().float()
