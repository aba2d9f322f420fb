"""The audit log: a line of JSON for each call, with who made it and what it used."""

import concurrent.futures
import json
import logging
import os
import sys
import time
from datetime import UTC, datetime
from pathlib import Path

from baton.core.errors import StartupError
from baton.router.monitoring.call import Call
from baton.rpc.headers import Headers

log = logging.getLogger(__name__)

_MAX_UNWRITTEN = 10_000
_LAST_WORDS_S = 1


class AuditLog:
    """A thread writes it, so that a disk which is full or stuck holds up no request."""

    def __init__(self, target: Path) -> None:
        self._target = target
        self._writer = concurrent.futures.ThreadPoolExecutor(1, "audit")
        self._closing_by = 0.0
        self._given = self._skipped = 0  # the event loop writes these
        self._done = self._failed = self._told = 0  # and the thread these
        self._torn = False  # whether the last line was cut short
        try:
            os.close(self._open())
        except OSError as error:
            raise StartupError(f"cannot write the --audit-log {target}: {error.strerror}") from error

    def record(self, call: Call, headers: Headers, facts: dict[str, object]) -> None:
        if self._given - self._done >= _MAX_UNWRITTEN:
            if not self._skipped:
                log.error("the audit log is losing lines, since %s takes them too slowly", self._target)
            self._skipped += 1
            return
        entry = {
            "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
            "tenant": call.tenant,
            "key": "",
            "peer": headers.peer,
            "forwarded_for": headers.forwarded_for,
            "method": call.method,
            "model": call.model,
            "prompt_tokens": call.prompt_tokens,
            "cached_tokens": call.last.usage.cached_tokens,
            "completion_tokens": call.completion_tokens,
            "code": call.code,
            "reason": call.reason,
            "seconds": round(time.monotonic() - call.began, 4),
            "request_id": "",
            "trace_id": "",
        }
        self._given += 1
        self._writer.submit(self._write, json.dumps(entry | call.span.ids | facts).encode() + b"\n")
        if self._closing_by:
            self.close()

    def close(self) -> None:
        """From now on lines are waited for, since the process may end at any moment."""
        self._closing_by = self._closing_by or time.monotonic() + _LAST_WORDS_S
        concurrent.futures.wait([self._writer.submit(int)], max(0.01, self._closing_by - time.monotonic()))

    def _open(self) -> int:
        if str(self._target) == "-":
            return os.dup(sys.stdout.fileno())
        return os.open(self._target, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o640)

    def _write(self, line: bytes) -> None:
        """The file is opened each time, which follows any kind of rotation."""
        rest = b"\n" + line if self._torn else line
        try:
            with os.fdopen(self._open(), "wb", buffering=0) as file:
                while rest:
                    rest = rest[file.write(rest) or 0 :]
                    self._torn = bool(rest)
        except OSError as error:
            if self._failed + self._skipped == self._told:
                log.error("the audit log is losing lines, since %s cannot be written: %s", self._target, error.strerror)
            self._failed += 1
        else:
            if (lost := self._failed + self._skipped) > self._told:
                log.warning("the audit log is being written again; %d lines were lost", lost - self._told)
                self._told = lost
        self._done += 1
