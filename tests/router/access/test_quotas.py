import asyncio

import pytest

from baton.core.errors import RequestError
from baton.router.access.limit_store import LimitStore
from baton.router.access.quotas import Quotas
from baton.rpc.keys import Limits, Rate, Tenant

TENANT = Tenant("single", limits=Limits(requests=(Rate(100, "day", 86_400),), concurrency=1))


class SlowStore(LimitStore):
    """Like a Redis that other routers share, and that keeps the caller of one method waiting."""

    def __init__(self):
        super().__init__(None)
        self.slow = ""  # the method whose next call waits for `answer`
        self.full_elsewhere = False
        self.asked = asyncio.Event()
        self.answer = asyncio.Event()

    async def _pause(self, method):
        if method == self.slow:
            self.slow = ""
            self.asked.set()
            await self.answer.wait()

    async def get(self, counter):
        await self._pause("get")
        return 0

    async def inherit_slot(self, tenant, slot):
        await self._pause("inherit_slot")
        return False

    async def take_slot(self, tenant, slot, limit):
        return not self.full_elsewhere


@pytest.mark.parametrize(("slow", "elsewhere"), [("get", False), ("get", True), ("inherit_slot", False)])
def test_a_request_that_is_being_refused_holds_no_slot(slow, elsewhere):
    async def scenario():
        store = SlowStore()
        quotas = Quotas(store)

        async def latecomer():
            async with quotas.admitting(TENANT, resuming=slow == "inherit_slot"):
                pass

        async with quotas.admitting(Tenant() if elsewhere else TENANT, resuming=False):
            store.slow = slow
            store.full_elsewhere = elsewhere
            late = asyncio.create_task(latecomer())
            await store.asked.wait()
        store.full_elsewhere = False
        async with quotas.admitting(TENANT, resuming=False):
            store.answer.set()
            with pytest.raises(RequestError, match="1 requests at once"):
                await late

    asyncio.run(scenario())
