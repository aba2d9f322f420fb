"""Holds each tenant to its limits on requests, tokens and concurrency."""

import asyncio
import contextlib
import math
import uuid
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass

from baton.core.errors import Code, RequestError
from baton.router.access.limit_store import LEASE_S, LimitStore
from baton.rpc.keys import Limits, Rate, Tenant


@dataclass(frozen=True)
class _Window:
    """One rate limit of one tenant, such as its tokens per minute."""

    counter: str
    kind: str  # "requests" or "tokens"
    rate: Rate


def _windows(tenant: Tenant, kind: str) -> list[_Window]:
    """The shortest window comes first, so that a burst which it refuses is never counted in the longer ones."""
    rates = sorted(getattr(tenant.limits, kind), key=lambda rate: rate.seconds)
    return [_Window(f"{tenant.name}/{kind}/{rate.unit}", kind, rate) for rate in rates]


@dataclass(eq=False)
class RequestUsage:
    """The tokens that one request has used. They are added to the tenant's counters once a second."""

    tenant: Tenant
    slot: str = ""  # the id of its concurrency slot, while it holds one
    inherited: bool = False  # whether it resumes a request that was admitted and charged by a router that has died
    prompt_tokens: int = 0
    completion_tokens: int = 0
    charged_tokens: int = 0  # those already added to the counters


class Quotas:
    def __init__(self, store: LimitStore) -> None:
        self._store = store
        self._active: dict[str, set[RequestUsage]] = {}  # by tenant, the requests that hold a slot
        self._releasing: set[asyncio.Task[None]] = set()
        self._stopped = False

    async def run(self) -> None:
        """Renews the slots and charges the tokens of the requests in flight, until it is cancelled."""
        try:
            while True:
                slots = {name: {usage.slot for usage in usages} for name, usages in self._active.items()}
                await self._store.renew(slots)
                await self._charge_tokens([usage for usages in self._active.values() for usage in usages])
                await asyncio.sleep(LEASE_S / 5)
        finally:
            self._stopped = True

    async def count_request(self, tenant: Tenant) -> None:
        """Counts a request against the tenant's limits, or refuses it."""
        await self._spend(tenant, "requests", 1)

    @contextlib.asynccontextmanager
    async def admitting(self, tenant: Tenant, resuming: bool) -> AsyncIterator[RequestUsage]:
        """Admits a generation request, and holds its slot for as long as the block lasts.

        A slot is a lease on one of the tenant's concurrent requests, and it lapses if its router stops renewing it.
        A resumed request that takes over a lapsed slot is admitted at once. Any client can say that it is resuming,
        so without such a slot it is admitted like a new request.
        """
        usage = RequestUsage(tenant)
        try:
            has_limits = tenant.limits != Limits()
            if has_limits:
                await self._admit(usage, resuming)
            yield usage
        except RequestError as error:
            if error.code in (Code.RESOURCE_EXHAUSTED, Code.UNAVAILABLE) and not usage.completion_tokens:
                usage.prompt_tokens = 0  # The server turned the request away, so its prompt is refunded.
            raise
        finally:
            self._release(usage)

    async def charge_prompt(self, usage: RequestUsage, tokens: int) -> None:
        """Charges the prompt's tokens, or refuses the request if others have used up the limit since its admission."""
        if usage.slot and not usage.inherited:
            await self._spend(usage.tenant, "tokens", tokens)
            usage.prompt_tokens = tokens
            usage.charged_tokens = tokens

    async def close(self, usage: RequestUsage) -> None:
        """Call this before the answer's end is sent, so that the client's next request finds the slot free."""
        if releasing := self._release(usage):
            await asyncio.shield(releasing)

    async def _admit(self, usage: RequestUsage, resuming: bool) -> None:
        tenant = usage.tenant
        limit = tenant.limits.concurrency
        slot = uuid.uuid4().hex
        if resuming:
            usage.slot = slot
            usage.inherited = await self._store.inherit_slot(tenant.name, slot)
        # A request that is being refused must not be active while it awaits, or the next one would be refused too.
        full = 0 < limit <= len(self._active.get(tenant.name, ()))
        if usage.inherited or not full:
            usage.slot = slot
            self._active.setdefault(tenant.name, set()).add(usage)
        if usage.inherited:
            return
        if full or not await self._store.take_slot(tenant.name, slot, limit):
            self._release(usage)
            raise await self._refusal(tenant, f"{limit} requests at once")
        for window in _windows(tenant, "tokens"):
            if await self._is_spent(window):
                raise await self._refusal(tenant, _describe(window))
        await self.count_request(tenant)

    async def _spend(self, tenant: Tenant, kind: str, amount: int) -> None:
        """Any amount is accepted while some of a limit is left, so that no prompt is too large ever to be admitted."""
        windows = _windows(tenant, kind)
        for index, window in enumerate(windows):
            used_before = await self._add(window, amount) - amount
            if used_before >= window.rate.amount:
                for charged in windows[: index + 1]:
                    await self._add(charged, -amount)
                raise await self._refusal(tenant, _describe(window))

    async def _refusal(self, tenant: Tenant, limit: str) -> RequestError:
        """If several limits have been reached, the error names the one that resets last."""
        wait_s = 1
        for window in (*_windows(tenant, "requests"), *_windows(tenant, "tokens")):
            if not await self._is_spent(window):
                continue
            left_s = await self._store.left_s(window.counter)
            if left_s > wait_s:
                wait_s = math.ceil(left_s)
                limit = _describe(window)
        message = f"the tenant {tenant.name!r} has reached its limit of {limit}; try again in {wait_s} s"
        return RequestError(Code.RESOURCE_EXHAUSTED, message, "", "RATE_LIMITED", wait_s)

    def _release(self, usage: RequestUsage) -> asyncio.Task[None] | None:
        """Charges the last tokens and frees the slot. A task does so, because it must outlive a cancelled request."""
        slot = usage.slot
        if not slot:
            return None
        usage.slot = ""
        name = usage.tenant.name
        active = self._active.get(name, set())
        active.discard(usage)
        if not active:
            self._active.pop(name, None)

        async def release() -> None:
            await self._charge_tokens([usage])
            # A router that is stopping lets the slot lapse, so that the client can inherit it at another router.
            if not self._stopped:
                await self._store.free_slot(name, slot)

        task = asyncio.create_task(release())
        self._releasing.add(task)
        task.add_done_callback(self._releasing.remove)
        return task

    async def _charge_tokens(self, usages: Sequence[RequestUsage]) -> None:
        uncharged: Counter[Tenant] = Counter()
        for usage in usages:
            tokens = usage.prompt_tokens + usage.completion_tokens
            uncharged[usage.tenant] += tokens - usage.charged_tokens
            usage.charged_tokens = tokens
        for tenant, tokens in uncharged.items():
            if tokens:
                for window in _windows(tenant, "tokens"):
                    await self._add(window, tokens)

    async def _add(self, window: _Window, amount: int) -> int:
        return await self._store.add(window.counter, window.rate.seconds, amount)

    async def _is_spent(self, window: _Window) -> bool:
        return await self._store.get(window.counter) >= window.rate.amount


def _describe(window: _Window) -> str:
    return f"{window.rate.amount} {window.kind} per {window.rate.unit}"
