"""Operations on one row at a time. They compute in float32, and round once.

Only those that follow indices read the row count. For the rest, waiting for it would cost more than the padding does.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.protocol import Activation, Norm

_PIECE = 1024  # of a row, for one program


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Triton's interpreter has none."""
    falling = tl.exp(-2 * tl.abs(x))
    return tl.where(x < 0, falling - 1, 1 - falling) / (1 + falling)


@triton.jit
def _piece(WIDTH: tl.constexpr, PIECE: tl.constexpr) -> tl.tensor:
    """This program's row and columns, and which of those exist."""
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * PIECE + tl.arange(0, PIECE)
    return row, columns, columns < WIDTH


def _pieces(out: Tensor) -> tuple[int, int]:
    return len(out), triton.cdiv(out.shape[1], _PIECE)


@triton.jit
def _gather(
    count: tl.tensor,
    table: tl.tensor,
    indices: tl.tensor,
    scale: tl.float32,
    residual: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    PIECE: tl.constexpr,
) -> None:
    row, columns, live = _piece(WIDTH, PIECE)
    if row >= tl.load(count):
        return
    x = tl.load(table + tl.load(indices + row).to(tl.int64) * WIDTH + columns, live).to(tl.float32) * scale
    if residual is not None:
        x += tl.load(residual + row * WIDTH + columns, live)
    tl.store(out + row * WIDTH + columns, x, live)


def gather(table: Tensor, indices: Tensor, count: Tensor, scale: float = 1, residual: Tensor | None = None) -> Tensor:
    out = table.new_empty(len(indices), table.shape[1])
    _gather[_pieces(out)](count, table, indices, float(scale), residual, out, out.shape[1], _PIECE)
    return out


@triton.jit
def _norm(
    rows: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    epsilon: tl.float32,
    residual: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    PIECE: tl.constexpr,
) -> None:
    row, columns, live = _piece(WIDTH, PIECE)
    x = tl.load(rows + row * WIDTH + columns, live, 0).to(tl.float32)
    scales = tl.load(weight + columns, live, 0)
    if bias is not None:
        x = tl.where(live, x - tl.sum(x) / WIDTH, 0)
    x = x * tl.rsqrt(tl.sum(x * x) / WIDTH + epsilon) * scales
    if bias is not None:
        x += tl.load(bias + columns, live)
    if residual is not None:
        x += tl.load(residual + row * WIDTH + columns, live)
    tl.store(out + row * WIDTH + columns, x, live)


def norm(x: Tensor, norm: Norm, residual: Tensor | None) -> Tensor:
    out, whole = torch.empty_like(x), triton.next_power_of_2(x.shape[1])
    settings = (norm.weight, norm.bias, float(norm.epsilon))
    _norm[(len(x),)](x, *settings, residual, out, x.shape[1], whole, num_warps=min(16, max(4, whole // 512)))
    return out


@triton.jit
def _activate(
    rows: tl.tensor,
    out: tl.tensor,
    GELU: tl.constexpr,
    GATED: tl.constexpr,
    WIDTH: tl.constexpr,
    PIECE: tl.constexpr,
) -> None:
    row, columns, live = _piece(WIDTH, PIECE)
    gates = rows + row * (2 * WIDTH if GATED else WIDTH) + columns
    x = tl.load(gates, live).to(tl.float32)
    # (1 + tanh(u)) / 2 is sigmoid(2u), and the factor is 2 * sqrt(2 / pi).
    x *= tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x) if GELU else x)
    if GATED:
        x *= tl.load(gates + WIDTH, live)
    tl.store(out + row * WIDTH + columns, x, live)


def activate(x: Tensor, activation: Activation, gated: bool) -> Tensor:
    out = x.new_empty(len(x), x.shape[1] // (1 + gated))
    _activate[_pieces(out)](x, out, activation == "gelu", gated, out.shape[1], _PIECE)
    return out


@triton.jit
def _soft_cap(rows: tl.tensor, cap: tl.float32, out: tl.tensor, WIDTH: tl.constexpr, PIECE: tl.constexpr) -> None:
    row, columns, live = _piece(WIDTH, PIECE)
    x = tl.load(rows + row * WIDTH + columns, live).to(tl.float32)
    tl.store(out + row * WIDTH + columns, cap * tanh(x / cap), live)


def soft_cap(x: Tensor, cap: float) -> Tensor:
    """In float32, because capping crowds the best logits together and 16 bits would tie them."""
    out = torch.empty_like(x, dtype=torch.float32)
    _soft_cap[_pieces(out)](x, float(cap), out, out.shape[1], _PIECE)
    return out


@triton.jit
def _combine(
    count: tl.tensor,
    pairs: tl.tensor,
    places: tl.tensor,
    shares: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    ACTIVE: tl.constexpr,
    WIDTH: tl.constexpr,
    PIECE: tl.constexpr,
) -> None:
    row, columns, live = _piece(WIDTH, PIECE)
    if row >= tl.load(count):
        return
    total = tl.zeros([PIECE], tl.float32)
    for rank in tl.static_range(ACTIVE):
        place = tl.load(places + row * ACTIVE + rank).to(tl.int64)
        total += tl.load(shares + row * ACTIVE + rank) * tl.load(pairs + place * WIDTH + columns, live)
    if residual is not None:
        total += tl.load(residual + row * WIDTH + columns, live)
    tl.store(out + row * WIDTH + columns, total, live)


def combine(x: Tensor, places: Tensor, shares: Tensor, count: Tensor, residual: Tensor | None) -> Tensor:
    out = x.new_empty(len(places), x.shape[1])
    _combine[_pieces(out)](count, x, places, shares, residual, out, places.shape[1], out.shape[1], _PIECE)
    return out
