"""Holds each tenant to its limits on requests, tokens and concurrency."""

import asyncio
import contextlib
import math
import uuid
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass

from baton.core.errors import Code, RequestError
from baton.router.access.counts import LEASE_S, Counts
from baton.rpc.keys import Limits, Rate, Tenant


@dataclass(frozen=True)
class _Window:
    counter: str
    kind: str
    rate: Rate


def _windows(tenant: Tenant, kind: str) -> list[_Window]:
    """The shortest first, so that a burst which it refuses never shows in the longer ones."""
    rates = sorted(getattr(tenant.limits, kind), key=lambda rate: rate.seconds)
    return [_Window(f"{tenant.name}/{kind}/{rate.unit}", kind, rate) for rate in rates]


@dataclass(eq=False)
class Bill:
    """One request's. Its tokens gather here, and are counted once a second."""

    tenant: Tenant
    slot: str = ""  # while it holds one
    inherited: bool = False  # it goes on with a request that was let in, and paid for, at a router that has died
    prompt_tokens: int = 0
    completion_tokens: int = 0
    paid_tokens: int = 0


class Quotas:
    def __init__(self, counts: Counts) -> None:
        self._counts = counts
        self._bills: dict[str, set[Bill]] = {}  # those with a slot, by tenant
        self._settling: set[asyncio.Task[None]] = set()
        self._stopped = False

    async def run(self) -> None:
        try:
            while True:
                await self._counts.renew({name: {bill.slot for bill in bills} for name, bills in self._bills.items()})
                await self._collect([bill for bills in self._bills.values() for bill in bills])
                await asyncio.sleep(LEASE_S / 5)
        finally:
            self._stopped = True

    async def count_request(self, tenant: Tenant) -> None:
        """Or refuses it."""
        await self._spend(tenant, "requests", 1)

    @contextlib.asynccontextmanager
    async def admitting(self, tenant: Tenant, resuming: bool) -> AsyncIterator[Bill]:
        """For a generation. Anyone can claim to resume, so only a lapsed slot makes that count."""
        bill = Bill(tenant)
        try:
            if tenant.limits != Limits():
                await self._admit(bill, resuming)
            yield bill
        except RequestError as error:
            if error.code in (Code.RESOURCE_EXHAUSTED, Code.UNAVAILABLE) and not bill.completion_tokens:
                bill.prompt_tokens = 0
            raise
        finally:
            self._settle(bill)

    async def charge_prompt(self, bill: Bill, tokens: int) -> None:
        """Or refuses it, if others have used up the tokens meanwhile."""
        if bill.slot and not bill.inherited:
            await self._spend(bill.tenant, "tokens", tokens)
            bill.prompt_tokens = bill.paid_tokens = tokens

    async def close(self, bill: Bill) -> None:
        """Before the answer's end is sent, so that its client's next request finds it paid and its slot free."""
        if settling := self._settle(bill):
            await asyncio.shield(settling)

    async def _admit(self, bill: Bill, resuming: bool) -> None:
        tenant, most = bill.tenant, bill.tenant.limits.concurrency
        slot = uuid.uuid4().hex
        if resuming:
            bill.slot = slot
            bill.inherited = await self._counts.inherit_slot(tenant.name, slot)
        # One that is being refused must never be among the bills while it awaits, or it has the next one refused too.
        full = 0 < most <= len(self._bills.get(tenant.name, ()))
        if bill.inherited or not full:
            bill.slot = slot
            self._bills.setdefault(tenant.name, set()).add(bill)
        if bill.inherited:
            return
        if full or not await self._counts.take_slot(tenant.name, slot, most):
            self._settle(bill)
            raise await self._refusal(tenant, f"{most} requests at once")
        for window in _windows(tenant, "tokens"):
            if await self._is_spent(window):
                raise await self._refusal(tenant, _spell(window))
        await self.count_request(tenant)

    async def _spend(self, tenant: Tenant, kind: str, amount: int) -> None:
        """Whatever is left of a limit is enough, so that no prompt is too large ever to be let in."""
        windows = _windows(tenant, kind)
        for index, window in enumerate(windows):
            if await self._add(window, amount) - amount >= window.rate.amount:
                for each in windows[: index + 1]:
                    await self._add(each, -amount)
                raise await self._refusal(tenant, _spell(window))

    async def _refusal(self, tenant: Tenant, limit: str) -> RequestError:
        """It names the limit that will hold for longest."""
        wait_s = 1
        for window in (*_windows(tenant, "requests"), *_windows(tenant, "tokens")):
            if await self._is_spent(window) and (left_s := await self._counts.left_s(window.counter)) > wait_s:
                wait_s, limit = math.ceil(left_s), _spell(window)
        message = f"the tenant {tenant.name!r} has reached its limit of {limit}; try again in {wait_s} s"
        return RequestError(Code.RESOURCE_EXHAUSTED, message, "", "RATE_LIMITED", wait_s)

    def _settle(self, bill: Bill) -> asyncio.Task[None] | None:
        """In a task, which outlives a request that is cancelled."""
        if not (slot := bill.slot):
            return None
        bill.slot, name = "", bill.tenant.name
        (bills := self._bills.get(name, set())).discard(bill)
        if not bills:
            self._bills.pop(name, None)

        async def settle() -> None:
            await self._collect([bill])
            if not self._stopped:  # or it is left to lapse, for the client to inherit at another router
                await self._counts.free_slot(name, slot)

        self._settling.add(task := asyncio.create_task(settle()))
        task.add_done_callback(self._settling.remove)
        return task

    async def _collect(self, bills: Sequence[Bill]) -> None:
        owed: Counter[Tenant] = Counter()
        for bill in bills:
            owed[bill.tenant] += (tokens := bill.prompt_tokens + bill.completion_tokens) - bill.paid_tokens
            bill.paid_tokens = tokens
        for tenant, tokens in owed.items():
            for window in _windows(tenant, "tokens") if tokens else ():
                await self._add(window, tokens)

    async def _add(self, window: _Window, amount: int) -> int:
        return await self._counts.add(window.counter, window.rate.seconds, amount)

    async def _is_spent(self, window: _Window) -> bool:
        return await self._counts.get(window.counter) >= window.rate.amount


def _spell(window: _Window) -> str:
    return f"{window.rate.amount} {window.kind} per {window.rate.unit}"
