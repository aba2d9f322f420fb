"""What every back end must compute, checked against float64 arithmetic and transformers."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from baton.kernels.protocol import Attention, KvShape, LogitEdits, Norm
from baton.models.rope import Rope, rotation_table
from tests.kernels.backends import ALL, NATIVE, backend, integers, matrix, rows_of, sample


@pytest.fixture(params=ALL)
def kernels(request):
    torch.manual_seed(0)
    return backend(request.param)


def test_the_native_kernels_were_built():
    assert "portable" in NATIVE


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(("rows", "columns", "depth"), [(1, 64, 64), (2, 1, 1), (5, 67, 33), (53, 150, 300)])
def test_linear_and_embed(kernels, dtype, rows, columns, depth):
    weight, x, residual = (
        torch.randn(columns, depth).to(dtype),
        torch.randn(rows + 2, depth),
        torch.randn(rows + 2, columns),
    )
    packed, count, product = matrix(kernels, weight), integers(rows), (x.double() @ weight.double().T).float()
    assert_close(kernels.linear(x, packed, count)[:rows], product[:rows], atol=1e-4, rtol=0)
    assert_close(kernels.linear(x, packed, count, residual)[:rows], (product + residual)[:rows], atol=1e-4, rtol=0)
    assert torch.equal(kernels.embed(integers(range(columns)), packed, integers(columns)), weight.float())


def test_every_finite_float16_weight_is_read_exactly(kernels):
    weight = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.float16)
    weight = weight[weight.isfinite()].view(-1, 16)
    assert torch.equal(
        kernels.embed(integers(range(len(weight))), matrix(kernels, weight), integers(len(weight))), weight.float()
    )


def test_biases_scales_and_residuals(kernels):
    weight, bias, x, count = torch.randn(21, 33), torch.randn(21), torch.randn(7, 33), integers(7)
    packed, residual = replace(matrix(kernels, weight), bias=bias), torch.randn(7, 21)
    assert_close(kernels.linear(x, packed, count, residual), x @ weight.T + bias + residual)
    assert_close(kernels.embed(integers(range(7)), packed, count, 2.5, x), weight[:7] * 2.5 + x)


@pytest.mark.parametrize("width", [1, 16, 77])
def test_operations_on_single_rows(kernels, width):
    x, count = torch.randn(19, 2 * width) * torch.logspace(-3, 2.5, 19)[:, None], integers(19)
    wide, (weight, bias) = x.double(), torch.randn(2, 2 * width)
    assert_close(kernels.norm(x, Norm(weight, 1e-5), count), (F.rms_norm(wide, [2 * width], eps=1e-5) * weight).float())
    centred = F.layer_norm(wide, [2 * width], eps=1e-5) * weight + bias
    assert_close(kernels.norm(x, Norm(weight, 1e-5, bias), count, x), (centred + x).float())
    assert_close(kernels.activate(x, "silu", True, count), (F.silu(wide[:, :width]) * wide[:, width:]).float())
    assert_close(kernels.activate(x, "gelu", False, count), F.gelu(wide, approximate="tanh").float())
    assert_close(kernels.soft_cap(x.clone(), 30, count), ((wide / 30).tanh() * 30).float())
    assert torch.equal(kernels.select(x, integers([7, 0, 7]), integers(3)), x[[7, 0, 7]])


@pytest.mark.parametrize("renormalise", [False, True])
@pytest.mark.parametrize(("rows", "experts", "active"), [(0, 3, 2), (1, 37, 8), (150, 5, 2)])
def test_experts(kernels, rows, experts, active, renormalise):
    x, scores, weights = torch.randn(rows + 2, 20), torch.randn(rows + 2, experts), torch.randn(experts, 20, 20)
    count = integers(rows)
    routes = kernels.route(scores, active, renormalise, count)
    pairs = kernels.expert_linear(
        kernels.select(x, routes.sources, routes.count), [matrix(kernels, w) for w in weights], routes
    )
    shares, chosen = scores.double().softmax(1).topk(active)
    shares /= shares.sum(1, True) if renormalise else 1
    expected = x + torch.einsum("ra,raoi,ri->ro", shares, weights.double()[chosen], x.double())
    assert_close(kernels.combine(pairs, routes, count, x)[:rows], expected.float()[:rows])


def test_tied_and_broken_scores_still_pick_experts(kernels):
    routes = kernels.route(torch.tensor([[0, 1, 1, 1], [torch.nan] * 4]), 2, True, integers(2))
    assert routes.starts[-1] == 4 and torch.searchsorted(routes.starts, routes.places[0], right=True).tolist() == [2, 3]


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "turning", "window", "cap"),
    [(9, 3, 64, 64, 0, 0), (2, 2, 22, 10, 1, 0), (7, 1, 16, 16, 9, 2), (2, 1, 16, 16, 260, 0)],
)
def test_attention_over_scattered_blocks_in_a_pool_full_of_nan(
    kernels, dtype, heads, kv_heads, dim, turning, window, cap
):
    length, frequencies = 550, torch.rand(turning // 2)
    rotation = torch.from_numpy(rotation_table(Rope(frequencies.tolist()), length))
    attention = Attention(1, 0.3, rotation, window=window, cap=cap)
    cache = kernels.kv_cache(KvShape(2, kv_heads, 16, dim, dtype), 40)
    cache.data.fill_(torch.nan)
    table, qkv, outputs = torch.randperm(40).tolist(), torch.randn(length, heads + 2 * kv_heads, dim), []
    for start, end in [(0, 1), (1, 21), (21, 549), (549, 550)]:
        rows = rows_of((range(start, end), table))
        queries = kernels.rope_store(qkv[start:end].flatten(1), attention, cache, rows)
        outputs.append(kernels.attend(queries, attention, cache, rows))

    turn = torch.polar(torch.ones(1).double(), torch.outer(torch.arange(length), frequencies).double())[:, None]
    rotated = torch.complex(*qkv[..., :turning].double().chunk(2, -1)) * turn
    queries, keys, _ = torch.cat([rotated.real, rotated.imag, qkv[..., turning:]], -1).split(
        [heads, kv_heads, kv_heads], 1
    )
    stored = kernels.read_blocks(cache, table[:35], slice(1, 2))[:, 0].permute(1, 0, 3, 2, 4).flatten(1, 2)[:, :length]
    assert_close(stored, torch.stack([keys, qkv[:, -kv_heads:]]).to(dtype))
    keys, values = stored.double().repeat_interleave(heads // kv_heads, 2)
    scores, hidden = torch.einsum("qhd,khd->hqk", queries, keys) * 0.3, torch.full((length, length), -torch.inf)
    scores = ((scores / cap).tanh() * cap if cap else scores) + hidden.triu(1) + hidden.tril(-(window or length))
    assert_close(torch.cat(outputs), torch.einsum("hqk,khd->qhd", scores.softmax(-1), values).flatten(1).float())


def test_the_cache_rounds_to_nearest_even_and_saturates(kernels):
    halves = torch.arange(0x7BFF).to(torch.int16).view(torch.float16).float()
    ties = (halves[1:] + halves[:-1]) / 2
    values = torch.cat(
        [ties, -ties.nextafter(torch.tensor(1e9)), ties.nextafter(torch.tensor(0.0)), torch.tensor([1e6, -1e6])]
    )
    cache = kernels.kv_cache(KvShape(1, 1, 16, len(values), torch.float16), 1)
    kernels.rope_store(values.repeat(3)[None], Attention(0, 1, None), cache, rows_of(([0], [0])))
    assert torch.equal(kernels.read_blocks(cache, [0], slice(0, 1))[0, 0, 1, 0, 0], values.clamp(-65504, 65504).half())


def test_blocks_written_are_the_blocks_read(kernels):
    cache, kv = kernels.kv_cache(KvShape(4, 3, 16, 22, torch.float16), 9), torch.randn(2, 2, 2, 3, 16, 22).half()
    kernels.write_blocks(cache, [8, 3], slice(1, 3), kv)
    assert torch.equal(kernels.read_blocks(cache, [3, 8], slice(1, 3)), kv.flip(0))


def test_a_captured_computation_follows_its_buffers(kernels):
    x, count, weight = torch.zeros(20, 32), integers(0), matrix(kernels, torch.randn(32, 32))

    def compute():
        y = x
        for _ in range(4):
            y = kernels.linear(kernels.norm(y, Norm(torch.ones(32), 1e-5), count), weight, count, y)
        return y

    replay = kernels.capture(compute)
    for rows in (20, 0, 3):
        x.normal_()
        count.fill_(rows)
        assert torch.equal(replay()[:rows], compute()[:rows])


def test_greedy_ties_go_to_the_lower_id_and_padding_is_never_chosen(kernels):
    logits = torch.zeros(200, 45)
    logits[:, [30, 17]], logits[:, 40:] = 3, 9
    assert sample(kernels, logits, temperature=0, sampleable=40)[0].unique().tolist() == [17]
    assert sample(kernels, logits, top_k=1, sampleable=40)[0].unique().tolist() == [17]
    assert sample(kernels, logits, top_p=1e-9, sampleable=40)[0].unique().tolist() == [17]
    assert sample(kernels, logits, sampleable=40)[0].max() < 40


def test_logprobs_are_the_models_own_and_finite(kernels):
    logits = torch.randn(4, 1001) * 4
    tokens, logprobs = sample(kernels, logits, temperature=0.01, top_k=1, top=5)
    assert torch.equal(tokens[:, 1:].long(), logits.topk(5).indices)
    assert_close(logprobs, logits.double().log_softmax(1).gather(1, tokens.long()).float())
    assert sample(kernels, torch.tensor([[0, -1e6]]), top=2)[1].tolist() == [[0, 0, -9999]]


def test_a_target_is_scored_rather_than_a_token_chosen(kernels):
    logits = torch.randn(3, 50)
    tokens, logprobs = sample(kernels, logits, top=0, target=47, sampleable=40)
    assert tokens.flatten().tolist() == [47] * 3
    assert_close(logprobs[:, 0], logits.log_softmax(1)[:, 47])


@pytest.mark.parametrize("settings", [{"temperature": 0}, {}, {"top_k": 30}, {"top_p": 0.9}])
def test_edits_change_what_is_chosen_but_not_its_logprob(kernels, settings):
    logits, edits, allowed = torch.randn(200, 45), LogitEdits.allocate(200, 20, 45), torch.rand(200, 45) < 0.3
    edits.counts.random_(21), edits.penalties.uniform_(0.2, 5), edits.offsets.normal_(), edits.masked.random_(2)
    edits.tokens.copy_(torch.rand(200, 45).argsort()[:, :20])
    edits.masks.copy_(torch.from_numpy(np.packbits(allowed, axis=1, bitorder="little")))
    edited = logits.clone()
    for row, count in enumerate(edits.counts):
        for token, penalty, offset in zip(
            edits.tokens[row, :count], edits.penalties[row], edits.offsets[row], strict=False
        ):
            old = logits[row, token]
            edited[row, token] = (old / penalty if old > 0 else old * penalty) + offset
    edited[~allowed & edits.masked.bool()[:, None]] = -torch.inf
    tokens, logprobs = sample(kernels, logits, top=1, edits=edits, **settings)
    assert torch.equal(tokens[:, 0], sample(kernels, edited, **settings)[0][:, 0])
    assert torch.equal(tokens[:, 1].long(), logits.argmax(1))
    assert_close(logprobs, logits.log_softmax(1).gather(1, tokens.long()))


@pytest.mark.parametrize("settings", [{"temperature": 0}, {}, {"top_k": 3}, {"top_p": 0.5}])
def test_broken_logits_still_give_an_id_in_the_vocabulary(kernels, settings):
    logits = torch.tensor([torch.nan, torch.inf, -torch.inf])[:, None].repeat(1, 20)
    tokens, logprobs = sample(kernels, logits, top=2, **settings)
    assert tokens.min() >= 0 and tokens.max() < 20 and logprobs.isfinite().all()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.5},
        {"top_k": 5},
        {"top_p": 0.8},
        {"min_p": 0.2},
        {"temperature": 1.5, "top_k": 12, "top_p": 0.9, "min_p": 0.25},
    ],
)
def test_samples_follow_the_distribution_that_transformers_defines(kernels, settings):
    logits = warped = torch.randn(1, 37) * 1.5
    warpers = {
        "temperature": TemperatureLogitsWarper,
        "top_k": TopKLogitsWarper,
        "top_p": TopPLogitsWarper,
        "min_p": MinPLogitsWarper,
    }
    for name, value in settings.items():
        warped = warpers[name](value)(None, warped)
    draws, expected = 3000, warped.softmax(1)[0]
    counts = sample(kernels, logits.repeat(draws, 1), seed=-5, **settings)[0][:, 0].bincount(minlength=37)
    assert counts[expected == 0].sum() == 0
    assert ((counts - draws * expected).abs() <= 4 * (draws * expected).sqrt() + 1).all()
