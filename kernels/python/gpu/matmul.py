"""Matrix products in a fixed order, for one weight or for rows grouped by expert.

Each output is summed over the whole depth by one program, so a row's result does not depend on the other rows.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.gpu.chip import Chip
from baton.kernels.gpu.packed import unpack
from baton.kernels.protocol import Matrix


class _Tiles(NamedTuple):
    block_m: int  # rows
    block_n: int  # columns
    warps: int
    max_stages: int


# Both have at least 64 rows, so that both use the same matrix instructions and give the same bits.
_SMALL_TILES = _Tiles(block_m=64, block_n=32, warps=4, max_stages=6)
_LARGE_TILES = _Tiles(block_m=128, block_n=128, warps=8, max_stages=4)
_FEW_ROWS = 128  # with up to this many rows for each weight, small tiles let every multiprocessor share in reading it
_BLOCK_K_BYTES = 128


@triton.jit
def _shifted(pointer: tl.tensor, units: tl.tensor) -> tl.tensor:
    """A unit is 64 bytes, which tells the compiler that the pointer stays aligned."""
    return pointer + units * (512 // pointer.dtype.element_ty.primitive_bitwidth)


@triton.jit
def tile_of(
    tile: tl.tensor, bounds: tl.tensor, GROUPS: tl.constexpr, PADDED_GROUPS: tl.constexpr, BLOCK_M: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For rows sorted into groups, return a tile's group, its first row and the group's end. A spare tile gets 0s."""
    groups = tl.arange(0, PADDED_GROUPS)
    starts = tl.load(bounds + groups, groups < GROUPS, 0)
    ends = tl.load(bounds + 1 + groups, groups < GROUPS, 0)
    tiles = tl.cdiv(ends - starts, BLOCK_M)
    within = tile - (tl.cumsum(tiles) - tiles)
    own = (within >= 0) & (within < tiles)
    first = tl.sum(tl.where(own, starts + within * BLOCK_M, 0))
    end = tl.sum(tl.where(own, ends, 0))
    return tl.sum(tl.where(own, groups, 0)), first, end


@triton.jit
def _multiply(
    bounds: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    weight_offsets: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    """`bounds` is the row count, or where each expert's rows begin. Given `scales`, `weight` holds packed words."""
    panels: tl.constexpr = (COLUMNS + BLOCK_N - 1) // BLOCK_N
    program = tl.program_id(0)
    # Programs that run together cover 8 tiles of rows, so that both their inputs stay in the L2 cache.
    tile, panel = tl.swizzle2d(program // panels, program % panels, tl.num_programs(0) // panels, panels, 8)
    if weight_offsets is None:
        first = tile * BLOCK_M
        end = tl.load(bounds)
    else:
        expert, first, end = tile_of(tile, bounds, EXPERTS, PADDED_EXPERTS, BLOCK_M)
        offset = tl.load(weight_offsets + expert)
        weight = _shifted(weight, offset)
        if scales is not None:
            scales = _shifted(scales, offset)
        if zeros is not None:
            zeros = _shifted(zeros, offset)
    if first >= end:
        return

    rows = (first + tl.arange(0, BLOCK_M))[:, None]
    columns = (panel * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]
    depths = tl.arange(0, BLOCK_K)
    left = x + rows.to(tl.int64) * DEPTH + depths[None, :]
    right = weight + columns.to(tl.int64) * DEPTH + depths[:, None]
    weight_rows = (panel * BLOCK_N + tl.arange(0, BLOCK_N)).to(tl.int64)[:, None]
    total = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for done in range(0, DEPTH, BLOCK_K):
        inside = depths < DEPTH - done
        a = tl.load(left + done, (rows < end) & inside[None, :], 0)
        if scales is None:
            b = tl.load(right + done, (columns < COLUMNS) & inside[:, None], 0)
        else:
            b = unpack(weight, scales, zeros, weight_rows, weight_rows < COLUMNS, done, DEPTH, BITS, GROUP, BLOCK_K)
            b = tl.trans(b.to(a.dtype))
        total = tl.dot(a, b, total, input_precision="ieee")
    at = rows.to(tl.int64) * COLUMNS + columns
    live = (rows < end) & (columns < COLUMNS)
    if bias is not None:
        total += tl.load(bias + columns, columns < COLUMNS)
    if residual is not None:
        total += tl.load(residual + at, live)
    tl.store(out + at, total, live)


def multiply(
    chip: Chip, x: Tensor, weight: Matrix, bounds: Tensor, residual: Tensor | None = None, offsets: Tensor | None = None
) -> Tensor:
    """For experts, `offsets` says how far each one's weight lies from `weight`, in units of 64 bytes."""
    experts = 1 if offsets is None else len(offsets)
    config = _SMALL_TILES if len(x) <= _FEW_ROWS * experts else _LARGE_TILES
    row_tiles = min(len(x), triton.cdiv(len(x), config.block_m) + experts - 1)
    out = x.new_empty(len(x), weight.columns)
    packing = weight.packing
    data, scales, zeros = weight.data, None, None
    if packing:
        data, scales, zeros, order = packing.parts(weight.data, weight.columns, weight.depth)
        if order is not None:
            x = x.index_select(1, order)
    _multiply[(row_tiles * triton.cdiv(weight.columns, config.block_n),)](
        bounds=bounds,
        x=x,
        weight=data,
        scales=scales,
        zeros=zeros,
        weight_offsets=offsets,
        bias=weight.bias,
        residual=residual,
        out=out,
        COLUMNS=weight.columns,
        DEPTH=weight.depth,
        EXPERTS=experts,
        PADDED_EXPERTS=triton.next_power_of_2(experts),
        BLOCK_M=config.block_m,
        BLOCK_N=config.block_n,
        BLOCK_K=_BLOCK_K_BYTES // x.itemsize,
        BITS=packing.bits if packing else 0,
        GROUP=packing.group if packing else 0,
        num_warps=config.warps,
        num_stages=chip.stages((config.block_m + config.block_n) * _BLOCK_K_BYTES, 0, config.max_stages),
    )
    return out
