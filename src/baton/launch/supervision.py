"""How `baton serve` and its workers hold on to each other.

Each worker inherits one end of a socket pair. Down it the worker reports its address, or why it cannot start; and
when the other end closes, however that comes about, the worker exits.
"""

import asyncio
import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from baton.cli.sources import PREFIX
from baton.core.errors import StartupError
from baton.engine.gpus import VISIBLE, WorkerAssignment


@dataclass(frozen=True)
class Parent:
    """A worker's view of `baton serve`."""

    lifeline: int  # a file descriptor
    workers: int  # how many processes hold a model or a part of one
    index: int  # of its leader, among those
    shared_memory: Sequence[int]  # a file descriptor for each rank

    @classmethod
    def attach(cls, argument: str) -> "Parent":
        lifeline, workers, index, *shared_memory = map(int, argument.split(","))
        parent = cls(lifeline, workers, index, shared_memory)
        signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # it logs to the terminal from a background process group
        threading.Thread(target=parent._exit_with_parent, daemon=True).start()
        return parent

    def report(self, **message: object) -> None:
        os.write(self.lifeline, json.dumps(message).encode() + b"\n")

    def _exit_with_parent(self) -> None:
        with contextlib.suppress(OSError):
            os.read(self.lifeline, 1)
        os._exit(0)


class Child:
    """`baton serve`'s view of one run of a worker."""

    def __init__(
        self, seat: WorkerAssignment, flags: Mapping[str, object], shared_memory: list[int], workers: int, index: int
    ) -> None:
        """`flags` are those that all the workers get."""
        self.role = role = seat.role
        settings = {name: value for name, value in {**vars(seat.config), **flags}.items() if value is not None}
        secret = {f"{PREFIX}CLUSTER_SECRET": str(settings.pop("cluster_secret", ""))}  # any user can read arguments
        arguments = [
            f"--{name.replace('_', '-')}={json.dumps(value) if isinstance(value, dict) else value}"
            for name, value in settings.items()
        ]
        variables = {name: value for name, value in os.environ.items() if not name.startswith(PREFIX)}  # BATON_HOST too
        self._lifeline, theirs = socket.socketpair()
        self._lifeline.setblocking(False)
        self._unread = b""
        with theirs:
            parent = ",".join(map(str, (theirs.fileno(), workers, index, *shared_memory)))
            # -P keeps the current folder off the import path.
            command = [sys.executable, "-P", "-m", "baton", role, "--grpc-port=0", f"--supervised={parent}", *arguments]
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                env=variables | secret | ({VISIBLE: seat.gpu} if seat.gpu else {}),
                pass_fds=(theirs.fileno(), *shared_memory),
                process_group=0,  # out of Ctrl-C's reach, so that things stop in our order
            )

    async def report(self) -> dict[str, Any]:
        """The first call gives the worker's addresses and context length. Any call raises once the worker has ended."""
        while b"\n" not in self._unread:
            if not (piece := await asyncio.get_running_loop().sock_recv(self._lifeline, 4096)):
                how = how_it_ended(await asyncio.to_thread(self._process.wait))
                raise StartupError(f"the {self.role} worker (pid {self._process.pid}) {how}")
            self._unread += piece
        line, _, self._unread = self._unread.partition(b"\n")
        message: dict[str, Any] = json.loads(line)
        if "error" in message:
            raise StartupError(message["error"])
        return message

    def kill(self) -> None:
        """A worker holds nothing that outlives it, so it needs no time to tidy up."""
        with contextlib.suppress(ProcessLookupError, PermissionError):  # the latter is macOS's, for a zombie
            os.killpg(self._process.pid, signal.SIGKILL)  # with its ranks

    def close(self) -> None:
        if self._lifeline.fileno() >= 0:
            self.kill()
            self._process.wait()
            self._lifeline.close()


def how_it_ended(status: int) -> str:
    return f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
