"""One prompt's workers, and the account of what they did for it."""

import time
from contextlib import AbstractContextManager

from baton.core.blocks import BLOCK_TOKENS
from baton.core.placement import Reason
from baton.router.fleet import Fleet
from baton.router.links import Receiver
from baton.router.prompts import Prompt
from baton.v1 import inference_pb2 as pb
from baton.v1.worker_pb2 import Provenance, SequenceToken, StartSequence


class Trip(AbstractContextManager["Trip"]):
    """All of a prompt's sequences go to one decode worker, where they share its blocks."""

    def __init__(self, fleet: Fleet, prompt: Prompt, scored: bool) -> None:
        self.prompt = prompt
        self._scored = scored
        self._placement = fleet.place(len(prompt.tokens))
        self._decode = fleet.decode[self._placement.decode]
        source = self._placement.source
        self._prefill = fleet.prefill[source.address] if source else None
        if self._prefill:
            self._prefill.load += len(prompt.tokens)
        self._provenances: list[Provenance] = []
        self._timing = pb.Timing()
        self._first_token = self._last_token = 0.0

    def __exit__(self, *_: object) -> None:
        self._release_prefill()

    def start(self, common: StartSequence, generated: list[int], receiver: Receiver, **more: int) -> int:
        """Continue the prompt and what has been generated so far. Returns the sequence's id."""
        start = StartSequence()
        start.CopyFrom(common)
        start.tokens.extend(self.prompt.tokens)
        start.tokens.extend(generated)
        start.generated, start.max_tokens = len(generated), self.prompt.max_tokens - len(generated)
        if source := self._placement.source:
            start.prefill_address, start.min_transfer_blocks = source.address, source.min_blocks
        for name, value in more.items():
            setattr(start, name, value)
        return self._decode.start(start, receiver)

    def cancel(self, sequence_id: int) -> None:
        self._decode.cancel(sequence_id)

    def record(self, token: SequenceToken) -> None:
        self._last_token = time.monotonic()
        if token.position == len(self.prompt.tokens):
            if not self._provenances:
                self._release_prefill()
                self._timing, self._first_token = token.timing, self._last_token
            self._provenances.append(token.provenance)

    def route(self) -> pb.Route:
        source, transferred = self._placement.source, sum(p.transferred for p in self._provenances)
        reason = self._placement.reason
        if any(p.broken for p in self._provenances):
            reason = Reason.TRANSFER_BROKE
        elif source and not transferred:
            reason = Reason.PROMPT_LOGPROBS if self._scored else Reason.CACHED
        route = pb.Route(
            decode_worker=self._placement.decode,
            prefill_worker=source.address if source and transferred else "",
            transferred_blocks=transferred // BLOCK_TOKENS,
            transferred_tokens=transferred,
            computed_tokens=sum(p.computed for p in self._provenances),
            cached_tokens=min(p.cached for p in self._provenances),  # the others found what the first had filled
            reason=f"ROUTE_REASON_{reason.name}",
            timing=self._timing,
        )
        route.timing.decode_ms = (self._last_token - self._first_token) * 1000
        return route

    def _release_prefill(self) -> None:
        if self._prefill:
            self._prefill.load -= len(self.prompt.tokens)
            self._prefill = None
