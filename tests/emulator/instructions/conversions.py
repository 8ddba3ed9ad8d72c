"""`cvt`, among integers and floats."""

import numpy as np
from numpy import ndarray

from ..errors import Unsupported
from ..floats import ROUNDINGS, decode, encode, flush
from .decoding import DTYPES, FLOATS, Decoder, Step, builds

_TO_WHOLE = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


@builds("cvt")
def convert(decoder: Decoder) -> Step:
    target, source = decoder.type(), decoder.type()
    if target not in FLOATS and source not in FLOATS:
        return decoder.compute(lambda value: value.astype(DTYPES[target]), source)
    decoder.category = "conversion"
    rounding, whole, ftz = decoder.take(*ROUNDINGS) or "rn", decoder.take(*_TO_WHOLE), decoder.take("ftz")
    half = target.removesuffix("x2")
    if source not in FLOATS and rounding != "rn":
        raise Unsupported("a directed rounding of an integer")

    def converted(value: ndarray) -> ndarray:
        if source not in FLOATS:
            return encode(value.astype(np.float32 if target == "f32" else np.float64), target)
        value = decode(flush(value) if ftz and source == "f32" else value, source)
        value = _TO_WHOLE[whole](value) if whole else value
        if target not in FLOATS:
            return _saturated(value, DTYPES[target])
        result = encode(value, half, rounding)
        return flush(result) if ftz and target == "f32" else result

    def packed(high: ndarray, low: ndarray) -> ndarray:
        return converted(high).view(np.uint16).astype(np.uint32) << 16 | converted(low).view(np.uint16)

    return decoder.compute(converted, source) if half == target else decoder.compute(packed, source, source)


def _saturated(value: ndarray, dtype: np.dtype) -> ndarray:
    """NaN gives 0, or only the top bit if either type has 64 bits."""
    limits, wide = np.iinfo(dtype), value.astype(np.float64)
    result = np.where(wide >= limits.max, dtype.type(limits.max), np.maximum(wide, limits.min).astype(dtype))
    top_bit = np.ones(1, dtype) << limits.bits - 1
    return np.where(np.isnan(wide), top_bit if 8 in (value.itemsize, dtype.itemsize) else 0, result)
