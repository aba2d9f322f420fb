"""Turns what the hub's library raises into one line that blames the right thing: the name, the disk or the hub."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager

from huggingface_hub import errors as hub_errors

from baton.core.errors import StartupError, first_line
from baton.models.hub.cache import cache_root


def cache_is_full(what: str, cause: str) -> StartupError:
    return StartupError(
        f"the cache at {cache_root()} has no room for {what} ({cause}); free some, or give another --download-dir"
    )


def cache_is_read_only(what: str) -> StartupError:
    return StartupError(
        f"the cache at {cache_root()} is read-only, and lacks {what}; make it writable, or give another --download-dir"
    )


def cause_of(error: BaseException) -> str:
    if isinstance(error, hub_errors.HfHubHTTPError):  # the error's own text begins with the request's id
        return f"it answers with the status {error.response.status_code}"
    return first_line(error).rstrip(".")


@contextmanager
def explaining_errors(repository: str, file: str = "") -> Iterator[None]:
    try:
        yield
    except StartupError:
        raise
    except hub_errors.GatedRepoError as error:
        raise StartupError(f"{repository} is gated: accept its terms on huggingface.co, then set HF_TOKEN") from error
    except hub_errors.RevisionNotFoundError as error:
        raise StartupError(f"{repository} has no such revision; give a branch, a tag or a commit of it") from error
    except (hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError) as error:
        raise StartupError(
            f"{repository} is neither a folder nor a model on Hugging Face; "
            "check the name, or set HF_TOKEN if it is private"
        ) from error
    except Exception as error:  # the hub's HTTP client raises types of its own
        raise _disk_or_hub(error, repository, file) from error


def _disk_or_hub(error: Exception, repository: str, file: str) -> StartupError:
    what = f"{file} of {repository}" if file else repository
    for code in (errno.ENOSPC, errno.EDQUOT):
        if os.strerror(code) in str(error):  # Xet's downloader gives the error's text, but no errno
            return cache_is_full(what, os.strerror(code))
    if os.strerror(errno.EROFS) in str(error):
        return cache_is_read_only(what)
    if isinstance(error, OSError) and error.filename:
        return StartupError(
            f"{what} cannot be kept in the cache at {cache_root()} ({error.strerror}: {error.filename}); "
            "make that a folder which this user may read and write, or give another --download-dir"
        )
    subject = what if file else f"{repository} is not a folder, and"
    return StartupError(
        f"{subject} cannot be fetched from Hugging Face: {cause_of(error.__cause__ or error)}; "
        "run again once it can be reached"
    )
