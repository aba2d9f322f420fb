"""Reads LoRA adapters when sequences ask for them, and keeps the most recently used in host memory."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from baton.core.adapters import AdapterRef, AdapterSlots
from baton.core.errors import Code, RequestError, StartupError, first_line
from baton.engine.config import EngineConfig
from baton.models.adapter_reading import read_adapter
from baton.models.adapter_weights import AdapterWeights
from baton.models.config import ModelConfig

log = logging.getLogger(__name__)

_READERS = 2


class AdapterCache:
    """Belongs to one event loop. An adapter that is in memory, or is being read, holds one of its slots."""

    def __init__(self, config: EngineConfig, model: ModelConfig) -> None:
        self._config = config
        self._model = model
        self._disk_readers = ThreadPoolExecutor(_READERS, "baton-adapters")
        # Downloads have their own threads, so that a local folder never waits behind the hub.
        self._hub_readers = ThreadPoolExecutor(_READERS, "baton-downloads")
        self._reads: dict[AdapterRef, asyncio.Future[AdapterWeights]] = {}
        self._weights: dict[str, AdapterWeights] = {}  # by digest
        self._slots = AdapterSlots(max(config.max_cpu_loras, config.max_loras))
        self._queue = asyncio.Lock()  # Later callers wait behind one that needs a slot, so it cannot starve.
        self._released = asyncio.Event()

    @contextlib.asynccontextmanager
    async def holding(self, ref: AdapterRef) -> AsyncIterator[AdapterWeights]:
        """Keeps an adapter in memory. The weights carry the caller's `ref`, by which a prefill worker may read them."""
        if not self._config.enable_lora:
            raise _refusal("this worker serves no adapters; start every worker with --enable-lora")
        async with self._queue:
            while not self._slots.has_room_for(ref.digest):
                self._released.clear()
                await self._released.wait()
            self._slots.acquire(ref.digest)
        try:
            weights = self._weights.get(ref.digest) or await asyncio.shield(self._shared_read(ref))
            yield replace(weights, ref=ref)
        finally:
            self._release(ref)

    def _shared_read(self, ref: AdapterRef) -> asyncio.Future[AdapterWeights]:
        """Callers share one read. It goes on if they are cancelled, so it holds the slot too."""
        if ref not in self._reads:
            for digest in self._weights.keys() - set(self._slots.resident):
                del self._weights[digest]
            self._slots.acquire(ref.digest)
            readers = self._hub_readers if ref.revision else self._disk_readers
            self._reads[ref] = asyncio.get_running_loop().run_in_executor(readers, self._read, ref)
            self._reads[ref].add_done_callback(lambda _: self._finish_read(ref))
        return self._reads[ref]

    def _read(self, ref: AdapterRef) -> AdapterWeights:
        try:
            return read_adapter(ref, self._model, self._config.max_lora_rank)
        except StartupError as error:
            log.warning("%s", error)
            # The client must not see the error, which names a path and may quote the file that is now there.
            message = "a worker cannot read the adapter: its files are gone, or have changed since it was loaded"
            raise _refusal(f"{message}; the worker's log tells more") from None
        except Exception as error:  # An error such as a lack of memory should fail only this adapter's sequences.
            log.exception("the adapter %r cannot be read", ref.source)
            raise RequestError(Code.INTERNAL, f"a worker cannot read the adapter: {first_line(error)}") from None

    def _finish_read(self, ref: AdapterRef) -> None:
        read = self._reads.pop(ref)
        if not read.exception():
            self._weights.setdefault(ref.digest, read.result())
        self._release(ref)

    def _release(self, ref: AdapterRef) -> None:
        self._slots.release(ref.digest)
        self._released.set()


def _refusal(message: str) -> RequestError:
    return RequestError(Code.FAILED_PRECONDITION, message, "model", "ADAPTER_UNAVAILABLE")
