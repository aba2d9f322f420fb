"""LoRA adapters as the core knows them: by their content, and by the slot that each holds on a worker."""

from collections import Counter
from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class AdapterRef:
    """What a router tells a worker about an adapter. Only the router knows the adapter's name."""

    digest: str  # a hash of everything that the adapter's results depend on
    source: str  # a folder, or a Hugging Face id
    revision: str = ""  # the commit, for a Hugging Face id


class Adapter(Protocol):
    """An adapter whose weights a worker has read."""

    @property
    def ref(self) -> AdapterRef: ...


class AdapterSlots:
    """An LRU cache of slots. An adapter keeps its slot while it is held, and then until another adapter needs it."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._slots: dict[str, int] = {}  # by digest, least recently used first
        self._holders: Counter[str] = Counter()

    @property
    def resident(self) -> tuple[str, ...]:
        return tuple(sorted(self._slots))

    def has_room_for(self, digest: str) -> bool:
        return digest in self._holders or len(self._holders) < self._size

    def acquire(self, digest: str) -> int:
        assert self.has_room_for(digest)
        if digest in self._slots:
            slot = self._slots.pop(digest)
        elif len(self._slots) < self._size:
            slot = len(self._slots)
        else:
            oldest_idle = next(other for other in self._slots if other not in self._holders)
            slot = self._slots.pop(oldest_idle)
        self._slots[digest] = slot
        self._holders[digest] += 1
        return slot

    def release(self, digest: str) -> None:
        self._holders[digest] -= 1
        if not self._holders[digest]:
            del self._holders[digest]
