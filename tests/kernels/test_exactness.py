"""The native kernels give the same bits whatever the build, the threads or the rest of the step."""

import itertools
import random

import pytest
import torch

from baton.kernels.cpu import CpuKernels
from baton.kernels.shared_memory import SharedMemory, create_file
from tests.kernels.backends import ALL, NATIVE, backend, integers, matrix, sample
from tests.models.families import VARIANTS, folder_of
from tests.models.forward import Model


@pytest.mark.parametrize(
    ("name", "dtype", "cache"),
    [
        *(("Llama 2", dtype, "auto") for dtype in ("float16", "float32")),
        *((name, "auto", "auto") for name in VARIANTS),
        *((name, "auto", "int8") for name in ("Llama 2", "Qwen3-MoE", "Gemma 2", "GPT-2")),
    ],
)
def test_logits_do_not_depend_on_build_threads_chunks_or_neighbours(name, dtype, cache):
    rng = random.Random(0)
    folder = folder_of(name)
    tokens, other = ([rng.randrange(400) for _ in range(600)] for _ in range(2))
    expected = Model(folder, backend(NATIVE[0], 1), dtype, kv_cache_dtype=cache).logits(tokens)
    for build, threads in zip(itertools.cycle(NATIVE), (2, 5, 1)):
        model = Model(folder, backend(build, threads), dtype, kv_cache_dtype=cache)
        pieces = []
        start = 0
        while start < len(tokens):
            end = min(len(tokens), start + rng.choice([1, 1, 2, 3, 7, 16, 61]))
            neighbours = [(1, other[: rng.randint(1, 9)], 0)] if rng.random() < 0.5 else []
            pieces.append(model.step(*neighbours, (0, tokens[start:end], start))[start - end :])
            start = end
        assert torch.equal(torch.cat(pieces), expected), (build, threads)


@pytest.mark.parametrize(
    "settings", [{}, {"top_p": 0.9}, {"top_k": 50, "top_p": 0.95, "temperature": 0.7}, {"min_p": 0.01}]
)
def test_all_back_ends_draw_the_same_tokens(settings):
    logits = torch.randn(100, 3001, generator=torch.Generator().manual_seed(0)) * 3
    results = {name: sample(backend(name), logits, seed=2**63 - 1, top=3, **settings) for name in ALL}
    tokens, logprobs = results["portable"]
    assert all(torch.equal(results[name][0], tokens) for name in ALL)
    assert all(torch.equal(results[name][1], logprobs) for name in NATIVE)
    assert not torch.equal(sample(backend("portable"), logits, seed=1, top=3, **settings)[0], tokens)


def test_a_second_worker_maps_the_weights_that_the_first_packed():
    descriptor = create_file()
    weight = torch.randn(40, 24).bfloat16()
    x = torch.randn(3, 24)
    first, second = (CpuKernels(NATIVE[0], 2, SharedMemory(descriptor, 2, index)) for index in range(2))
    expected = first.linear(x, matrix(first, weight), integers(3))
    mapped = second.matrix(40, 24, torch.bfloat16, lambda: pytest.fail("the weight was loaded twice"))
    assert torch.equal(second.linear(x, mapped, integers(3)), expected)
