"""Logs how far a slow part of a start has come, where no terminal shows a bar."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

log = logging.getLogger(__name__)

INTERVAL_S = 5


@contextmanager
def logging_progress(task: str, fraction_done: Callable[[], float], has_bar: bool = False) -> Iterator[None]:
    """Logs from a thread of its own, so that the log also shows a task that has stalled."""
    ended = threading.Event()

    def report() -> None:
        while not ended.wait(INTERVAL_S):
            log.info("%s: %d%%", task, 100 * fraction_done())

    log.info("%s", task)
    if not has_bar:
        threading.Thread(target=report, name="baton-progress", daemon=True).start()
    try:
        yield
    finally:
        ended.set()
