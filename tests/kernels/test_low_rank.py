"""What every back end must add for adapters, checked against float64 arithmetic."""

import itertools

import pytest
import torch
from torch.testing import assert_close

from baton.kernels.protocol import Groups, LowRank
from tests.kernels.backends import ALL, GPU, NATIVE, TRITON, backend, gpu_backend, integers

# (each part's outputs, inputs). The last is deep enough for the GPU to split it, and wider than its tile.
SHAPES = [((21, 7, 7), 33), ((144,), 600)]


@pytest.fixture(params=[*ALL, TRITON])
def name(request):
    torch.manual_seed(0)
    return request.param


@pytest.fixture(params=["float32", "float16", "bfloat16"][: 2 + (GPU.type == "cuda")])
def dtype(request):
    return getattr(torch, request.param)


def draw(ranks, widths, depth, dtype):
    """Return (a, b, scale) for each part."""
    return [
        ((torch.randn(rank, depth) / depth**0.5).to(dtype), (torch.randn(width, rank) / 4).to(dtype), 0.5 + part)
        for part, (rank, width) in enumerate(zip(ranks, widths, strict=False))
    ]


def inputs(name, rows, widths, depth, dtype):
    """Return x and out."""
    return (torch.randn(rows, size).to(dtype if name == "triton" else torch.float32) for size in (depth, sum(widths)))


def add(name, adapters, max_rank, slots, x, out):
    """`slots` has one for each live row. The slots' memory held NaN before."""
    kernels = gpu_backend() if name == "triton" else backend(name)
    widths = [len(b) for _, b, _ in adapters[0]]
    device = kernels.device
    low_rank = LowRank.allocate(len(adapters), max_rank, widths, x.shape[1], adapters[0][0][0].dtype, device)
    low_rank.factors.fill_(torch.nan)
    for slot, adapter in enumerate(adapters):
        for part, (a, b, scale) in enumerate(adapter):
            if len(a):
                kernels.write_factors(a, b, low_rank.factors[slot, part])
                low_rank.ranks[slot, part] = len(a)
                low_rank.scales[slot, part] = scale
    order = sorted(range(len(slots)), key=slots.__getitem__)
    starts = [sum(own < slot for own in slots) for slot in range(len(adapters) + 1)]
    groups = Groups(integers(order).to(device), integers(starts).to(device))
    return kernels.add_low_rank(x.to(device), low_rank, groups, out.to(device, copy=True)).cpu()


@pytest.mark.parametrize(("widths", "depth"), SHAPES)
def test_each_row_gains_its_own_adapter_and_the_rest_are_untouched(name, dtype, widths, depth):
    adapters = [draw(ranks, widths, depth, dtype) for ranks in ((16, 0, 3), (1, 1, 1), (35, 17, 0), (0, 0, 2))]
    slots = [2, -1, 3, 0, 2, -1, *[0] * 26]
    x, out = inputs(name, len(slots) + 2, widths, depth, dtype)
    expected = out.double()
    result = add(name, adapters, 35, slots, x, out)
    for row, slot in enumerate(slots):
        if slot >= 0:
            expected[row] += torch.cat([b.double() @ (a.double() @ x[row].double()) * s for a, b, s in adapters[slot]])
    tolerance = max(1e-5, 4 * torch.finfo(out.dtype).eps)
    assert_close(result.double(), expected, atol=tolerance, rtol=tolerance)
    assert torch.equal(result[[1, 5, -2, -1]], out[[1, 5, -2, -1]])


@pytest.mark.parametrize("name", [*NATIVE, TRITON])
@pytest.mark.parametrize(("widths", "depth"), SHAPES)
def test_a_rows_bits_are_the_same_alone_and_among_spoilt_neighbours(name, dtype, widths, depth):
    own, other = (draw(itertools.repeat(rank), widths, depth, dtype) for rank in (19, 40))
    spoilt = [(a * torch.inf, b * torch.nan, scale) for a, b, scale in other]
    x, out = inputs(name, 22, widths, depth, dtype)
    x[19] = torch.nan
    batched = add(name, [spoilt, other, own], 64, [0, 1, *[2] * 19, 0], x, out)
    for row in (3, 20):
        assert torch.equal(add(name, [own], 19, [0], x[row : row + 1], out[row : row + 1])[0], batched[row])
