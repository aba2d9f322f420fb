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

_START_TIMEOUT = datetime.timedelta(minutes=5)  # for every rank to have started
_HANDSHAKE_TIMEOUT_S = 5


@dataclass(frozen=True)
class Rendezvous:
    store: Store
    sockets: dict[int, socket.socket]  # by rank: the leader has one to each follower, and a follower one to the leader
    host: str  # an address at which the other ranks reach this one


def loopback_store(port: int, listener: socket.socket | None = None) -> Store:
    """The leader passes the socket to serve the store on, since torch's own would listen on every address."""
    descriptor = listener.detach() if listener else None
    return TCPStore(LOOPBACK, port, None, bool(listener), _START_TIMEOUT, False, master_listen_fd=descriptor)


def meet_under_torchrun(topology: RankTopology) -> Rendezvous:
    try:
        store = _launchers_store(topology)
        return _connect_to_leader(topology, store) if topology.rank else _accept_followers(topology, store)
    except (OSError, ValueError, dist.DistError) as error:
        raise StartupError(f"rank {topology.rank} cannot meet the others: {first_line(error)}") from error


def form_world(
    topology: RankTopology, meeting: Rendezvous, settings: Mapping[str, object], shard: Shard, device: str
) -> World:
    """`settings` must be the same on every rank."""
    # Left alone, gloo listens on whatever the host's name resolves to, which other hosts often cannot reach.
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address == meeting.host for each in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
            if topology.on_one_host:
                os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = name
    dist.init_process_group("gloo", store=meeting.store, rank=topology.rank, world_size=topology.ranks)
    check_same(settings)
    return World(shard, torch.device(device))


def _launchers_store(topology: RankTopology) -> Store:
    """torchrun serves a store itself. Under any other launcher, the leader serves it."""
    port = os.environ.get("MASTER_PORT", "")
    if topology.on_one_host and port.isdecimal() and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        listener = None if topology.rank else socket.create_server((LOOPBACK, int(port)))
        return loopback_store(int(port), listener)
    store: Store = next(rendezvous("env://", timeout=_START_TIMEOUT))[0]
    return store


def _accept_followers(topology: RankTopology, store: Store) -> Rendezvous:
    run = secrets.token_hex(8)  # This tells the ranks of this start from those of an earlier one.
    deadline = time.monotonic() + _START_TIMEOUT.total_seconds()
    sockets: dict[int, socket.socket] = {}
    with _listen(topology) as listener:
        store.set("baton/leader", json.dumps([listener.getsockname()[1], run]))
        while missing := [rank for rank in range(1, topology.ranks) if rank not in sockets]:
            if time.monotonic() > deadline:
                raise TimeoutError(f"rank {missing[0]} has not come")
            with contextlib.suppress(OSError, ValueError):
                caller, _ = listener.accept()
                caller.settimeout(_HANDSHAKE_TIMEOUT_S)
                their_run, rank = _read_line(caller).split()
                if their_run == run and int(rank) in missing:
                    sockets[int(rank)] = caller
    host = _own_address(sockets[topology.ranks - 1])  # If any rank is on another host, the last is.
    for caller in sockets.values():
        caller.sendall(f"{host}\n".encode())
    return Rendezvous(PrefixStore(run, store), sockets, host)


def _listen(topology: RankTopology) -> socket.socket:
    both = socket.has_dualstack_ipv6() and not topology.on_one_host
    address = (LOOPBACK if topology.on_one_host else "", 0)
    listener = socket.create_server(address, family=socket.AF_INET6 if both else socket.AF_INET, dualstack_ipv6=both)
    listener.settimeout(1)
    return listener


def _connect_to_leader(topology: RankTopology, store: Store) -> Rendezvous:
    """torchrun keeps its store across restarts, so at first the store may still name the previous leader's port."""
    master = LOOPBACK if topology.on_one_host else os.environ["MASTER_ADDR"]
    deadline = time.monotonic() + _START_TIMEOUT.total_seconds()
    while True:
        port, run = json.loads(store.get("baton/leader"))
        try:
            leader = socket.create_connection((master, port), _HANDSHAKE_TIMEOUT_S)
            break
        except OSError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.1)
    leader.settimeout(_START_TIMEOUT.total_seconds())
    leader.sendall(f"{run} {topology.rank}\n".encode())
    leaders_host = _read_line(leader)
    host = leaders_host if topology.beside_leader else _own_address(leader)
    return Rendezvous(PrefixStore(run, store), {0: leader}, host)


def _own_address(connection: socket.socket) -> str:
    return str(connection.getsockname()[0]).removeprefix("::ffff:")


def _read_line(connection: socket.socket) -> str:
    """Reads unbuffered, so that nothing after the line is consumed."""
    with connection.makefile("rb", buffering=0) as stream:
        line = stream.readline(100)
        if not line.endswith(b"\n"):
            raise ConnectionError("the leader has gone")
        return line.decode().strip()
