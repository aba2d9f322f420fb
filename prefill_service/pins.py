"""Has the engine compute a prompt's blocks, and holds them for as long as any call is reading them."""

import asyncio
import contextlib
import itertools
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from baton.core.adapters import Adapter
from baton.core.errors import RequestError
from baton.core.request import Goal, Request
from baton.engine.startup import LoadedEngine
from baton.rpc import wire
from baton.v1.kv_transfer_pb2 import TransferRequest

News = Sequence[int] | RequestError  # the next blocks are ready, or never will be
Reader = Callable[[News], None]


@dataclass(eq=False)
class _Pin:
    key: object
    request_id: int
    adding: asyncio.Task[None]
    news: list[News] = field(default_factory=list)
    readers: list[Reader] = field(default_factory=list)


class Pins:
    """Calls for the same tokens share a request, so that each gets every chunk as soon as it is computed."""

    def __init__(self, loaded: LoadedEngine) -> None:
        self._loaded = loaded
        self._request_ids = itertools.count()
        self._pins: dict[int, _Pin] = {}  # by request id
        self._joinable: dict[object, _Pin] = {}

    def __bool__(self) -> bool:
        return bool(self._pins)

    @contextlib.contextmanager
    def holding(self, request: TransferRequest, reader: Reader) -> Iterator[None]:
        key = (array("I", request.tokens).tobytes(), request.cache_salt, request.adapter.digest, request.priority)
        if not (pin := self._joinable.get(key)):
            request_id = next(self._request_ids)
            pin = _Pin(key, request_id, asyncio.create_task(self._add(request_id, request)))
            self._pins[request_id] = self._joinable[key] = pin
        for news in pin.news:
            reader(news)
        pin.readers.append(reader)
        try:
            yield
        finally:
            pin.readers.remove(reader)
            if not pin.readers:
                pin.adding.cancel()
                self._close(self._pins.pop(pin.request_id))
                self._loaded.engine.cancel(pin.request_id)  # the blocks stay as cache

    def tell(self, request_id: int, news: News) -> None:
        if pin := self._pins.get(request_id):
            pin.news.append(news)
            for reader in pin.readers:
                reader(news)
            if isinstance(news, RequestError):
                self._close(pin)

    def fail_all(self, error: RequestError) -> None:
        for request_id in self._pins:
            self.tell(request_id, error)

    def _close(self, pin: _Pin) -> None:
        if self._joinable.get(pin.key) is pin:
            del self._joinable[pin.key]

    async def _add(self, request_id: int, request: TransferRequest) -> None:
        """A task that lasts as long as the pin, so that heartbeats go on while an adapter is read."""
        ref, named = wire.decode_adapter(request.adapter), request.HasField("adapter")
        try:
            async with self._loaded.adapters.holding(ref) if named else contextlib.nullcontext() as adapter:
                self._loaded.engine.add(_for_kv(request_id, request, adapter))
                await asyncio.Future()
        except RequestError as error:
            self.tell(request_id, error)


def _for_kv(request_id: int, request: TransferRequest, adapter: Adapter | None) -> Request:
    return Request(
        request_id,
        list(request.tokens),
        goal=Goal.FILL_KV,
        cache_salt=request.cache_salt,
        priority=request.priority,
        adapter=adapter,
        tenant=request.claim.tenant,
        weight=wire.decode_weight(request.claim),
    )
