"""Tracks the addresses that a router should link to: those that it was given, and whatever its names resolve to."""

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
        self.problems: dict[tuple[str, str], str] = {}  # by role and name, why that name does not resolve
        self._addresses: dict[tuple[str, str], Sequence[str]] = {}  # by role and name
        self._on_change = on_change

    def members(self) -> dict[tuple[str, str], str]:
        """Maps each role and address to a name that resolves to it."""
        return {(role, address): name for (role, name), found in self._addresses.items() for address in found}

    def set(self, role: str, name: str, addresses: Sequence[str]) -> None:
        """Replaces the addresses of a name. With no addresses, the name is forgotten."""
        if addresses == self._addresses.get((role, name), ()):
            return
        if addresses:
            self._addresses[role, name] = addresses
        else:
            self._addresses.pop((role, name), None)
        self._on_change()

    async def watch(self, role: str, name: str, interval_s: float) -> None:
        """Resolves a name at each interval. If a lookup fails, the last addresses are kept: the workers may be fine."""
        name = name.removeprefix("dns:///")
        host, _, port = name.rpartition(":")
        with contextlib.suppress(ValueError):  # An IP address needs no lookup.
            ip = ipaddress.ip_address(host.strip("[]"))
            self.set(role, name, [join_address(str(ip), int(port))])
            return
        resolver = ThreadPoolExecutor(1, "baton-dns")  # A lookup can hang, and must hold up nothing else.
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
    return sorted({join_address(str(socket_address[0]), port) for *_, socket_address in found})
