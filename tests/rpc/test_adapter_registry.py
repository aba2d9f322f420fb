import random

from baton.rpc import adapter_registry as ledger
from baton.rpc.adapter_registry import AdapterRegistry
from baton.v1.worker_pb2 import Naming


def test_ledgers_in_a_ring_agree_whatever_the_order():
    for seed in range(50):
        draw, ledgers, on_the_way = random.Random(seed), [AdapterRegistry() for _ in range(4)], []
        for index, each in enumerate(ledgers):
            for peer in (ledgers[index - 1], ledgers[index - 3]):
                each.subscribe(lambda news, peer=peer, on_the_way=on_the_way: on_the_way.append((peer, news)))
        for _ in range(40):
            adapter = draw.choice([None, {"digest": "a"}, {"digest": "b"}])
            naming = Naming(name=str(draw.randrange(12)), stamp_ns=draw.randrange(5), adapter=adapter)
            on_the_way.append((draw.choice(ledgers), [naming]))
        while on_the_way:
            peer, news = on_the_way.pop(draw.randrange(len(on_the_way)))
            peer.merge(news)
        assert all(each.namings == ledgers[0].namings for each in ledgers)


def test_the_oldest_unloads_are_forgotten_first_and_do_not_echo(monkeypatch):
    monkeypatch.setattr(ledger, "MAX_NAMINGS", 2)
    held, told = AdapterRegistry(), []
    held.merge([Naming(name="loaded", stamp_ns=1, adapter={"digest": "a"}), Naming(name="new", stamp_ns=3)])
    held.subscribe(told.append)
    held.merge([Naming(name="old", stamp_ns=2)])
    assert held.namings.keys() == {"loaded", "new"} and len(told) == 1
