"""What one router knows of one worker: its last report, and what the router has since asked of it."""

import bisect
from array import array
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from baton.core.pace import Pace
from baton.core.request import Load

# A prefix stops drawing prompts to a worker once they have brought this many times its length. Copying it to the next
# worker then adds at most an eighth to their work.
_DRAW_LIMIT = 8


@dataclass(frozen=True)
class Capacity:
    blocks: int
    sequences: int
    adapters: int = 0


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

    @property
    def of_others(self) -> int:
        return self.value - self._own

    def value_without(self, own: int) -> int:
        """If that much of this router's part may be done already."""
        return max(self._own - own, self._reported + self._unreported)


class WorkerView:
    """Work counts from the moment that it is placed, or a burst would all go to the worker that looked idle."""

    def __init__(self, fingerprint: str, capacity: Capacity) -> None:
        self.fingerprint = fingerprint
        self.capacity = capacity
        self.load = Load()
        self.pace = Pace()
        self.backlog = _Tally()  # prompt tokens yet to be computed
        self.sequences = _Tally()
        self.cached: set[int] = set()  # block keys
        self.resident: frozenset[str] = frozenset()  # the digests of the adapters that have a slot
        self.in_use: Counter[str] = Counter()  # of this router's prompts, how many need each adapter
        self._expected: list[array[int]] = []  # the keys of each prompt on its way, sorted
        self._expected_tokens: list[int] = []  # what each of them leaves to be computed here
        self._drawn: dict[int, int] = {}  # for the last key of a cached prefix, the blocks placed to continue it

    def report(self, load: Load, pace: Pace) -> None:
        self.load, self.pace, self.resident = load, pace, frozenset(load.adapters)
        self.backlog.report(load.backlog_tokens)
        self.sequences.report(load.running + load.waiting)

    def change_cache(self, stored: Iterable[int], removed: Iterable[int]) -> None:
        for key in removed:
            self.cached.discard(key)
            self._drawn.pop(key, None)
        self.cached.update(stored)

    def blocks_of(self, keys: "array[int]", guess: int = 0) -> int:
        """How many of a prompt's first blocks it has, or soon will. A right guess saves a search."""
        cached, has = self.cached, guess
        # Caches drop a prompt's end first, so what they have of one is a prefix.
        if has and keys[has - 1] not in cached:
            has = bisect.bisect_left(keys, True, 0, has - 1, key=lambda key: key not in cached)
        elif has < len(keys) and keys[has] in cached:
            has = bisect.bisect_left(keys, True, has + 1, key=lambda key: key not in cached)
        if self._expected:
            at = bisect.bisect_left(self._expected, keys)
            for neighbour in self._expected[max(0, at - 1) : at + 1]:
                has = _in_common(keys, neighbour, has)
        return has

    def pull(self, keys: Sequence[int], has: int) -> int:
        """How many of those blocks are a reason to come here.

        A conversation continues from a new place each time, and keeps its pull. A system prompt loses it, or it would
        gather every conversation in one pool while the others stay empty.
        """
        return 0 if has and self._drawn.get(keys[has - 1], 0) > _DRAW_LIMIT * has else has

    def expect(self, keys: "array[int]", has: int, tokens: int) -> None:
        bisect.insort(self._expected, keys)
        self._expected_tokens.append(tokens)
        self.backlog.add(tokens)
        if has and (last := keys[has - 1]) in self.cached:
            self._drawn[last] = self._drawn.get(last, 0) + len(keys) - has

    def stop_expecting(self, keys: "array[int]", tokens: int) -> None:
        del self._expected[bisect.bisect_left(self._expected, keys)]
        self._expected_tokens.remove(tokens)
        self.backlog.add(-tokens)

    def lacks(self, adapter: str) -> bool:
        return adapter not in self.resident and adapter not in self.in_use

    def slots_short(self, adapter: str) -> int:
        """How many adapters must give up a slot first. Other routers' show only once a sequence waits for one."""
        own = len(self.in_use) + 1 - self.capacity.adapters if adapter not in self.in_use else 0
        return max(own, int(self.load.short_of_slots))

    def use(self, adapter: str, prompts: int) -> None:
        self.in_use[adapter] += prompts
        if not self.in_use[adapter]:
            del self.in_use[adapter]

    def least_backlog(self) -> int:
        """`backlog` counts a prompt whole until it is filled, though one of them may be nearly done."""
        return self.backlog.value_without(max(self._expected_tokens, default=0))


def _in_common(keys: Sequence[int], others: Sequence[int], least: int) -> int:
    """The length of the prefix that two prompts share, or `least` if that is more."""
    most = min(len(keys), len(others))
    if most <= least or keys[least] != others[least]:
        return least
    return bisect.bisect_left(range(most), True, least, key=lambda index: keys[index] != others[index])
