"""When a service stops: Ctrl-C stops it at once, and SIGTERM lets it drain first."""

import asyncio
import gc
import logging
import signal
from collections.abc import Awaitable, Callable
from typing import Any

from baton.engine.heap import return_free_memory

log = logging.getLogger(__name__)

_TRIM_S = 5


async def until_stopped(
    *vital: asyncio.Future[Any],
    drain: Callable[[], Awaitable[object]] | None = None,
    drain_s: float = 0,
    asked: asyncio.Future[None] | None = None,
) -> None:
    """Returns on a signal or when something vital does, and raises if that does. A second signal cuts a drain short.

    `asked` starts a drain as SIGTERM does, without counting as a signal.
    """
    _keep_memory_small()
    loop, terminated, stopped = asyncio.get_running_loop(), asyncio.Event(), asyncio.Event()
    loop.add_signal_handler(signal.SIGINT, stopped.set)
    loop.add_signal_handler(signal.SIGTERM, lambda: (stopped if terminated.is_set() else terminated).set())
    await first_of(stopped.wait(), terminated.wait(), *vital, *[asked] if asked else [])
    if drain and drain_s and not stopped.is_set() and not any(each.done() for each in vital):
        log.info("draining for up to %g s; another signal stops it at once", drain_s)
        await first_of(drain(), asyncio.sleep(drain_s), stopped.wait(), *vital)


async def first_of(*awaitables: Awaitable[Any]) -> Any:
    """The others are cancelled, unless they were tasks or futures already."""
    futures = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    try:
        done, _ = await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
        return [future.result() for future in done].pop()
    finally:
        for future, given in zip(futures, awaitables, strict=True):
            if future is not given:
                future.cancel()


def _keep_memory_small() -> None:
    gc.freeze()  # or each full collection would pause every stream to walk the libraries' objects
    gc.collect()  # it finds nothing. But the next would wait for a quarter as many objects as the last one had seen
    gc.enable()

    def trim() -> None:
        return_free_memory()
        asyncio.get_running_loop().call_later(_TRIM_S, trim)

    trim()
