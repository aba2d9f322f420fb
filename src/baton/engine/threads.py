"""Starts the threads that last as long as a worker."""

import threading
from collections.abc import Callable
from concurrent.futures import Future


def start_thread(name: str, work: Callable[[], None]) -> Future[None]:
    """The future ends with the thread, and carries any crash. Unlike an executor's thread, it never delays an exit."""
    ended: Future[None] = Future()
    ended.set_running_or_notify_cancel()

    def run() -> None:
        try:
            work()
        except Exception as error:
            ended.set_exception(error)
        else:
            ended.set_result(None)

    threading.Thread(target=run, name=name, daemon=True).start()
    return ended
