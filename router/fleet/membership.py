"""Which addresses a router should be linked to: those that it was given, and whatever its names resolve to."""

import asyncio
import contextlib
import ipaddress
import logging
import socket
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from baton.rpc.addresses import join_address

log = logging.getLogger(__name__)

_UNRESOLVED_RETRY_S = 1


class Membership:
    def __init__(self, on_change: Callable[[], None]) -> None:
        self.problems: dict[tuple[str, str], str] = {}  # by role and name, of those that lead nowhere
        self._addresses: dict[tuple[str, str], Sequence[str]] = {}  # by role and name
        self._on_change = on_change

    def members(self) -> dict[tuple[str, str], str]:
        """Each role and address, and a name that leads there."""
        return {(role, address): name for (role, name), found in self._addresses.items() for address in found}

    def set(self, role: str, name: str, addresses: Sequence[str]) -> None:
        if addresses != self._addresses.get((role, name), ()):
            self._addresses[role, name] = addresses
            if not addresses:
                del self._addresses[role, name]
            self._on_change()

    async def follow(self, role: str, name: str, interval_s: float) -> None:
        """A name that stops resolving keeps its last addresses: an outage of DNS is not one of the workers."""
        name = name.removeprefix("dns:///")
        host, _, port = name.rpartition(":")
        with contextlib.suppress(ValueError):
            self.set(role, name, [join_address(str(ipaddress.ip_address(host.strip("[]"))), int(port))])
            return
        resolver = ThreadPoolExecutor(1, "baton-dns")  # a lookup can hang, and must hold up nothing else
        while True:
            try:
                addresses = await asyncio.get_running_loop().run_in_executor(resolver, _resolve, host, int(port))
            except (OSError, UnicodeError) as error:
                problem = f"its name does not resolve: {getattr(error, 'strerror', None) or error}"
                if problem != self.problems.get((role, name)):
                    log.warning("looking for %s workers at %s: %s", role, name, problem)
                self.problems[role, name] = problem
                await asyncio.sleep(min(interval_s, _UNRESOLVED_RETRY_S))
            else:
                self.problems.pop((role, name), None)
                self.set(role, name, addresses)
                await asyncio.sleep(interval_s)


def _resolve(host: str, port: int) -> list[str]:
    found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    return sorted({join_address(str(place[0]), port) for *_, place in found})
