"""Shuts all of a worker's ranks down when one ends or falls silent. It uses no collective, so none can block it.

The leader has a socket to each follower. Heartbeats go both ways, as empty lines, and any other line is a message in
JSON. Whichever rank ends the worker tells its peers why, and the leader passes that on.
"""

import contextlib
import json
import selectors
import socket
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Literal, NoReturn

from baton.rpc.config import HEARTBEATS_PER_TIMEOUT
from baton.rpc.silence import SilenceTimer

_LOADING_TIMEOUT_S = 60  # Importing a library or reading a tokenizer can hold the GIL for seconds.
_LINGER_S = 2


@dataclass(frozen=True)
class Shutdown:
    cause: str = ""  # empty if the worker was told to stop
    lost: int | None = None  # a rank that was lost without sending a message; `cause` then says how
    silent: bool = False  # whether that rank only stopped answering, so that its process may still exist


@dataclass
class _Peer:
    rank: int
    socket: socket.socket
    silence: SilenceTimer
    unread: bytes = b""


class RankWatchdog:
    def __init__(
        self, rank: int, sockets: Mapping[int, socket.socket], timeout_s: float, leave: Callable[[Shutdown], NoReturn]
    ) -> None:
        """`sockets` are keyed by the rank at their other end. `leave` ends this process, and is called once."""
        self.asked: dict[str, Future[None]] = {"drain": Future(), "stop": Future()}  # what followers have asked for
        self._rank = rank
        self._timeout_s = timeout_s
        self._leave = leave
        self._shutting_down = threading.Lock()
        loading_timeout_s = max(timeout_s, _LOADING_TIMEOUT_S)
        self._peers = [_Peer(other, end, SilenceTimer(loading_timeout_s)) for other, end in sockets.items()]
        for peer in self._peers:
            peer.socket.setblocking(False)
        threading.Thread(target=self._watch, name="baton-rank-watchdog", daemon=True).start()

    def say(self, word: Literal["loaded", "drain", "stop"]) -> None:
        self._send(json.dumps(word))

    def end(self, shutdown: Shutdown) -> NoReturn:
        """May be called from any thread. Only the first call has an effect, and later ones block."""
        self._shutting_down.acquire()
        self._send(json.dumps(vars(shutdown)))
        if self._rank and shutdown.lost != 0:
            self._wait_for_leader()  # Otherwise torchrun might stop the leader before it has logged the cause.
        self._leave(shutdown)

    def block_if_shutting_down(self) -> bool:
        """Is called before an error is reported, and returns True unless the worker is shutting down.

        Collectives fail when a rank is lost. Blocking then keeps their errors from hiding the real cause.
        """
        time.sleep(_LINGER_S)
        with self._shutting_down:
            return True

    def _wait_for_leader(self) -> None:
        leader = self._peers[0].socket
        deadline = time.monotonic() + _LINGER_S
        with contextlib.suppress(OSError):
            leader.settimeout(_LINGER_S)
            while leader.recv(4096) and time.monotonic() < deadline:
                pass

    def _send(self, line: str) -> None:
        for peer in self._peers:
            with contextlib.suppress(OSError):  # `_read` will notice a broken socket.
                peer.socket.send(line.encode() + b"\n")

    def _watch(self) -> None:
        beat_s = self._timeout_s / HEARTBEATS_PER_TIMEOUT
        next_beat = 0.0
        selector = selectors.DefaultSelector()
        for peer in self._peers:
            selector.register(peer.socket, selectors.EVENT_READ, peer)
        while True:
            for key, _ in selector.select(next_beat - time.monotonic()):
                self._read(key.data)
            if time.monotonic() >= next_beat:
                next_beat = time.monotonic() + beat_s
                self._send("")
                for peer in self._peers:
                    if peer.silence.tick(beat_s):
                        self.end(Shutdown(f"has been silent for {peer.silence.timeout_s:g} s", peer.rank, silent=True))

    def _read(self, peer: _Peer) -> None:
        try:
            piece = peer.socket.recv(1 << 16)
        except BlockingIOError:
            return
        except OSError:
            piece = b""
        if not piece:
            self.end(Shutdown("has died", peer.rank))
        *lines, peer.unread = (peer.unread + piece).split(b"\n")
        peer.silence.reset()
        for message in map(json.loads, filter(None, lines)):
            if isinstance(message, dict):
                self.end(Shutdown(**message))
            elif message == "loaded":
                peer.silence.timeout_s = self._timeout_s
            elif not self.asked[message].done():
                self.asked[message].set_result(None)
