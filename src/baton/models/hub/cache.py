"""One repository's part of the hub's cache, which other programs share, and Baton's records about it."""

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

_LOCK_TRY_S = 0.05
_QUIET_WAIT_S = 2  # a longer wait for a lock is logged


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
        """Returns the commit that a revision was when the hub was last asked, or "" if it never was."""
        with suppress(OSError, ValueError):
            commit = revision if is_commit(revision) else (self._folder / "refs" / revision).read_text().strip()
            return commit if is_commit(commit) else ""
        return ""

    def set_commit(self, revision: str, commit: str) -> None:
        self.snapshot(commit).mkdir(parents=True, exist_ok=True)
        if self.commit_of(revision) != commit:
            _write_atomically(self._folder / "refs" / revision, commit)

    def names(self, commit: str) -> list[str]:
        """Lists the commit's files that are in the cache."""
        snapshot = self.snapshot(commit)
        return [file.relative_to(snapshot).as_posix() for file in snapshot.rglob("*") if file.is_file()]

    def remove(self, file: Path) -> None:
        """Removes a file and the blob that it links to, or huggingface_hub would link to that blob again."""
        if file.resolve().is_relative_to(cache_root()):
            file.resolve().unlink(missing_ok=True)
        file.unlink(missing_ok=True)

    def has_blob(self, file: HubFile) -> bool:
        return (self._folder / "blobs" / file.hash).is_file()

    def downloaded_fraction(self, file: HubFile) -> float:
        """Says how much of a file has arrived, while it is being downloaded."""
        with suppress(FileNotFoundError):
            parts = (self._folder / "blobs").glob(f"{file.hash}*.incomplete")
            return max((part.stat().st_size for part in parts), default=0) / max(1, file.size)
        return 1  # the finished file has just been moved into place

    def remove_abandoned_downloads(self) -> None:
        """A writer of HASH.ID.incomplete holds that hash's lock, which is freed when its process dies."""
        for part in (self._folder / "blobs").glob("*.incomplete"):
            blob = part.with_name(part.name.partition(".")[0])
            if part.stem == blob.name and not blob.exists():
                continue  # another program's huggingface_hub may resume a part that has no id
            with suppress(OSError):  # includes the TimeoutError of a lock that is held
                self._blob_locks.mkdir(parents=True, exist_ok=True)
                with WeakFileLock(self._blob_locks / f"{blob.name}.lock", timeout=_LOCK_TRY_S):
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
        return any(os.path.exists(folder / name) for folder in self._record_folders)  # noqa: PTH110 (which never raises)

    def record(self, name: str, content: str = "") -> None:
        """Writes a record if it can. A record only saves work, so having nowhere to write it is no error."""
        for folder in self._record_folders:
            with suppress(OSError):
                _write_atomically(folder / name, content)
                return

    @contextmanager
    def lock(self, name: str) -> Iterator[None]:
        """Locks a file's name, so that only one of the workers that start together downloads and hashes it."""
        with ExitStack() as stack:
            for folder in self._record_folders:
                with suppress(OSError):
                    folder.mkdir(parents=True, exist_ok=True)
                    stack.enter_context(_locked(folder / f"{name.replace('/', '--')}.lock", name))
                    break
            yield


@contextmanager
def _locked(lock: Path, name: str) -> Iterator[None]:
    with ExitStack() as stack:
        try:
            stack.enter_context(WeakFileLock(lock, timeout=_QUIET_WAIT_S))
        except TimeoutError:
            log.info("waiting for another process, which is downloading or checking %s", name)
            stack.enter_context(WeakFileLock(lock))
        yield


def _write_atomically(file: Path, content: str) -> None:
    """Other processes see all of the content or none of it."""
    file.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=file.parent, prefix=".") as scratch:
        temporary = Path(scratch, file.name)
        temporary.write_text(content)
        temporary.replace(file)
