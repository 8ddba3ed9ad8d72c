import torch
from torch import Tensor

from tkernels.host import arguments
from tkernels.ops.distill.reference import DistillOptions
from tkernels.records import LinearTeacher
from tkernels.templates.linear_head import Teacher
from tkernels.templates.linear_head.layer import parse_layer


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


def parse_head(
    teacher: LinearTeacher, input: Tensor, classes: int, options: DistillOptions
) -> tuple[Teacher, DistillOptions]:
    arguments.require_tensor("teacher.input", teacher.input, arguments.FLOATS, input)
    if teacher.input.ndim != input.ndim or not arguments.same_shape(teacher.input.shape[:-1], input.shape[:-1]):
        raise ValueError(
            f"teacher.input must have input's tokens, {list(input.shape[:-1])}, and then a hidden axis; "
            f"got {list(teacher.input.shape)}"
        )
    layer = parse_layer(teacher.input, teacher.linear_weight, teacher.linear_bias, owner="teacher.")
    if layer.weight.shape[0] != classes:
        raise ValueError(
            f"teacher.linear_weight must have the student's {classes} classes; got shape {list(layer.weight.shape)}"
        )
    scale = arguments.finite_number("teacher.logit_scale", teacher.logit_scale)
    cap = None if teacher.softcap is None else arguments.finite_number("teacher.softcap", teacher.softcap)
    if cap is not None and not arguments.holds(cap > 0):
        raise ValueError(f"teacher.softcap must be positive, or None; got {cap}")
    bias = None if layer.bias is None else _savable(layer.bias, copy=False)
    head = Teacher(_savable(layer.input), _savable(layer.weight, copy=False), bias, layer.dtype)
    return head, options._replace(teacher_scale=scale, teacher_cap=0.0 if cap is None else cap)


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
