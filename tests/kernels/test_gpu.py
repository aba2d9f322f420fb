"""What the contract suite, which is in float32, leaves open for the GPU back end: 16 bits, its tiles, and exactness."""

import random

import pytest
import torch
from torch.testing import assert_close

from baton.kernels import int8_cache
from baton.kernels.protocol import Attention, KvShape, Norm
from tests.kernels.backends import GPU, ON_TRITON, FromHost, backend, gpu_backend, integers, matrix, rows_of, sample

pytestmark = ON_TRITON

REFERENCE = backend("reference")


# Triton's interpreter multiplies bfloat16 wrongly, so only a GPU tries it.
@pytest.fixture(params=["float16", "bfloat16"][: 1 + (GPU.type == "cuda")])
def dtype(request):
    torch.manual_seed(0)
    return getattr(torch, request.param)


@pytest.fixture(params=["default", "deterministic"])
def kernels(request):
    return FromHost(gpu_backend(deterministic=request.param == "deterministic"))


def assert_rounded(result, expected, dtype):
    """For values of about 1, after a few roundings."""
    tolerance = 4 * torch.finfo(dtype).eps
    assert result.dtype == dtype
    assert_close(result.float(), expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("active", [0, 2])
@pytest.mark.parametrize("rows", [3, 300])
def test_an_mlp_with_and_without_experts(kernels, dtype, rows, active):
    x = torch.randn(rows + 1, 48).to(dtype)
    scores = torch.randn(rows + 1, 3).to(dtype)
    count = integers(rows)
    ups = (torch.randn(3, 272, 48) / 7).to(dtype)
    downs = (torch.randn(3, 48, 136) / 12).to(dtype)
    norm = Norm(torch.rand(48), 1e-5)
    bias = torch.randn(48).to(dtype).float()

    def mlp(k, x, scores):
        normed = k.norm(x, norm, count)
        if not active:
            inner = k.activate(k.linear(normed, matrix(k, ups[0]), count), "silu", True, count)
            return k.linear(inner, matrix(k, downs[0], bias), count, x)[:rows]
        routes = k.route(scores, active, True, count)
        inner = k.expert_linear(k.select(normed, routes.sources, routes.count), [matrix(k, w) for w in ups], routes)
        inner = k.activate(inner, "gelu", True, routes.count)
        return k.combine(k.expert_linear(inner, [matrix(k, w) for w in downs], routes), routes, count, x)[:rows]

    assert_rounded(mlp(kernels, x, scores), mlp(REFERENCE, x.float(), scores.float()), dtype)


def test_a_rows_product_is_the_same_in_either_tile(dtype):
    kernels = FromHost(gpu_backend(deterministic=True))
    x = torch.randn(300, 512).to(dtype)
    weight = matrix(kernels, torch.randn(256, 512).to(dtype))
    assert torch.equal(
        kernels.linear(x, weight, integers(300))[203:206], kernels.linear(x[203:206], weight, integers(3))
    )


def filled_pool(kernels, dtype, dim, lengths, size=1):
    """Values are about `size`, and slots past each sequence's end hold NaN. Returns the cache and the block tables."""
    torch.manual_seed(1)
    cache = kernels.kv_cache(KvShape(1, 2, 16, dim, dtype), 120)
    spare = random.Random(0).sample(range(120), 120)
    tables = []
    for length in lengths:
        tables.append([spare.pop() for _ in range(-(-length // 16))])
        kv = torch.randn(len(tables[-1]) * 16, 1, 2, 2, dim)
        kv[:, :, 1] *= size
        kv[length:] = torch.nan
        kv = kv.unflatten(0, (-1, 16)).movedim(1, 4).contiguous()
        if cache.shape.scaled:
            codes, scales = int8_cache.encode(kv)
            kv = torch.cat([codes.flatten(-2), scales.view(torch.int8)], -1)
        kernels.write_blocks(cache, tables[-1], slice(0, 1), kv.to(dtype))
    return cache, tables


# Single tokens, one with a context that is split; prompts' chunks that share tiles; a single token behind them.
MIXED = [range(699, 700), range(1), range(140, 141), range(60, 105), range(3), range(130, 132), range(77, 78)]


@pytest.mark.parametrize(
    ("dim", "group", "window", "cap"), [(64, 7, 0, 0), (96, 1, 50, 0), (128, 4, 0, 0), (256, 2, 600, 3)]
)
def test_attention_in_a_mixed_batch(kernels, dtype, dim, group, window, cap):
    attention = Attention(0, dim**-0.5, None, window=window, cap=cap)
    lengths = [span.stop for span in MIXED]
    (cache, tables), (plain, _) = (filled_pool(k, dtype, dim, lengths) for k in (kernels, REFERENCE))
    rows = rows_of(*zip(MIXED, tables, strict=True))
    queries = torch.randn(rows.count + 5, 2 * group * dim).to(dtype)  # with padding
    together = kernels.attend(queries, attention, cache, rows)[: rows.count]
    assert_rounded(together, REFERENCE.attend(queries.float(), attention, plain, rows), dtype)
    for row, sequence, position in [(0, 0, 699), (3, 3, 60), (40, 3, 97), (53, 6, 77)]:
        alone = kernels.attend(queries[row : row + 1], attention, cache, rows_of(([position], tables[sequence])))[0]
        assert_rounded(alone, together[row].float(), dtype)
        assert torch.equal(alone, together[row]) or not kernels.kernels.exact


@pytest.mark.parametrize(("dim", "window", "cap", "size"), [(128, 0, 0, 2**-12), (96, 50, 3, 2**13)])
def test_attention_to_small_and_large_values_in_an_int8_cache(kernels, dtype, dim, window, cap, size):
    attention = Attention(0, dim**-0.5, None, window=window, cap=cap)
    lengths = [span.stop for span in MIXED]
    (cache, tables), (plain, _) = (filled_pool(k, torch.int8, dim, lengths, size) for k in (kernels, REFERENCE))
    rows = rows_of(*zip(MIXED, tables, strict=True))
    queries = torch.randn(rows.count, 2 * 4 * dim).to(dtype)
    together = kernels.attend(queries, attention, cache, rows)
    assert_rounded(together / size, REFERENCE.attend(queries.float(), attention, plain, rows) / size, dtype)
    alone = kernels.attend(queries[40:41], attention, cache, rows_of(([97], tables[3])))[0]
    assert torch.equal(alone, together[40]) or not kernels.kernels.exact


def test_a_block_whose_offset_needs_more_than_32_bits(kernels, dtype):
    qkv = torch.randn(3, 6 * 128).to(dtype)
    last = 2**31 // (2 * 2 * 16 * 128) + 5
    attention = Attention(0, 0.1, None)

    def store_and_attend(block):
        cache = kernels.kv_cache(KvShape(1, 2, 16, 128, dtype), block + 1)
        rows = rows_of((range(3), [block]))
        attended = kernels.attend(kernels.rope_store(qkv, attention, cache, rows), attention, cache, rows)
        assert torch.equal(cache.data[0, block, 1, :, :3].cpu(), qkv.view(3, 6, 128)[:, 4:].transpose(0, 1))
        return attended, kernels.read_blocks(cache, [block], slice(0, 1))[..., :3, :]

    assert_close(store_and_attend(last), store_and_attend(0), atol=0, rtol=0)


def test_sixteen_bit_logits_give_the_references_tokens(dtype):
    logits = (torch.randn(6, 20_000) * 3).to(dtype)
    settings = {"top_k": 20, "top_p": 0.8, "top": 4}
    assert_close(sample(FromHost(gpu_backend()), logits, **settings), sample(REFERENCE, logits.float(), **settings))
