"""One choice's tokens so far: all that it takes to go on from them on any worker."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from baton.core.errors import RequestError
from baton.router.text.prompts import Prompt
from baton.v1.worker_pb2 import SequenceToken, StartSequence

DEATHS_TO_SUSPECT = 2
# A worker may have run a few tokens past the log when it died. It doubles with each further death.
_ALONE_TOKENS = 16
_TOGETHER_S = 0.1  # deaths this close are taken for one


@dataclass(eq=False)
class Continuation:
    """`receiver` gets each token once, up to one with a finish reason, or an error."""

    prompt: Prompt
    common: StartSequence  # what the request's sequences share
    receiver: Callable[[SequenceToken | RequestError], None]
    max_tokens: int  # those generated included
    choice: int = 0
    generated: list[int] = field(default_factory=list)
    unscored: int = 0  # the next position of the prompt to score; 0 if there is none
    deaths: int = 0  # of workers that it was on
    suspect: bool = False
    alone_until: int = 0  # while it has a worker to itself, the number of generated tokens that will clear it
    _sent_at: float = 0
    _died_at: float = -math.inf
    _doubtful: bool = False

    @property
    def alone_tokens(self) -> int:
        return _ALONE_TOKENS << min(16, self.deaths - DEATHS_TO_SUSPECT) if self.suspect else 0

    @property
    def is_alone(self) -> bool:
        return len(self.generated) < self.alone_until

    def message(self) -> StartSequence:
        start = StartSequence()
        start.CopyFrom(self.common)
        start.tokens.extend(self.prompt.tokens)
        start.tokens.extend(self.generated)
        start.generated, start.max_tokens = len(self.generated), self.max_tokens - len(self.generated)
        start.choice, start.score_from, start.alone_tokens = self.choice, self.unscored, self.alone_tokens
        return start

    def log(self, token: SequenceToken) -> None:
        if token.position < len(self.prompt.tokens):
            self.unscored = token.position + 1
        else:
            self.unscored = 0
            self.generated.append(token.token)
            self.suspect &= len(self.generated) != self.alone_until

    def depart(self, overdue: bool) -> None:
        """It is being sent to a worker, which may be `overdue` with its heartbeat."""
        self.alone_until, self._sent_at, self._doubtful = 0, time.monotonic(), overdue

    def survive(self, death: bool, last_heard_at: float) -> None:
        """Its worker has died, or only left. When a host fails, it may go from one dead worker to another unread."""
        now = time.monotonic()
        unread = last_heard_at < self._sent_at and (self._doubtful or now - self._died_at < _TOGETHER_S)
        if death and not unread:
            self.deaths, self._died_at = self.deaths + 1, now
            self.suspect |= self.deaths >= DEATHS_TO_SUSPECT
