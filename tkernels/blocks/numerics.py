"""Precision rules: compute in float32, or in float64 for float64."""

from tkernels._triton import tl, triton

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def upcast(value):
    return value.to(tl.float64 if value.dtype == tl.float64 else tl.float32)


@triton.jit
def acc_scalar(number, pointer):
    """`number` in the type of arithmetic on what `pointer` holds. Annotate a float argument as tl.float64."""
    return tl.full((), number, tl.float64 if pointer.dtype.element_ty == tl.float64 else tl.float32)


@triton.jit
def given(number, pointer, DTYPE: tl.constexpr):
    """A scalar that comes as a number, unless only the device knows it."""
    if pointer is not None:
        value = tl.load(pointer).to(DTYPE)
    else:
        value = tl.full((), number, DTYPE)
    return value


@triton.jit
def read_numbers(slots, on_device, DTYPE: tl.constexpr, row=None, live=True):
    """A loss's numbers. `on_device` has () for one in its slot, (pointer,) for one in memory, and (pointer, 1) if each
    `row` has its own."""
    numbers = ()
    for index in tl.static_range(len(on_device)):
        if len(on_device[index]) == 2:
            numbers += (tl.load(on_device[index][0] + row, live, other=1.0).to(DTYPE),)
        else:
            numbers += ((tl.load(on_device[index][0]) if len(on_device[index]) else slots[index]).to(DTYPE),)
    return numbers


@triton.jit
def along_rows(number, values):
    """A scalar, or a number for each row, ready to meet `values`, which may be a tile."""
    if len(number.shape) == 1 and len(values.shape) == 2:
        return number[:, None]
    else:
        return number


@triton.jit
def quotient(numerator, denominator):
    """Correctly rounded. A GPU's float32 `/` is good to 2 ulp, so n / n need not be 1, and ties would break."""
    if numerator.dtype == tl.float64:
        result = numerator / denominator
    else:
        result = tl.div_rn(numerator, denominator)
    return result


@triton.jit
def divide(numerator, number):
    return quotient(numerator, tl.full((), number, numerator.dtype))


@triton.jit
def reciprocal(u):
    """1 / u for u from 2^-63 to 2^63; beyond, float32 gives 0. That takes 2 instructions, where a division takes 8."""
    if u.dtype == tl.float64:
        inverse = 1 / u
    else:
        inverse = tl.rsqrt(u * u)
    return inverse


@triton.jit
def flushed_exp(x):
    """exp(x), or 0 where that is subnormal in float32. That takes 2 instructions, where tl.exp takes 5."""
    if x.dtype == tl.float64:
        power = tl.exp(x)
    else:
        power = tl.exp2(x * LOG2_E)
    return power


@triton.jit
def exp_remainder(d):
    """e^d - 1 - d, for |d| up to 1/2."""
    DEPTH: tl.constexpr = 15 if d.dtype == tl.float64 else 8
    series = tl.full((), 1, d.dtype)
    coefficient = tl.full((), 1, tl.float64)
    for order in tl.static_range(DEPTH, 2, -1):
        coefficient *= order
        series = tl.fma(series, d, coefficient.to(d.dtype))
    return (series * (0.5 / coefficient).to(d.dtype)) * (d * d)


@triton.jit
def precise_exp(x):
    """exp(x) to about 1 ulp, for x up to 88. A GPU's float32 tl.exp is good to 2 ulp, and worse as |x| grows."""
    if x.dtype == tl.float64:
        power = tl.exp(x)
    else:
        twos = tl.floor(tl.fma(x, LOG2_E, 0.5))
        # log(2) in two parts, the first so short that its product is exact.
        rest = tl.fma(twos, 2.12194440e-4, tl.fma(twos, -0.693359375, x))
        scale = ((twos.to(tl.int32) + 127) << 23).to(tl.float32, bitcast=True)
        power = tl.where(twos < -126, 0.0, tl.fma(rest + exp_remainder(rest), scale, scale))
    return power


@triton.jit
def log1p(x):
    """log(1 + x) for x of 0 or more. What rounding the sum has lost is small enough to be its own logarithm."""
    total = 1 + x
    return tl.log(total) + tl.where(x < 1, x - (total - 1), 0.0)


@triton.jit
def at_least(value, floor):
    """max(value, floor). Plain tl.maximum drops NaN on a GPU and would hide a diverged model."""
    return tl.maximum(value, tl.full((), floor, value.dtype), propagate_nan=tl.PropagateNan.ALL)
