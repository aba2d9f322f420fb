"""Paged flash attention, for any mix of prompts and single tokens.

One kernel is launched twice. First for the rows that are *alone*, the only ones of their sequence in the step: a
program each, and several for a long context, whose parts a second kernel merges. Then for the rest, in tiles of
neighbouring rows that share each read of the cache. Programs find out for themselves which rows are theirs, so nothing
is planned on the host and one CUDA graph serves any mix.
"""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.gpu.cache import TOP_CODE, locate, locate_scales
from baton.kernels.gpu.chip import Chip
from baton.kernels.gpu.rowwise import tanh
from baton.kernels.protocol import Attention, KvCache, Rows

_FEW_ROWS = 16  # up to here all rows count as alone, which saves the second launch
_MOST_PARTS = 32


@triton.jit(do_not_specialize=["window", "tile_rows", "alone_rows", "all_alone", "takes_alone", "least_span"])
def _attend(
    count: tl.tensor,
    queries: tl.tensor,
    positions: tl.tensor,
    table_starts: tl.tensor,
    block_tables: tl.tensor,
    cache: tl.tensor,
    out: tl.tensor,
    log_masses: tl.tensor,
    scale: tl.float32,
    window: tl.int32,
    tile_rows: tl.int32,
    alone_rows: tl.int32,
    all_alone: tl.int32,
    takes_alone: tl.int32,
    least_span: tl.int32,
    CAP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    DIM: tl.constexpr,
    DIM_LANES: tl.constexpr,
    SLOTS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """A slot is one query head of one row. `out` is [row, head, part, dim], and `log_masses` [row, head, part]."""
    scaled: tl.constexpr = cache.dtype.element_ty == tl.int8
    # Later rows have longer contexts, so they start first.
    tile, kv_head = tl.num_programs(0) - 1 - tl.program_id(0), tl.program_id(1)
    part, parts, total = tl.program_id(2), tl.num_programs(2), tl.load(count)
    if tile * tile_rows >= total:
        return
    slots, dims = tl.arange(0, SLOTS), tl.arange(0, DIM_LANES)[None, :]
    rows = tile * tile_rows + slots // GROUP
    heads = (rows.to(tl.int64) * KV_HEADS + kv_head) * GROUP + slots % GROUP
    live = (slots < tile_rows * GROUP) & (rows < total)
    starts, own_positions = tl.load(table_starts + rows, live, -1), tl.load(positions + rows, live, 0)
    before = tl.load(table_starts + rows - 1, live & (rows > 0), -1)
    after = tl.load(table_starts + rows + 1, live & (rows + 1 < total), -1)
    neighbours = (before == starts).to(tl.int32) + (after == starts).to(tl.int32)
    alone = (rows < alone_rows) & (neighbours * (1 - all_alone) == 0)
    waiting = live & (alone.to(tl.int32) == takes_alone)
    if log_masses is not None:
        tl.store(log_masses + heads * parts + part, -float("inf"), live & ~waiting)

    start = tl.max(tl.where(waiting, starts, -1))
    while start >= 0:  # once for each sequence in the tile
        members = waiting & (starts == start)
        end = tl.max(tl.where(members, own_positions, 0)) + 1
        # Keys are taken in tiles at absolute positions. One that is hidden from a row leaves its sums as they were.
        first = tl.maximum(tl.min(tl.where(members, own_positions, end)) + 1 - window, 0) // KEYS * KEYS
        span = tl.cdiv(tl.maximum(tl.cdiv(end - first, parts), least_span), KEYS) * KEYS
        first += part * span
        end = tl.minimum(end, first + span)

        own = members[:, None] & (dims < DIM)
        q = tl.load(queries + heads[:, None] * DIM + dims, own, 0)
        peak, mass = tl.full([SLOTS], -1e30, tl.float32), tl.zeros([SLOTS], tl.float32)
        sums = tl.zeros([SLOTS, DIM_LANES], tl.float32)
        for at in range(first, end, KEYS):
            tokens = at + tl.arange(0, KEYS)
            blocks = tl.load(block_tables + start + tokens // BLOCK_TOKENS, tokens < end, 0).to(tl.int64)
            places, within = blocks * 2 * KV_HEADS + kv_head, tokens % BLOCK_TOKENS
            keys = locate(cache, places[:, None], within[:, None], BLOCK_TOKENS, DIM)
            written = (tokens < end)[:, None] & (dims < DIM)  # the rest may hold NaN
            k = tl.load(keys + dims, written, 0).to(q.dtype)
            v = tl.load(locate(keys, KV_HEADS, 0, BLOCK_TOKENS, DIM) + dims, written, 0).to(q.dtype)
            scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale  # in units of log 2
            if scaled:
                scores *= tl.load(locate_scales(cache, places, within, BLOCK_TOKENS, DIM), tokens < end, 0)[None, :]
            if CAP != 0:
                scores = CAP * tanh(scores * (1 / CAP))
            behind = own_positions[:, None] - tokens[None, :]
            # As unsigned, a token that lies ahead is further behind than any window.
            scores = tl.where(behind.to(tl.uint32) < window.to(tl.uint32), scores, -float("inf"))
            higher = tl.maximum(peak, tl.max(scores, 1))
            weights, fade = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
            mass, peak = mass * fade + tl.sum(weights, 1), higher
            if scaled:  # by a value's largest number, since its scale is so small that float16 would lose the product
                scales = tl.load(locate_scales(cache, places + KV_HEADS, within, BLOCK_TOKENS, DIM), tokens < end, 0)
                weights *= (scales * TOP_CODE)[None, :]
            sums = tl.dot(weights.to(q.dtype), v, sums * fade[:, None], input_precision="ieee")

        if scaled:
            sums *= 1 / TOP_CODE
        tl.store(out + (heads * parts + part)[:, None] * DIM + dims, sums / mass[:, None], own & (mass != 0)[:, None])
        if log_masses is not None:
            tl.store(log_masses + heads * parts + part, peak + tl.log2(mass), members)
        waiting &= ~members
        start = tl.max(tl.where(waiting, starts, -1))


@triton.jit(do_not_specialize=["parts"])
def _merge(
    count: tl.tensor,
    partial: tl.tensor,
    log_masses: tl.tensor,
    parts: tl.int32,
    out: tl.tensor,
    DIM: tl.constexpr,
    DIM_LANES: tl.constexpr,
    PART_LANES: tl.constexpr,
) -> None:
    """A part that saw no key has a mass of 0, and a row that is not alone has only such parts."""
    row = tl.program_id(0).to(tl.int64)
    if row >= tl.load(count):
        return
    head, lanes, dims = row * tl.num_programs(1) + tl.program_id(1), tl.arange(0, PART_LANES), tl.arange(0, DIM_LANES)
    logs = tl.load(log_masses + head * parts + lanes, lanes < parts, -float("inf"))
    used, weights = logs != -float("inf"), tl.exp2(logs - tl.max(logs))
    values = tl.load(partial + (head * parts + lanes)[:, None] * DIM + dims[None, :], used[:, None] & (dims < DIM), 0)
    merged = tl.sum(values * weights[:, None], 0) / tl.sum(weights)
    tl.store(out + head * DIM + dims, merged, dims < DIM * tl.max(used.to(tl.int32)))


@dataclass(frozen=True)
class PagedAttention:
    """If `fixed_order`, no context is split and both launches run the same binary, so a row's bits are its own."""

    chip: Chip
    fixed_order: bool
    most_alone: int  # single tokens come first in a step, so only this many rows are searched for them

    def __call__(self, queries: Tensor, attention: Attention, cache: KvCache, rows: Rows) -> Tensor:
        shape, out = cache.shape, torch.empty_like(queries)
        heads, dim_lanes = queries.shape[1] // shape.head_dim, max(16, triton.next_power_of_2(shape.head_dim))
        group, key_bytes = heads // shape.heads, dim_lanes * queries.itemsize
        all_alone = len(queries) <= _FEW_ROWS
        alone_rows = len(queries) if all_alone else min(len(queries), self.most_alone)
        programs = alone_rows * shape.heads
        # Short spans fill an idle chip. A busy one splits only long contexts, which would otherwise finish last.
        least_span = 128 if programs < self.chip.multiprocessors else 512

        def launch(takes_alone: bool, slots: int, parts: int, into: Tensor, log_masses: Tensor | None) -> None:
            slots, keys = max(slots, triton.next_power_of_2(group)), max(16, min(64, (16 << 10) // key_bytes))
            buffers = self.chip.stages(2 * keys * key_bytes, slots * (key_bytes + 2 * keys), most=2)
            tile_rows = 1 if takes_alone else slots // group
            _attend[alone_rows if takes_alone else triton.cdiv(len(queries), tile_rows), shape.heads, parts](
                *(rows.count, queries, rows.positions, rows.table_starts, rows.block_tables),
                *(cache.data[attention.layer], into, log_masses, attention.scale / math.log(2)),
                *(attention.window or 2**31 - 1, tile_rows, alone_rows, int(all_alone), int(takes_alone), least_span),
                *(attention.cap / math.log(2), shape.heads, group, shape.block_tokens, shape.head_dim, dim_lanes),
                *(slots, keys),
                num_warps=8 if slots * dim_lanes > 64 * 128 else 4,
                num_stages=2 * buffers + 1,  # half of the stages go to looking up the blocks
            )

        # Only Hopper, whose matrix units read shared memory, has the registers for more than 64 slots.
        most_slots = 128 if self.chip.capability == 90 and not self.fixed_order else 64
        tile_slots = max(16, min(most_slots, (32 << 10) // key_bytes))
        if self.fixed_order:
            launch(True, tile_slots, 1, out, None)
        else:
            parts = min(_MOST_PARTS, max(4, triton.cdiv(4 * self.chip.multiprocessors, programs)))
            log_masses = queries.new_empty(alone_rows, heads, parts, dtype=torch.float32)
            partial = log_masses.new_empty(*log_masses.shape, shape.head_dim)
            launch(True, 16, parts, partial, log_masses)
            sizes = (shape.head_dim, dim_lanes, _MOST_PARTS)
            _merge[alone_rows, heads](rows.count, partial, log_masses, parts, out, *sizes)
        if not all_alone:
            launch(False, tile_slots, 1, out, None)
        return out
