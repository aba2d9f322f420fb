"""How every back end must choose tokens, checked against transformers and the reference."""

import functools

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from baton.kernels.protocol import LogitEdits
from tests.kernels.backends import ALL, GPU, NATIVE, TRITON, FromHost, backend, sample


@pytest.fixture(params=[*ALL, TRITON])
def kernels(request):
    torch.manual_seed(0)
    return backend(request.param)


@pytest.fixture
def many(kernels):
    """Triton's interpreter takes some 20 ms for a row."""
    return 20 if isinstance(kernels, FromHost) and GPU.type == "cpu" else 200


def test_greedy_ties_go_to_the_lower_id_and_padding_is_never_chosen(kernels, many):
    logits = torch.zeros(many, 45)
    logits[:, [30, 17]] = 3
    logits[:, 40:] = 9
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
def test_edits_change_what_is_chosen_but_not_its_logprob(kernels, many, settings):
    logits = torch.randn(many, 45)
    edits = LogitEdits.allocate(many, 20, 45, torch.device("cpu"))
    allowed = torch.rand(many, 45) < 0.3
    edits.counts.random_(21)
    edits.penalties.uniform_(0.2, 5)
    edits.offsets.normal_()
    edits.masked.random_(2)
    edits.tokens.copy_(torch.rand(many, 45).argsort()[:, :20])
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
def test_broken_logits_are_marked_and_still_give_an_id_in_the_vocabulary(kernels, settings):
    logits = torch.tensor([torch.nan, torch.inf, -torch.inf])[:, None].repeat(1, 20)
    tokens, logprobs = sample(kernels, logits, top=2, **settings)
    assert tokens.min() >= 0 and tokens.max() < 20 and logprobs[:, 0].isnan().all()


@pytest.mark.parametrize("settings", [{"temperature": 0}, {"top": 2}, {"top": 0, "target": 7}])
def test_one_logit_that_is_not_finite_marks_its_row_and_no_other(kernels, settings):
    sound = torch.randn(6, 2101)
    sound[0, :2] = torch.tensor([3e38, -3e38])
    broken = sound.clone()
    broken[1, 0] = torch.nan
    broken[3, 2100] = torch.inf
    broken[4, 1500] = -torch.inf
    tokens, logprobs = sample(kernels, broken, **settings)
    assert logprobs[:, 0].isnan().tolist() == [False, True, False, True, True, False]
    for found, expected in zip((tokens, logprobs), sample(kernels, sound, **settings), strict=True):
        assert torch.equal(found[[0, 2, 5]], expected[[0, 2, 5]])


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
def test_samples_follow_the_distribution_that_transformers_defines(kernels, many, settings):
    logits = warped = torch.randn(1, 37) * 1.5
    warpers = {
        "temperature": TemperatureLogitsWarper,
        "top_k": TopKLogitsWarper,
        "top_p": TopPLogitsWarper,
        "min_p": MinPLogitsWarper,
    }
    for name, value in settings.items():
        warped = warpers[name](value)(None, warped)
    draws = 15 * many
    expected = warped.softmax(1)[0]
    counts = sample(kernels, logits.repeat(draws, 1), seed=-5, **settings)[0][:, 0].bincount(minlength=37)
    assert counts[expected == 0].sum() == 0
    assert ((counts - draws * expected).abs() <= 4 * (draws * expected).sqrt() + 1).all()


def sample_ties(kernels, rows, **settings):
    logits = (torch.randn(rows, 20_001, generator=torch.Generator().manual_seed(0)) * 8).round() / 4
    return sample(kernels, logits, seed=2**63 - 1, top=3, **settings)


@functools.cache
def reference_ties(rows, **settings):
    return sample_ties(backend("reference"), rows, **settings)


@pytest.mark.parametrize("kernels", [*NATIVE, TRITON], indirect=True)
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"top_p": 0.5},
        {"top_k": 7},
        {"top_k": 50, "top_p": 0.6, "temperature": 2.5},
        {"top_k": 9000, "top_p": 0.7, "temperature": 0.3},
        {"min_p": 0.01},
    ],
)
def test_a_large_vocabulary_full_of_ties_gives_the_references_tokens(kernels, many, settings):
    assert_close(sample_ties(kernels, many // 2, **settings), reference_ties(many // 2, **settings))
