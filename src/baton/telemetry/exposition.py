"""Renders a process's metrics in Prometheus's text format, with those of any workers that it runs."""

import contextlib
import http.client
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import prometheus_client
from prometheus_client import Metric, ProcessCollector
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_SCRAPE_TIMEOUT_S = 2

prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]


class Exposition:
    def __init__(self, model_name: str = "") -> None:
        self.workers: Callable[[], Mapping[str, str]] = dict  # returns metrics addresses by worker label
        self._labels = {"model_name": model_name} if model_name else {}
        self._collectors: list[Collector] = [ProcessCollector(registry=None)]

    def add(self, *collectors: Collector) -> None:
        self._collectors += collectors

    def page(self, public: bool = False) -> bytes:
        """This may wait for workers, so call it in a thread. A `public` page leaves out metrics that name tenants."""
        families = [family for family in self.collect() if not (public and _names_tenants(family))]
        return prometheus_client.generate_latest(SimpleNamespace(collect=lambda: families))

    def collect(self) -> Iterable[Metric]:
        merged: dict[str, Metric] = {}
        for labels, family in self._families():
            whole = merged.setdefault(family.name, Metric(family.name, family.documentation, family.type))
            whole.samples += [sample._replace(labels=sample.labels | labels) for sample in family.samples]
        return merged.values()

    def _families(self) -> Iterator[tuple[dict[str, str], Metric]]:
        """Yields each family with the labels to add to its samples."""
        for collector in self._collectors:
            for family in collector.collect():
                yield self._labels, family
        workers = self.workers()
        if not workers:
            return
        with ThreadPoolExecutor(len(workers)) as pool:
            for worker, families in zip(workers, pool.map(_scrape, workers.values()), strict=True):
                for family in families:
                    yield self._labels | {"worker": worker}, family


def _names_tenants(family: Metric) -> bool:
    return any("tenant" in sample.labels for sample in family.samples)


def _scrape(address: str) -> list[Metric]:
    """Returns nothing for a worker that is dead or frozen, so that the others' metrics are still served."""
    with contextlib.closing(http.client.HTTPConnection(address, timeout=_SCRAPE_TIMEOUT_S)) as connection:
        try:
            connection.request("GET", "/metrics")
            return list(text_string_to_metric_families(connection.getresponse().read().decode()))
        except (OSError, http.client.HTTPException):
            return []
