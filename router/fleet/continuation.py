"""Keeps one choice's tokens so far, which is all that any worker needs in order to continue it."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from baton.core.errors import RequestError
from baton.router.text.prompts import Prompt
from baton.v1.worker_pb2 import SequenceToken, StartSequence

_CRASHES_BEFORE_ISOLATION = 2
# Isolation lasts for this many tokens, because the crashed worker may have been a few tokens ahead of what it had sent.
# The number doubles with each further crash.
_ISOLATED_TOKENS = 16
_SAME_CRASH_S = 0.1  # Workers that are lost within this time of each other count as one crash.


@dataclass(eq=False)
class Continuation:
    """One choice's progress. `receiver` gets each token once, until one has a finish reason or an error comes.

    It also counts the workers that crashed while they ran it. After two crashes it may be their cause, so its next
    worker runs it in isolation. If that worker survives, it is batched with other sequences again.
    """

    prompt: Prompt
    shared_start_message: StartSequence  # has the fields that all of the request's sequences share
    receiver: Callable[[SequenceToken | RequestError], None]
    max_tokens: int  # counts the tokens in `generated` too
    choice: int = 0
    generated: list[int] = field(default_factory=list)
    score_from: int = 0  # the next position whose prompt logprobs are wanted, or 0 if there is none
    _crashes: int = 0
    _needs_isolation: bool = False
    _isolated_until: int = 0  # the length of `generated` at which its isolation ends
    _sent_at: float = 0
    _sent_to_overdue_worker: bool = False
    _crashed_at: float = -math.inf

    @property
    def is_isolated(self) -> bool:
        """Whether its worker is running nothing else just now."""
        return len(self.generated) < self._isolated_until

    def start_message(self) -> StartSequence:
        start = StartSequence()
        start.CopyFrom(self.shared_start_message)
        start.tokens.extend(self.prompt.tokens)
        start.tokens.extend(self.generated)
        start.generated = len(self.generated)
        start.max_tokens = self.max_tokens - len(self.generated)
        start.choice = self.choice
        start.score_from = self.score_from
        start.alone_tokens = self._tokens_to_isolate()
        return start

    def record_sent(self, worker_missed_heartbeats: bool) -> None:
        self._isolated_until = 0
        self._sent_at = time.monotonic()
        self._sent_to_overdue_worker = worker_missed_heartbeats

    def record_isolation(self) -> None:
        self._isolated_until = len(self.generated) + self._tokens_to_isolate()

    def record_token(self, token: SequenceToken) -> None:
        if token.position < len(self.prompt.tokens):
            self.score_from = token.position + 1
            return
        self.score_from = 0
        self.generated.append(token.token)
        if len(self.generated) == self._isolated_until:
            self._needs_isolation = False

    def record_crash(self, worker_heard_at: float) -> None:
        """Counts its worker's crash against it, unless that worker was probably dead before it was sent there.

        When a whole host fails, a sequence may be moved from one dead worker to the next.
        """
        now = time.monotonic()
        silent_since_sent = worker_heard_at < self._sent_at
        follows_another_crash = now - self._crashed_at < _SAME_CRASH_S
        if silent_since_sent and (self._sent_to_overdue_worker or follows_another_crash):
            return
        self._crashes += 1
        self._crashed_at = now
        if self._crashes >= _CRASHES_BEFORE_ISOLATION:
            self._needs_isolation = True

    def _tokens_to_isolate(self) -> int:
        if not self._needs_isolation:
            return 0
        doublings = min(16, self._crashes - _CRASHES_BEFORE_ISOLATION)
        return _ISOLATED_TOKENS << doublings
