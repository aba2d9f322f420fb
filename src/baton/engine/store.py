"""The pool's blocks as bytes in canonical order, which is how KV transfer sees them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from baton.kernels.protocol import Kernels, KvCache


@dataclass(frozen=True)
class PoolStore:
    """Safe beside a running step, as long as the caller holds the blocks."""

    kernels: Kernels
    cache: KvCache

    @property
    def layers(self) -> int:
        return self.cache.shape.layers

    @property
    def heads(self) -> int:
        return self.cache.shape.heads

    @property
    def block_bytes(self) -> int:
        return self.cache.shape.block_bytes

    def read(self, blocks: Sequence[int], layers: slice) -> bytes:
        return self.kernels.read_blocks(self.cache, blocks, layers).view(torch.uint8).numpy().tobytes()

    def write(self, blocks: Sequence[int], layers: slice, payload: bytes) -> None:
        shape = self.cache.shape
        kv = torch.frombuffer(bytearray(payload), dtype=shape.dtype)
        kv = kv.view(len(blocks), -1, 2, shape.heads, shape.block_tokens, shape.head_dim)
        self.kernels.write_blocks(self.cache, blocks, layers, kv)
