"""Makes glibc give freed memory back to the system. With another allocator it does nothing."""

import ctypes
import platform

_glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGE_BYTES = 1 << 20


def return_free_memory() -> None:
    """What is freed between blocks in use is kept: hundreds of megabytes of a load, tens of a huge request."""
    if _glibc:
        _glibc.malloc_trim(0)


def mmap_large_allocations() -> None:
    """After one huge request, every thread would keep up to 64 MB for the next. A worker's steps gain by that."""
    if _glibc:
        _glibc.mallopt(_M_TRIM_THRESHOLD, _LARGE_BYTES)
        _glibc.mallopt(_M_MMAP_THRESHOLD, _LARGE_BYTES)
