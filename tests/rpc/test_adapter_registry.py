import random

from baton.rpc import adapter_registry
from baton.rpc.adapter_registry import AdapterRegistry
from baton.v1.worker_pb2 import Naming as AdapterRecord


def test_registries_in_a_ring_agree_whatever_the_order():
    for seed in range(50):
        draw, registries, in_flight = random.Random(seed), [AdapterRegistry() for _ in range(4)], []
        for index, each in enumerate(registries):
            for peer in (registries[index - 1], registries[index - 3]):
                each.subscribe(lambda changes, peer=peer, in_flight=in_flight: in_flight.append((peer, changes)))
        for _ in range(40):
            adapter = draw.choice([None, {"digest": "a"}, {"digest": "b"}])
            record = AdapterRecord(name=str(draw.randrange(12)), stamp_ns=draw.randrange(5), adapter=adapter)
            in_flight.append((draw.choice(registries), [record]))
        while in_flight:
            peer, changes = in_flight.pop(draw.randrange(len(in_flight)))
            peer.merge(changes)
        assert all(each.records == registries[0].records for each in registries)


def test_the_oldest_unloads_are_forgotten_first_and_do_not_echo(monkeypatch):
    monkeypatch.setattr(adapter_registry, "MAX_RECORDS", 2)
    held, notified = AdapterRegistry(), []
    held.merge(
        [AdapterRecord(name="loaded", stamp_ns=1, adapter={"digest": "a"}), AdapterRecord(name="new", stamp_ns=3)]
    )
    held.subscribe(notified.append)
    held.merge([AdapterRecord(name="old", stamp_ns=2)])
    assert held.records.keys() == {"loaded", "new"} and len(notified) == 1
