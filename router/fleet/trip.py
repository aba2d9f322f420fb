"""Keeps one prompt's sequences on a decode worker, and moves them to another if that one goes."""

import asyncio
import functools
import logging
from contextlib import AbstractContextManager
from dataclasses import replace

from baton.core.blocks import prompt_keys
from baton.core.errors import Code, RequestError
from baton.core.placement import Demand, Reservation, min_transfer_blocks
from baton.router.fleet.account import Account
from baton.router.fleet.continuation import Continuation
from baton.router.fleet.fleet import Berth
from baton.router.fleet.terms import Terms
from baton.router.fleet.workers import Alone, Lost, News
from baton.router.text.prompts import Prompt
from baton.v1.worker_pb2 import SequenceToken

log = logging.getLogger(__name__)

_FULL_QUEUE_RETRY_S = 1


class Stay:
    """A trip's claim on the workers of one placement. They do not finish draining until it has ended."""

    def __init__(self, demand: Demand, berth: Berth) -> None:
        self.berth = berth
        self.pledge = Reservation(demand, berth)
        self._prefill = berth.prefill
        for worker in filter(None, (berth.decode, berth.prefill)):
            worker.holds += 1

    def filled(self) -> None:
        self.pledge.filled()
        if self._prefill:
            self._prefill.holds -= 1
            self._prefill = None

    def end(self) -> None:
        self.filled()
        self.pledge.end()
        self.berth.decode.holds -= 1


class Trip(AbstractContextManager["Trip"]):
    """All of a prompt's sequences are on one worker, where they share its blocks. No receiver hears of a move."""

    def __init__(self, terms: Terms, prompt: Prompt, demand: Demand) -> None:
        self.prompt = prompt
        self.account = Account(len(prompt.tokens))
        self._terms = terms
        self._demand = demand
        self._length = len(prompt.tokens) + prompt.max_tokens - 1  # the last token needs no slot
        self._stay: Stay | None = None
        self._unsent: dict[Continuation, None] = {}
        self._sent: dict[Continuation, functools.partial[None]] = {}  # and what cancels each
        self._later: asyncio.Task[None] | None = None  # sends the unsent

    def __exit__(self, *_: object) -> None:
        for continuation in [*self._unsent, *self._sent]:
            self.cancel(continuation)
        if self._later:
            self._later.cancel()
        self._move(None)

    def start(self, continuation: Continuation) -> None:
        self._unsent[continuation] = None
        if self._later:
            return
        if self._stay and not self._stay.berth.decode.connected:
            self.account.failovers += 1
            self._move(None)
        if not self._stay:
            demand = self._demand_of(continuation)
            try:
                berth = self._terms.place(demand, self._length)
            except RequestError as error:
                self._fail_unsent(error)
                return
            if not berth:
                self._later = asyncio.create_task(self._wait_for_worker(demand))
                return
            self._move(Stay(demand, berth))
        self._send_unsent()

    def cancel(self, continuation: Continuation) -> None:
        self._unsent.pop(continuation, None)
        if cancel := self._sent.pop(continuation, None):
            cancel()
        if self._stay:
            self._stay.pledge.shrink(len(self._sent) + len(self._unsent))

    def _demand_of(self, continuation: Continuation) -> Demand:
        scored = bool(continuation.unscored)
        if not continuation.generated:
            return replace(self._demand, keys=() if scored else self._demand.keys, scored=scored)
        tokens = [*self.prompt.tokens, *continuation.generated]
        keys = prompt_keys(tokens, continuation.common.cache_salt, self._demand.adapter)
        return replace(self._demand, tokens=len(tokens), keys=keys)

    def _move(self, stay: Stay | None) -> None:
        if self._stay:
            self._stay.end()
        self._stay = stay

    async def _wait_for_worker(self, demand: Demand) -> None:
        try:
            berth = await self._terms.wait_for(demand, self._length)
        except RequestError as error:
            self._later = None
            self._fail_unsent(error)
        else:
            self._later = None
            self._move(Stay(demand, berth))
            self._send_unsent()

    async def _wait_for_room(self) -> None:
        await asyncio.sleep(_FULL_QUEUE_RETRY_S)
        self._later = None
        if self._unsent:
            self.start(next(iter(self._unsent)))

    def _send_unsent(self) -> None:
        stay = self._stay
        assert stay
        decode, prefill = stay.berth.decode, stay.berth.prefill
        unsent, self._unsent = self._unsent, {}
        for continuation in unsent:
            self._terms.limit(start := continuation.message())
            if prefill and prefill.connected and not start.alone_tokens:
                start.prefill_address, start.prefill_authority = prefill.kv_address, prefill.kv_authority
                start.min_transfer_blocks = min_transfer_blocks(self._terms.fleet.config.split)
            continuation.depart(overdue=self._terms.fleet.is_overdue(decode))
            sequence_id = decode.start(start, functools.partial(self._hear, stay, continuation))
            self._sent[continuation] = functools.partial(decode.cancel, sequence_id)

    def _fail_unsent(self, error: RequestError) -> None:
        unsent, self._unsent = self._unsent, {}
        for continuation in unsent:
            continuation.receiver(error)

    def _hear(self, stay: Stay, continuation: Continuation, news: News) -> None:
        if isinstance(news, SequenceToken):
            self._hear_token(stay, continuation, news)
            return
        if isinstance(news, Alone):
            continuation.alone_until = len(continuation.generated) + continuation.alone_tokens
            return
        del self._sent[continuation]
        if isinstance(news, Lost) and news.died and continuation.is_alone:
            continuation.receiver(_conviction(stay.berth.decode.address))
        elif isinstance(news, Lost):
            continuation.survive(news.died, stay.berth.decode.heard_at)
            self.start(continuation)
        elif news.code is Code.RESOURCE_EXHAUSTED and self._terms.under_way:
            self._unsent[continuation] = None
            self._later = self._later or asyncio.create_task(self._wait_for_room())
        else:
            continuation.receiver(news)

    def _hear_token(self, stay: Stay, continuation: Continuation, token: SequenceToken) -> None:
        self._terms.note_token(stay.berth.decode)
        if token.HasField("provenance"):
            stay.filled()
        continuation.log(token)
        self.account.record(token, stay.berth)
        if token.finish_reason:
            self.cancel(continuation)
        continuation.receiver(token)


def _conviction(address: str) -> RequestError:
    log.error("a request is failed: the decode worker at %s died of it alone, after others had died under it", address)
    message = "the request killed a worker that was computing nothing else, and was present at two earlier deaths"
    return RequestError(Code.FAILED_PRECONDITION, f"{message}; do not send it again", reason="KILLS_WORKERS")
