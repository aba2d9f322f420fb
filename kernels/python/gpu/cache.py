"""Writes the KV cache, and moves its blocks in and out. It is [layer, block, key or value, head, *KvShape.head]."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels import int8_cache
from baton.kernels.protocol import Attention, KvCache, Rows

_HEADS = 8  # for one program
_PIECE = 4096  # of a block, likewise
_ROUNDER = tl.constexpr(1.5 * 2**23)  # adding it leaves the nearest integer in the low bits
_LEAST_SCALE = tl.constexpr(int8_cache.MIN_SCALE)
_SCALE_BYTES = tl.constexpr(int8_cache.SCALE_BYTES)
TOP_CODE = tl.constexpr(int8_cache.MAX_CODE)


@triton.jit
def locate(
    cache: tl.tensor, heads: tl.tensor, slots: tl.tensor, BLOCK_TOKENS: tl.constexpr, DIM: tl.constexpr
) -> tl.tensor:
    """Where tokens' keys or values begin. `heads` counts through a layer's [block, key or value, head]."""
    numbers = cache + (heads * BLOCK_TOKENS + slots) * DIM
    if cache.dtype.element_ty == tl.int8:
        numbers += heads * (BLOCK_TOKENS * _SCALE_BYTES)
    return numbers


@triton.jit
def locate_scales(
    cache: tl.tensor, heads: tl.tensor, slots: tl.tensor, BLOCK_TOKENS: tl.constexpr, DIM: tl.constexpr
) -> tl.tensor:
    """Likewise their scales, which follow a head's last token."""
    return locate(cache, heads, BLOCK_TOKENS, BLOCK_TOKENS, DIM).to(tl.pointer_type(tl.float32)) + slots


@triton.jit
def _mix(x: tl.tensor, dims: tl.tensor, LEVELS: tl.constexpr) -> tl.tensor:
    """As in int8_cache.py."""
    for level in tl.static_range(LEVELS):
        partner = tl.gather(x, tl.broadcast_to(dims ^ (1 << level), x.shape), 1)
        x = partner + tl.where(dims & (1 << level) != 0, -x, x)
    return x


@triton.jit
def _either(
    is_query: tl.tensor, for_queries: tl.tensor, for_keys: tl.tensor, dims: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    return tl.where(is_query, tl.load(for_queries + dims, mask, 0), tl.load(for_keys + dims, mask, 0))


@triton.jit
def _rope_store(
    count: tl.tensor,
    qkv: tl.tensor,
    positions: tl.tensor,
    table_starts: tl.tensor,
    block_tables: tl.tensor,
    rotation: tl.tensor,
    query_weight: tl.tensor,
    query_bias: tl.tensor,
    query_epsilon: tl.float32,
    key_weight: tl.tensor,
    key_bias: tl.tensor,
    key_epsilon: tl.float32,
    cache: tl.tensor,
    queries: tl.tensor,
    LIMIT: tl.constexpr,
    HALF: tl.constexpr,
    QUERY_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    DIM: tl.constexpr,
    DIM_LANES: tl.constexpr,
    HEADS: tl.constexpr,
    MIX_LEVELS: tl.constexpr,
) -> None:
    """A head's first 2 * HALF dimensions turn, each with its partner in the other half."""
    row = tl.program_id(0).to(tl.int64)
    if row >= tl.load(count):
        return
    heads, dims = (tl.program_id(1) * HEADS + tl.arange(0, HEADS))[:, None], tl.arange(0, DIM_LANES)[None, :]
    is_query, is_value = heads < QUERY_HEADS, heads >= QUERY_HEADS + KV_HEADS
    live = (heads < QUERY_HEADS + 2 * KV_HEADS) & (dims < DIM)
    source, position = qkv + (row * (QUERY_HEADS + 2 * KV_HEADS) + heads) * DIM, tl.load(positions + row)
    partners, turning = (dims + HALF) % (2 * HALF if HALF else 1), dims < 2 * HALF
    given = tl.load(source + dims, live, 0).to(tl.float32)
    x, partner = given, tl.load(source + partners, live & turning, 0).to(tl.float32)

    if query_weight is not None:
        if query_bias is not None:
            mean = tl.sum(x, 1, keep_dims=True) / DIM
            x, partner = tl.where(live, x - mean, 0), partner - mean
        scale = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / DIM + tl.where(is_query, query_epsilon, key_epsilon))
        x *= scale * _either(is_query, query_weight, key_weight, dims, dims < DIM)
        partner *= scale * _either(is_query, query_weight, key_weight, partners, turning)
        if query_bias is not None:
            x += _either(is_query, query_bias, key_bias, dims, dims < DIM)
            partner += _either(is_query, query_bias, key_bias, partners, turning)
    if rotation is not None:
        angles = rotation + position * (2 * HALF) + dims % HALF
        cos, sin = tl.load(angles, turning, 1), tl.load(angles + HALF, turning, 0)
        x = x * cos + tl.where(dims < HALF, -sin, sin) * partner

    block = tl.load(block_tables + tl.load(table_starts + row) + position // BLOCK_TOKENS).to(tl.int64)
    places, slot = block * 2 * KV_HEADS + heads - QUERY_HEADS, position % BLOCK_TOKENS
    # Attention multiplies a masked value by zero, so a value's NaN is moved into its key, which the mask does hide.
    value_of_key = tl.load(source + KV_HEADS * DIM + dims, live & ~is_query & ~is_value, 0).to(tl.float32)
    keys = tl.where(value_of_key == value_of_key, x, float("nan"))
    values = tl.where(given == given, given, 0)
    kept = tl.clamp(tl.where(is_value, values, keys), -LIMIT, LIMIT, propagate_nan=tl.PropagateNan.ALL)
    if cache.dtype.element_ty == tl.int8:
        mixed = _mix(tl.where(is_query, x, kept), dims, MIX_LEVELS)
        x, kept = mixed * (1 / (1 << MIX_LEVELS)), tl.where(is_value, kept, mixed)
        peaks = tl.max(tl.where(kept == kept, tl.abs(kept), float("inf")), 1, keep_dims=True)
        # No code stands for NaN, so the scale does.
        scales = tl.where(peaks == float("inf"), float("nan"), tl.maximum(peaks * (1 / TOP_CODE), _LEAST_SCALE))
        kept = (tl.div_rn(kept, scales) + _ROUNDER).to(tl.int32, bitcast=True).to(tl.int8)
        is_kept = ~is_query & (heads < QUERY_HEADS + 2 * KV_HEADS)
        tl.store(locate_scales(cache, places, slot, BLOCK_TOKENS, DIM), scales, is_kept)
    tl.store(queries + (row * QUERY_HEADS + heads) * DIM + dims, x, live & is_query)
    tl.store(locate(cache, places, slot, BLOCK_TOKENS, DIM) + dims, kept, live & ~is_query)


def rope_store(qkv: Tensor, attention: Attention, cache: KvCache, rows: Rows) -> Tensor:
    shape, rotation = cache.shape, attention.rotation
    heads = qkv.shape[1] // shape.head_dim
    queries = qkv.new_empty(len(qkv), (heads - 2 * shape.heads) * shape.head_dim)
    norms = [
        field
        for norm in attention.head_norms or (None, None)
        for field in ((norm.weight, norm.bias, float(norm.epsilon)) if norm else (None, None, 0.0))
    ]
    _rope_store[len(qkv), triton.cdiv(heads, _HEADS)](
        *(rows.count, qkv, rows.positions, rows.table_starts, rows.block_tables, rotation, *norms),
        *(cache.data[attention.layer], queries, int8_cache.LIMIT if shape.scaled else torch.finfo(shape.dtype).max),
        *(0 if rotation is None else rotation.shape[1] // 2, heads - 2 * shape.heads, shape.heads, shape.block_tokens),
        *(shape.head_dim, triton.next_power_of_2(shape.head_dim), _HEADS),
        int8_cache.mixed_dims(shape.head_dim).bit_length() - 1,
    )
    return queries


@triton.jit(do_not_specialize=["pool_blocks", "first_layer"])
def _move_blocks(
    pool: tl.tensor,
    pool_blocks: tl.int64,
    first_layer: tl.int32,
    blocks: tl.tensor,
    kv: tl.tensor,
    INWARD: tl.constexpr,
    SIZE: tl.constexpr,
    PIECE: tl.constexpr,
) -> None:
    """SIZE is that of one layer of one block."""
    index, layer = tl.program_id(0).to(tl.int64), tl.program_id(1)
    at = tl.program_id(2) * PIECE + tl.arange(0, PIECE)
    inside = pool + ((first_layer + layer).to(tl.int64) * pool_blocks + tl.load(blocks + index)) * SIZE + at
    outside = kv + (index * tl.num_programs(1) + layer) * SIZE + at
    tl.store(inside if INWARD else outside, tl.load(outside if INWARD else inside, at < SIZE), at < SIZE)


def move_blocks(cache: KvCache, blocks: Tensor, first_layer: int, kv: Tensor, inward: bool) -> None:
    """Scatter `kv`, which is in canonical order, into the pool; or gather it from there."""
    size = kv[0, 0].numel()
    grid = (*kv.shape[:2], triton.cdiv(size, _PIECE))
    _move_blocks[grid](cache.data, cache.data.shape[1], first_layer, blocks, kv, inward, size, _PIECE)
