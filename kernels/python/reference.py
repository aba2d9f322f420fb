"""The operations in plain torch: the oracle for other back ends, and the fallback where nothing could be compiled."""

import itertools
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from baton.kernels.protocol import KvCache, KvShape, LogitEdits, Matrix, Rows, SamplingRows

T = TypeVar("T")


class ReferenceKernels:
    """See `Kernels`. Results hold the live rows only."""

    numerics = "reference"
    exact = False

    def matrix(self, columns: int, depth: int, dtype: torch.dtype, load: Callable[[], Tensor]) -> Matrix:
        return Matrix(load().to(dtype), columns, depth)

    def kv_cache(self, shape: KvShape, blocks: int) -> KvCache:
        size = (blocks, shape.layers, 2, shape.heads, shape.block_tokens, shape.head_dim)
        return KvCache(torch.empty(size, dtype=shape.dtype), shape)

    def read_blocks(self, cache: KvCache, blocks: Sequence[int], layers: slice) -> Tensor:
        return cache.data[list(blocks), layers].contiguous()

    def write_blocks(self, cache: KvCache, blocks: Sequence[int], layers: slice, kv: Tensor) -> None:
        cache.data[list(blocks), layers] = kv

    def capture(self, compute: Callable[[], T]) -> Callable[[], T]:
        return compute

    def embed(self, token_ids: Tensor, table: Matrix, count: Tensor) -> Tensor:
        return table.data[token_ids[:count]].float()

    def linear(self, x: Tensor, weight: Matrix, count: Tensor, residual: Tensor | None = None) -> Tensor:
        product = F.linear(x[:count], weight.data.float())
        return product if residual is None else product + residual[:count]

    def norm(self, x: Tensor, weight: Tensor, epsilon: float, count: Tensor) -> Tensor:
        return F.rms_norm(x[:count], weight.shape, weight, epsilon)

    def gate(self, x: Tensor, count: Tensor) -> Tensor:
        gate, up = x[:count].chunk(2, dim=1)
        return F.silu(gate) * up

    def select(self, x: Tensor, indices: Tensor, count: Tensor) -> Tensor:
        return x[indices[:count]]

    def rope_store(self, qkv: Tensor, rotation: Tensor, cache: KvCache, layer: int, rows: Rows) -> Tensor:
        shape, positions = cache.shape, rows.positions[: rows.count]
        heads = qkv[: rows.count].unflatten(1, (-1, shape.head_dim))
        cos, sin = rotation[positions, None].chunk(2, dim=-1)
        first, second = heads[:, : -shape.heads].chunk(2, dim=-1)
        rotated = torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)

        kv = torch.stack([rotated[:, -shape.heads :], heads[:, -shape.heads :]], dim=1)
        limit = torch.finfo(shape.dtype).max
        blocks = rows.block_tables[rows.table_starts[: rows.count] + positions // shape.block_tokens]
        cache.data[:, layer][blocks, :, :, positions % shape.block_tokens] = kv.clamp(-limit, limit).to(shape.dtype)
        return rotated[:, : -shape.heads].flatten(1)

    def attend(self, queries: Tensor, scale: float, cache: KvCache, layer: int, rows: Rows) -> Tensor:
        out = torch.empty_like(queries[: rows.count])
        starts = rows.table_starts[: rows.count].tolist()
        for start, group in itertools.groupby(range(len(starts)), starts.__getitem__):
            members = list(group)
            positions = rows.positions[members]
            context = int(positions.max()) + 1
            blocks = rows.block_tables[start : start + -(-context // cache.shape.block_tokens)]
            keys, values = cache.data[blocks, layer].permute(1, 2, 0, 3, 4).flatten(2, 3)[:, :, :context].float()
            heads = queries[members].unflatten(1, (-1, cache.shape.head_dim)).transpose(0, 1)
            visible = torch.arange(context) <= positions[:, None]
            mixed = F.scaled_dot_product_attention(heads, keys, values, visible, scale=scale, enable_gqa=True)
            out[members] = mixed.transpose(0, 1).flatten(1)
        return out

    def sample(
        self, logits: Tensor, sampleable: int, sampling: SamplingRows, edits: LogitEdits, rows: Rows, width: int
    ) -> tuple[Tensor, Tensor]:
        logits = logits[: rows.count]
        tokens = torch.zeros(len(logits), width, dtype=torch.int32)
        for row, scores in enumerate(logits[:, :sampleable]):
            if sampling.logprob_counts[row] > 0:
                tokens[row, 1 : 1 + sampleable] = _rank(scores)[1][: width - 1]
            if sampling.targets[row] >= 0:
                tokens[row, 0] = sampling.targets[row]
                continue
            ranked, order = _rank(_edit(logits[row], edits, row)[:sampleable])
            if sampling.temperatures[row] == 0:
                tokens[row, 0] = order[0]
                continue
            scaled = _filter((ranked - ranked[0]).double() / sampling.temperatures[row], sampling, row)
            counters = (sampling.seeds[row], sampling.choices[row], rows.positions[row])
            noise = _gumbel([int(counter) for counter in counters], order[: len(scaled)])
            tokens[row, 0] = order[(scaled + noise).argmax()]
        return tokens, logits.log_softmax(1).gather(1, tokens.long()).nan_to_num(-9999).clamp(min=-9999)


def _rank(scores: Tensor) -> tuple[Tensor, Tensor]:
    return scores.nan_to_num(-torch.inf, neginf=-torch.inf).sort(descending=True, stable=True)


def _edit(logits: Tensor, edits: LogitEdits, row: int) -> Tensor:
    tokens, penalties, offsets = (t[row, : edits.counts[row]] for t in (edits.tokens, edits.penalties, edits.offsets))
    old, logits = logits[tokens], logits.clone()
    logits[tokens] = torch.where(old > 0, old / penalties, old * penalties) + offsets
    if edits.masked[row]:
        logits[np.unpackbits(edits.masks[row].numpy(), count=len(logits), bitorder="little") == 0] = -torch.inf
    return logits


def _filter(scaled: Tensor, sampling: SamplingRows, row: int) -> Tensor:
    """Cut sorted logits, of which the first is 0, by top-k, then top-p, then min-p."""
    scaled = scaled[: int(sampling.top_ks[row]) or None]
    probabilities = scaled.softmax(0)
    keep = (probabilities.cumsum(0) - probabilities < sampling.top_ps[row]) & (scaled.exp() >= sampling.min_ps[row])
    return scaled[: max(1, int(keep.sum()))]


def _mix(state: NDArray[np.uint64], counter: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's step, as in sample.h."""
    z = state + (counter + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ z >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ z >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return z ^ z >> np.uint64(31)


def _gumbel(counters: list[int], token_ids: Tensor) -> Tensor:
    key = np.zeros(1, np.uint64)
    for counter in counters:
        key = _mix(key, np.array([counter % 2**64], np.uint64))
    uniform = ((_mix(key, token_ids.numpy().astype(np.uint64)) >> np.uint64(41)) + 0.5) / 2**23
    return torch.from_numpy(-np.log(-np.log(uniform)))
