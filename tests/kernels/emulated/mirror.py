"""A pytest plugin: whatever a test has the native kernels do, another build does too, and must leave the same bits.

That build runs in another process (driver.cpp), so it can be for another processor. It gets a copy of every buffer
that a program points to, as the buffer was before the program ran here.
"""

import mmap
import os
import shlex
import subprocess

import pytest
import torch

from baton.kernels import cpu, native
from baton.kernels.signature import parse_signatures

MEMORY_BYTES = 1 << 30
DRIVER = "KERNEL_TEST_DRIVER"  # the command, up to the library's path


def bytes_of(tensor):
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


def differences(here, there, dtype):
    """How many numbers differ. Two NaNs do not: x86 and Arm make different ones, and pass on different ones."""
    if not dtype.is_floating_point:
        return int((here != there).sum())
    integer = {2: torch.int16, 4: torch.int32}[dtype.itemsize]
    both_nan = here.view(dtype).isnan() & there.view(dtype).isnan()
    return int(((here.view(integer) != there.view(integer)) & ~both_nan).sum())


class Mirror:
    """The driver's process, and the memory that it shares with this one."""

    def __init__(self, driver, descriptor):
        self._driver = driver
        self._base = int(driver.stdout.readline())
        self._signatures = parse_signatures(driver.stdout.readline())
        self._memory = torch.frombuffer(mmap.mmap(descriptor, MEMORY_BYTES), dtype=torch.uint8)
        self.kernels = set()  # the names of those that have been compared

    def compare(self, calls, run_here):
        """A call is a kernel's name and its arguments."""
        self._used = 0
        self._copies = {}
        line = []
        for kernel, arguments in calls:
            packed = self._signatures[kernel].pack(arguments, self._address_there)
            offset = self._place(torch.frombuffer(bytearray(packed), dtype=torch.uint8))
            line.append(f"{kernel} {offset} {len(packed)}")
        print(*line, file=self._driver.stdin, flush=True)
        run_here()
        assert self._driver.stdout.readline(), "the driver has died"
        names = sorted({kernel for kernel, _ in calls})
        for tensor, offset in self._copies.values():
            here = bytes_of(tensor)
            there = self._memory[offset : offset + len(here)]
            wrong = 0 if torch.equal(here, there) else differences(here, there, tensor.dtype)
            assert not wrong, f"the builds differ in {wrong} numbers of a {list(tensor.shape)} after {names}"
        self.kernels.update(names)

    def _place(self, data):
        offset = self._used
        self._used = self._used + -(-len(data) // 64) * 64
        self._memory[offset : offset + len(data)] = data
        return offset

    def _address_there(self, buffer):
        if isinstance(buffer, list):
            addresses = torch.tensor([self._address_there(tensor) for tensor in buffer])
            return self._base + self._place(bytes_of(addresses))
        if not buffer.data_ptr():  # it is empty
            return 0
        start = buffer.untyped_storage().data_ptr()
        if start not in self._copies:
            self._copies[start] = buffer, self._place(bytes_of(buffer))
        _, offset = self._copies[start]
        return self._base + offset + buffer.data_ptr() - start


def detached(argument):
    """Aliases of its tensors, which can be kept without stopping a recording from reusing their buffers."""
    if isinstance(argument, dict):
        return {name: detached(value) for name, value in argument.items()}
    return argument.detach() if isinstance(argument, torch.Tensor) else argument


@pytest.fixture(scope="session")
def mirror():
    descriptor = os.memfd_create("mirror")
    os.ftruncate(descriptor, MEMORY_BYTES)
    command = [*shlex.split(os.environ[DRIVER]), str(descriptor), str(MEMORY_BYTES)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, pass_fds=[descriptor], text=True, **pipes) as driver:
        mirror = Mirror(driver, descriptor)
        yield mirror
    assert driver.returncode == 0
    print("\ncompared:", *sorted(mirror.kernels))


@pytest.fixture(autouse=True)
def mirrored(mirror, monkeypatch):
    class Program(native.Program):
        def __init__(self, build):
            super().__init__(build)
            self.calls = []

        def append(self, kernel, /, **arguments):
            super().append(kernel, **arguments)
            self.calls.append((kernel, detached(arguments)))

    class ThreadPool(native.ThreadPool):
        def run(self, program):
            mirror.compare(program.calls, lambda: native.ThreadPool.run(self, program))

    def run_inline(build, kernel, /, **arguments):
        mirror.compare([(kernel, arguments)], lambda: native.run_inline(build, kernel, **arguments))

    for replacement in (Program, ThreadPool, run_inline):
        monkeypatch.setattr(cpu, replacement.__name__, replacement)
