from typing import NamedTuple

import torch
from torch import Tensor

from tkernels.frames.linear_head import Other
from tkernels.frames.linear_head.layer import parse_layer
from tkernels.host import arguments
from tkernels.ops.distill.options import Options


class LinearTeacher(NamedTuple):
    """A teacher whose logits are input @ linear_weight.T + linear_bias, scaled and capped as in `cross_entropy`.

    Its hidden size and its type may differ from the student's. Its tokens and its classes are the student's.
    """

    input: Tensor
    linear_weight: Tensor
    linear_bias: Tensor | None = None
    logit_scale: float = 1.0
    softcap: float | None = None


class TopKTeacher(NamedTuple):
    """A teacher of which only some classes of each token are known, such as its K most likely.

    Teacher and student then each have K + 1 outcomes. The last is "any other class". Without it the loss could be
    negative, and a student could lower a reverse KL by moving its mass out of the K. The teacher gives it at least
    float32's epsilon.

    A class that repeats or is out of range stops the step, as do probabilities that add up to more than 1.05. Both
    tensors may hold anything at an ignored token.

    Attributes:
        indices: [..., K] distinct classes, for K up to 1024, padded with any negative number.
        log_probs: Theirs, normalised over the whole vocabulary. Those of the padding may hold anything.
    """

    indices: Tensor
    log_probs: Tensor


def parse_logits(teacher: object, input: Tensor, classes: int) -> Tensor:
    if not isinstance(teacher, Tensor):
        raise TypeError(f"teacher must be a tensor, a LinearTeacher or a TopKTeacher; got {type(teacher).__name__}")
    arguments.require_tensor("teacher", teacher, arguments.FLOATS, input)
    if not arguments.same_shape(teacher.shape, (*input.shape[:-1], classes)):
        raise ValueError(
            f"teacher must have the shape of the student's logits, {[*input.shape[:-1], classes]}; "
            f"got {list(teacher.shape)}"
        )
    return _savable(teacher)


def parse_head(teacher: LinearTeacher, input: Tensor, classes: int, options: Options) -> tuple[Other, Options]:
    arguments.require_tensor("teacher.input", teacher.input, arguments.FLOATS, input)
    if teacher.input.ndim != input.ndim or not arguments.same_shape(teacher.input.shape[:-1], input.shape[:-1]):
        raise ValueError(
            f"teacher.input must have input's tokens, {list(input.shape[:-1])}, and then a hidden axis; "
            f"got {list(teacher.input.shape)}"
        )
    layer = parse_layer(*teacher[:3], owner="teacher.")
    if layer.weight.shape[0] != classes:
        raise ValueError(
            f"teacher.linear_weight must have the student's {classes} classes; got shape {list(layer.weight.shape)}"
        )
    scale = arguments.finite_number("teacher.logit_scale", teacher.logit_scale)
    cap = None if teacher.softcap is None else arguments.finite_number("teacher.softcap", teacher.softcap)
    if cap is not None and not arguments.holds(cap > 0):
        raise ValueError(f"teacher.softcap must be positive, or None; got {cap}")
    weights = [None if tensor is None else _savable(tensor, copy=False) for tensor in layer[1:3]]
    other = Other(_savable(layer.input), weights[0], weights[1], layer.dtype)
    return other, Options._make((*options[:4], scale, 0.0 if cap is None else cap))


def _savable(tensor: Tensor, copy: bool = True) -> Tensor:
    """Detached, and fit to be saved for the backward even if it was made in inference mode.

    Autograd cannot see a later write to such a tensor. An output's buffer may well be reused, so it is copied. A head's
    weight stays as it is during a step, and a copy of it would outweigh the logits that are held.
    """
    if torch.compiler.is_compiling() or not (torch.is_grad_enabled() and tensor.is_inference()):
        return tensor.detach()
    if copy or type(tensor) not in (Tensor, torch.nn.Parameter):
        return tensor.detach().clone()
    return tensor.new_empty(0).set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
