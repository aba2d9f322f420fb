"""However its threads are preempted, parked or put to sleep, a pool runs each task once, after those it depends on."""

import functools
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from baton.kernels.cpu import CpuKernels
from baton.kernels.quantized import Packing
from baton.kernels.shared_memory import SharedMemory, create_file
from baton.models.quantization.rounding import quantize
from tests.kernels.backends import NATIVE, backend, integers, matrix
from tests.kernels.test_packed import packed

ROWS = (50, 1, 0, 9)  # many tasks, a few, none, and a few more


def recorded(kernels, packing):
    """A function of the number of rows. Its layers share buffers, which an early or a late task would spoil."""
    generator = torch.Generator().manual_seed(0)
    count = integers(0)
    weights = [(torch.randn(128, 128, generator=generator) / 24).bfloat16() for _ in range(3)]
    matrices = [packed(kernels, packing, quantize(w, packing)) if packing else matrix(kernels, w) for w in weights]
    x = torch.randn(max(ROWS), 128, generator=generator)
    replay = kernels.capture(lambda: functools.reduce(lambda y, w: kernels.linear(y, w, count, y), matrices * 4, x))

    def run(rows):
        count.fill_(rows)
        return replay()[:rows].clone()

    return run


@pytest.mark.parametrize("packing", [None, Packing(8, 32)], ids=str)
def test_workers_that_contend_for_the_cores_get_the_results_of_one_thread(packing):
    expected = recorded(backend(NATIVE[0], 1), packing)(max(ROWS))
    descriptor = create_file()
    pools = [CpuKernels(NATIVE[0], 8, SharedMemory(descriptor, 3, index)) for index in range(3)]

    def work(run, rounds):
        return all(torch.equal(run(rows), expected[:rows]) for rows in ROWS * rounds)

    with ThreadPoolExecutor(3) as workers:  # as each one ends, the others' shares grow
        assert all(workers.map(work, [recorded(kernels, packing) for kernels in pools], (5, 15, 30)))


def test_a_share_of_the_cores_may_change_between_any_two_programs():
    shared = SharedMemory(create_file(), 4)
    expected = recorded(backend(NATIVE[0], 1), None)(max(ROWS))
    run = recorded(CpuKernels(NATIVE[0], 4, shared), None)
    for claims, rows in itertools.product(itertools.product((0, 2**62), repeat=3), ROWS):
        for other, busy_until_us in enumerate(claims, 1):
            shared.busy_until_us[other] = busy_until_us
        assert torch.equal(run(rows), expected[:rows])
