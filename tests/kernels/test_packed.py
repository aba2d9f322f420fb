"""What every back end must compute on quantized weights, checked against float64 arithmetic on their values."""

import pytest
import torch
from torch.testing import assert_close

from baton.kernels.quantized import Packing, Quantized
from tests.kernels.backends import ALL, NATIVE, TRITON, backend, integers

PACKINGS = [
    Packing(8, 32),
    Packing(4, 32),
    Packing(4, 64, symmetric=False),
    Packing(4, 128, torch.bfloat16, symmetric=False, order="shuffled"),
    Packing(8, 320, torch.float32, symmetric=False),
]


@pytest.fixture(params=[*ALL, TRITON])
def kernels(request):
    torch.manual_seed(0)
    return backend(request.param)


def random_weight(packing, columns, depth):
    """Return a quantized weight, and its values worked out one by one."""
    groups = -(-depth // packing.group)
    top = 2**packing.bits
    codes, zeros = (torch.randint(top, (columns, size), dtype=torch.uint8) for size in (depth, groups))
    zeros = torch.full_like(zeros, top // 2) if packing.symmetric else zeros
    scales = (torch.randn(columns, groups) / top).to(packing.scale_type)
    order = torch.randperm(depth) if packing.order else None
    group = torch.arange(depth) // packing.group
    values = torch.empty(columns, depth, dtype=torch.float64)
    values[:, slice(None) if order is None else order] = scales.double()[:, group] * (codes.double() - zeros[:, group])
    return Quantized(codes, scales, zeros, packing.group, order), values


def packed(kernels, packing, weight, bias=None):
    return kernels.packed_matrix(*weight.codes.shape, torch.float16, packing, lambda: weight, bias)


@pytest.mark.parametrize("packing", PACKINGS, ids=str)
@pytest.mark.parametrize(("rows", "columns", "depth"), [(1, 64, 128), (2, 1, 1), (55, 67, 300)])
def test_linear_and_embed(kernels, packing, rows, columns, depth):
    weight, values = random_weight(packing, columns, depth)
    bias = torch.randn(columns)
    x = torch.randn(rows + 2, depth)
    residual = torch.randn(rows + 2, columns)
    matrix = packed(kernels, packing, weight, bias)
    assert matrix.data.nbytes <= (columns + 15) * (depth + 31) * (packing.bits + 1) / 8 + 4 * depth + 1024
    expected = (x.double() @ values.T + bias + residual).float()
    # An activation is rounded by up to 2^-16 of its group's largest.
    assert_close(kernels.linear(x, matrix, integers(rows), residual)[:rows], expected[:rows], atol=2e-3, rtol=0)
    if not packing.order:
        ids = integers(range(min(rows, columns)))
        embedded = kernels.embed(columns - 1 - ids, matrix, integers(len(ids)), 2, x[: len(ids)])
        assert_close(embedded, (values.flip(0)[: len(ids)] * 2 + x[: len(ids)]).float())


def test_the_largest_codes_and_levels_do_not_overflow(kernels):
    codes = torch.full((16, 64), 255, dtype=torch.uint8)
    ones = torch.ones(16, 2)
    matrix = packed(kernels, Packing(8, 32, symmetric=False), Quantized(codes, ones.half(), (ones * 0).byte(), 32))
    x = torch.tensor([[3.0], [-3.0], [0.0]]).repeat(1, 64)
    assert_close(kernels.linear(x, matrix, integers(3)), x[:, :16] * 255 * 64)


def test_an_outlier_leaves_its_neighbours_their_precision(kernels):
    weight, values = random_weight(Packing(8, 32), 32, 64)
    weight.codes[:, 3] = 128
    values[:, 3] = 0
    x = torch.randn(4, 64)
    x[:, 3] = 1000
    result = kernels.linear(x, packed(kernels, Packing(8, 32), weight), integers(4))
    assert_close(result, (x.double() @ values.T).float(), atol=0.1, rtol=0)


@pytest.mark.parametrize("packing", [PACKINGS[0], PACKINGS[2]], ids=str)
def test_experts(kernels, packing):
    weights, values = zip(*(random_weight(packing, 40, 40) for _ in range(5)), strict=True)
    x = torch.randn(70, 40)
    scores = torch.randn(70, 5)
    count = integers(70)
    routes = kernels.route(scores, 1, True, count)
    matrices = [packed(kernels, packing, weight) for weight in weights]
    pairs = kernels.expert_linear(kernels.select(x, routes.sources, routes.count), matrices, routes)
    expected = torch.einsum("roi,ri->ro", torch.stack(values)[scores.argmax(1)], x.double()).float()
    assert_close(kernels.combine(pairs, routes, count), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("packing", PACKINGS, ids=str)
def test_a_row_has_the_same_bits_in_any_batch_and_build(packing):
    weight, _ = random_weight(packing, 70, 300)
    x = torch.randn(53, 300)
    results = []
    for build in NATIVE:
        kernels = backend(build)
        matrix = packed(kernels, packing, weight)
        for size in (1, 2, 3, 53):
            results.append(torch.cat([kernels.linear(rows, matrix, integers(len(rows))) for rows in x.split(size)]))
    assert all(torch.equal(result, results[0]) for result in results)


def test_nan_is_not_rounded_away(kernels):
    x = torch.ones(2, 64)
    x[0, 40] = torch.nan
    result = kernels.linear(x, packed(kernels, PACKINGS[0], random_weight(PACKINGS[0], 16, 64)[0]), integers(2))
    assert result[0].isnan().all() and not result[1].isnan().any()
