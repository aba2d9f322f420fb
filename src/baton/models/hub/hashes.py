"""Compares a cached file with the hub's hash of it, once for as long as the file stays as it is."""

import hashlib
from contextlib import nullcontext
from pathlib import Path

from baton.models.hub.cache import RepositoryCache
from baton.models.progress import logging_progress

_PIECE_BYTES = 4 << 20
_QUIET_BYTES = 64 << 20  # a smaller file takes too little time for its progress to be logged


def was_checked(file: Path, expected: str, cache: RepositoryCache) -> bool:
    return cache.has_record(_record_name(file, expected))


def matches(file: Path, expected: str, cache: RepositoryCache) -> bool:
    record = _record_name(file, expected)  # named before hashing, so that a change meanwhile voids the record
    if cache.has_record(record):
        return True
    if expected not in _hashes(file, is_sha256=len(expected) == 64):
        return False
    cache.record(record)
    return True


def _record_name(file: Path, expected: str) -> str:
    stat = file.stat()
    return f"{expected}-{stat.st_size}-{stat.st_mtime_ns}.checked"


def _hashes(file: Path, is_sha256: bool) -> list[str]:
    """Git puts a header before the content. Mirrors that name files by their plain SHA-1 do not."""
    size = file.stat().st_size
    done = 0
    digests = [hashlib.sha256()]
    if not is_sha256:
        digests = [hashlib.sha1(header, usedforsecurity=False) for header in (b"blob %d\0" % size, b"")]
    progress = logging_progress(f"checking {file.name} against the hub's hash", lambda: done / size)
    with file.open("rb") as stream, progress if size > _QUIET_BYTES else nullcontext():
        while piece := stream.read(_PIECE_BYTES):
            for digest in digests:
                digest.update(piece)
            done += len(piece)
    return [digest.hexdigest() for digest in digests]
