import platform
import subprocess
import sys

import pytest

SERVICE = """
import asyncio, gc, weakref, psutil
from baton.launch import lifetime

libraries = [[] for _ in range(1_000_000)]
gc.collect()
lifetime._TRIM_S = 0

async def serve():
    await lifetime.until_stopped(asyncio.create_task(work()))
{}
asyncio.run(serve())
"""
CYCLE = """
class Request: ...

async def work():
    request = Request()
    request.itself, remains = request, weakref.ref(request)
    gc.collect(1)  # it lives long enough to be among the oldest
    del request
    others = [[] for _ in range(200_000)]
    assert remains() is None
"""
GAPS = """
async def work():
    blocks = [b"x" * 60_000 for _ in range(2000)]
    before = psutil.Process().memory_info().rss
    blocks = blocks[19::20]
    await asyncio.sleep(0.01)
    assert before - psutil.Process().memory_info().rss > 80e6
"""


def test_garbage_is_collected_however_many_objects_the_libraries_have():
    subprocess.run([sys.executable, "-c", SERVICE.format(CYCLE)], check=True)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators have no such call")
def test_memory_that_is_freed_between_blocks_in_use_goes_back_to_the_system():
    subprocess.run([sys.executable, "-c", SERVICE.format(GAPS)], check=True)
