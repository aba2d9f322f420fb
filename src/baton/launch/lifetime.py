"""Decides when a service stops: at once on Ctrl-C, and after a drain on SIGTERM."""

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
    *critical: asyncio.Future[Any],
    drain: Callable[[], Awaitable[object]] | None = None,
    drain_s: float = 0,
    drain_requested: asyncio.Future[None] | None = None,
) -> None:
    """Returns on a signal, or when a `critical` future ends, whose exception it raises.

    A second signal cuts a drain short. `drain_requested` starts a drain as SIGTERM does, but counts as no signal.
    """
    _start_reclaiming_memory()
    terminated = asyncio.Event()
    stopped = asyncio.Event()

    def on_sigterm() -> None:
        if terminated.is_set():
            stopped.set()
        terminated.set()

    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGINT, stopped.set)
    loop.add_signal_handler(signal.SIGTERM, on_sigterm)
    await first_of(stopped.wait(), terminated.wait(), drain_requested or loop.create_future(), *critical)
    must_stop = stopped.is_set() or any(future.done() for future in critical)
    if drain and drain_s and not must_stop:
        log.info("draining for up to %g s; another signal stops it at once", drain_s)
        await first_of(drain(), asyncio.sleep(drain_s), stopped.wait(), *critical)


async def first_of(*awaitables: Awaitable[Any]) -> Any:
    """Returns the result of the first to end. The others are cancelled, unless they were tasks or futures already."""
    futures = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    try:
        done, _ = await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
        results = [future.result() for future in done]  # if several have ended, none of their exceptions is lost
        return results[-1]
    finally:
        for future, given in zip(futures, awaitables, strict=True):
            if future is not given:
                future.cancel()


def _start_reclaiming_memory() -> None:
    gc.freeze()  # otherwise each full collection would pause every stream to walk the libraries' objects
    # A full collection waits for a quarter as many new objects as the last one saw. This one sees none.
    gc.collect()
    gc.enable()

    def trim() -> None:
        return_free_memory()
        asyncio.get_running_loop().call_later(_TRIM_S, trim)

    trim()
