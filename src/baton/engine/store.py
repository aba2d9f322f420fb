"""The pool's blocks as bytes in canonical order, which is how KV transfer sees them."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from baton.core.layout import Box
from baton.kernels.protocol import Kernels, KvCache

# A payload is only read, so it is not copied just to make it writable.
warnings.filterwarnings("ignore", "The given buffer is not writable", module=__name__)


@dataclass(frozen=True)
class PoolStore:
    """Reads and writes blocks. That is safe while a step is running, as long as the caller holds the blocks."""

    kernels: Kernels
    cache: KvCache
    first_layer: int = 0  # On a rank that has only part of the model, these two say where that part begins.
    first_head: int = 0

    @property
    def box(self) -> Box:
        return Box(
            range(self.first_layer, self.first_layer + self.layers),
            range(self.first_head, self.first_head + self.heads),
        )

    @property
    def layers(self) -> int:
        return self.cache.shape.layers

    @property
    def heads(self) -> int:
        return self.cache.shape.heads

    @property
    def block_bytes(self) -> int:
        return self.cache.shape.block_bytes

    @property
    def device(self) -> torch.device:
        return self.cache.data.device

    def read(self, blocks: Sequence[int], layers: slice) -> bytes:
        return self.kernels.read_blocks(self.cache, blocks, layers).view(torch.uint8).numpy().tobytes()

    def write(self, blocks: Sequence[int], layers: slice, payload: bytes | memoryview) -> None:
        self.scatter(blocks, layers, torch.frombuffer(payload, dtype=torch.uint8))

    def gather(self, blocks: Sequence[int], layers: slice, out: Tensor) -> None:
        self.kernels.read_blocks(self.cache, blocks, layers, self._as_kv(out, blocks, layers))

    def scatter(self, blocks: Sequence[int], layers: slice, payload: Tensor) -> None:
        self.kernels.write_blocks(self.cache, blocks, layers, self._as_kv(payload, blocks, layers))

    def _as_kv(self, payload: Tensor, blocks: Sequence[int], layers: slice) -> Tensor:
        shape = self.cache.shape
        return payload.view(shape.dtype).view(shape.canonical(len(blocks), layers))
