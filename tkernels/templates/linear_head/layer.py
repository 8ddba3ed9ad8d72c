"""A linear head's tensors, their checks, and its tokens as one axis."""

import itertools
import math
import operator
from typing import NamedTuple

import torch
from torch import Tensor

from tkernels.host import arguments, labels
from tkernels.templates.linear_head.plan import DEFAULT_BUDGET


class Layer(NamedTuple):
    """`input` is [..., hidden]. `dtype` is that of the matmuls, to which autocast would have cast all three."""

    input: Tensor
    weight: Tensor
    bias: Tensor | None
    dtype: torch.dtype


class Teacher(NamedTuple):
    """The teacher's logits: `input` itself, or the logits of a frozen head if there is a `weight`."""

    input: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None
    dtype: torch.dtype = torch.float32

    @property
    def layer(self) -> Layer | None:
        if self.input is None or self.weight is None:
            return None
        return Layer(self.input, self.weight, self.bias, self.dtype)


class LayerGrads(NamedTuple):
    input: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None


NO_TEACHER = Teacher()


def parse_layer(input: Tensor, linear_weight: Tensor, linear_bias: Tensor | None, owner: str = "") -> Layer:
    """`owner` starts the tensors' names in a message."""
    of_input, of_weight, of_bias = f"{owner}input", f"{owner}linear_weight", f"{owner}linear_bias"
    arguments.require_tensor(of_input, input, arguments.FLOATS)
    arguments.require_tensor(of_weight, linear_weight, arguments.FLOATS, input, of_input)
    if input.ndim == 0:
        raise ValueError(f"{of_input} must have a hidden axis; got a 0-d tensor")
    if linear_weight.ndim != 2 or linear_weight.shape[1] != input.shape[-1]:
        raise ValueError(
            f"{of_weight} must have shape [classes, {input.shape[-1]}], as {of_input}'s is {list(input.shape)}; "
            f"got {list(linear_weight.shape)}"
        )
    classes = linear_weight.shape[0]
    if linear_bias is not None:
        arguments.require_tensor(of_bias, linear_bias, arguments.FLOATS, input, of_input)
        if linear_bias.shape != (classes,):
            raise ValueError(f"{of_bias} must have shape [{classes}], one per class; got {list(linear_bias.shape)}")

    for name, tensor in ((of_weight, linear_weight), (of_bias, linear_bias)):
        if tensor is not None and _matmul_dtype(tensor) != _matmul_dtype(input):
            raise TypeError(
                f"{name} must have {of_input}'s type, {input.dtype}, or run under autocast; got {tensor.dtype}"
            )
    return Layer(input, linear_weight, linear_bias, _matmul_dtype(input))


def require_classes(layer: Layer) -> None:
    if layer.weight.shape[0] == 0:
        raise ValueError(f"linear_weight must have at least one class; got shape {list(layer.weight.shape)}")


def require_labels(layer: Layer, target: Tensor | None, weight: Tensor | None = None) -> None:
    """One for each token, and the class weights."""
    arguments.require_tensor("target", target, arguments.INTEGERS, layer.input)
    assert target is not None
    if not arguments.same_shape(target.shape, layer.input.shape[:-1]):
        raise ValueError(
            f"target must have shape {list(layer.input.shape[:-1])}, which is input's without its last axis; "
            f"got {list(target.shape)}"
        )
    labels.require_class_weights(weight, layer.weight.shape[0], layer.input)


def parse_logits_dtype(logits_dtype: torch.dtype | None, dtype: torch.dtype) -> bool:
    """Whether matmuls of this `dtype` are to write float32."""
    if logits_dtype not in (None, dtype, torch.float32):
        raise ValueError(f"logits_dtype must be None, torch.float32 or the matmuls' type, {dtype}; got {logits_dtype}")
    return logits_dtype == torch.float32


def parse_token_weight(token_weight: Tensor | None, target: Tensor | None, ignore_index: int | None) -> Tensor | None:
    """With 0 at each ignored token, where the given one may hold anything."""
    if token_weight is None or target is None:
        return None
    arguments.require_tensor("token_weight", token_weight, arguments.REALS, target)
    arguments.require_constant("token_weight", token_weight)
    if not arguments.same_shape(token_weight.shape, target.shape):
        raise ValueError(f"token_weight must have target's shape {list(target.shape)}; got {list(token_weight.shape)}")
    weights = token_weight.detach().to(arguments.acc_dtype(token_weight.dtype))
    return weights if ignore_index is None else torch.where(target.long() != ignore_index, weights, 0.0)


def parse_budget(memory_budget: float | None) -> int:
    if memory_budget is None:
        return DEFAULT_BUDGET
    budget = arguments.finite_number("memory_budget", memory_budget, "a number of bytes, or None")
    if budget <= 0:
        raise ValueError(f"memory_budget must be a positive number of bytes, or None; got {memory_budget}")
    return operator.index(min(int(budget), 2**62))


def _matmul_dtype(tensor: Tensor) -> torch.dtype:
    # Meta tensors stand for a GPU's when memory is counted, and have no autocast of their own.
    kind = "cuda" if tensor.is_meta else tensor.device.type
    if tensor.dtype == torch.float64 or not torch.is_autocast_enabled(kind):
        return tensor.dtype
    return torch.get_autocast_dtype(kind)


class Tokens(NamedTuple):
    shape: tuple[int, ...]
    used: Tensor | None = None

    def flat(self, tensor: Tensor) -> Tensor:
        """This may copy. The schedules read hidden states as a `Span` instead."""
        rows = tensor.reshape(math.prod(self.shape), *tensor.shape[len(self.shape) :])
        # Unsigned labels cannot be indexed.
        return rows if self.used is None else (rows if rows.is_floating_point() else rows.long())[self.used]

    def restored(self, values: Tensor) -> Tensor:
        """A skipped token gets 0, or -1 where the values are classes."""
        if self.used is not None:
            whole = values.new_full((math.prod(self.shape), *values.shape[1:]), 0 if values.is_floating_point() else -1)
            values = whole.index_copy(0, self.used, values)
        return values.view((*self.shape, *values.shape[1:]))


class Span(NamedTuple):
    """Some rows of a tensor [..., columns], in any layout. With `used`, `rows` is a slice of those."""

    tensor: Tensor
    rows: slice
    used: Tensor | None = None


def whole(matrix: Tensor) -> Span:
    return Span(matrix, slice(0, len(matrix)))


def as_rows(tensor: Tensor, used: Tensor | None = None) -> Tensor | None:
    """A view as a matrix that a matmul can read in place, if there is one."""
    *leading, columns = tensor.shape
    axes = [(size, stride) for size, stride in zip(leading, tensor.stride(), strict=False) if size > 1]
    merges = all(outer == size * inner for (_, outer), (size, inner) in itertools.pairwise(axes))
    is_packed = tensor.stride(-1) == 1 and all(stride >= columns for _, stride in axes)
    is_viewed = used is None and ((merges and is_packed) or tensor.numel() == 0)
    return tensor.view(math.prod(leading), columns) if is_viewed else None


def tokens_of(input: Tensor, target: Tensor | None, ignore_index: int | None, skip_ignored: bool) -> Tokens:
    every = Tokens(tuple(input.shape[:-1]))
    skips = arguments.flag("skip_ignored", skip_ignored) and not torch.compiler.is_compiling() and not input.is_meta
    counts = counting(every.flat(target), ignore_index) if skips and target is not None else None
    return every if counts is None else Tokens(every.shape, counts.nonzero()[:, 0])


def counting(target: Tensor | None, ignore_index: int | None) -> Tensor | None:
    """Which tokens count, if any can be ignored. A token may have several labels."""
    if target is None or ignore_index is None:
        return None
    counts = target.long() != ignore_index
    return counts if target.ndim == 1 else counts.any(1)
