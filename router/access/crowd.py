"""Whose requests a router has in flight, so that a tenant is not refused for a queue that is another's."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from baton.core.errors import overloaded
from baton.rpc.keys import Tenant

_ANSWER_TOKENS = 128  # what a sequence counts as, beside its prompt


@dataclass
class _Party:
    weight: float
    requests: int = 0
    work: int = 0  # in tokens


class Crowd:
    def __init__(self, max_requests: int) -> None:
        self.requests = 0
        self._max_requests = max_requests
        self._parties: dict[str, _Party] = {}

    def check_room(self, tenant: Tenant) -> None:
        """A full router still takes a tenant that has less than its share."""
        if self.requests < self._max_requests or not (own := self._parties.get(tenant.name)):
            return
        if own.requests >= self._max_requests * own.weight / sum(party.weight for party in self._parties.values()):
            raise overloaded(f"the router already has its limit of {self._max_requests} requests")

    def part_ahead(self, tenant: Tenant, sequences_elsewhere: int) -> float:
        """How much of the workers' queues comes before the tenant's next turn, from 0 to 1.

        Whose the other routers' sequences are is not known, so they count as one more tenant's.
        """
        parties = [*self._parties.values(), _Party(1, work=sequences_elsewhere * _ANSWER_TOKENS)]
        turn = own.work / own.weight if (own := self._parties.get(tenant.name)) else 0
        total = sum(party.work for party in parties)
        return sum(min(party.work, turn * party.weight) for party in parties) / total if total else 1

    @contextlib.contextmanager
    def holding(self, tenant: Tenant) -> Iterator[None]:
        party = self._parties.setdefault(tenant.name, _Party(tenant.weight))
        party.weight = tenant.weight
        party.requests += 1
        self.requests += 1
        try:
            yield
        finally:
            party.requests -= 1
            self.requests -= 1
            if not party.requests:
                del self._parties[tenant.name]

    @contextlib.contextmanager
    def working(self, tenant: Tenant, prompt_tokens: int, sequences: int) -> Iterator[None]:
        """Within `holding`, once the request's size is known."""
        party, work = self._parties[tenant.name], prompt_tokens + sequences * _ANSWER_TOKENS
        party.work += work
        try:
            yield
        finally:
            party.work -= work
