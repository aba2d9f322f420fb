"""Reads quantized weights, which stay packed in memory and are dequantized in registers."""

import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.protocol import Matrix
from baton.kernels.quantized import SUBGROUP

_TILE = 256  # how many numbers of a row one program takes
_SUBGROUP = tl.constexpr(SUBGROUP)


@triton.jit
def unpack(
    words: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    columns: tl.tensor,
    live: tl.tensor,
    first: tl.tensor,
    DEPTH: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    COUNT: tl.constexpr,
) -> tl.tensor:
    """Return [columns, COUNT] weights in float32, from input `first` on. `columns` and `live` are [columns, 1]."""
    codes: tl.constexpr = 32 // BITS
    padded: tl.constexpr = (DEPTH + _SUBGROUP - 1) // _SUBGROUP * _SUBGROUP
    starts = (first + tl.arange(0, COUNT // codes) * codes)[None, :]  # each word's first input
    live &= starts < DEPTH
    word = tl.load(words + columns * (padded // codes) + starts // codes, live, 0)
    group = columns * ((DEPTH + GROUP - 1) // GROUP) + starts // GROUP
    scale = tl.load(scales + group, live, 0).to(tl.float32)
    within = tl.arange(0, codes)[None, None, :]
    code = (word[:, :, None] >> (within % 2 * 16 + within // 2 * BITS)) & ((1 << BITS) - 1)
    if zeros is None:
        code -= 1 << (BITS - 1)
    else:
        code -= tl.load(zeros + group, live, 0).to(tl.int32)[:, :, None]
    return tl.reshape(code.to(tl.float32) * scale[:, :, None], [columns.shape[0], COUNT])


@triton.jit
def _embed(
    count: tl.tensor,
    words: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    ids: tl.tensor,
    scale: tl.float32,
    residual: tl.tensor,
    out: tl.tensor,
    DEPTH: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    first = tl.program_id(1) * TILE
    if row >= tl.load(count):
        return
    column = tl.load(ids + row + tl.zeros([1, 1], tl.int32)).to(tl.int64)
    inputs = first + tl.arange(0, TILE)[None, :]
    x = unpack(words, scales, zeros, column, column >= 0, first, DEPTH, BITS, GROUP, TILE) * scale
    if residual is not None:
        x += tl.load(residual + row * DEPTH + inputs, inputs < DEPTH)
    tl.store(out + row * DEPTH + inputs, x, inputs < DEPTH)


def embed(table: Matrix, ids: Tensor, count: Tensor, scale: float, residual: Tensor | None) -> Tensor:
    packing = table.packing
    assert packing
    parts = packing.parts(table.data, table.columns, table.depth)
    out = table.data.new_empty(len(ids), table.depth, dtype=table.dtype)
    _embed[len(ids), triton.cdiv(table.depth, _TILE)](
        count=count,
        words=parts.words,
        scales=parts.scales,
        zeros=parts.zeros,
        ids=ids,
        scale=float(scale),
        residual=residual,
        out=out,
        DEPTH=table.depth,
        BITS=packing.bits,
        GROUP=packing.group,
        TILE=_TILE,
    )
    return out
