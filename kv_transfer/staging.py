"""Memory on the pool's device, through which parcels pass in canonical order. NIXL sees no other."""

import asyncio
import contextlib

import torch
from torch import Tensor

from baton.kv_transfer.frames import BlockStore

SLOTS = 8
_SLOT_BYTES = {"cpu": 4 << 20, "cuda": 16 << 20}  # what stays in a CPU's cache; what outweighs a GPU's launches
_ROW_WORDS = 509  # a prime, so that no stride of the KV lines up with the columns


class StagingBuffer:
    def __init__(self, store: BlockStore) -> None:
        self.slot_bytes = max(_SLOT_BYTES[store.device.type], store.block_bytes // store.layers)
        self.memory = torch.empty(SLOTS * self.slot_bytes, dtype=torch.uint8, device=store.device)
        self._free: list[Tensor] = list(self.memory.split(self.slot_bytes))
        self._vacancies = asyncio.Semaphore(SLOTS)
        self._stream = torch.cuda.Stream(priority=-1) if self.memory.is_cuda else None  # beside the steps

    @property
    def exhausted(self) -> bool:
        return self._vacancies.locked()

    async def take(self) -> Tensor:
        await self._vacancies.acquire()
        return self._free.pop()

    def give_back(self, slot: Tensor) -> None:
        self._free.append(slot)
        self._vacancies.release()

    def sums(self, payload: Tensor) -> bytes:
        """What a parcel's checksum is taken of, so that the parcel itself need not leave its device.

        Its 64-bit words are laid out in rows. These are each row's sum, each column's, and the words left over.
        Damage goes unseen only if it cancels out in every row and every column, which takes four words or more.
        """
        with torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext():
            words = payload.view(torch.int64)
            whole = len(words) - len(words) % _ROW_WORDS
            grid = words[:whole].view(-1, _ROW_WORDS)
            return torch.cat([grid.sum(1), grid.sum(0), words[whole:]]).cpu().numpy().tobytes()
