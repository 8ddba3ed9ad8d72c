"""Make Triton's interpreter compute what a GPU computes.

Left alone, it does arithmetic on the bits of a bfloat16 as if they were an integer, truncates when it rounds to
one, lets NaN win a plain maximum, and fills masked lanes with zeros that a GPU does not promise. Its float32 fma
rounds twice, and its exp is more accurate than a GPU's.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl
from numpy.typing import ArrayLike
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, ReduceOps, TensorHandle

Method = Callable[..., Any]


def install(replace: Callable[[Any, str, Any], None]) -> None:
    """Apply every repair through `replace(owner, name, value)`, which is the caller's to undo."""
    builder = InterpreterBuilder
    replace(builder, "create_fma", _fused(builder.create_fma))
    replace(builder, "create_exp", _through_exp2(builder.create_exp))
    for name in ("binary_op", "unary_op", "create_fma", "create_dot"):
        replace(builder, name, _through_float32(getattr(builder, name)))
    replace(builder, "cast_impl", _cast(builder.cast_impl))
    replace(builder, "create_fp_to_fp", _cast_with_rounding(builder.create_fp_to_fp))
    replace(builder, "create_fneg", lambda self, value: self.unary_op(value, np.negative))
    replace(builder, "get_bf16", lambda self, value: _to_bfloat16([value]))
    replace(builder, "create_maxnumf", lambda self, left, right: self.binary_op(left, right, np.fmax))
    replace(builder, "create_minnumf", lambda self, left, right: self.binary_op(left, right, np.fmin))
    replace(builder, "create_masked_load", _poisoning(builder.create_masked_load))
    replace(builder, "create_splat", _keeping_truth_values(builder.create_splat))
    replace(ReduceOps, "sum", _sum(ReduceOps.sum))
    replace(interpreter, "_implicit_cvt", _with_wide_integers(interpreter._implicit_cvt))


def scalar(value: float, dtype: Any) -> Any:
    return tl.tensor(TensorHandle(np.array([value], interpreter._get_np_dtype(dtype)), dtype), dtype)


def _is_bfloat16(value: Any) -> bool:
    return isinstance(value, TensorHandle) and value.dtype.scalar.name == "bf16"


def _widened(value: Any) -> Any:
    if not _is_bfloat16(value):
        return value
    return TensorHandle((value.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _to_bfloat16(values: ArrayLike) -> Any:
    """Round to nearest, ties to even."""
    floats = np.array(values, np.float32)
    bits = floats.view(np.uint32)
    rounded = (bits + (0x7FFF + (bits >> 16 & 1))) >> 16
    return TensorHandle(np.where(np.isnan(floats), 0x7FC0, rounded).astype(np.uint16), tl.bfloat16)


def _through_float32(original: Method) -> Method:
    def compute(builder: Any, *operands: Any) -> Any:
        if not _is_bfloat16(operands[0]):
            return original(builder, *operands)
        result = original(builder, *map(_widened, operands))
        # A comparison gives truth values, and a dot has the type of its accumulator.
        last = [operand for operand in operands if isinstance(operand, TensorHandle)][-1]
        return _to_bfloat16(result.data) if _is_bfloat16(last) and result.data.dtype != bool else result

    return compute


def _fused(original: Method) -> Method:
    def fma(builder: Any, x: Any, y: Any, z: Any) -> Any:
        if not z.dtype.scalar.is_fp32():
            return original(builder, x, y, z)
        return TensorHandle((x.data.astype(np.float64) * y.data + z.data).astype(np.float32), tl.float32)

    return fma


def _through_exp2(original: Method) -> Method:
    """On NVIDIA's GPUs, rounding x log2(e) costs a float32 exp(x) up to |x| ulp."""

    def exp(builder: Any, x: Any) -> Any:
        if not x.dtype.scalar.is_fp32():
            return original(builder, x)
        return builder.unary_op(x, lambda values: np.exp2(values * np.float32(np.log2(np.e))))

    return exp


def _cast(original: Method) -> Method:
    def cast(builder: Any, value: Any, dtype: Any) -> Any:
        value = _widened(value)
        return _to_bfloat16(value.data) if dtype.scalar.is_bf16() else original(builder, value, dtype)

    return cast


def _cast_with_rounding(original: Method) -> Method:
    def cast(builder: Any, value: Any, dtype: Any, rounding: Any) -> Any:
        if dtype.scalar.is_bf16() and rounding == interpreter._ir.ROUNDING_MODE.RTNE:
            return builder.cast_impl(value, dtype)
        return original(builder, value, dtype, rounding)

    return cast


def _poisoning(original: Method) -> Method:
    """Fill masked lanes that have no `other` with a value that shows if it is used."""

    def load(builder: Any, pointers: Any, mask: Any, other: Any, *options: Any, **named: Any) -> Any:
        if other is None:
            dtype = pointers.get_element_ty()
            poison = 0x7FC0 if dtype.is_bf16() else np.nan if dtype.is_floating() else 0x55
            other = TensorHandle(np.full(pointers.data.shape, poison, interpreter._get_np_dtype(dtype)), dtype)
        return original(builder, pointers, mask, other, *options, **named)

    return load


def _keeping_truth_values(original: Method) -> Method:
    """A comparison keeps the tag of its operands, so a splat of one would be an integer, which is no mask."""

    def splat(builder: Any, kind: Any, value: Any) -> Any:
        return original(builder, kind, TensorHandle(value.data, tl.int1) if value.data.dtype == bool else value)

    return splat


def _sum(original: Method) -> Method:
    def total(reduction: Any, values: Any) -> Any:
        if reduction.axis is not None:
            # A GPU adds in a tree. NumPy does so only along the axis that is last in memory, and else one by one.
            last = np.ascontiguousarray(np.moveaxis(values.handle.data, reduction.axis, -1))
            values = tl.tensor(TensorHandle(np.moveaxis(last, -1, reduction.axis), values.handle.dtype), values.type)
        if not values.dtype.is_bf16():
            return original(reduction, values)
        wide = original(reduction, tl.tensor(_widened(values.handle), values.type.with_element_ty(tl.float32)))
        return tl.tensor(_to_bfloat16(wide.handle.data), wide.type.with_element_ty(tl.bfloat16))

    return total


def _with_wide_integers(original: Method) -> Method:
    """An argument from 2^31 to 2^32 is an int64, but the interpreter would hold it in 32 unsigned bits."""

    def convert(value: Any) -> Any:
        return scalar(value, tl.int64) if type(value) is int and 2**31 <= value < 2**32 else original(value)

    return convert
