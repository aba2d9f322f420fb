"""Measures how fast a worker has lately been. The caller supplies the times, since the core has no clock."""

from collections import deque
from dataclasses import dataclass

_MAX_SAMPLES = 32
# Samples expire. Otherwise a worker that once looked slow would be avoided, and so never measured again.
_MAX_AGE_S = 60


@dataclass(frozen=True)
class Pace:
    """Recent average times, in seconds. Each is 0 until it has been measured. See WorkerPace in worker.proto."""

    token_s: float = 0  # to compute a token of a prompt
    step_s: float = 0  # for a step that only generates
    stay_s: float = 0  # a sequence's lifetime, from its admission to its end
    transfer_token_s: float = 0  # what a token's transfer adds to computing it


class _MovingAverage:
    def __init__(self) -> None:
        self._samples: deque[tuple[float, float, int]] = deque()  # when, how many seconds, and for how many items
        self._seconds = 0.0
        self._count = 0

    def add(self, now: float, seconds: float, count: int) -> None:
        self._samples.append((now, seconds, count))
        self._seconds += seconds
        self._count += count
        self._expire(now)

    def seconds_each(self, now: float) -> float:
        self._expire(now)
        return max(0, self._seconds) / self._count if self._count else 0

    def _expire(self, now: float) -> None:
        while self._samples and (len(self._samples) > _MAX_SAMPLES or self._samples[0][0] < now - _MAX_AGE_S):
            _, seconds, count = self._samples.popleft()
            self._seconds -= seconds
            self._count -= count


class PaceMeter:
    def __init__(self, max_step_tokens: int) -> None:
        # With fewer prompt rows than this, a step's time is mostly its fixed cost, and says little about a token's.
        self._min_prompt_rows = max(2, max_step_tokens // 4)
        self._tokens = _MovingAverage()
        self._steps = _MovingAverage()
        self._lifetimes = _MovingAverage()
        self._transfers = _MovingAverage()

    def step(self, now: float, seconds: float, rows: int, samples: int) -> None:
        if rows == samples:
            self._steps.add(now, seconds, 1)
        elif rows - samples >= self._min_prompt_rows:
            self._tokens.add(now, seconds, rows)

    def record_lifetime(self, now: float, seconds: float) -> None:
        self._lifetimes.add(now, seconds, 1)

    def transfer(self, now: float, seconds: float, tokens: int) -> None:
        self._transfers.add(now, seconds, tokens)

    def pace(self, now: float) -> Pace:
        return Pace(
            token_s=self._tokens.seconds_each(now),
            step_s=self._steps.seconds_each(now),
            stay_s=self._lifetimes.seconds_each(now),
            transfer_token_s=self._transfers.seconds_each(now),
        )
