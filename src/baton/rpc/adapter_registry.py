"""Records the latest load or unload of each adapter name, as a Naming message.

Every router and decode worker keeps a registry, and they pass their changes to each other.
"""

from collections.abc import Callable, Iterable, Sequence

from baton.v1.worker_pb2 import Naming

MAX_NAMINGS = 4096  # beyond this, the oldest unloads are forgotten

Listener = Callable[[Sequence[Naming]], None]


class AdapterRegistry:
    """Registries that have merged the same namings hold the same ones, in whatever order those came."""

    def __init__(self) -> None:
        self.namings: dict[str, Naming] = {}
        self._listeners: set[Listener] = set()

    def subscribe(self, listener: Listener) -> None:
        """Calls the listener at once with everything that is held, and then with each change."""
        self._listeners.add(listener)
        if self.namings:
            listener(list(self.namings.values()))

    def unsubscribe(self, listener: Listener) -> None:
        self._listeners.discard(listener)

    def merge(self, namings: Iterable[Naming]) -> None:
        """Keeps the newest naming of each name. Listeners get only changes, so none circulates for ever."""
        changed_names = set()
        for naming in namings:
            held = self.namings.get(naming.name)
            if not held or _recency(naming) > _recency(held):
                # A reference to the naming would keep the whole of its enclosing message alive.
                self.namings[naming.name] = Naming()
                self.namings[naming.name].CopyFrom(naming)
                changed_names.add(naming.name)
        if not changed_names:
            return
        self._evict_excess()
        changes = [self.namings[name] for name in changed_names if name in self.namings]
        if changes:
            for listener in self._listeners:
                listener(changes)

    def _evict_excess(self) -> None:
        excess = len(self.namings) - MAX_NAMINGS
        if excess > 0:
            for naming in sorted(self.namings.values(), key=_eviction_order)[:excess]:
                del self.namings[naming.name]


def _recency(naming: Naming) -> tuple[int, str, str]:
    return naming.stamp_ns, naming.adapter.digest, naming.adapter.source


def _eviction_order(naming: Naming) -> tuple[bool, int, str]:
    """Sorts unloads before loads, and old ones first."""
    return naming.HasField("adapter"), naming.stamp_ns, naming.name
