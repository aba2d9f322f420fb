"""The latest load or unload of each adapter's name. Routers and decode workers each keep one, and swap their news."""

from collections.abc import Callable, Iterable, Sequence

from baton.v1.worker_pb2 import Naming

MAX_NAMINGS = 4096  # beyond this, the oldest unloads are forgotten

Listener = Callable[[Sequence[Naming]], None]


class AdapterRegistry:
    """Ledgers that have heard the same namings hold the same ones, in whatever order those came."""

    def __init__(self) -> None:
        self.namings: dict[str, Naming] = {}
        self._listeners: set[Listener] = set()

    def subscribe(self, listener: Listener) -> None:
        """It hears at once of all that is held, and then of each change."""
        self._listeners.add(listener)
        if self.namings:
            listener(list(self.namings.values()))

    def unsubscribe(self, listener: Listener) -> None:
        self._listeners.discard(listener)

    def merge(self, heard: Iterable[Naming]) -> None:
        """Only news is passed on, so an echo dies out."""
        changed = set()
        for naming in heard:
            if not (held := self.namings.get(naming.name)) or _recency(naming) > _recency(held):
                self.namings[naming.name] = Naming()
                self.namings[naming.name].CopyFrom(naming)  # or it would keep the whole of its message alive
                changed.add(naming.name)
        if not changed:
            return
        if (excess := len(self.namings) - MAX_NAMINGS) > 0:
            for naming in sorted(self.namings.values(), key=_worth)[:excess]:
                del self.namings[naming.name]
        if news := [self.namings[name] for name in changed if name in self.namings]:
            for listener in self._listeners:
                listener(news)


def _recency(naming: Naming) -> tuple[int, str, str]:
    return naming.stamp_ns, naming.adapter.digest, naming.adapter.source


def _worth(naming: Naming) -> tuple[bool, int, str]:
    return naming.HasField("adapter"), naming.stamp_ns, naming.name
