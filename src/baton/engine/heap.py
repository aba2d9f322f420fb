"""Makes glibc give freed memory back to the system. With another allocator it does nothing."""

import ctypes
import platform

_glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_LARGE_BYTES = 1 << 20


def return_free_memory() -> None:
    """glibc keeps the gaps between live allocations: hundreds of MB after loading, and tens after a huge request."""
    if _glibc:
        _glibc.malloc_trim(0)


def mmap_large_allocations() -> None:
    """Stops each thread from keeping up to 64 MB after one huge request.

    Workers do not call this, because reusing that memory makes their steps quicker.
    """
    if _glibc:
        _glibc.mallopt(_M_TRIM_THRESHOLD, _LARGE_BYTES)
        _glibc.mallopt(_M_MMAP_THRESHOLD, _LARGE_BYTES)
