"""The workers of `baton serve`: starts them, and starts again those that die or stop answering."""

import asyncio
import contextlib
import functools
import logging
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from baton.core.errors import StartupError
from baton.engine.gpus import WorkerAssignment, ranks_of
from baton.kernels.shared_memory import create_file
from baton.launch.lifetime import first_of
from baton.launch.supervision import Child
from baton.router.fleet.fleet import Fleet

log = logging.getLogger(__name__)

_LONGEST_PAUSE_S = 30
_SETTLED_S = 60  # a worker that has served for this long is started again at once
_LEAST_LOADING_S = 120  # a successor may load for this long, or for four times as long as the first worker did
_TICK_S = 0.1


class Keeper:
    """Keeps one seat filled."""

    def __init__(self, seat: WorkerAssignment, launch: Callable[[WorkerAssignment], Child]) -> None:
        self.child = launch(seat)
        self.role = seat.role
        self.metrics_address = ""  # while it has a worker that serves
        self._seat = seat
        self._launch = launch
        self._began = time.monotonic()
        self._loading_s: float | None = None  # the first may have a model to download, so it has no limit

    async def run(self, fleet: Fleet, revision: str | None, serving: asyncio.Event) -> None:
        """Raises if the worker ends before the server is `serving`. `revision` is the commit that the model is at."""
        role, pause_s = self.role, 0
        while True:
            address = ""
            try:
                report = await self._loaded()
                # Its successors must be able to take its requests over, whatever the hub or the GPU has by then.
                config = replace(self._seat.config, max_model_len=report["max_model_len"], revision=revision)
                self._seat, address = replace(self._seat, config=config), report["address"]
                self.metrics_address = report["metrics"]
                fleet.membership.set(role, address, [address])
                await first_of(self.child.report(), self._kill_if_deaf(fleet, address))
            except StartupError as death:
                if not serving.is_set():
                    raise
                pause_s = 0 if address and time.monotonic() - self._began > _SETTLED_S else pause_s
                log.warning("%s; starting another %s worker%s", death, role, f" in {pause_s} s" if pause_s else "")
            self.metrics_address = ""
            fleet.membership.set(role, address, ())
            self.child.close()
            await asyncio.sleep(pause_s)
            self.child, self._began = self._launch(self._seat), time.monotonic()
            pause_s = min(_LONGEST_PAUSE_S, 2 * pause_s or 1)

    async def _loaded(self) -> dict[str, Any]:
        """The child's first report. A time-out doubles the next child's limit, in case the host is only slow."""
        try:
            report = await asyncio.wait_for(self.child.report(), limit_s := self._loading_s)
        except TimeoutError:
            assert limit_s
            self._loading_s = 2 * limit_s
            self.child.kill()
            with contextlib.suppress(StartupError):
                while True:  # until it has died, for which `close` would hold up the router
                    await self.child.report()
            raise StartupError(f"the {self.role} worker has not loaded the model within {limit_s:.0f} s") from None
        self._loading_s = limit_s or max(_LEAST_LOADING_S, 4 * (time.monotonic() - self._began))
        return report

    async def _kill_if_deaf(self, fleet: Fleet, address: str) -> None:
        """The router has given up on it, and it has not come back within twice as long."""
        role, deaf_s = self.role, 0.0
        while deaf_s < 2 * fleet.config.peer_timeout:
            await asyncio.sleep(_TICK_S)
            link = fleet.links.get((role, address))
            deaf_s = deaf_s + _TICK_S if link and not link.worker else 0
        log.warning("killing the %s worker at %s, which does not answer", role, address)
        self.child.kill()
        await asyncio.Future()


def metrics_addresses(keepers: Sequence[Keeper]) -> dict[str, str]:
    """By names such as decode-0, which a worker's successor keeps."""
    return {
        f"{role}-{index}": keeper.metrics_address
        for role in ("decode", "prefill")
        for index, keeper in enumerate(keeper for keeper in keepers if keeper.role == role)
        if keeper.metrics_address
    }


@contextlib.contextmanager
def running_workers(seats: Sequence[WorkerAssignment], flags: Mapping[str, object]) -> Iterator[list[Keeper]]:
    """Workers of one rank share a file of weights. Any other rank has its own, which its successor finds filled."""
    whole, keepers, index = create_file(), [], 0
    files = [[create_file() for _ in range(ranks_of(s.config))] if ranks_of(s.config) > 1 else [whole] for s in seats]
    try:
        for seat, own in zip(seats, files, strict=True):
            launch = functools.partial(Child, flags=flags, shared_memory=own, workers=sum(map(len, files)), index=index)
            keepers.append(Keeper(seat, launch))
            index += len(own)
        yield keepers
    finally:
        for keeper in keepers:
            keeper.child.close()
        for file in {whole}.union(*files):
            os.close(file)
