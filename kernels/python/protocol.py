"""What a back end must compute.

Tensors are allocated for the largest step. A `count`, itself a tensor, says how many of their rows are live, so a
back end can record the calls once and replay them for steps of any size.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal, Protocol, TypeVar

import torch
from torch import Tensor

from baton.kernels.int8_cache import SCALE_BYTES
from baton.kernels.quantized import Packing, Quantized

T = TypeVar("T")
Activation = Literal["silu", "gelu"]  # gelu in its tanh form
RANK_GRAIN = 16  # a back end may pad a factor's sides to a multiple of this


@dataclass(frozen=True)
class LowRank:
    """Slots for adapters of one weight. Each adds `scale * x @ a.T @ b.T` to each part of the weight's outputs."""

    factors: Tensor  # [slots, parts, room]: a and b, in the back end's own layout
    ranks: Tensor  # [slots, parts] int32; 0 leaves the part alone
    scales: Tensor  # [slots, parts] float32
    bounds: Tensor  # [parts + 1] int32: where each part's outputs begin
    widths: tuple[int, ...]  # how many each has
    depth: int
    max_rank: int  # a multiple of the grain

    @staticmethod
    def room(max_rank: int, widths: Sequence[int], depth: int) -> int:
        return padded(max_rank) * (depth + padded(max(widths)))

    @classmethod
    def allocate(
        cls, slots: int, max_rank: int, widths: Sequence[int], depth: int, dtype: torch.dtype, device: torch.device
    ) -> "LowRank":
        return cls(
            torch.empty(slots, len(widths), cls.room(max_rank, widths, depth), dtype=dtype, device=device),
            torch.zeros(slots, len(widths), dtype=torch.int32, device=device),
            torch.zeros(slots, len(widths), device=device),
            torch.tensor([0, *itertools.accumulate(widths)], dtype=torch.int32, device=device),
            *(tuple(widths), depth, padded(max_rank)),
        )


@dataclass(frozen=True)
class Matrix:
    """A weight of shape [columns, depth], in the back end's own layout."""

    data: Tensor
    columns: int
    depth: int
    dtype: torch.dtype  # of its numbers; or if it is packed, of those of the model's other weights
    bias: Tensor | None = None  # [columns]
    packing: Packing | None = None
    low_rank: LowRank | None = None  # which `linear` ignores


@dataclass(frozen=True)
class Norm:
    """Root-mean-square normalisation, or with a bias, layer normalisation. Both tensors are float32."""

    weight: Tensor
    epsilon: float
    bias: Tensor | None = None


@dataclass(frozen=True)
class Attention:
    """How one layer attends."""

    layer: int
    scale: float
    rotation: Tensor | None  # [position, a head's first dimensions that turn]: cosines, then sines
    head_norms: tuple[Norm, Norm] | None = None  # for each query and each key, before it turns
    window: int = 0  # how many positions a row sees, its own included; 0 for all
    cap: float = 0  # scores become cap * tanh(score / cap); 0 for none


@dataclass(frozen=True)
class Routes:
    """Each row, once for each of its experts. These pairs are sorted by expert. All int32 but `shares`."""

    count: Tensor  # of pairs
    sources: Tensor  # [pairs]: each pair's row
    starts: Tensor  # [experts + 1]: where each expert's pairs begin
    places: Tensor  # [rows, active]: each row's pairs, best first
    shares: Tensor  # [rows, active]: their weights


@dataclass(frozen=True)
class KvShape:
    layers: int
    heads: int
    block_tokens: int
    head_dim: int
    dtype: torch.dtype

    @property
    def scaled(self) -> bool:
        """Whether it holds codes and scales, as int8_cache.py describes."""
        return self.dtype == torch.int8

    @property
    def head(self) -> tuple[int, ...]:
        """One head's keys or values in a block: [token, dim]. If scaled it is flat, and each token's scale follows."""
        if self.scaled:
            return (self.block_tokens * (self.head_dim + SCALE_BYTES),)
        return self.block_tokens, self.head_dim

    @property
    def block_bytes(self) -> int:
        return math.prod(self.canonical(1, slice(None))) * self.dtype.itemsize

    def canonical(self, blocks: int, layers: slice) -> tuple[int, ...]:
        """The shape of blocks in transit: [block, layer, key or value, head], then `head`."""
        return blocks, len(range(self.layers)[layers]), 2, self.heads, *self.head


@dataclass(frozen=True)
class KvCache:
    """The pool's memory, in the back end's own layout."""

    data: Tensor
    shape: KvShape


@dataclass(frozen=True)
class Groups:
    """The rows, sorted by their adapter's slot. Both int32."""

    order: Tensor  # [rows]
    starts: Tensor  # [slots + 1]: where each slot's rows begin in it. Those before the first have no adapter


@dataclass(frozen=True)
class Rows:
    """Where each row of a step stands. All int32."""

    count: Tensor
    positions: Tensor  # [rows]
    table_starts: Tensor  # [rows], where the row's sequence begins in block_tables
    block_tables: Tensor  # the block ids of the step's sequences, end to end
    groups: Groups | None = None  # None if no row has an adapter


@dataclass(frozen=True)
class SamplingRows:
    """How to sample each row. All [rows] unless they say otherwise."""

    temperatures: Tensor  # float32; 0 is greedy
    top_ps: Tensor  # float32
    min_ps: Tensor  # float32
    top_ks: Tensor  # int32; 0 is off
    seeds: Tensor  # int64, read as unsigned
    choices: Tensor  # int32
    logprob_counts: Tensor  # int32: how many of the likeliest tokens to report, or -1 for no logprobs at all
    targets: Tensor  # int32: the token to report instead of choosing one, or -1


@dataclass(frozen=True)
class LogitEdits:
    """Changes to each row's logits, which sampling sees and logprobs do not."""

    counts: Tensor  # [rows] int32: how many of the row's edits are live; no token has two
    tokens: Tensor  # [rows, most edits] int32
    penalties: Tensor  # likewise, float32: divides a positive logit and multiplies a negative one
    offsets: Tensor  # likewise, float32: is then added
    masked: Tensor  # [rows] int32: whether the row's mask is live
    masks: Tensor  # [rows, vocab / 8 rounded up] uint8: a bit for each token that is allowed, lowest first

    @classmethod
    def allocate(cls, rows: int, most_edits: int, vocab: int, device: torch.device) -> "LogitEdits":
        """On the host. Steps use so little of them that a GPU reads them there, over the bus."""
        new = partial(torch.empty, dtype=torch.int32, pin_memory=device.type == "cuda")
        penalties, offsets = (new(rows, most_edits, dtype=torch.float32) for _ in range(2))
        masks = new(rows, -(-vocab // 8), dtype=torch.uint8)
        return cls(new(rows).zero_(), new(rows, most_edits), penalties, offsets, new(rows).zero_(), masks)


def padded(size: int) -> int:
    return -(-size // RANK_GRAIN) * RANK_GRAIN


def cache_for_float32(weights: torch.dtype) -> torch.dtype:
    """Under float32 activations, float16 serves the cache better than bfloat16: its rounding is 8 times finer."""
    return torch.float32 if weights == torch.float32 else torch.float16


class Kernels(Protocol):
    """Activations are [rows, width]: float32 on the CPU back ends, and of the weights' type on the GPU's."""

    device: torch.device  # of every tensor but weights that are being taken in, blocks in transit, and LogitEdits
    numerics: str  # back ends that agree on this give the same bits, if they are exact
    exact: bool  # whether a row's result is independent of the rest of its step
    pads: bool  # whether rows that are not live cost time

    def matrix(
        self, columns: int, depth: int, dtype: torch.dtype, load: Callable[[], Tensor], bias: Tensor | None = None
    ) -> Matrix:
        """Take in a weight. `load` is not called if another worker on this host has already done so."""

    def packed_matrix(
        self,
        columns: int,
        depth: int,
        dtype: torch.dtype,
        packing: Packing,
        load: Callable[[], Quantized],
        bias: Tensor | None = None,
    ) -> Matrix:
        """Likewise, a quantized one. It stays packed, and serves wherever another matrix does."""

    def write_factors(self, a: Tensor, b: Tensor, room: Tensor) -> None:
        """Lay [rank, depth] and [outputs, rank] out in `LowRank.factors[slot, part]`, after the steps in flight."""

    def activation_dtype(self, weights: torch.dtype) -> torch.dtype: ...

    def cache_dtype(self, weights: torch.dtype) -> torch.dtype:
        """Also that of adapters' factors."""

    def kv_cache(self, shape: KvShape, blocks: int) -> KvCache:
        """Reserve a pool. On the host, its pages cost nothing until they are written."""

    def read_blocks(self, cache: KvCache, blocks: Sequence[int], layers: slice, out: Tensor | None = None) -> Tensor:
        """Copy blocks out in canonical order: to the host, or into `out`, which is on the device."""

    def write_blocks(self, cache: KvCache, blocks: Sequence[int], layers: slice, kv: Tensor) -> None:
        """The inverse, from the host or the device. Both may run beside a step, and have finished when they return."""

    def capture(self, compute: Callable[[], T]) -> Callable[[], T]:
        """Return an equivalent of `compute`, which may do nothing but call the operations below."""

    def exchange(self, x: Tensor, width: int, count: Tensor, fill: Callable[[Tensor, Tensor], object]) -> Tensor:
        """Have `fill(x, out)` compute [rows, width] of x's type, with torch and collectives, on at least the live rows.

        Back ends of one kind give it the same number of rows.
        """

    def embed(
        self, ids: Tensor, table: Matrix, count: Tensor, scale: float = 1, residual: Tensor | None = None
    ) -> Tensor:
        """Here and below, a residual is added to the result."""

    def linear(self, x: Tensor, weight: Matrix, count: Tensor, residual: Tensor | None = None) -> Tensor:
        """It may overwrite the residual."""

    def add_low_rank(self, x: Tensor, low_rank: LowRank, groups: Groups, out: Tensor) -> Tensor:
        """Add to `out`, in place, what each row's adapter makes of x. Other rows are not touched."""

    def norm(self, x: Tensor, norm: Norm, count: Tensor, residual: Tensor | None = None) -> Tensor: ...

    def activate(self, x: Tensor, activation: Activation, gated: bool, count: Tensor) -> Tensor:
        """If gated, the activation of each row's first half, times its second half."""

    def soft_cap(self, x: Tensor, cap: float, count: Tensor) -> Tensor:
        """cap * tanh(x / cap). It may overwrite x."""

    def select(self, x: Tensor, indices: Tensor, count: Tensor) -> Tensor:
        """x[indices]."""

    def route(self, scores: Tensor, active: int, renormalise: bool, count: Tensor) -> Routes:
        """Pick each row's best experts, ties to the lower. Their shares are a softmax: over them if renormalised."""

    def expert_linear(self, x: Tensor, weights: Sequence[Matrix], routes: Routes) -> Tensor:
        """x has a row for each pair, which meets its own expert's weight."""

    def combine(self, x: Tensor, routes: Routes, count: Tensor, residual: Tensor | None = None) -> Tensor:
        """Add up each row's pairs, by their shares."""

    def rope_store(self, qkv: Tensor, attention: Attention, cache: KvCache, rows: Rows) -> Tensor:
        """Normalise and rotate queries and keys, store keys and values, and return the queries.

        For a scaled cache, both are mixed as well. A NaN in a key or a value must reach every row that attends to it,
        so that its request fails, and no earlier row, whose blocks other requests may share.
        """

    def attend(self, queries: Tensor, attention: Attention, cache: KvCache, rows: Rows) -> Tensor:
        """Attend to the cache, each row up to its own position."""

    def sample(
        self, logits: Tensor, sampleable: int, sampling: SamplingRows, edits: LogitEdits, rows: Rows, width: int
    ) -> tuple[Tensor, Tensor]:
        """Choose among the first `sampleable` ids.

        Returns token ids and their logprobs, both [rows, width]: the chosen token, then the likeliest ones.
        A row's first logprob is NaN if any of its logits is not finite, even if it asked for no logprobs. Its token
        is then void, but still an id that the next step can embed.
        """
