"""Arithmetic on integers, and logic on bits and predicates."""

import functools

import numpy as np
from numpy import ndarray

from .decoding import DTYPES, INTEGERS, Decoder, Functions, Step, builds, in_pairs


def _quotient(a: ndarray, b: ndarray) -> ndarray:
    """Towards zero. Dividing by zero is unspecified, and gives all ones."""
    return np.where(b == 0, ~b, (a - np.fmod(a, b)) // b)


_UNARY: Functions = {"abs": np.abs, "neg": np.negative, "not": np.invert}
_BINARY: Functions = {
    "add": np.add,
    "sub": np.subtract,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "div": _quotient,
    "rem": lambda a, b: np.where(b == 0, ~b, np.fmod(a, b)),
}


@builds(*_UNARY, *_BINARY, types=[*INTEGERS, "pred"])
def plain(decoder: Decoder) -> Step:
    kind = decoder.type()
    if decoder.opcode in ("div", "rem"):
        decoder.category = "integer division"
    if decoder.opcode in _UNARY:
        return decoder.compute(_UNARY[decoder.opcode], kind)
    return decoder.compute(_BINARY[decoder.opcode], kind, kind)


@builds("add", "min", "max", types=("s16x2", "u16x2"))
def packed(decoder: Decoder) -> Step:
    half = decoder.require("s16x2", "u16x2").removesuffix("x2")
    return decoder.compute(in_pairs(_BINARY[decoder.opcode], half), "b32", "b32")


@builds("mul", "mad", types=INTEGERS)
def multiply(decoder: Decoder) -> Step:
    part, kind = decoder.require("lo", "hi", "wide"), decoder.type()
    bits = int(kind[1:])
    double = f"{kind[0]}{2 * bits}"

    def product(a: ndarray, b: ndarray) -> ndarray:
        if part == "lo":
            return a * b
        whole = a.astype(DTYPES.get(double, object)) * b.astype(DTYPES.get(double, object))
        return whole if part == "wide" else (whole >> bits).astype(a.dtype)

    if decoder.opcode == "mul":
        return decoder.compute(product, kind, kind)
    return decoder.compute(lambda a, b, c: product(a, b) + c, kind, kind, double if part == "wide" else kind)


@builds("shl", "shr")
def shift(decoder: Decoder) -> Step:
    """As in PTX, numpy shifts everything out for an amount of the width or more."""
    move = np.left_shift if decoder.opcode == "shl" else np.right_shift
    return decoder.compute(lambda a, by: move(a, np.minimum(by, 64).astype(a.dtype)), decoder.type(), "u32")


@builds("shf")
def funnel_shift(decoder: Decoder) -> Step:
    left, wrap = decoder.require("l", "r") == "l", decoder.require("wrap", "clamp") == "wrap"

    def shifted(low: ndarray, high: ndarray, by: ndarray) -> ndarray:
        both, by = _joined(low, high), by & 31 if wrap else np.minimum(by, 32)
        return (both << by >> 32 if left else both >> by).astype(np.uint32)

    return decoder.compute(shifted, decoder.require("b32"), "b32", "u32")


@builds("bfe")
def extract_field(decoder: Decoder) -> Step:
    def extracted(value: ndarray, start: ndarray, length: ndarray) -> ndarray:
        bits = 8 * value.itemsize
        start, length = (start & 255).astype(value.dtype), (length & 255).astype(value.dtype)
        spare = bits - np.minimum(length, bits)
        return np.where(length == 0, 0, value >> start << spare >> spare)

    return decoder.compute(extracted, decoder.type(), "u32", "u32")


@builds("bfi")
def insert_field(decoder: Decoder) -> Step:
    def inserted(field: ndarray, value: ndarray, start: ndarray, length: ndarray) -> ndarray:
        start, length = (start & 255).astype(value.dtype), (length & 255).astype(value.dtype)
        mask = ~(~np.zeros_like(length) << length) << start
        return value & ~mask | field << start & mask

    kind = decoder.type()
    return decoder.compute(inserted, kind, kind, "u32", "u32")


@builds("prmt")
def permute_bytes(decoder: Decoder) -> Step:
    def permuted(low: ndarray, high: ndarray, selectors: ndarray) -> ndarray:
        both, result = _joined(low, high), np.zeros(1, np.uint32)
        for place in range(4):
            selector = selectors >> 4 * place
            byte = (both >> 8 * (selector & 7)).astype(np.uint32) & 255
            result = result | np.where(selector & 8, (byte >> 7) * 255, byte) << 8 * place
        return result

    return decoder.compute(permuted, decoder.require("b32"), "b32", "b32")


@builds("lop3")
def look_up_logic(decoder: Decoder) -> Step:
    def looked_up(a: ndarray, b: ndarray, c: ndarray, table: ndarray) -> ndarray:
        rows = [row for row in range(8) if table[0] >> row & 1]
        terms = [(a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c) for row in rows]
        return functools.reduce(np.bitwise_or, terms, np.zeros_like(a))

    return decoder.compute(looked_up, decoder.require("b32"), "b32", "b32", "b32")


@builds("popc")
def count_ones(decoder: Decoder) -> Step:
    def counted(value: ndarray) -> ndarray:
        return np.unpackbits(value.copy().view(np.uint8)).reshape(len(value), -1).sum(1, dtype=np.uint32)

    return decoder.compute(counted, decoder.type())


def _joined(low: ndarray, high: ndarray) -> ndarray:
    return high.astype(np.uint64) << 32 | low
