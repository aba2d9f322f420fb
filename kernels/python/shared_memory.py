"""The memory that one host's workers share. It holds one copy of the weights, and says which workers are busy."""

import fcntl
import mmap
import os
import sys
import tempfile
from collections.abc import Callable

_HEADER_BYTES = 1 << 16  # the header holds int64s: how many bytes are filled, then `busy_until_us`
_ALIGNMENT = 64


def create_file() -> int:
    """Return the descriptor of a new sparse file. It has no name, so nothing is left behind however its users end."""
    if sys.platform == "linux":
        descriptor = os.memfd_create("baton-weights")
    else:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    os.ftruncate(descriptor, _HEADER_BYTES + os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE)
    return descriptor


class SharedMemory:
    """One worker's view of a file from `create_file`."""

    def __init__(self, descriptor: int, workers: int = 1, index: int = 0) -> None:
        self.workers = workers
        self.index = index
        self._descriptor = descriptor
        self._memory = memoryview(mmap.mmap(descriptor, 0))
        self._header = self._memory[:_HEADER_BYTES].cast("q")
        self._placed = 0

    @property
    def busy_until_us(self) -> memoryview:
        """For each worker, the time until which it expects to use the cores. See CoreShare in pool.h."""
        return self._header[1 : 1 + self.workers]

    def agree(self, compute: Callable[[], bytes]) -> bytes:
        """Return 16 bytes that are the same in every worker. Only the first worker to arrive calls `compute`."""

        def fill(region: memoryview) -> None:
            region[:] = compute()

        return bytes(self.get_or_fill_region(16, fill))

    def get_or_fill_region(self, size: int, fill: Callable[[memoryview], None]) -> memoryview:
        """Return the next region. All workers ask for regions in one order, and the first to arrive fills each."""
        start = _HEADER_BYTES + self._placed
        region = self._memory[start : start + size]
        self._placed += -(-size // _ALIGNMENT) * _ALIGNMENT
        fcntl.lockf(self._descriptor, fcntl.LOCK_EX)
        try:
            if self._header[0] < self._placed:
                fill(region)
                self._header[0] = self._placed
        finally:
            fcntl.lockf(self._descriptor, fcntl.LOCK_UN)
        return region
