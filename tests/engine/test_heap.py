import platform
import subprocess
import sys

import pytest

THREAD = """
import concurrent.futures, psutil
from baton.engine import heap

def read_a_huge_request():
    for _ in range(2):  # the first teaches glibc that such sizes are usual
        b"x" * size

size, before = 30 << 20, psutil.Process().memory_info().rss
heap.mmap_large_allocations()
concurrent.futures.ThreadPoolExecutor().submit(read_a_huge_request).result()
heap.return_free_memory()
assert psutil.Process().memory_info().rss - before < 5e6
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators have no such setting")
def test_a_thread_does_not_keep_the_memory_of_a_huge_request():
    subprocess.run([sys.executable, "-c", THREAD], check=True)
