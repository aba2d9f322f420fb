"""Paged flash attention, for any mix of prompts and single tokens.

One kernel is launched twice. The first launch takes the decode rows, each of which is its sequence's only row in the
step. Each gets a program, or several if its context is long, and a second kernel merges those splits. The second launch
takes the other rows, in tiles of neighbours that share each read of the cache. Programs find out for themselves which
rows are theirs, so nothing is planned on the host and one CUDA graph serves any mix.
"""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.gpu.cache import MAX_CODE, locate, locate_scales
from baton.kernels.gpu.chip import Chip
from baton.kernels.gpu.rowwise import tanh
from baton.kernels.protocol import Attention, KvCache, Rows

_FEW_ROWS = 16  # in a step this small, every row counts as a decode row, which saves the second launch
_MAX_SPLITS = 32


@triton.jit(do_not_specialize=["window", "tile_rows", "decode_rows", "all_decode", "takes_decode", "min_span"])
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
    decode_rows: tl.int32,
    all_decode: tl.int32,
    takes_decode: tl.int32,
    min_span: tl.int32,
    CAP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """A program takes BLOCK_M queries, each one head of one row, and reads BLOCK_N keys at a time.

    `out` is [row, head, split, dim], and `log_masses` is [row, head, split].
    """
    scaled: tl.constexpr = cache.dtype.element_ty == tl.int8
    # Later rows have longer contexts, so they start first.
    tile = tl.num_programs(0) - 1 - tl.program_id(0)
    kv_head = tl.program_id(1)
    split = tl.program_id(2)
    splits = tl.num_programs(2)
    total = tl.load(count)
    if tile * tile_rows >= total:
        return
    lanes = tl.arange(0, BLOCK_M)
    dims = tl.arange(0, PADDED_DIM)[None, :]
    rows = tile * tile_rows + lanes // GROUP
    heads = (rows.to(tl.int64) * KV_HEADS + kv_head) * GROUP + lanes % GROUP
    live = (lanes < tile_rows * GROUP) & (rows < total)
    starts = tl.load(table_starts + rows, live, -1)
    own_positions = tl.load(positions + rows, live, 0)
    before = tl.load(table_starts + rows - 1, live & (rows > 0), -1)
    after = tl.load(table_starts + rows + 1, live & (rows + 1 < total), -1)
    neighbours = (before == starts).to(tl.int32) + (after == starts).to(tl.int32)
    is_decode = (rows < decode_rows) & (neighbours * (1 - all_decode) == 0)
    pending = live & (is_decode.to(tl.int32) == takes_decode)
    if log_masses is not None:
        tl.store(log_masses + heads * splits + split, -float("inf"), live & ~pending)

    start = tl.max(tl.where(pending, starts, -1))
    while start >= 0:  # once for each sequence in the tile
        members = pending & (starts == start)
        end = tl.max(tl.where(members, own_positions, 0)) + 1
        # Keys are read in tiles at absolute positions. A tile that a row cannot see leaves that row's sums unchanged.
        first = tl.maximum(tl.min(tl.where(members, own_positions, end)) + 1 - window, 0) // BLOCK_N * BLOCK_N
        span = tl.cdiv(tl.maximum(tl.cdiv(end - first, splits), min_span), BLOCK_N) * BLOCK_N
        first += split * span
        end = tl.minimum(end, first + span)

        own = members[:, None] & (dims < DIM)
        q = tl.load(queries + heads[:, None] * DIM + dims, own, 0)
        peak = tl.full([BLOCK_M], -1e30, tl.float32)
        mass = tl.zeros([BLOCK_M], tl.float32)
        sums = tl.zeros([BLOCK_M, PADDED_DIM], tl.float32)
        for at in range(first, end, BLOCK_N):
            tokens = at + tl.arange(0, BLOCK_N)
            blocks = tl.load(block_tables + start + tokens // BLOCK_TOKENS, tokens < end, 0).to(tl.int64)
            cache_heads = blocks * 2 * KV_HEADS + kv_head
            offsets = tokens % BLOCK_TOKENS
            keys = locate(cache, cache_heads[:, None], offsets[:, None], BLOCK_TOKENS, DIM)
            written = (tokens < end)[:, None] & (dims < DIM)  # other slots may hold NaN
            k = tl.load(keys + dims, written, 0).to(q.dtype)
            v = tl.load(locate(keys, KV_HEADS, 0, BLOCK_TOKENS, DIM) + dims, written, 0).to(q.dtype)
            scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale  # in units of log 2
            if scaled:
                key_scales = locate_scales(cache, cache_heads, offsets, BLOCK_TOKENS, DIM)
                scores *= tl.load(key_scales, tokens < end, 0)[None, :]
            if CAP != 0:
                scores = CAP * tanh(scores * (1 / CAP))
            distance = own_positions[:, None] - tokens[None, :]
            # As unsigned, the distance of a later token exceeds any window.
            scores = tl.where(distance.to(tl.uint32) < window.to(tl.uint32), scores, -float("inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            weights = tl.exp2(scores - new_peak[:, None])
            rescale = tl.exp2(peak - new_peak)
            mass = mass * rescale + tl.sum(weights, 1)
            peak = new_peak
            if scaled:
                # A value's scale is so small that float16 would lose the product, so it is multiplied by MAX_CODE here.
                value_scales = locate_scales(cache, cache_heads + KV_HEADS, offsets, BLOCK_TOKENS, DIM)
                weights *= (tl.load(value_scales, tokens < end, 0) * MAX_CODE)[None, :]
            sums = tl.dot(weights.to(q.dtype), v, sums * rescale[:, None], input_precision="ieee")

        if scaled:
            sums *= 1 / MAX_CODE
        tl.store(out + (heads * splits + split)[:, None] * DIM + dims, sums / mass[:, None], own & (mass != 0)[:, None])
        if log_masses is not None:
            tl.store(log_masses + heads * splits + split, peak + tl.log2(mass), members)
        pending &= ~members
        start = tl.max(tl.where(pending, starts, -1))


@triton.jit(do_not_specialize=["splits"])
def _merge(
    count: tl.tensor,
    partial: tl.tensor,
    log_masses: tl.tensor,
    splits: tl.int32,
    out: tl.tensor,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
) -> None:
    """Merge each decode row's splits. A split that saw no key has a mass of 0, as do all splits of other rows."""
    row = tl.program_id(0).to(tl.int64)
    if row >= tl.load(count):
        return
    head = row * tl.num_programs(1) + tl.program_id(1)
    lanes = tl.arange(0, MAX_SPLITS)
    dims = tl.arange(0, PADDED_DIM)
    logs = tl.load(log_masses + head * splits + lanes, lanes < splits, -float("inf"))
    used = logs != -float("inf")
    weights = tl.exp2(logs - tl.max(logs))
    values = tl.load(partial + (head * splits + lanes)[:, None] * DIM + dims[None, :], used[:, None] & (dims < DIM), 0)
    merged = tl.sum(values * weights[:, None], 0) / tl.sum(weights)
    tl.store(out + head * DIM + dims, merged, dims < DIM * tl.max(used.to(tl.int32)))


@dataclass(frozen=True)
class PagedAttention:
    """With `fixed_order`, no context is split and both launches run one binary, so the batch changes no row's bits."""

    chip: Chip
    fixed_order: bool
    max_decode_rows: int  # decode rows come first in a step, so only this many rows are searched for them

    def __call__(self, queries: Tensor, attention: Attention, cache: KvCache, rows: Rows) -> Tensor:
        shape = cache.shape
        out = torch.empty_like(queries)
        heads = queries.shape[1] // shape.head_dim
        group = heads // shape.heads
        padded_dim = max(16, triton.next_power_of_2(shape.head_dim))
        key_bytes = padded_dim * queries.itemsize
        all_decode = len(queries) <= _FEW_ROWS
        decode_rows = len(queries) if all_decode else min(len(queries), self.max_decode_rows)
        programs = decode_rows * shape.heads
        # Short spans fill an idle chip. A busy one splits only long contexts, which would otherwise finish last.
        min_span = 128 if programs < self.chip.multiprocessors else 512

        def launch(takes_decode: bool, block_m: int, splits: int, into: Tensor, log_masses: Tensor | None) -> None:
            block_m = max(block_m, triton.next_power_of_2(group))
            block_n = max(16, min(64, (16 << 10) // key_bytes))
            buffers = self.chip.stages(2 * block_n * key_bytes, block_m * (key_bytes + 2 * block_n), max_stages=2)
            tile_rows = 1 if takes_decode else block_m // group
            tiles = decode_rows if takes_decode else triton.cdiv(len(queries), tile_rows)
            _attend[tiles, shape.heads, splits](
                count=rows.count,
                queries=queries,
                positions=rows.positions,
                table_starts=rows.table_starts,
                block_tables=rows.block_tables,
                cache=cache.data[attention.layer],
                out=into,
                log_masses=log_masses,
                scale=attention.scale / math.log(2),
                window=attention.window or 2**31 - 1,
                tile_rows=tile_rows,
                decode_rows=decode_rows,
                all_decode=int(all_decode),
                takes_decode=int(takes_decode),
                min_span=min_span,
                CAP=attention.cap / math.log(2),
                KV_HEADS=shape.heads,
                GROUP=group,
                BLOCK_TOKENS=shape.block_tokens,
                DIM=shape.head_dim,
                PADDED_DIM=padded_dim,
                BLOCK_M=block_m,
                BLOCK_N=block_n,
                num_warps=8 if block_m * padded_dim > 64 * 128 else 4,
                num_stages=2 * buffers + 1,  # half of the stages go to looking up the blocks
            )

        # Only Hopper, whose matrix units read shared memory, has the registers for more than 64 queries.
        max_block_m = 128 if self.chip.capability == 90 and not self.fixed_order else 64
        prefill_block_m = max(16, min(max_block_m, (32 << 10) // key_bytes))
        if self.fixed_order:
            launch(takes_decode=True, block_m=prefill_block_m, splits=1, into=out, log_masses=None)
        else:
            splits = min(_MAX_SPLITS, max(4, triton.cdiv(4 * self.chip.multiprocessors, programs)))
            log_masses = queries.new_empty(decode_rows, heads, splits, dtype=torch.float32)
            partial = log_masses.new_empty(*log_masses.shape, shape.head_dim)
            launch(takes_decode=True, block_m=16, splits=splits, into=partial, log_masses=log_masses)
            _merge[decode_rows, heads](
                rows.count,
                partial,
                log_masses,
                splits,
                out,
                DIM=shape.head_dim,
                PADDED_DIM=padded_dim,
                MAX_SPLITS=_MAX_SPLITS,
            )
        if not all_decode:
            launch(takes_decode=False, block_m=prefill_block_m, splits=1, into=out, log_masses=None)
        return out
