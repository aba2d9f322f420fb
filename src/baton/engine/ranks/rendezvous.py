"""How ranks find each other and form a World."""

import contextlib
import datetime
import json
import os
import secrets
import socket
import time
from collections.abc import Mapping
from dataclasses import dataclass

import psutil
import torch
import torch.distributed as dist
from torch.distributed import PrefixStore, Store, TCPStore  # type: ignore[attr-defined]
from torch.distributed.rendezvous import rendezvous

from baton.core.errors import StartupError, first_line
from baton.core.layout import Shard
from baton.engine.ranks.topology import LOOPBACK, RankTopology
from baton.engine.ranks.world import World, check_same

_PATIENCE = datetime.timedelta(minutes=5)  # for every rank to have started
_HELLO_S = 5


@dataclass(frozen=True)
class Rendezvous:
    store: Store
    sockets: dict[int, socket.socket]  # the leader's to each follower, or a follower's to the leader
    host: str  # an address at which the other ranks reach this one


def loopback_store(port: int, listener: socket.socket | None = None) -> Store:
    """The leader gives the socket to serve it on, since torch's own would listen on every address."""
    descriptor = listener.detach() if listener else None
    return TCPStore(LOOPBACK, port, None, bool(listener), _PATIENCE, False, master_listen_fd=descriptor)


def meet_under_torchrun(place: RankTopology) -> Rendezvous:
    try:
        return (_call_leader if place.rank else _receive_followers)(place, _launchers_store(place))
    except (OSError, ValueError, dist.DistError) as error:
        raise StartupError(f"rank {place.rank} cannot meet the others: {first_line(error)}") from error


def form_world(
    place: RankTopology, meeting: Rendezvous, settings: Mapping[str, object], shard: Shard, device: str
) -> World:
    """`settings` must be the same on every rank."""
    # Left alone, gloo listens on whatever the host's name resolves to, which other hosts often cannot reach.
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address == meeting.host for each in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
            if place.on_one_host:
                os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = name
    dist.init_process_group("gloo", store=meeting.store, rank=place.rank, world_size=place.ranks)
    check_same(settings)
    return World(shard, torch.device(device))


def _launchers_store(place: RankTopology) -> Store:
    """torchrun serves one itself. Under any other launcher the leader does."""
    port = os.environ.get("MASTER_PORT", "")
    if place.on_one_host and port.isdecimal() and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return loopback_store(int(port), None if place.rank else socket.create_server((LOOPBACK, int(port))))
    store: Store = next(rendezvous("env://", timeout=_PATIENCE))[0]
    return store


def _receive_followers(place: RankTopology, store: Store) -> Rendezvous:
    run, deadline = secrets.token_hex(8), time.monotonic() + _PATIENCE.total_seconds()
    sockets: dict[int, socket.socket] = {}
    with _listen(place) as listener:
        store.set("baton/leader", json.dumps([listener.getsockname()[1], run]))
        while missing := [rank for rank in range(1, place.ranks) if rank not in sockets]:
            if time.monotonic() > deadline:
                raise TimeoutError(f"rank {missing[0]} has not come")
            with contextlib.suppress(OSError, ValueError):
                caller, _ = listener.accept()
                caller.settimeout(_HELLO_S)
                their_run, rank = _read_line(caller).split()
                if their_run == run and int(rank) in missing:
                    sockets[int(rank)] = caller
    host = _own_address(sockets[place.ranks - 1])  # the last rank is on another host, if any is
    for caller in sockets.values():
        caller.sendall(f"{host}\n".encode())
    return Rendezvous(PrefixStore(run, store), sockets, host)


def _listen(place: RankTopology) -> socket.socket:
    both = socket.has_dualstack_ipv6() and not place.on_one_host
    address = (LOOPBACK if place.on_one_host else "", 0)
    listener = socket.create_server(address, family=socket.AF_INET6 if both else socket.AF_INET, dualstack_ipv6=both)
    listener.settimeout(1)
    return listener


def _call_leader(place: RankTopology, store: Store) -> Rendezvous:
    """torchrun keeps its store when it starts ranks again, so at first that may tell of an earlier run's leader."""
    master = LOOPBACK if place.on_one_host else os.environ["MASTER_ADDR"]
    deadline = time.monotonic() + _PATIENCE.total_seconds()
    while True:
        port, run = json.loads(store.get("baton/leader"))
        try:
            leader = socket.create_connection((master, port), _HELLO_S)
            break
        except OSError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.1)
    leader.settimeout(_PATIENCE.total_seconds())
    leader.sendall(f"{run} {place.rank}\n".encode())
    leaders_host = _read_line(leader)
    host = leaders_host if place.beside_leader else _own_address(leader)
    return Rendezvous(PrefixStore(run, store), {0: leader}, host)


def _own_address(connection: socket.socket) -> str:
    return str(connection.getsockname()[0]).removeprefix("::ffff:")


def _read_line(connection: socket.socket) -> str:
    """And nothing after it."""
    with connection.makefile("rb", buffering=0) as stream:
        if not (line := stream.readline(100)).endswith(b"\n"):
            raise ConnectionError("the leader has gone")
        return line.decode().strip()
