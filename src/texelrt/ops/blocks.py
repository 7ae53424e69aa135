"""GGUF's quantized weights: blocks of small codes with their scales, decoded where they are read.

A block's fields become constants of their own, as strided views of the file, so that every load is
aligned and the device holds just the file's bytes. Codes are put together four at a time, a byte
each, so neighbouring weights share most of the work.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from texelrt.errors import ModelError
from texelrt.ops.quantization import decoding
from texelrt.ops.table import Call, op
from texelrt.primitives import expr as ex
from texelrt.primitives.compose import show
from texelrt.primitives.expr import Expr
from texelrt.primitives.tensor import Tensor, constant, tensor
from texelrt.primitives.types import FLOAT32, UINT8, Array
from texelrt.sizes.index import Index, IndexLike

_EVERY_BYTE = 0x01010101
_LEVELS = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]  # of IQ4


class _Block:
    """One block of a row, read by the offsets of its bytes."""

    def __init__(self, fields: dict[int, Tensor], row: Index, block: Index) -> None:
        self._fields, self._at = fields, (row, block)

    def word(self, start: int, byte: IndexLike = 0) -> Expr:
        """The word that holds a byte of the array which begins at `start`."""
        first = max(at for at in self._fields if at <= start)
        return self._fields[first][(*self._at, (Index.of(byte) + (start - first)) // 4)]

    def half(self, start: int) -> Expr:
        field = self._fields.get(start)
        if field is not None and field.type == "f32":
            return field[(*self._at, 0)]
        first = max(at for at in self._fields if at <= start)
        return ex.apply("widen", self.word(start) >> (start - first) % 4 * 8).bitcast("f32")

    def bits(self, start: int, byte: Index, shift: IndexLike, count: int) -> Expr:
        """`count` bits from each of the four bytes in that word."""
        return _shifted(self.word(start, byte), shift) & ((1 << count) - 1) * _EVERY_BYTE


def _shifted(word: Expr, count: IndexLike) -> Expr:
    return word >> ex.const(count, "u32")


def _code(word: Expr, byte: Index, bits: int) -> Expr:
    return (_shifted(word, byte % 4 * 8) & (1 << bits) - 1).cast("f32")


def _signed(word: Expr, byte: Index) -> Expr:
    return _code(word ^ 0x80 * _EVERY_BYTE, byte, 8) - 128


def _nibbles(block: _Block, start: int, i: Index, run: int) -> Expr:
    """`run` weights are the low halves of as many bytes, and the next `run` their high halves."""
    return block.bits(start, i // (2 * run) * run + i % run, i // run % 2 * 4, 4)


def _pairs(block: _Block, start: int, i: Index) -> Expr:
    """32 bytes hold two bits for each of 128 weights."""
    return block.bits(start, i // 128 * 32 + i % 32, i // 32 % 4 * 2, 2)


def _five_bits(block: _Block, start: int, i: Index) -> Expr:
    # The product moves each of four bits to a byte of its own.
    tops = (_shifted(block.word(start), i // 4 * 4) & 15) * 0x00204081 & _EVERY_BYTE
    return _code(_nibbles(block, start + 4, i, 16) | tops << 4, i, 5)


def _level(word: Expr, byte: Index) -> Expr:
    code = _shifted(word, byte % 4 * 8) & 15
    table = [ex.const(x, "u32") for x in (np.array(_LEVELS) + 128).astype("u1").view("<u4")]
    low, high = (ex.select((code & 4).eq(0), table[at], table[at + 1]) for at in (0, 2))
    return (ex.select(code < 8, low, high) >> ((code & 3) << 3) & 255).cast("f32") - 128


def _q2_k(block: _Block, i: Index) -> Expr:
    scales, group = block.word(0, i // 16), i // 16
    step, least = block.half(80) * _code(scales, group, 4), _code(scales >> 4, group, 4)
    return ex.fma(_code(_pairs(block, 16, i), i, 2), step, -(block.half(82) * least))


def _q3_k(block: _Block, i: Index) -> Expr:
    group = i // 16
    low, high = (
        block.bits(96, group % 8, group // 8 * 4, 4),
        block.bits(104, group % 4, group // 4 * 2, 2),
    )
    codes = _pairs(block, 32, i) | block.bits(0, i % 32, i // 32, 1) << 2
    return (_code(codes, i, 3) - 4) * (block.half(108) * (_code(low | high << 4, group, 6) - 32))


def _with_six_bit_scales(block: _Block, code: Expr, group: Index) -> Expr:
    """Of eight groups, the last four keep their top two bits above those of the first four."""

    def scale(start: int, shift: int) -> Expr:
        first = block.word(start)
        last = block.word(12) >> shift & 15 * _EVERY_BYTE | first >> 2 & 0x30 * _EVERY_BYTE
        return _code(ex.select(ex.less(group, 4), first, last), group, 6)

    return ex.fma(code, block.half(0) * scale(4, 0), -(block.half(2) * scale(8, 4)))


def _q5_k(block: _Block, i: Index) -> Expr:
    codes = _nibbles(block, 48, i, 32) | block.bits(16, i % 32, i // 32, 1) << 4
    return _with_six_bit_scales(block, _code(codes, i, 5), i // 32)


def _q6_k(block: _Block, i: Index) -> Expr:
    codes = _nibbles(block, 0, i, 64) | _pairs(block, 128, i) << 4
    step = block.half(208) * _signed(block.word(192, i // 16), i // 16)
    return (_code(codes, i, 6) - 32) * step


def _iq4_xs(block: _Block, i: Index) -> Expr:
    group = i // 32
    low, high = _shifted(block.word(4), group * 4) & 15, _shifted(block.word(0), group * 2 + 16) & 3
    step = block.half(0) * ((low | high << 4).cast("f32") - 32)
    return _level(_nibbles(block, 8, i, 16), i) * step


@dataclass(frozen=True)
class Kind:
    weights: int  # in a block
    fields: tuple[int, ...]  # the bytes of each; a field of two is a half
    element: Callable[[_Block, Index], Expr]


KINDS = {
    "Q4_0": Kind(32, (2, 16), lambda b, i: (_code(_nibbles(b, 2, i, 16), i, 4) - 8) * b.half(0)),
    "Q4_1": Kind(
        32, (4, 16), lambda b, i: ex.fma(_code(_nibbles(b, 4, i, 16), i, 4), b.half(0), b.half(2))
    ),
    "Q5_0": Kind(32, (2, 4, 16), lambda b, i: (_five_bits(b, 2, i) - 16) * b.half(0)),
    "Q5_1": Kind(32, (8, 16), lambda b, i: ex.fma(_five_bits(b, 4, i), b.half(0), b.half(2))),
    "Q8_0": Kind(32, (2, 32), lambda b, i: _signed(b.word(2, i), i) * b.half(0)),
    "Q2_K": Kind(256, (80, 4), _q2_k),
    "Q3_K": Kind(256, (96, 12, 2), _q3_k),
    "Q4_K": Kind(
        256,
        (144,),
        lambda b, i: _with_six_bit_scales(b, _code(_nibbles(b, 16, i, 32), i, 4), i // 32),
    ),
    "Q5_K": Kind(256, (176,), _q5_k),
    "Q6_K": Kind(256, (208, 2), _q6_k),
    "IQ4_NL": Kind(32, (2, 16), lambda b, i: _level(_nibbles(b, 2, i, 16), i) * b.half(0)),
    "IQ4_XS": Kind(256, (8, 128), _iq4_xs),
}


def _fields(rows: Array, kind: Kind) -> dict[int, Tensor]:
    blocks, fields, start = rows.reshape(len(rows), -1, sum(kind.fields)), {}, 0
    for size in kind.fields:
        fields[start] = constant(blocks[..., start : start + size].view("u4" if size > 2 else "f2"))
        start += size
    return fields


@op("DequantizeBlocks", domain="texelrt", word="blocks")
def dequantize_blocks(call: Call, data: Tensor) -> Tensor:
    """Rows of bytes, as a GGUF file has them, as rows of floats."""
    name = call.attribute("kind")
    if name not in KINDS:
        raise ModelError(f"there is no block type {name!r}; the known are {', '.join(KINDS)}")
    kind, rows = KINDS[name], data.array
    size = sum(kind.fields)
    if rows is None or data.dtype != UINT8 or data.rank != 2 or data.empty or rows.shape[1] % size:
        raise ModelError(
            f"{name} takes constant rows of whole blocks of {size} bytes, "
            f"not {show(data.shape)} of {data.dtype}"
        )
    fields = _fields(rows, kind)

    def element(row: Index, column: Index) -> Expr:
        return kind.element(_Block(fields, row, column // kind.weights), column % kind.weights)

    return decoding(tensor([len(rows), rows.shape[1] // size * kind.weights], FLOAT32, element))
