"""Watches files of credentials (certificates, cluster secrets, API keys), which may be replaced while a service runs.

Contents are compared, not modification times, which a swapped symlink may leave unchanged.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, NoReturn, TypeVar

from baton.core.errors import StartupError

log = logging.getLogger(__name__)

T = TypeVar("T")

_MAX_AGE_S = 1
_POLL_S = 0.5

_Snapshot = list[bytes] | str  # each file's content, or why one cannot be read


@dataclass(frozen=True)
class WatchedFile:
    label: str  # what messages put before the path, such as its flag
    path: Path | str | None
    max_bytes: int = 4 << 20
    may_be_empty: bool = False

    def __str__(self) -> str:
        return f"{self.label} {self.path}"

    def read(self) -> bytes:
        """Returns no bytes if there is no path."""
        if not self.path:
            return b""
        try:
            with Path(self.path).open("rb") as stream:
                content = stream.read(self.max_bytes + 1)
        except OSError as error:
            raise StartupError(f"{self} cannot be read: {error.strerror}") from error
        if len(content) > self.max_bytes:
            raise StartupError(f"{self} is over {self.max_bytes >> 20} MiB")
        if not content.strip() and not self.may_be_empty:
            raise StartupError(f"{self} is empty")
        return content


class FileWatcher(Generic[T]):
    """Holds the value that `parse` makes of some files' contents.

    `parse` raises StartupError for contents that cannot be used. That stops the start; later it is logged, and the last
    good value stays. `subject` is a plural for the log, such as "the keys".
    """

    def __init__(
        self, subject: str, files: Sequence[WatchedFile], parse: Callable[..., T], failure_level: int = logging.WARNING
    ) -> None:
        self._failure_level = failure_level
        self._subject = subject
        self._files = files
        self._parse = parse
        self._failed = False
        self._snapshot = self._read()
        self._read_at = time.monotonic()
        self.value = self._parse_snapshot(self._snapshot)

    def current(self) -> T:
        """Returns `value`, after reading the files again if a second has passed. This needs no event loop."""
        now = time.monotonic()
        if now - self._read_at > _MAX_AGE_S:
            self._read_at = now
            snapshot = self._read()
            if snapshot != self._snapshot or self._failed:  # a failure may pass, as a lack of descriptors does
                self._update(snapshot)
        return self.value

    async def run(self) -> NoReturn:
        """Keeps `value` current from a thread, for files that are too large to parse on the event loop.

        A change counts once two polls agree on it, so that a file which is half written is not used.
        """
        previous = self._snapshot
        while True:
            await asyncio.sleep(_POLL_S)
            snapshot = await asyncio.to_thread(self._read)
            if snapshot == previous and snapshot != self._snapshot:
                await asyncio.to_thread(self._update, snapshot)
            previous = snapshot

    def _read(self) -> _Snapshot:
        try:
            return [file.read() for file in self._files]
        except StartupError as error:
            return str(error)

    def _parse_snapshot(self, snapshot: _Snapshot) -> T:
        if isinstance(snapshot, str):
            raise StartupError(snapshot)
        return self._parse(*snapshot)

    def _update(self, snapshot: _Snapshot) -> None:
        is_new = snapshot != self._snapshot
        self._snapshot = snapshot
        try:
            self.value = self._parse_snapshot(snapshot)
        except StartupError as error:
            if is_new:
                log.log(self._failure_level, "%s stay as they were: %s", self._subject, error)
            self._failed = True
        else:
            self._failed = False
            log.info("%s have been read again", self._subject)
