"""One repository's part of the hub's cache, which other programs share, and what Baton remembers of it."""

import json
import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path

from huggingface_hub import constants
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import WeakFileLock  # type: ignore[attr-defined]

from baton.models.hub.listing import HubFile, Listing, is_commit

log = logging.getLogger(__name__)

_TRY_S = 0.05
_QUIET_WAIT_S = 2


def cache_root() -> Path:
    return Path(constants.HF_HUB_CACHE).expanduser().resolve()


class RepositoryCache:
    """A file is snapshots/COMMIT/NAME, which links to blobs/HASH. refs/BRANCH holds a commit.

    Baton's records lie beside those in .baton, or in the user's own cache folder if this one is read-only.
    """

    def __init__(self, repository: str) -> None:
        name = repo_folder_name(repo_id=repository, repo_type="model")
        self._folder = cache_root() / name
        self._blob_locks = cache_root() / ".locks" / name
        users_cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))  # noqa: PTH111 (which never raises)
        self._record_folders = (self._folder / ".baton", users_cache / "baton" / name)

    @property
    def is_read_only(self) -> bool:
        return self._folder.exists() and not os.access(self._folder, os.W_OK)

    def snapshot(self, commit: str) -> Path:
        return self._folder / "snapshots" / commit

    def commit_of(self, revision: str) -> str:
        """As it was when the hub was last asked; empty if it never was."""
        with suppress(OSError, ValueError):
            commit = revision if is_commit(revision) else (self._folder / "refs" / revision).read_text().strip()
            return commit if is_commit(commit) else ""
        return ""

    def set_commit(self, revision: str, commit: str) -> None:
        self.snapshot(commit).mkdir(parents=True, exist_ok=True)
        if self.commit_of(revision) != commit:
            _write_whole(self._folder / "refs" / revision, commit)

    def names(self, commit: str) -> list[str]:
        """Of the files that are here."""
        snapshot = self.snapshot(commit)
        return [file.relative_to(snapshot).as_posix() for file in snapshot.rglob("*") if file.is_file()]

    def remove(self, file: Path) -> None:
        """With the bytes that it links to, or the library would link to them again."""
        if file.resolve().is_relative_to(cache_root()):
            file.resolve().unlink(missing_ok=True)
        file.unlink(missing_ok=True)

    def has_blob(self, file: HubFile) -> bool:
        return (self._folder / "blobs" / file.hash).is_file()

    def share_arrived(self, file: HubFile) -> float:
        """Of a download that is under way."""
        with suppress(FileNotFoundError):
            parts = (self._folder / "blobs").glob(f"{file.hash}*.incomplete")
            return max((part.stat().st_size for part in parts), default=0) / max(1, file.size)
        return 1  # it has just been moved into place

    def remove_abandoned_downloads(self) -> None:
        """Whoever writes HASH.ID.incomplete holds the lock of that hash, which the system frees when a process dies."""
        for part in (self._folder / "blobs").glob("*.incomplete"):
            blob = part.with_name(part.name.partition(".")[0])
            if part.stem == blob.name and not blob.exists():
                continue  # older versions of the library give it no id, and resume it
            with suppress(OSError):  # a time-out is one too
                self._blob_locks.mkdir(parents=True, exist_ok=True)
                with WeakFileLock(self._blob_locks / f"{blob.name}.lock", timeout=_TRY_S):
                    part.unlink()
                    log.info("removed %s, which an interrupted download left", part)

    def read_listing(self, commit: str) -> Listing | None:
        for folder in self._record_folders:
            with suppress(OSError, ValueError, TypeError):
                files = json.loads((folder / f"{commit}.json").read_bytes())
                return Listing(commit, {name: HubFile(**fields) for name, fields in files.items()})
        return None

    def save_listing(self, listing: Listing) -> None:
        if listing != self.read_listing(listing.commit):
            self.record(f"{listing.commit}.json", json.dumps(asdict(listing)["files"]))

    def has_record(self, name: str) -> bool:
        return any(os.path.exists(folder / name) for folder in self._record_folders)  # noqa: PTH110 (likewise)

    def record(self, name: str, content: str = "") -> None:
        """A record only saves work, so it is no fault that there is nowhere to write one."""
        for folder in self._record_folders:
            with suppress(OSError):
                _write_whole(folder / name, content)
                return

    @contextmanager
    def turn_at(self, name: str) -> Iterator[None]:
        """So that of the workers which start together, one downloads and hashes a file."""
        with ExitStack() as stack:
            for folder in self._record_folders:
                with suppress(OSError):
                    folder.mkdir(parents=True, exist_ok=True)
                    stack.enter_context(_waiting_aloud(folder / f"{name.replace('/', '--')}.lock", name))
                    break
            yield


@contextmanager
def _waiting_aloud(lock: Path, name: str) -> Iterator[None]:
    with ExitStack() as stack:
        try:
            stack.enter_context(WeakFileLock(lock, timeout=_QUIET_WAIT_S))
        except TimeoutError:
            log.info("waiting for another process, which is downloading or checking %s", name)
            stack.enter_context(WeakFileLock(lock))
        yield


def _write_whole(file: Path, content: str) -> None:
    """Other processes see all of it or none."""
    file.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=file.parent, prefix=".") as scratch:
        draft = Path(scratch, file.name)
        draft.write_text(content)
        draft.replace(file)
