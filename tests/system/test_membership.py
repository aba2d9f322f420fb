"""Finding workers, following their caches, and showing them."""

import asyncio
import json
import socket
import subprocess

import pytest
from transformers import AutoTokenizer

from baton.core.placement import PromptNeeds
from baton.models.tokenizer import vocabulary_digest
from baton.router.config import FleetConfig
from baton.router.fleet import fleet as routing
from baton.router.fleet.workers import Worker
from baton.rpc.adapter_registry import AdapterRegistry
from baton.v1.worker_pb2 import WorkerInfo, WorkerReport
from tests.checkpoints import fresh_prompt
from tests.system.fleet import Fleet, Stream, free_port
from tests.system.forked import Forked
from tests.system.processes import BATON, SECRET, wait_until


@pytest.fixture(scope="module")
def fleet(tiny_model):
    with Fleet(tiny_model) as fleet:
        for _ in range(3):
            fleet.worker("decode", "--kv-cache-memory-bytes=1M")
        fleet.router()
        yield fleet


def test_a_prompt_goes_to_its_blocks_also_through_a_router_that_joins_later(fleet):
    prompts, client = [fresh_prompt(300) for _ in range(3)], fleet.client()
    homes = [client.generate(prompt, max_tokens=1).routes[0].decode_worker for prompt in prompts]
    assert len(set(homes)) == 3
    with fleet.router().process.client() as latecomer:
        for each in (client, latecomer):
            routes = [each.generate([*prompt, 5, 6], max_tokens=1).routes[0] for prompt in reversed(prompts)]
            assert [(route.decode_worker, route.cached_tokens) for route in routes] == [(h, 288) for h in homes[::-1]]


def test_a_burst_is_spread_and_evictions_are_followed(fleet):
    streams = [Stream(client, fresh_prompt(500), max_tokens=50, ignore_eos=True) for client in [fleet.client()] * 18]
    homes = [stream.result().routes[0].decode_worker for stream in streams]
    assert min(homes.count(worker.address) for worker in fleet.workers) >= 3
    fleet.wait_until_empty()
    latecomer = fleet.router()
    followed, snapshot = ([w.cached_blocks for w in fleet.status(r).values()] for r in (fleet.routers[0], latecomer))
    assert followed == snapshot and all(0 < w.cached_blocks <= w.blocks for w in fleet.status().values())


def test_a_missing_cache_event_is_noticed():
    worker = Worker("", WorkerInfo())
    assert worker.apply_report(WorkerReport(cache=[{"number": 7, "stored": [1, 2]}, {"number": 8, "removed": [1]}]))
    assert worker.cached == {2} and not worker.apply_report(WorkerReport(cache=[{"number": 10}]))


def test_status_shows_each_worker_once_and_why_one_is_not_used(fleet, tiny_model):
    first, nobody = fleet.workers[0].address, f"127.0.0.1:{free_port()}"
    twin = f"[::ffff:7f00:1]:{first.split(':')[1]}"

    def status(*flags):
        return subprocess.run([BATON, "status", *flags], capture_output=True, text=True)

    with Forked("router", tiny_model, f"--decode={first},{twin}", f"--prefill={nobody}") as router:
        router.logged("it is the worker at"), router.logged("it cannot be reached")
        table, listed = status(f"--router={nobody},{router.address}"), status("--router", router.address, "--json")
    heading, *rows = (line.split(None, 3) for line in table.stdout.splitlines())
    assert table.returncode == 0 and heading[:3] == ["ROLE", "ADDRESS", "HEALTH"]
    assert sorted(row[2] for row in rows[:2]) == ["down", "serving"]
    assert rows[2] == ["prefill", nobody, "down", "it cannot be reached"]
    assert [worker["address"] for worker in json.loads(listed.stdout)["workers"]] == [row[1] for row in rows]
    absent = status("--router", nobody)
    assert absent.returncode == 1 and "cannot be reached" in absent.stderr


def test_a_name_is_followed_as_its_addresses_come_and_go(tiny_model, monkeypatch):
    port, hosts = free_port(), []

    def resolve(host, port, **_):
        if not hosts:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return [(0, 0, 0, "", (address, port)) for address in hosts]

    def serving():
        return {address for (_, address), link in list(fleet.links.items()) if link.worker and not link.worker.leaving}

    async def expect(*numbers):
        await asyncio.to_thread(wait_until, lambda: serving() == {f"127.0.0.{n}:{port}" for n in numbers}, numbers, 30)

    async def scenario():
        running = asyncio.create_task(fleet.run([f"decode.invalid:{port}"], [], None))
        await asyncio.to_thread(wait_until, lambda: fleet.membership.problems, "the lookup to fail")
        hosts[:] = ["127.0.0.2"]
        await expect(2)
        (in_use := fleet.place(PromptNeeds(1), routing.WorkerRequirements()).decode).active_placements += 1
        hosts[:] = ["127.0.0.3"]
        await expect(3)
        assert in_use.connected and fleet.place(PromptNeeds(1), routing.WorkerRequirements()).decode is not in_use
        in_use.active_placements -= 1
        await asyncio.to_thread(wait_until, lambda: len(fleet.links) == 1, "the old link to end")
        hosts.clear()
        await asyncio.to_thread(wait_until, lambda: fleet.membership.problems, "the lookup to fail")
        await expect(3)
        running.cancel()
        await asyncio.wait([running])

    flags = (tiny_model, f"--grpc-port={port}", "--kv-cache-memory-bytes=1M")
    with Forked("decode", *flags, "--host=127.0.0.2"), Forked("decode", *flags, "--host=127.0.0.3"):
        digest = vocabulary_digest(AutoTokenizer.from_pretrained(tiny_model).get_vocab())
        fleet = routing.Fleet(FleetConfig(resolve_interval=0.05, cluster_secret=SECRET), digest, AdapterRegistry())
        monkeypatch.setattr(socket, "getaddrinfo", resolve)
        asyncio.run(scenario())
