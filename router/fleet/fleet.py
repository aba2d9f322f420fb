"""The workers that a router knows, and which of them can be used just now."""

import asyncio
import math
import random
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from baton.core.errors import Code, RequestError
from baton.core.identity import ModelIdentity
from baton.core.placement import Demand, Placement, place
from baton.router.config import FleetConfig
from baton.router.fleet.links import Link
from baton.router.fleet.membership import Membership
from baton.router.fleet.workers import DecodeWorker, Worker
from baton.rpc.adapter_registry import AdapterRegistry
from baton.rpc.cluster import Cluster
from baton.v1.worker_pb2 import WorkerInfo

Berth = Placement[DecodeWorker, Worker]


@dataclass(frozen=True)
class Requirements:
    """What a decode worker must have, to take a request or to take it over."""

    length: int = 0  # of its context
    fingerprint: str = ""  # empty for any
    numerics: str = ""  # only preferred: other numerics give other bits, but lose no token
    lora_rank: int = 0  # of its adapter, which a prefill worker must allow too


class Fleet:
    def __init__(self, config: FleetConfig, vocabulary_digest: str, ledger: AdapterRegistry) -> None:
        self.config = config
        self.membership = Membership(self._note_change)
        self.links: dict[tuple[str, str], Link] = {}  # by role and address
        self._vocabulary_digest = vocabulary_digest
        self._ledger = ledger
        self._cluster = Cluster(config)
        self._changed = asyncio.Event()
        # Least recently chosen first.
        self._decode: dict[DecodeWorker, None] = {}
        self._prefill: dict[Worker, None] = {}
        self._identity: ModelIdentity | None = None
        self._vacant_since = -math.inf  # when the last decode worker went
        self._closed = False

    async def run(
        self, decode: Sequence[str], prefill: Sequence[str], set_serving: Callable[[bool], Awaitable[None]] | None
    ) -> None:
        """Cancelling it fails the requests in flight."""
        async with asyncio.TaskGroup() as tasks:
            try:
                for role, names in (("decode", decode), ("prefill", prefill)):
                    for name in names:
                        tasks.create_task(self.membership.follow(role, name, self.config.resolve_interval))
                while True:
                    changed = self._changed
                    self._relink(tasks)
                    if set_serving:
                        await set_serving(any(not worker.leaving for worker in self._decode))
                    await changed.wait()
            finally:
                self._closed = True
                self._note_change()

    async def changed(self) -> None:
        await self._changed.wait()

    def identity(self, patient: bool = False) -> ModelIdentity:
        """That of the decode worker with the shortest context, so that what fits it fits all.

        A `patient` caller gets that of the last one to go, for as long as it is worth waiting for another.
        """
        awaited = patient and time.monotonic() - self._vacant_since < self.config.failover_timeout
        self._check_open()
        if not (self._identity and (self._decode or awaited)):
            raise RequestError(Code.UNAVAILABLE, "no decode worker is connected; try again shortly", reason="NO_WORKER")
        return self._identity

    def exact(self) -> bool:
        """Not while it has two revisions of the weights, since a request could get either's answer."""
        identities = [worker.identity for worker in (*self._decode, *self._prefill)]
        return len({(i.fingerprint, i.numerics) for i in identities}) == 1 and all(i.exact for i in identities)

    def connected(self) -> tuple[int, int]:
        """How many prefill and decode workers."""
        return len(self._prefill), len(self._decode)

    def sequences_elsewhere(self) -> int:
        """Those that other routers have put on the workers."""
        return sum(worker.sequences.of_others for worker in self._decode)

    def check_rank(self, name: str, rank: int, field: str) -> None:
        """Refuses an adapter that no decode worker allows. One that is down counts, since it may come back."""
        if not self._decode or any(worker.identity.max_lora_rank >= rank for worker in self._decode):
            return
        identities = [link.last_identity for link in self.links.values() if link.role == "decode"]
        if (most := max((identity.max_lora_rank for identity in identities if identity), default=0)) >= rank:
            return
        lack = f"its rank is {rank}, and --max-lora-rank is {most}" if most else "none was started with --enable-lora"
        message = f"no decode worker can serve the adapter {name!r}: {lack}"
        if not all(identities):
            raise RequestError(Code.UNAVAILABLE, f"{message}; some have yet to answer", field, "NO_WORKER")
        raise RequestError(Code.FAILED_PRECONDITION, message, field, "ADAPTER_UNSUPPORTED")

    def place(self, demand: Demand, needs: Requirements) -> Berth | None:
        """None if no decode worker will do. One that is leaving takes only requests that no other could."""
        self._check_open()
        able = [
            worker
            for worker in self._decode
            if needs.fingerprint in ("", worker.fingerprint) and worker.identity.max_model_len >= needs.length
        ]
        prefill = [w for w in self._prefill if not w.leaving and w.identity.max_model_len >= demand.tokens]
        if needs.lora_rank:
            able = [worker for worker in able if worker.identity.max_lora_rank >= needs.lora_rank]
            prefill = [worker for worker in prefill if worker.identity.max_lora_rank >= needs.lora_rank]
        decode = [worker for worker in able if not worker.leaving] or (able if needs.fingerprint else [])
        decode = [worker for worker in decode if worker.identity.numerics == needs.numerics] or decode
        if not decode:
            return None
        decode = [worker for worker in decode if not self.is_overdue(worker)] or decode
        return place(demand, self.config.split, decode, prefill)

    def is_overdue(self, worker: Worker) -> bool:
        """It has missed two heartbeats, so it may be about to be given up."""
        return time.monotonic() - worker.heard_at > self.config.peer_timeout / 2

    def note_choice(self, berth: Berth) -> None:
        self._decode[berth.decode] = self._decode.pop(berth.decode)
        if berth.prefill:
            self._prefill[berth.prefill] = self._prefill.pop(berth.prefill)

    def _check_open(self) -> None:
        if self._closed:
            raise RequestError(Code.UNAVAILABLE, "the router is shutting down; try another", reason="SHUTTING_DOWN")

    def _relink(self, tasks: asyncio.TaskGroup) -> None:
        members = self.membership.members()
        for (role, address), name in members.items():
            if (role, address) not in self.links:
                timeout_s = self.config.peer_timeout
                link = Link(
                    role, address, name, timeout_s, self._cluster, self._ledger, self._object_to, self._note_change
                )
                self.links[role, address] = link
                tasks.create_task(self._keep(link))
        for key, link in self.links.items():
            link.set_retired(key not in members)

    async def _keep(self, link: Link) -> None:
        await link.run()
        del self.links[link.role, link.address]
        self._note_change()

    def _object_to(self, info: WorkerInfo) -> str:
        if info.vocabulary_digest != self._vocabulary_digest:
            return "it serves a model with another tokenizer"
        twins = (worker for worker in (*self._decode, *self._prefill) if worker.boot_id == info.boot_id)
        return next((f"it is the worker at {worker.address}" for worker in twins), "")

    def _note_change(self) -> None:
        workers = [link.worker for link in self.links.values() if link.worker]
        random.shuffle(workers)  # or routers would all break ties alike, and send a burst to the same few
        if self._decode:
            self._vacant_since = time.monotonic()
        self._decode = dict.fromkeys(worker for worker in workers if isinstance(worker, DecodeWorker))
        self._prefill = dict.fromkeys(worker for worker in workers if not isinstance(worker, DecodeWorker))
        identities = (worker.identity for worker in self._decode)
        self._identity = min(identities, key=lambda identity: identity.max_model_len, default=self._identity)
        changed, self._changed = self._changed, asyncio.Event()
        changed.set()
