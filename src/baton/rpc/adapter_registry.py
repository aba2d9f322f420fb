"""Keeps an adapter record for each adapter name: its latest load or unload.

Every router and decode worker keeps a registry, and they pass their changes to each other.
"""

from collections.abc import Callable, Iterable, Sequence

from baton.v1.worker_pb2 import Naming as AdapterRecord

MAX_RECORDS = 4096  # beyond this, the oldest unloads are forgotten

Listener = Callable[[Sequence[AdapterRecord]], None]


class AdapterRegistry:
    """Registries that have merged the same records hold the same ones, in whatever order those came."""

    def __init__(self) -> None:
        self.records: dict[str, AdapterRecord] = {}
        self._listeners: set[Listener] = set()

    def subscribe(self, listener: Listener) -> None:
        """Calls the listener at once with everything that is held, and then with each change."""
        self._listeners.add(listener)
        if self.records:
            listener(list(self.records.values()))

    def unsubscribe(self, listener: Listener) -> None:
        self._listeners.discard(listener)

    def merge(self, records: Iterable[AdapterRecord]) -> None:
        """Keeps the newest record of each name. Listeners get only changes, so none circulates for ever."""
        changed_names = set()
        for record in records:
            held = self.records.get(record.name)
            if not held or _recency(record) > _recency(held):
                # A reference to the record would keep the whole of its enclosing message alive.
                self.records[record.name] = AdapterRecord()
                self.records[record.name].CopyFrom(record)
                changed_names.add(record.name)
        if not changed_names:
            return
        self._evict_excess()
        changes = [self.records[name] for name in changed_names if name in self.records]
        if changes:
            for listener in self._listeners:
                listener(changes)

    def _evict_excess(self) -> None:
        excess = len(self.records) - MAX_RECORDS
        if excess > 0:
            for record in sorted(self.records.values(), key=_eviction_order)[:excess]:
                del self.records[record.name]


def _recency(record: AdapterRecord) -> tuple[int, str, str]:
    return record.stamp_ns, record.adapter.digest, record.adapter.source


def _eviction_order(record: AdapterRecord) -> tuple[bool, int, str]:
    """Sorts unloads before loads, and old ones first."""
    return record.HasField("adapter"), record.stamp_ns, record.name
