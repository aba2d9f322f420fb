"""Slots of memory on the pool's device, through which parcels pass. This is the only memory that NIXL sees."""

import asyncio
import contextlib

import torch
from torch import Tensor

from baton.kv_transfer.frames import BlockStore

SLOTS = 8
# A slot is small enough to stay in a CPU's cache, or large enough to outweigh a GPU's launch overhead.
_SLOT_BYTES = {"cpu": 4 << 20, "cuda": 16 << 20}
_ROW_WORDS = 509  # a prime, so that no stride of the KV lines up with the columns


class StagingBuffer:
    def __init__(self, store: BlockStore) -> None:
        self.slot_bytes = max(_SLOT_BYTES[store.device.type], store.block_bytes // store.layers)
        self.memory = torch.empty(SLOTS * self.slot_bytes, dtype=torch.uint8, device=store.device)
        self._free: list[Tensor] = list(self.memory.split(self.slot_bytes))
        self._free_count = asyncio.Semaphore(SLOTS)
        self._stream = torch.cuda.Stream(priority=-1) if self.memory.is_cuda else None  # it runs beside the steps

    @property
    def exhausted(self) -> bool:
        return self._free_count.locked()

    async def take(self) -> Tensor:
        await self._free_count.acquire()
        return self._free.pop()

    def give_back(self, slot: Tensor) -> None:
        self._free.append(slot)
        self._free_count.release()

    def sums(self, payload: Tensor) -> bytes:
        """Returns a summary of a parcel to checksum, so that the parcel itself need not leave its device.

        The parcel's 64-bit words are laid out in rows. The summary is each row's sum, each column's, and the words
        left over. Damage goes unseen only if it cancels out in every row and column, which takes four words or more.
        """
        with torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext():
            words = payload.view(torch.int64)
            whole = len(words) - len(words) % _ROW_WORDS
            grid = words[:whole].view(-1, _ROW_WORDS)
            return torch.cat([grid.sum(1), grid.sum(0), words[whole:]]).cpu().numpy().tobytes()
