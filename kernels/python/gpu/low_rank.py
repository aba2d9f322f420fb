"""Adds each row's adapter to a product: one kernel narrows the rows by A, and another widens them by B.

A tile holds rows of one slot. Its shape and the cuts of the depth follow from the weight's size alone, so a row's
result depends on nothing but its own adapter.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.gpu.matmul import tile_of
from baton.kernels.protocol import RANK_ALIGNMENT, Groups, LowRank, padded

_HEIGHT, _BREADTH, _STRIDE = 16, 128, 64
# A is too narrow to occupy a GPU, so its depth is shared among up to this many programs.
_MOST_CUTS, _LEAST_SPAN = 8, 256


@triton.jit
def _narrow(
    order: tl.tensor,
    starts: tl.tensor,
    x: tl.tensor,
    factors: tl.tensor,
    ranks: tl.tensor,
    narrow: tl.tensor,
    SLOTS: tl.constexpr,
    SLOT_LANES: tl.constexpr,
    PARTS: tl.constexpr,
    ROOM: tl.constexpr,
    DEPTH: tl.constexpr,
    MAX_RANK: tl.constexpr,
    CUTS: tl.constexpr,
    HEIGHT: tl.constexpr,
    GRAIN: tl.constexpr,
    SPAN: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """`narrow` is [place in the order, part, cut, rank]."""
    slot, first, end = tile_of(tl.program_id(0), starts, SLOTS, SLOT_LANES, HEIGHT)
    part, cut, lane = tl.program_id(1) // CUTS, tl.program_id(1) % CUTS, tl.program_id(2) * GRAIN
    if (first >= end) | (lane >= tl.load(ranks + slot * PARTS + part)):
        return
    places, lanes = (first + tl.arange(0, HEIGHT))[:, None], (lane + tl.arange(0, GRAIN))[None, :]
    left = x + tl.load(order + places, places < end, 0).to(tl.int64) * DEPTH
    right = factors + (slot * PARTS + part).to(tl.int64) * ROOM + lanes * DEPTH
    total = tl.zeros([HEIGHT, GRAIN], tl.float32)
    for done in range(0, SPAN, BLOCK_K):
        depths = cut * SPAN + done + tl.arange(0, BLOCK_K)
        inputs = tl.load(left + depths[None, :], (places < end) & (depths < DEPTH)[None, :], 0)
        a = tl.load(right + depths[:, None], (depths < DEPTH)[:, None], 0)
        total = tl.dot(inputs, a, total, input_precision="ieee")
    tl.store(narrow + ((places.to(tl.int64) * PARTS + part) * CUTS + cut) * MAX_RANK + lanes, total, places < end)


@triton.jit
def _widen(
    order: tl.tensor,
    starts: tl.tensor,
    narrow: tl.tensor,
    factors: tl.tensor,
    ranks: tl.tensor,
    scales: tl.tensor,
    bounds: tl.tensor,
    out: tl.tensor,
    SLOTS: tl.constexpr,
    SLOT_LANES: tl.constexpr,
    PARTS: tl.constexpr,
    ROOM: tl.constexpr,
    DEPTH: tl.constexpr,
    MAX_RANK: tl.constexpr,
    CUTS: tl.constexpr,
    HEIGHT: tl.constexpr,
    GRAIN: tl.constexpr,
    COLUMNS: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    BREADTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    slot, first, end = tile_of(tl.program_id(0), starts, SLOTS, SLOT_LANES, HEIGHT)
    part, column = tl.program_id(1), tl.program_id(2) * BREADTH
    entry = slot * PARTS + part
    rank = tl.load(ranks + entry)
    # The division is exact. It tells the compiler that loads may be wide.
    first_column = tl.load(bounds + part) // ALIGNMENT * ALIGNMENT
    width = tl.load(bounds + part + 1) // ALIGNMENT * ALIGNMENT - first_column
    if (first >= end) | (rank == 0) | (column >= width):
        return
    places, columns = (first + tl.arange(0, HEIGHT))[:, None], (column + tl.arange(0, BREADTH))[None, :]
    left = narrow + (places.to(tl.int64) * PARTS + part) * CUTS * MAX_RANK
    right = factors + entry.to(tl.int64) * ROOM + tl.cdiv(rank, GRAIN) * GRAIN * DEPTH + columns
    total = tl.zeros([HEIGHT, BREADTH], tl.float32)
    for lane in range(0, rank, GRAIN):
        lanes = lane + tl.arange(0, GRAIN)
        inputs = tl.zeros([HEIGHT, GRAIN], tl.float32)
        for cut in tl.static_range(CUTS):
            inputs += tl.load(left + cut * MAX_RANK + lanes[None, :], places < end, 0)
        b = tl.load(right + lanes[:, None] * width, (lanes < rank)[:, None] & (columns < width), 0)
        total = tl.dot(inputs, b.to(tl.float32), total, input_precision=PRECISION)
    at = out + tl.load(order + places, places < end, 0).to(tl.int64) * COLUMNS + first_column + columns
    live = (places < end) & (columns < width)
    tl.store(at, tl.load(at, live) + total * tl.load(scales + entry), live)


def lay_out(a: Tensor, b: Tensor, pinned: bool) -> Tensor:
    """A with zeros up to a whole grain of rows, then B transposed."""
    start = padded(len(a)) * a.shape[1]
    staged = torch.zeros(start + b.numel(), dtype=a.dtype, pin_memory=pinned)
    staged[: a.numel()].view(a.shape).copy_(a)
    staged[start:].view(b.T.shape).copy_(b.T)
    return staged


def add(x: Tensor, low_rank: LowRank, groups: Groups, out: Tensor) -> Tensor:
    (slots, parts, room), (rows, depth) = low_rank.factors.shape, x.shape
    span = max(_LEAST_SPAN, triton.cdiv(depth, _MOST_CUTS * _STRIDE) * _STRIDE)
    cuts, tiles = triton.cdiv(depth, span), min(rows, triton.cdiv(rows, _HEIGHT) + slots - 1)
    narrow = x.new_empty(rows, parts, cuts, low_rank.max_rank, dtype=torch.float32)
    sizes = (slots, triton.next_power_of_2(slots), parts, room, depth, low_rank.max_rank, cuts, _HEIGHT, RANK_ALIGNMENT)
    _narrow[(tiles, parts * cuts, low_rank.max_rank // RANK_ALIGNMENT)](
        groups.order, groups.starts, x, low_rank.factors, low_rank.ranks, narrow, *sizes, span, _STRIDE
    )
    # tf32 has float16's digits and bfloat16's range, so B is exact in it and the narrow rows cannot overflow.
    precision = "ieee" if x.dtype == torch.float32 else "tf32"
    _widen[(tiles, parts, triton.cdiv(max(low_rank.widths), _BREADTH))](
        *(groups.order, groups.starts, narrow, low_rank.factors, low_rank.ranks, low_rank.scales, low_rank.bounds, out),
        *(*sizes, out.shape[1], math.gcd(16, *low_rank.widths), _BREADTH, precision),
    )
    return out
