"""A router's long-lived calls to single workers."""

import asyncio
import itertools
import logging
from collections.abc import AsyncIterator, Callable
from typing import Any

import grpc

from baton.core.errors import Code, RequestError
from baton.core.identity import ModelIdentity
from baton.rpc import wire
from baton.rpc.channels import open_channel
from baton.rpc.outbox import Outbox
from baton.v1.worker_pb2 import DecodeRequest, DecodeResponse, SequenceToken, StartSequence, WatchRequest
from baton.v1.worker_pb2_grpc import DecodeServiceStub, PrefillServiceStub

log = logging.getLogger(__name__)

_RETRY_S = 0.5

Receiver = Callable[[SequenceToken | RequestError], None]


class Link:
    """Keeps one call to a worker open, for ever. `identity` is set while the worker can be used."""

    role: str

    def __init__(self, address: str, vocabulary_digest: str, on_change: Callable[[], None]) -> None:
        self.address = address
        self.identity: ModelIdentity | None = None
        self.load = 0  # what this router has given it and not yet got back
        self._vocabulary_digest = vocabulary_digest
        self._on_change = on_change

    async def run(self) -> None:
        reported = None
        async with open_channel(self.address) as channel:
            while True:
                try:
                    problem = await self._follow(self._call(channel))
                except grpc.aio.AioRpcError as error:
                    unimplemented = error.code() is grpc.StatusCode.UNIMPLEMENTED
                    problem = f"it is not a {self.role} worker" if unimplemented else "it cannot be reached"
                if self.identity or problem != reported:
                    log.warning("not using the %s worker at %s: %s", self.role, self.address, problem)
                reported = problem
                self.drop()
                await asyncio.sleep(_RETRY_S)

    def drop(self) -> None:
        self.identity = None
        self._on_change()

    async def _follow(self, call: Any) -> str:
        """Returns why the call is over."""
        try:
            async for response in call:
                if response.HasField("worker"):
                    if response.worker.vocabulary_digest != self._vocabulary_digest:
                        return "it serves a model with another tokenizer"
                    self.identity = wire.decode_identity(response.worker)
                    log.info("the %s worker at %s is connected", self.role, self.address)
                    self._on_change()
                self._receive(response)
            return "it has ended the call"
        finally:
            call.cancel()

    def _call(self, channel: grpc.aio.Channel) -> Any:
        raise NotImplementedError

    def _receive(self, response: Any) -> None:
        pass


class PrefillLink(Link):
    role = "prefill"

    def _call(self, channel: grpc.aio.Channel) -> Any:
        return PrefillServiceStub(channel).Watch(WatchRequest())


class DecodeLink(Link):
    role = "decode"

    def __init__(self, address: str, vocabulary_digest: str, on_change: Callable[[], None]) -> None:
        super().__init__(address, vocabulary_digest, on_change)
        self._outbox = Outbox(DecodeRequest)
        self._receivers: dict[int, Receiver] = {}
        self._sequence_ids = itertools.count()

    def start(self, start: StartSequence, receiver: Receiver) -> int:
        """Returns the sequence's id. `receiver` gets each token, up to one with a finish reason, or an error."""
        if not self.identity:
            raise self._gone()
        start.id = next(self._sequence_ids)
        self._receivers[start.id] = receiver
        self.load += 1
        self._outbox.edit(start.ByteSize()).starts.append(start)
        return start.id

    def cancel(self, sequence_id: int) -> None:
        if self._forget(sequence_id):
            self._outbox.edit().cancels.append(sequence_id)

    def drop(self) -> None:
        super().drop()
        self._outbox = Outbox(DecodeRequest)
        for sequence_id in list(self._receivers):
            if receiver := self._forget(sequence_id):
                receiver(self._gone())

    def _gone(self) -> RequestError:
        return RequestError(Code.UNAVAILABLE, f"the decode worker at {self.address} went away; try again")

    def _forget(self, sequence_id: int) -> Receiver | None:
        self.load -= sequence_id in self._receivers
        return self._receivers.pop(sequence_id, None)

    def _call(self, channel: grpc.aio.Channel) -> Any:
        async def requests(outbox: Outbox[DecodeRequest]) -> AsyncIterator[DecodeRequest]:
            while True:
                yield await outbox.take()

        return DecodeServiceStub(channel).Decode(requests(self._outbox))

    def _receive(self, response: DecodeResponse) -> None:
        for token in response.tokens:
            if receiver := self._forget(token.id) if token.finish_reason else self._receivers.get(token.id):
                receiver(token)
        for failure in response.failures:
            if receiver := self._forget(failure.id):
                receiver(RequestError(Code(failure.code), failure.message, failure.field))
