"""Where tenants' use is counted: in this router's memory, and in a Redis that routers share while it answers."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Mapping, Set
from typing import Any, TypeVar
from urllib.parse import urlsplit

from limits.aio.storage import MemoryStorage, RedisStorage
from redis import RedisError
from redis.asyncio import ConnectionPool, Redis

from baton.core.errors import StartupError, first_line

log = logging.getLogger(__name__)

T = TypeVar("T")

LEASE_S = 5  # a slot that its router has not renewed for this long has lapsed
_HEIR_S = 60  # and for this long after, a resumed request may inherit it
_PATIENCE_S = 1
_CONNECTIONS = 16

# A tenant's slots are a sorted set, scored by when they lapse. Times are Redis's, so routers' clocks need not agree.
_SLOTS = f"""
local clock = redis.call('time')
local now, slots, verb = clock[1] + clock[2] / 1e6, KEYS[1], ARGV[1]
redis.call('zremrangebyscore', slots, '-inf', now - {_HEIR_S})
if verb == 'renew' then
    for i = 2, #ARGV do redis.call('zadd', slots, 'XX', now + {LEASE_S}, ARGV[i]) end
else
    if verb == 'inherit' then
        local lapsed = redis.call('zrangebyscore', slots, '-inf', now, 'LIMIT', 0, 1)[1]
        if not lapsed then return 0 end
        redis.call('zrem', slots, lapsed)
    elseif ARGV[3] ~= '0' and redis.call('zcount', slots, now, '+inf') >= tonumber(ARGV[3]) then
        return 0
    end
    redis.call('zadd', slots, now + {LEASE_S}, ARGV[2])
end
redis.call('expire', slots, {LEASE_S + _HEIR_S})
return 1
"""


class Counts:
    """A counter starts again `seconds` after its first use. Memory counts everything too, in case Redis fails."""

    def __init__(self, url: str | None) -> None:
        self._local = MemoryStorage()
        self._shared = bool(url)  # whether Redis is in use just now
        self._place = urlsplit(url or "").netloc.rpartition("@")[2]  # without the password
        self._turns = asyncio.Semaphore(_CONNECTIONS)
        if not url:
            return
        try:
            pool: Any = ConnectionPool.from_url(url)
            pool.connection_class(**pool.connection_kwargs)
        except (RedisError, TypeError, ValueError):
            raise StartupError("--limits-storage has an option after its ? that the Redis client refuses") from None
        self._redis = Redis(connection_pool=pool)
        self._slots = self._redis.register_script(_SLOTS)
        self._windows = RedisStorage(
            "async+redis://", implementation="redispy", key_prefix="baton", connection_pool=pool
        )

    async def add(self, counter: str, seconds: int, amount: int) -> int:
        """Returns the sum."""
        local = await self._local.incr(counter, seconds, amount)
        return await self._ask(lambda: self._windows.incr(counter, seconds, amount), local)

    async def get(self, counter: str) -> int:
        return await self._ask(lambda: self._windows.get(counter), await self._local.get(counter))

    async def left_s(self, counter: str) -> float:
        """Until it starts again."""
        shared = await self._ask(lambda: self._windows.get_expiry(counter), 0.0)
        # Redis rounds it to the nearest second.
        return (shared + 0.5 if shared else await self._local.get_expiry(counter)) - time.time()

    async def take_slot(self, tenant: str, slot: str, most: int) -> bool:
        """False if all routers together have `most` already. With 0 there is always another."""
        return bool(await self._ask(lambda: self._slots([_slots_of(tenant)], ["take", slot, most]), 1))

    async def inherit_slot(self, tenant: str, slot: str) -> bool:
        """Takes the place of one that has lapsed, if there is any."""
        return bool(await self._ask(lambda: self._slots([_slots_of(tenant)], ["inherit", slot]), 0))

    async def free_slot(self, tenant: str, slot: str) -> None:
        await self._ask(lambda: self._redis.zrem(_slots_of(tenant), slot), 0)

    async def renew(self, held: Mapping[str, Set[str]]) -> None:
        """Of each tenant, the slots that this router holds. It also finds out whether Redis can be used."""

        async def send() -> bool:
            async with self._redis.pipeline(transaction=False) as pipeline:
                # The first is nobody's. A replica, or a Redis that is full, would answer a mere ping.
                pipeline.set("baton:probe", 1, ex=1)
                for tenant, slots in list(held.items()):
                    await self._slots([_slots_of(tenant)], ["renew", *slots], pipeline)
                return bool(await pipeline.execute())

        works = await self._try(send, False) if self._place else False
        if works and not self._shared:
            self._shared = True
            log.info("limits are shared through Redis at %s again", self._place)

    async def _ask(self, call: Callable[[], Awaitable[T]], otherwise: T) -> T:
        if not self._shared:
            return otherwise
        async with self._turns:
            return await self._try(call, otherwise) if self._shared else otherwise

    async def _try(self, call: Callable[[], Awaitable[T]], otherwise: T) -> T:
        try:
            async with asyncio.timeout(_PATIENCE_S):
                return await call()
        except (RedisError, OSError) as error:
            if self._shared:
                self._shared, cause = False, first_line(error)
                log.error("this router counts limits alone, since Redis at %s cannot be used: %s", self._place, cause)
            return otherwise


def _slots_of(tenant: str) -> str:
    return f"baton:{tenant}/slots"
