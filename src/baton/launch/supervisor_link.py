"""A worker's end of its connection to `baton serve`.

The worker inherits one end of a socket pair. Through it, the worker reports its address, or why it cannot start. When
the other end closes, for whatever reason, the worker exits.
"""

import contextlib
import json
import os
import signal
import threading
from dataclasses import asdict, dataclass


@dataclass(frozen=True)
class ReadyReport:
    """What a worker tells its supervisor once it serves."""

    address: str
    metrics_address: str
    max_model_len: int


@dataclass(frozen=True)
class SupervisorLink:
    """The value of the hidden flag --supervised."""

    socket_fd: int
    host_ranks: int  # how many processes on this host hold a model or a part of one
    first_rank: int  # the index of this worker's leader among those processes
    weight_fds: tuple[int, ...]  # a shared-memory file for each of this worker's ranks

    @classmethod
    def parse(cls, word: str) -> "SupervisorLink":
        socket_fd, host_ranks, first_rank, *weight_fds = map(int, word.split(","))
        return cls(socket_fd, host_ranks, first_rank, tuple(weight_fds))

    def __str__(self) -> str:
        return ",".join(map(str, (self.socket_fd, self.host_ranks, self.first_rank, *self.weight_fds)))

    def attach(self) -> None:
        """From now on, this process exits when its supervisor does."""
        signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # the worker logs to the terminal from a background process group
        threading.Thread(target=self._exit_with_supervisor, daemon=True).start()

    def report_ready(self, report: ReadyReport) -> None:
        self._send(asdict(report))

    def report_error(self, message: str) -> None:
        self._send({"error": message})

    def _send(self, message: dict[str, object]) -> None:
        os.write(self.socket_fd, json.dumps(message).encode() + b"\n")

    def _exit_with_supervisor(self) -> None:
        with contextlib.suppress(OSError):
            os.read(self.socket_fd, 1)
        os._exit(0)
