"""Reads adapters as sequences ask for them, and keeps the latest in host memory."""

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
    """For one event loop. An adapter in memory, or on its way there, has a place, which it keeps as it would a slot."""

    def __init__(self, config: EngineConfig, model: ModelConfig) -> None:
        self._config = config
        self._model = model
        self._disk = ThreadPoolExecutor(_READERS, "baton-adapters")
        self._hub = ThreadPoolExecutor(_READERS, "baton-downloads")  # so that folders never wait behind the hub
        self._readings: dict[AdapterRef, asyncio.Future[AdapterWeights]] = {}
        self._weights: dict[str, AdapterWeights] = {}  # by digest
        self._places = AdapterSlots(max(config.max_cpu_loras, config.max_loras))
        self._queue = asyncio.Lock()  # later callers wait behind one that needs a place, so it cannot starve
        self._released = asyncio.Event()

    @contextlib.asynccontextmanager
    async def holding(self, ref: AdapterRef) -> AsyncIterator[AdapterWeights]:
        """The weights bear this `ref`, by which a prefill worker may have to read them."""
        if not self._config.enable_lora:
            raise _refusal("this worker serves no adapters; start every worker with --enable-lora")
        async with self._queue:
            while not self._places.has_room_for(ref.digest):
                self._released.clear()
                await self._released.wait()
            self._places.acquire(ref.digest)
        try:
            yield replace(self._weights.get(ref.digest) or await asyncio.shield(self._reading(ref)), ref=ref)
        finally:
            self._release(ref)

    def _reading(self, ref: AdapterRef) -> asyncio.Future[AdapterWeights]:
        """Callers share one. It goes on if they are cancelled, so it holds the place too."""
        if ref not in self._readings:
            for digest in self._weights.keys() - set(self._places.resident):
                del self._weights[digest]
            self._places.acquire(ref.digest)
            lane = self._hub if ref.revision else self._disk
            self._readings[ref] = asyncio.get_running_loop().run_in_executor(lane, self._read, ref)
            self._readings[ref].add_done_callback(lambda _: self._end_reading(ref))
        return self._readings[ref]

    def _read(self, ref: AdapterRef) -> AdapterWeights:
        try:
            return read_adapter(ref, self._model, self._config.max_lora_rank)
        except StartupError as error:
            log.warning("%s", error)
            # Its words name a path, and may quote whatever now lies there.
            message = "a worker cannot read the adapter: its files are gone, or have changed since it was loaded"
            raise _refusal(f"{message}; the worker's log tells more") from None
        except Exception as error:  # such as a lack of memory. It need harm no sequence but this adapter's
            log.exception("the adapter %r cannot be read", ref.source)
            raise RequestError(Code.INTERNAL, f"a worker cannot read the adapter: {first_line(error)}") from None

    def _end_reading(self, ref: AdapterRef) -> None:
        if not (reading := self._readings.pop(ref)).exception():
            self._weights.setdefault(ref.digest, reading.result())
        self._release(ref)

    def _release(self, ref: AdapterRef) -> None:
        self._places.release(ref.digest)
        self._released.set()


def _refusal(message: str) -> RequestError:
    return RequestError(Code.FAILED_PRECONDITION, message, "model", "ADAPTER_UNAVAILABLE")
