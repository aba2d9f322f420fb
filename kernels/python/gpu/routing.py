"""Picks each row's experts, and sorts the pairs of row and expert by expert."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.protocol import Routes

_PAIRS = 1024  # at a time


@triton.jit
def _pick(
    count: tl.tensor,
    scores: tl.tensor,
    picks: tl.tensor,
    shares: tl.tensor,
    RENORMALISE: tl.constexpr,
    ACTIVE: tl.constexpr,
    EXPERTS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    row, experts = tl.program_id(0), tl.arange(0, LANES)
    if row >= tl.load(count):
        return
    x = tl.load(scores + row * EXPERTS + experts, experts < EXPERTS, -float("inf")).to(tl.float32)
    x = tl.where(x == x, x, -float("inf"))  # a broken row must still name experts that exist
    ranks = tl.full([LANES], ACTIVE, tl.int32)
    for rank in range(ACTIVE):
        left = ranks == ACTIVE
        best = tl.max(tl.where(left, x, -float("inf")))
        ranks = tl.where(experts == tl.min(tl.where(left & (x == best), experts, LANES)), rank, ranks)
    weights, picked = tl.exp(x - tl.max(x)), ranks < ACTIVE
    total = tl.sum(tl.where(picked, weights, 0) if RENORMALISE else weights)
    tl.store(picks + row * ACTIVE + ranks, experts, picked)
    tl.store(shares + row * ACTIVE + ranks, weights / total, picked)


@triton.jit
def _sort(
    count: tl.tensor,
    picks: tl.tensor,
    pair_count: tl.tensor,
    sources: tl.tensor,
    starts: tl.tensor,
    places: tl.tensor,
    ACTIVE: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    """A program for each expert counts the pairs of those before it, then lists its own."""
    expert, total = tl.program_id(0), tl.load(count) * ACTIVE
    filled = 0
    for first in range(0, total, PAIRS):
        pairs = first + tl.arange(0, PAIRS)
        filled += tl.sum((tl.load(picks + pairs, pairs < total, expert) < expert).to(tl.int32))
    tl.store(starts + expert, filled)
    for first in range(0, total, PAIRS):
        pairs = first + tl.arange(0, PAIRS)
        own = tl.load(picks + pairs, pairs < total, -1) == expert
        place = filled + tl.cumsum(own.to(tl.int32)) - 1
        tl.store(places + pairs, place, own)
        tl.store(sources + place, pairs // ACTIVE, own)
        filled += tl.sum(own.to(tl.int32))
    if expert == 0:
        tl.store(starts + tl.num_programs(0), total)
        tl.store(pair_count, total)


def route(scores: Tensor, active: int, renormalise: bool, count: Tensor) -> Routes:
    rows, experts = scores.shape
    sizes = ((), (rows * active,), (experts + 1,), (rows, active), (rows, active))
    pair_count, sources, starts, places, picks = (count.new_empty(size) for size in sizes)
    shares = torch.empty_like(places, dtype=torch.float32)
    lanes = triton.next_power_of_2(experts)
    _pick[(rows,)](count, scores, picks, shares, renormalise, active, experts, lanes, num_warps=1)
    _sort[(experts,)](count, picks, pair_count, sources, starts, places, active, _PAIRS)
    return Routes(pair_count, sources, starts, places, shares)
