"""When a service stops: Ctrl-C stops it at once, and SIGTERM lets it drain first."""

import asyncio
import gc
import logging
import signal
from collections.abc import Awaitable, Callable
from typing import Any

log = logging.getLogger(__name__)


async def until_stopped(
    *vital: asyncio.Future[Any], drain: Callable[[], Awaitable[object]] | None = None, drain_s: float = 0
) -> None:
    """Returns on a signal or when something vital does, and raises if that does. A second signal cuts a drain short."""
    gc.freeze()  # or each full collection would pause every stream to walk the libraries' objects
    gc.enable()
    signals: asyncio.Queue[int] = asyncio.Queue()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    if await first_of(signals.get(), *vital) is signal.SIGTERM and drain and drain_s:
        log.info("draining for up to %g s; another signal stops it at once", drain_s)
        await first_of(drain(), asyncio.sleep(drain_s), signals.get(), *vital)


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
