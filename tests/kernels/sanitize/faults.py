"""Planted faults, each in a child process. A sanitizer that misses one would vouch for nothing."""

import ctypes
import dataclasses
import multiprocessing

import pytest
import torch

from baton.kernels.protocol import Attention, KvShape
from baton.kernels.quantized import Packing
from tests.kernels.backends import NATIVE, backend, integers, matrix, rows_of
from tests.kernels.test_packed import packed, random_weight


@pytest.fixture(params=NATIVE)
def report_of(request, capfd):
    def run(fault):
        child = multiprocessing.get_context("fork").Process(target=lambda: fault(backend(request.param)), daemon=True)
        child.start()
        child.join()
        assert child.exitcode, "the fault went unnoticed"
        return capfd.readouterr().err

    return run


def one_float_past_a_tensor(kernels):
    kernels.soft_cap(torch.ones(3, 1), 30, integers(4))


def one_row_past_a_view(kernels):
    kernels.soft_cap(torch.ones(4, 16)[:3], 30, integers(4))


def one_panel_past_the_weights(kernels):
    table, _neighbour = (matrix(kernels, torch.ones(16, 1)) for _ in range(2))
    kernels.embed(integers([16]), table, integers(1))


def one_panel_past_a_part_of_packed_weights(kernels):
    packing = Packing(4, 32)
    table = packed(kernels, packing, random_weight(packing, 16, 32)[0])
    kernels.embed(integers([16]), table, integers(1))


def one_block_past_a_layer(kernels):
    cache = kernels.kv_cache(KvShape(2, 1, 16, 16, torch.float16), 1)
    kernels.rope_store(torch.ones(1, 48), Attention(0, 1, None), cache, rows_of(([0], [1])))


def one_block_past_the_pool(kernels):
    cache = kernels.kv_cache(KvShape(1, 1, 16, 16, torch.float16), 1)
    # It claims two blocks, and has the memory of one.
    claimed = (ctypes.c_char * (2 * cache.data.nbytes)).from_address(cache.data.data_ptr())
    data = torch.frombuffer(claimed, dtype=torch.float16).view(1, 1, 2, -1)
    kernels.read_blocks(dataclasses.replace(cache, data=data), [1], slice(0, 1))


def a_misaligned_count(kernels):
    kernels.soft_cap(torch.ones(1, 1), 30, torch.frombuffer(bytearray(8), dtype=torch.int32, offset=1, count=1))


def tasks_that_write_what_others_read(kernels):
    """It repeats the call until two tasks overlap in time."""
    x = torch.ones(65, 1 << 14)
    for _ in range(10_000):
        kernels._call("activate", rows=integers(64), x=x[1:], width=x.shape[1], gelu=False, gated=False, out=x[:-1])


class TestAddress:
    @pytest.mark.parametrize(
        "fault",
        [
            one_float_past_a_tensor,
            one_row_past_a_view,
            one_panel_past_the_weights,
            one_panel_past_a_part_of_packed_weights,
            one_block_past_a_layer,
            one_block_past_the_pool,
        ],
    )
    def test_a_stray_access_is_reported(self, report_of, fault):
        report = report_of(fault)
        assert "ERROR: AddressSanitizer" in report and "kernels/csrc" in report

    def test_undefined_behaviour_is_reported(self, report_of):
        assert "runtime error: load of misaligned address" in report_of(a_misaligned_count)


class TestThread:
    def test_a_race_is_reported(self, report_of):
        assert "ThreadSanitizer: data race" in report_of(tasks_that_write_what_others_read)
