"""Matrix products in a fixed order, for one weight or for rows grouped by expert.

Each output is one chain over the depth, which is never split, so a row's result does not depend on the others.
"""

import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.gpu.chip import Chip
from baton.kernels.gpu.packed import unpack
from baton.kernels.protocol import Matrix

_FEW_ROWS = 128  # for each weight. Up to here, narrow tiles let every multiprocessor share in reading it


@triton.jit
def _shifted(pointer: tl.tensor, units: tl.tensor) -> tl.tensor:
    """A unit is 64 bytes, which tells the compiler that the pointer stays aligned."""
    return pointer + units * (512 // pointer.dtype.element_ty.primitive_bitwidth)


@triton.jit
def tile_of(
    tile: tl.tensor, bounds: tl.tensor, GROUPS: tl.constexpr, LANES: tl.constexpr, HEIGHT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Among rows sorted into groups: a tile's group, its first row, and the group's end. Zeros if it is not needed."""
    groups = tl.arange(0, LANES)
    starts = tl.load(bounds + groups, groups < GROUPS, 0)
    ends = tl.load(bounds + 1 + groups, groups < GROUPS, 0)
    tiles = tl.cdiv(ends - starts, HEIGHT)
    within = tile - (tl.cumsum(tiles) - tiles)
    own = (within >= 0) & (within < tiles)
    first, end = tl.sum(tl.where(own, starts + within * HEIGHT, 0)), tl.sum(tl.where(own, ends, 0))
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
    EXPERT_LANES: tl.constexpr,
    HEIGHT: tl.constexpr,
    BREADTH: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    """`bounds` is the row count, or with experts, where each one's rows begin. With `scales`, `weight` is words."""
    panels: tl.constexpr = (COLUMNS + BREADTH - 1) // BREADTH
    program = tl.program_id(0)
    # Programs that run together cover 8 tiles of rows, so that both their inputs stay in the L2 cache.
    tile, panel = tl.swizzle2d(program // panels, program % panels, tl.num_programs(0) // panels, panels, 8)
    if weight_offsets is None:
        first, end = tile * HEIGHT, tl.load(bounds)
    else:
        expert, first, end = tile_of(tile, bounds, EXPERTS, EXPERT_LANES, HEIGHT)
        offset = tl.load(weight_offsets + expert)
        weight = _shifted(weight, offset)
        if scales is not None:
            scales = _shifted(scales, offset)
        if zeros is not None:
            zeros = _shifted(zeros, offset)
    if first >= end:
        return

    rows, columns = (first + tl.arange(0, HEIGHT))[:, None], (panel * BREADTH + tl.arange(0, BREADTH))[None, :]
    depths = tl.arange(0, BLOCK_K)
    left = x + rows.to(tl.int64) * DEPTH + depths[None, :]
    right = weight + columns.to(tl.int64) * DEPTH + depths[:, None]
    down = (panel * BREADTH + tl.arange(0, BREADTH)).to(tl.int64)[:, None]
    total = tl.zeros([HEIGHT, BREADTH], tl.float32)
    for done in range(0, DEPTH, BLOCK_K):
        inside = depths < DEPTH - done
        a = tl.load(left + done, (rows < end) & inside[None, :], 0)
        if scales is None:
            b = tl.load(right + done, (columns < COLUMNS) & inside[:, None], 0)
        else:
            b = unpack(weight, scales, zeros, down, down < COLUMNS, done, DEPTH, BITS, GROUP, BLOCK_K)
            b = tl.trans(b.to(a.dtype))
        total = tl.dot(a, b, total, input_precision="ieee")
    at, live = rows.to(tl.int64) * COLUMNS + columns, (rows < end) & (columns < COLUMNS)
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
    # Both heights are 64 or more, so that both use the same matrix instructions and give the same bits.
    height, breadth, warps, most_stages = (64, 32, 4, 6) if len(x) <= _FEW_ROWS * experts else (128, 128, 8, 4)
    tiles = min(len(x), triton.cdiv(len(x), height) + experts - 1)
    out, packing = x.new_empty(len(x), weight.columns), weight.packing
    *parts, order = packing.parts(weight.data, weight.columns, weight.depth) if packing else (weight.data, *[None] * 3)
    x = x if order is None else x.index_select(1, order)
    _multiply[(tiles * triton.cdiv(weight.columns, breadth),)](
        *(bounds, x, *parts, offsets, weight.bias, residual, out),
        *(weight.columns, weight.depth, experts, triton.next_power_of_2(experts), height, breadth, 128 // x.itemsize),
        *((packing.bits, packing.group) if packing else (0, 0)),
        num_warps=warps,
        num_stages=chip.stages((height + breadth) * 128, 0, most_stages),
    )
    return out
