"""The sequences that wait for a worker, and whose turn is next. With one tenant, rank alone decides.

Tenants share two things by their weights. Room goes to the tenant that holds the least of it, and a step's tokens to
the one that has had the fewest. A sequence's rank counts only among its own tenant's.

A sequence that is passed over, as for an adapter's slot, keeps its turn. Otherwise a tenant that holds less would
always go first, and take what it waits for.
"""

import bisect
import heapq
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import attrgetter

from baton.core.blocks import BlockPool, blocks_for
from baton.core.request import Goal
from baton.core.sequence import Sequence

by_rank = attrgetter("rank")

_UNIT = 1 << 20  # the price for a tenant whose weight is 1


@dataclass(eq=False)
class _Tenant:
    name: str
    served: int  # tokens times price, from an arbitrary start
    price: int = _UNIT  # the inverse of its weight
    sequences: int = 0
    waiting: list[Sequence] = field(default_factory=list)  # by rank


class FairQueue:
    """It knows a tenant only while that has sequences, so idleness earns no credit."""

    def __init__(self, pool: BlockPool, max_sequences: int) -> None:
        self.waiting = 0
        self._pool, self._max_sequences = pool, max_sequences
        self._tenants: dict[str, _Tenant] = {}
        self._passed: dict[_Tenant, Sequence] = {}  # one of each tenant at most, in the order of their turns
        self._clock = 0  # `served` of whoever last had a prompt computed. One that wanted less banks nothing behind it

    @property
    def contested(self) -> bool:
        return len(self._tenants) > 1

    def join(self, sequence: Sequence) -> None:
        """A new sequence begins to wait."""
        if (name := sequence.request.tenant) not in self._tenants:
            self._tenants[name] = _Tenant(name, min((tenant.served for tenant in self._tenants.values()), default=0))
        self._tenants[name].price = round(_UNIT / sequence.request.weight)
        self._tenants[name].sequences += 1
        self.wait(sequence)

    def leave(self, sequence: Sequence) -> None:
        """It has ended, and is neither waiting nor admitted."""
        (tenant := self._of(sequence)).sequences -= 1
        if not tenant.sequences:
            del self._tenants[sequence.request.tenant]

    def wait(self, sequence: Sequence) -> None:
        bisect.insort(self._of(sequence).waiting, sequence, key=by_rank)
        self.waiting += 1

    def stop_waiting(self, sequence: Sequence) -> None:
        (tenant := self._of(sequence)).waiting.remove(sequence)
        if self._passed.get(tenant) is sequence:
            del self._passed[tenant]
        self.waiting -= 1

    def lasts(self) -> list[Sequence]:
        """The last that waits of each tenant."""
        return [tenant.waiting[-1] for tenant in self._tenants.values() if tenant.waiting]

    def least_deserving(self) -> Sequence:
        """Of those that wait: the last of the longest queue."""
        return max(self.lasts(), key=lambda last: (len(self._of(last).waiting) * self._of(last).price, last.rank[-1]))

    def in_turn(self, admitted: list[Sequence]) -> Iterator[Sequence]:
        """Those that wait. Each one's turn depends on whether the caller has admitted those before it."""
        tenants = [tenant for tenant in self._tenants.values() if tenant.waiting]
        if len(tenants) < 2:
            yield from list(tenants[0].waiting) if tenants else ()
            return
        passed = dict(self._passed)
        yield from passed.values()
        queues, running = [list(tenant.waiting) for tenant in tenants], self._by_tenant(admitted)
        heap = [(self._share(t, len(running[t])), self._start(t), i, 0) for i, t in enumerate(tenants) if t.waiting]
        heapq.heapify(heap)
        while heap:
            _, start, index, place = heapq.heappop(heap)
            tenant, sequence = tenants[index], queues[index][place]
            if sequence is not passed.get(tenant):
                yield sequence
                if sequence.blocks:
                    running[tenant].append(sequence)
                else:
                    self._passed.setdefault(tenant, sequence)
            if place + 1 < len(queues[index]):
                heapq.heappush(heap, (self._share(tenant, len(running[tenant])), start, index, place + 1))

    def sort_for_step(self, *groups: list[Sequence]) -> None:
        """In each, the sequences of the tenant that has had the fewest tokens come first."""
        if not self.contested:
            return
        starts = {name: self._start(tenant) for name, tenant in self._tenants.items()}
        for group in groups:
            group.sort(key=lambda sequence: starts[sequence.request.tenant])

    def charge_streams(self, streams: list[Sequence]) -> None:
        """A token for each."""
        if not self.contested:
            return
        for name, tokens in Counter([sequence.request.tenant for sequence in streams]).items():
            tenant = self._tenants[name]
            tenant.served = self._start(tenant) + tokens * tenant.price

    def charge(self, sequence: Sequence, tokens: int) -> None:
        if not self.contested:
            return
        start = self._start(tenant := self._of(sequence))
        tenant.served = start + tokens * tenant.price
        if tokens > 1:
            self._clock = start

    def greediest(self, admitted: list[Sequence]) -> list[Sequence]:
        """The admitted sequences of the tenant that would keep the most room for its weight, if it lost the last.

        To go by what it has now would send a long sequence to the head of the queue, and back, over and over.
        """
        return self._greediest(self._by_tenant(admitted))

    def excess(self, sequence: Sequence, admitted: list[Sequence]) -> Sequence | None:
        """One that should give its room to this. Its tenant must keep as much, so that they never swap back."""
        if not (self.contested and admitted):
            return None
        running, poor = self._by_tenant(admitted), self._of(sequence)
        if self._passed.get(poor) is sequence:  # it may be holding up a tenant that has less
            poor = min((t for t in self._tenants.values() if t.waiting), key=lambda t: self._share(t, len(running[t])))
            sequence = self._passed.get(poor, poor.waiting[0])
        more = blocks_for(len(sequence.tokens)) - self._pool.in_use(sequence.hashes[: sequence.reusable_blocks])
        rich = self._greediest(running)
        fair = self._share(poor, len(running[poor]) + 1, more) <= self._kept(rich)
        return (
            rich[-1] if fair and rich[-1].request.goal is Goal.GENERATE else None
        )  # blocks that are pinned are being read

    def _of(self, sequence: Sequence) -> _Tenant:
        return self._tenants[sequence.request.tenant]

    def _start(self, tenant: _Tenant) -> int:
        return max(tenant.served, self._clock)

    def _by_tenant(self, admitted: list[Sequence]) -> dict[_Tenant, list[Sequence]]:
        running: dict[_Tenant, list[Sequence]] = {tenant: [] for tenant in self._tenants.values()}
        for sequence in admitted:
            running[self._tenants[sequence.request.tenant]].append(sequence)
        return running

    def _greediest(self, running: dict[_Tenant, list[Sequence]]) -> list[Sequence]:
        holders = filter(None, running.values())
        return max(holders, key=lambda own: (self._kept(own), self._share(self._of(own[0]), len(own))))

    def _kept(self, own: list[Sequence]) -> int:
        """The share of a tenant with these sequences, without the last."""
        return self._share(self._of(own[0]), len(own) - 1, -self._pool.unshared(own[-1].blocks)) if own[1:] else 0

    def _share(self, tenant: _Tenant, sequences: int, more_blocks: int = 0) -> int:
        """Of whichever it has more of."""
        blocks = self._pool.held[tenant.name] + more_blocks
        return max(sequences * self._pool.size, blocks * self._max_sequences) * tenant.price
