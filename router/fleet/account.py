"""The account of what the workers did for one prompt."""

import time

from baton.core.blocks import BLOCK_TOKENS
from baton.core.placement import Reason
from baton.router.fleet.fleet import Berth
from baton.v1 import inference_pb2 as pb
from baton.v1.worker_pb2 import Provenance, SequenceToken


class Account:
    def __init__(self, prompt_tokens: int) -> None:
        self.failovers = 0
        self._prompt_tokens = prompt_tokens
        self._provenances: list[Provenance] = []
        self._reason, self._decode, self._prefill = Reason.CACHED, "", ""
        self._timing = pb.Timing()
        self._first_token = self._last_token = 0.0

    def record(self, token: SequenceToken, berth: Berth) -> None:
        self._last_token, self._decode = time.monotonic(), berth.decode.address
        if token.position >= self._prompt_tokens and not self._provenances:  # past it, if the request was resumed
            self._timing, self._first_token = token.timing, self._last_token
            self._reason, self._prefill = berth.reason, berth.prefill.address if berth.prefill else ""
            self._provenances.append(token.provenance)
        elif token.position == self._prompt_tokens:
            self._provenances.append(token.provenance)

    def route(self) -> pb.Route:
        transferred, reason = sum(p.transferred for p in self._provenances), self._reason
        if any(p.broken for p in self._provenances):
            reason = Reason.TRANSFER_BROKE
        elif self._prefill:  # the decode worker had the last word
            reason = Reason.SPLIT if transferred else Reason.CACHED
        route = pb.Route(
            decode_worker=self._decode,
            prefill_worker=self._prefill if transferred else "",
            transferred_blocks=transferred // BLOCK_TOKENS,
            transferred_tokens=transferred,
            computed_tokens=sum(p.computed for p in self._provenances),
            # The others found what the first had filled.
            cached_tokens=min(self._prompt_tokens, *(p.cached for p in self._provenances)) if self._provenances else 0,
            reason=f"ROUTE_REASON_{reason.name}",
            timing=self._timing,
            failovers=self.failovers,
        )
        route.timing.decode_ms = (self._last_token - self._first_token) * 1000
        return route
