"""What one router knows of one worker: its last report, and what the router has since asked of it."""

import bisect
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from baton.core.pace import Pace
from baton.core.request import Load


@dataclass(frozen=True)
class Room:
    blocks: int
    sequences: int


class _Tally:
    """A quantity that every router adds to, and that reports tell of late."""

    __slots__ = ("_own", "_reported", "_unreported", "value")

    def __init__(self) -> None:
        self.value = self._reported = self._own = self._unreported = 0

    def report(self, value: int) -> None:
        self._reported, self._unreported = value, 0
        self.add(0)

    def add(self, amount: int) -> None:
        self._own += amount
        self._unreported = max(0, self._unreported + amount)
        self.value = max(self._own, self._reported + self._unreported)


class WorkerView:
    """Work counts from the moment that it is placed, or a burst would all go to the worker that looked idle."""

    def __init__(self, fingerprint: str, room: Room) -> None:
        self.fingerprint = fingerprint
        self.room = room
        self.load = Load()
        self.pace = Pace()
        self.backlog = _Tally()  # prompt tokens yet to be computed
        self.sequences = _Tally()
        self.cached: set[int] = set()  # block keys
        self._expected: set[int] = set()  # those of prompts on their way

    def report(self, load: Load, pace: Pace) -> None:
        self.load, self.pace = load, pace
        self.backlog.report(load.backlog_tokens)
        self.sequences.report(load.running + load.waiting)

    def change_cache(self, stored: Iterable[int], removed: Iterable[int]) -> None:
        self.cached.difference_update(removed)
        self.cached.update(stored)

    def blocks_of(self, keys: Sequence[int]) -> int:
        """How many of a prompt's first blocks it has, or soon will. Caches drop a prompt's end first."""
        cached, expected = self.cached, self._expected

        def lacks(key: int) -> bool:
            return key not in cached and key not in expected

        if not keys or lacks(keys[0]):
            return 0
        return bisect.bisect_left(keys, True, key=lacks)

    def expect(self, keys: Sequence[int], tokens: int) -> None:
        self._expected.update(keys)
        self.backlog.add(tokens)

    def stop_expecting(self, keys: Sequence[int], tokens: int) -> None:
        self._expected.difference_update(keys)
        self.backlog.add(-tokens)
