"""A pytest plugin: whatever a test has the native kernels do, another build does too, and must leave the same bits.

That build runs in another process (driver.cpp), so it can be for another processor. It gets a copy of every buffer
that a program points to, as the buffer was before the program ran here.
"""

import ctypes
import mmap
import os
import shlex
import struct
import subprocess

import pytest
import torch

from baton.kernels import cpu, native

ROOM = 1 << 30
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
    def __init__(self, driver, descriptor):
        self._driver, self._base = driver, int(driver.stdout.readline())
        self._memory = torch.frombuffer(mmap.mmap(descriptor, ROOM), dtype=torch.uint8)
        self.kernels = set()  # that have been compared

    def compare(self, calls, run_here):
        """A call is a kernel's name and its fields. A field that is a list of tensors is an array of pointers."""
        self._used, self._copies, line = 0, {}, []
        for kernel, fields in calls:
            line.append(f"{kernel} {self._place_fields(fields)} {8 * len(fields)}")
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
        offset, self._used = self._used, self._used + -(-len(data) // 64) * 64
        self._memory[offset : offset + len(data)] = data
        return offset

    def _place_fields(self, fields):
        return self._place(torch.frombuffer(bytearray(b"".join(map(self._pack, fields))), dtype=torch.uint8))

    def _pack(self, field):
        if isinstance(field, list):
            field = self._base + self._place_fields(field)
        elif isinstance(field, torch.Tensor):
            start = field.untyped_storage().data_ptr()
            if start not in self._copies:
                self._copies[start] = field, self._place(bytes_of(field))
            field = field.data_ptr() and self._base + self._copies[start][1] + field.data_ptr() - start
        return struct.pack("d", field) if isinstance(field, float) else struct.pack("q", field or 0)


@pytest.fixture(scope="session")
def mirror():
    os.ftruncate(descriptor := os.memfd_create("mirror"), ROOM)
    command = [*shlex.split(os.environ[DRIVER]), str(descriptor), str(ROOM)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, pass_fds=[descriptor], text=True, **pipes) as driver:
        yield (mirror := Mirror(driver, descriptor))
    assert driver.returncode == 0
    print("\ncompared:", *sorted(mirror.kernels))


@pytest.fixture(autouse=True)
def mirrored(mirror, monkeypatch):
    tensors = {}  # by address: those that the back end passes as plain numbers

    class Program(native.Program):
        def __init__(self, build):
            super().__init__(build)
            self.calls = []

        def append(self, kernel, *fields):
            super().append(kernel, *fields)
            # Detached, so that a recording still uses its buffers again.
            fields = [field.detach() if isinstance(field, torch.Tensor) else field for field in fields]
            if kernel.endswith("expert_linear"):
                fields[-3] = [tensors[address] for address in fields[-3].tolist()]
            if kernel == "round":  # integers in a buffer of floats, which must not pass for NaN
                fields[-2] = fields[-2].view(torch.int16)
            self.calls.append((kernel, fields))

    class ThreadPool(native.ThreadPool):
        def run(self, program):
            mirror.compare(program.calls, lambda: native.ThreadPool.run(self, program))

    def move_blocks(build, *fields):
        pool, *sizes, ids, count, kv, inward = fields
        ids = torch.tensor((ctypes.c_int32 * count).from_address(ids)[:], dtype=torch.int32)
        call = ("move_blocks", [tensors[pool], *sizes, ids, count, tensors[kv], inward])
        mirror.compare([call], lambda: native.move_blocks(build, *fields))

    def note(name, passed):
        def method(self, *arguments, **options):
            tensors.update((tensor.data_ptr(), tensor) for tensor in passed(*arguments, **options))
            return original(self, *arguments, **options)

        original = getattr(cpu.CpuKernels, name)
        monkeypatch.setattr(cpu.CpuKernels, name, method)

    note("expert_linear", lambda x, weights, routes: [weight.data for weight in weights])
    note("_move_blocks", lambda cache, blocks, layers, kv, inward: [cache.data, kv])
    for twin in (Program, ThreadPool, move_blocks):
        monkeypatch.setattr(cpu, twin.__name__, twin)
