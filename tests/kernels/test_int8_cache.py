"""The int8 cache is one format, whichever back end writes it."""

import pytest
import torch

from baton.kernels.protocol import Attention, KvShape
from tests.kernels.backends import ALL, NATIVE, TRITON, backend, rows_of

PLAIN = Attention(1, 0.1, None)


def written_by(kernels, qkv, table):
    """`qkv` has 3 heads of each kind. Returns the queries and the cache."""
    cache = kernels.kv_cache(KvShape(2, 3, 16, qkv.shape[-1], torch.int8), 4)
    return kernels.rope_store(qkv.flatten(1), PLAIN, cache, rows_of((range(len(qkv)), table))), cache


@pytest.mark.parametrize("name", [*ALL, TRITON])
def test_a_block_is_codes_rounded_to_even_then_scales(name):
    kernels = backend(name)
    qkv = torch.zeros(16, 9, 6)
    qkv[2, 4] = torch.tensor([254, 0, 3, 1, -100, 154])  # mixed in pairs: 254, 254, 4, 2, 54, -254
    qkv[5, 8] = torch.tensor([-127, 0.5, 1.5, -2.5, 2.51, 126.5]) / 4
    qkv[6, 8, :3] = torch.tensor([torch.inf, -1e6, 65504 / 127 * 9])
    _, cache = written_by(kernels, qkv, [1])
    block = kernels.read_blocks(cache, [1], slice(1, 2))[0, 0]
    codes = torch.zeros(2, 3, 16, 6, dtype=torch.int8)
    scales = torch.full((2, 3, 16), 2.0**-64)
    codes[0, 1, 2] = torch.tensor([127, 127, 2, 1, 27, -127])
    scales[0, 1, 2] = 2
    codes[1, 2, 5] = torch.tensor([-127, 0, 2, -2, 3, 126])
    scales[1, 2, 5] = 1 / 4
    codes[1, 2, 6, :3] = torch.tensor([127, -127, 9])
    scales[1, 2, 6] = torch.tensor(65504.0) * (1 / 127)
    assert torch.equal(block, torch.cat([codes.flatten(2), scales.view(torch.int8)], 2))
    assert cache.shape.block_bytes == 2 * block.numel()


@pytest.mark.parametrize("dim", [22, 40, 64, 96])
@pytest.mark.parametrize("name", [*NATIVE, TRITON])
def test_blocks_cross_between_back_ends(name, dim):
    torch.manual_seed(0)
    kernels = backend(name)
    reference = backend("reference")
    qkv = torch.randn(32, 9, dim) * torch.logspace(-30, 5, 32)[torch.randperm(32), None, None]
    queries, own = written_by(kernels, qkv, [3, 0])
    expected, foreign = written_by(reference, qkv, [1, 2])
    blocks = reference.read_blocks(foreign, [1, 2], slice(1, 2))
    assert torch.equal(queries, expected) and torch.equal(kernels.read_blocks(own, [3, 0], slice(1, 2)), blocks)

    kernels.write_blocks(own, [2, 1], slice(1, 2), blocks)
    received, computed = (kernels.attend(queries, PLAIN, own, rows_of((range(32), t))) for t in ([2, 1], [3, 0]))
    assert torch.equal(received, computed)
