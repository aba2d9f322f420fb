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

    def counter(self, name: str, help_text: str, **labels: Iterable[str]) -> Counter:
        """With one label, the values given start at 0, so that a rate sees their first increase."""
        counter = Counter(name, help_text, labels, registry=self)
        if len(labels) == 1:
            (values,) = labels.values()
            for value in values:
                counter.labels(value)
        return counter

    def gauge(self, name: str, help_text: str) -> Gauge:
        return Gauge(name, help_text, registry=self)

    def histogram(self, name: str, help_text: str, buckets: Sequence[float] = SECONDS, *labels: str) -> Histogram:
        return Histogram(name, help_text, labels, buckets=buckets, registry=self)

    def observable(self, name: str, help_text: str, read: Callable[[], float | Observations], *labels: str) -> None:
        """Declares a metric whose value is kept elsewhere. It is a counter if its name ends in _total, or else a gauge.

        Each scrape calls `read`, on another thread.
        """
        self.register(_Observable(name, help_text, read, labels))


@dataclass(eq=False)
class _Observable(Collector):
    name: str
    help_text: str
    read: Callable[[], float | Observations]
    labels: Sequence[str]

    def collect(self) -> Iterable[Metric]:
        kind = CounterMetricFamily if self.name.endswith("_total") else GaugeMetricFamily
        family = kind(self.name, self.help_text, labels=self.labels)
        result = self.read()
        observations = result if isinstance(result, Mapping) else {(): result}
        for label_values, value in observations.items():
            family.add_metric(label_values, value)
        return [family]
