"""Asks the hub which commit a revision is and which files the commit has, with a timeout."""

import re
import threading
from concurrent.futures import Future
from dataclasses import dataclass

import huggingface_hub
from huggingface_hub.hf_api import RepoFile


@dataclass(frozen=True)
class HubFile:
    size: int
    hash: str  # the SHA-256 of a large file, or git's id of a small one; empty if the hub does not tell


@dataclass(frozen=True)
class Listing:
    commit: str
    files: dict[str, HubFile]


def is_commit(revision: str) -> bool:
    return bool(re.fullmatch(r"[0-9a-f]{40}", revision))


def as_hash(text: str) -> str:
    """Returns the text if it is a hash, or else "". The hub shows asterisks for a gated model without access."""
    return text if re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", text) else ""


def ask_for_listing(repository: str, revision: str, timeout_s: float) -> Listing:
    """huggingface_hub has no timeout for these calls or for DNS, so they run in a thread that can be abandoned."""
    answer: Future[Listing] = Future()

    def ask() -> None:
        try:
            answer.set_result(_listing(repository, revision))
        except Exception as error:
            answer.set_exception(error)

    thread = threading.Thread(target=ask, name="baton-hub", daemon=True)
    thread.start()
    thread.join(timeout_s)
    if thread.is_alive():
        raise TimeoutError(f"it has not answered within {timeout_s:g} s")
    return answer.result()


def _listing(repository: str, revision: str) -> Listing:
    commit = revision if is_commit(revision) else str(huggingface_hub.model_info(repository, revision=revision).sha)
    if not is_commit(commit):
        raise ValueError(f"it names the commit {commit!r}")
    files = {
        entry.path: HubFile(entry.size, as_hash(entry.lfs.sha256 if entry.lfs else entry.blob_id))
        for entry in huggingface_hub.list_repo_tree(repository, revision=commit, recursive=True)
        if isinstance(entry, RepoFile)
    }
    return Listing(commit, files)
