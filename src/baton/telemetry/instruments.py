"""Short ways to declare a component's metrics."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

_FRACTIONS = (0.001, 0.0025, 0.005, 0.01, 0.015, 0.025, 0.04, 0.06, 0.1, 0.15, 0.25, 0.5)
SECONDS = (*_FRACTIONS, 1, 2.5, 5, 10, 20, 40, 80, 160, 640)
COUNTS = tuple(digit * 10**power for power in range(6) for digit in (1, 2, 5))

Observations = Mapping[tuple[str, ...], float]  # by the values of the labels


class Instruments(CollectorRegistry):
    """A label's values must come from the code or the operator, never from a client."""

    def counter(self, name: str, meaning: str, **labels: Iterable[str]) -> Counter:
        """With one label, the values given start at 0, so that a rate sees their first increase."""
        counter = Counter(name, meaning, labels, registry=self)
        for values in labels.values() if len(labels) == 1 else ():
            for value in values:
                counter.labels(value)
        return counter

    def gauge(self, name: str, meaning: str) -> Gauge:
        return Gauge(name, meaning, registry=self)

    def histogram(self, name: str, meaning: str, buckets: Sequence[float] = SECONDS, *labels: str) -> Histogram:
        return Histogram(name, meaning, labels, buckets=buckets, registry=self)

    def observable(self, name: str, meaning: str, read: Callable[[], float | Observations], *labels: str) -> None:
        """A figure that is kept elsewhere: a counter if its name ends in _total. `read` is called on another thread."""
        self.register(_Reading(name, meaning, read, labels))


@dataclass(eq=False)
class _Reading(Collector):
    name: str
    meaning: str
    read: Callable[[], float | Observations]
    labels: Sequence[str]

    def collect(self) -> Iterable[Metric]:
        kind = CounterMetricFamily if self.name.endswith("_total") else GaugeMetricFamily
        family, read = kind(self.name, self.meaning, labels=self.labels), self.read()
        for values, figure in read.items() if isinstance(read, Mapping) else [((), read)]:
            family.add_metric(values, figure)
        return [family]
