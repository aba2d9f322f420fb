"""How fast a worker has lately been, measured from the times that its caller gives."""

from collections import deque
from dataclasses import dataclass

_SAMPLES = 32
_MEMORY_S = 60  # or a worker that once looked slow would be avoided, and so never measured again


@dataclass(frozen=True)
class Pace:
    """In seconds. Each is 0 until it has been measured."""

    token_s: float = 0  # to compute a token of a prompt
    step_s: float = 0  # for a step that only generates
    stay_s: float = 0  # from a sequence's admission to its end
    transfer_token_s: float = 0  # what a token's transfer adds to computing it


class _Recent:
    def __init__(self) -> None:
        self._samples: deque[tuple[float, float, int]] = deque()
        self._seconds, self._count = 0.0, 0

    def add(self, now: float, seconds: float, count: int) -> None:
        self._samples.append((now, seconds, count))
        self._seconds, self._count = self._seconds + seconds, self._count + count
        self._forget(now)

    def each_s(self, now: float) -> float:
        self._forget(now)
        return max(0, self._seconds) / self._count if self._count else 0

    def _forget(self, now: float) -> None:
        while self._samples and (len(self._samples) > _SAMPLES or self._samples[0][0] < now - _MEMORY_S):
            _, seconds, count = self._samples.popleft()
            self._seconds, self._count = self._seconds - seconds, self._count - count


class PaceMeter:
    def __init__(self, max_step_tokens: int) -> None:
        self._long_step = max(2, max_step_tokens // 4)  # a shorter one is mostly a step's fixed cost
        self._tokens, self._steps, self._stays, self._transfers = _Recent(), _Recent(), _Recent(), _Recent()

    def step(self, now: float, seconds: float, rows: int, samples: int) -> None:
        if rows == samples:
            self._steps.add(now, seconds, 1)
        elif rows - samples >= self._long_step:
            self._tokens.add(now, seconds, rows)

    def stay(self, now: float, seconds: float) -> None:
        self._stays.add(now, seconds, 1)

    def transfer(self, now: float, seconds: float, tokens: int) -> None:
        self._transfers.add(now, seconds, tokens)

    def pace(self, now: float) -> Pace:
        return Pace(
            token_s=self._tokens.each_s(now),
            step_s=self._steps.each_s(now),
            stay_s=self._stays.each_s(now),
            transfer_token_s=self._transfers.each_s(now),
        )
