"""How a worker's ranks live and end together. It needs no torch, and no collective can hold it up.

The leader has a socket to each follower. Heartbeats go both ways, as empty lines, and any other line is a message in
JSON. Whichever rank ends the worker tells its ties why, and the leader passes that on.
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

_LOADING_TIMEOUT_S = 60  # importing a library or reading a tokenizer keeps other threads waiting for seconds
_LINGER_S = 2


@dataclass(frozen=True)
class Shutdown:
    cause: str = ""  # empty if the worker was told to stop
    lost: int | None = None  # a rank that went without a word, and then `cause` says how
    silent: bool = False  # it may still exist


@dataclass
class _Tie:
    rank: int
    socket: socket.socket
    silence: SilenceTimer
    unread: bytes = b""


class RankWatchdog:
    def __init__(
        self, rank: int, sockets: Mapping[int, socket.socket], timeout_s: float, leave: Callable[[Shutdown], NoReturn]
    ) -> None:
        """`sockets` are by the rank at their other end. `leave` ends this process, and is called once."""
        self.asked: dict[str, Future[None]] = {"drain": Future(), "stop": Future()}  # by a follower
        self._rank = rank
        self._timeout_s = timeout_s
        self._leave = leave
        self._ending = threading.Lock()
        loading_timeout_s = max(timeout_s, _LOADING_TIMEOUT_S)
        self._ties = [_Tie(other, end, SilenceTimer(loading_timeout_s)) for other, end in sockets.items()]
        for tie in self._ties:
            tie.socket.setblocking(False)
        threading.Thread(target=self._watch, name="baton-ties", daemon=True).start()

    def say(self, word: Literal["loaded", "drain", "stop"]) -> None:
        self._send(json.dumps(word))

    def end(self, ending: Shutdown) -> NoReturn:
        """From any thread. The first ending counts."""
        self._ending.acquire()
        self._send(json.dumps(vars(ending)))
        if self._rank and ending.lost != 0:
            self._wait_for_leader()  # or torchrun might stop it before it has said why
        self._leave(ending)

    def block_if_shutting_down(self) -> bool:
        """Before a failure is reported. Collectives fail when a rank goes, and then this does not return."""
        time.sleep(_LINGER_S)
        with self._ending:
            return True

    def _wait_for_leader(self) -> None:
        leader, deadline = self._ties[0].socket, time.monotonic() + _LINGER_S
        with contextlib.suppress(OSError):
            leader.settimeout(_LINGER_S)
            while leader.recv(4096) and time.monotonic() < deadline:
                pass

    def _send(self, line: str) -> None:
        for tie in self._ties:
            with contextlib.suppress(OSError):  # reading tells what has become of it
                tie.socket.send(line.encode() + b"\n")

    def _watch(self) -> None:
        selector, beat_s, next_beat = selectors.DefaultSelector(), self._timeout_s / HEARTBEATS_PER_TIMEOUT, 0.0
        for tie in self._ties:
            selector.register(tie.socket, selectors.EVENT_READ, tie)
        while True:
            for key, _ in selector.select(next_beat - time.monotonic()):
                self._read(key.data)
            if time.monotonic() >= next_beat:
                next_beat = time.monotonic() + beat_s
                self._send("")
                for tie in self._ties:
                    if tie.silence.tick(beat_s):
                        self.end(Shutdown(f"has been silent for {tie.silence.timeout_s:g} s", tie.rank, silent=True))

    def _read(self, tie: _Tie) -> None:
        try:
            piece = tie.socket.recv(1 << 16)
        except BlockingIOError:
            return
        except OSError:
            piece = b""
        if not piece:
            self.end(Shutdown("has died", tie.rank))
        *lines, tie.unread = (tie.unread + piece).split(b"\n")
        tie.silence.reset()
        for message in map(json.loads, filter(None, lines)):
            if isinstance(message, dict):
                self.end(Shutdown(**message))
            elif message == "loaded":
                tie.silence.timeout_s = self._timeout_s
            elif not self.asked[message].done():
                self.asked[message].set_result(None)
