"""Guessing changes no answer."""

import random
from collections import Counter
from dataclasses import replace

import pytest

from baton.core.errors import StartupError
from baton.core.request import Request, Sampling
from baton.core.step import ScheduledChunk, Step
from baton.engine.runner import LocalRunner
from baton.engine.speculation.config import SpeculationConfig, read_speculation
from baton.engine.speculation.cost_model import CostModel
from baton.engine.speculation.ngram import NgramProposer
from baton.kernels.cpu import CpuKernels
from benchmarks.driver import Driver
from tests.engine.engines import DRAFT, NGRAM, SIZES, LikeAGpu, requests, speculating, tiny_builder


def long_requests():
    held_back = [replace(r, max_tokens=70, min_tokens=40, stop_tokens=frozenset(range(4))) for r in requests()]
    return [*held_back, *(replace(r, stop_tokens=frozenset([7]), max_tokens=70) for r in requests()[:12])]


@pytest.fixture(scope="module")
def plain():
    with Driver(tiny_builder(CpuKernels), SIZES) as engine:
        return engine.run(long_requests())


@pytest.mark.parametrize("settings", [NGRAM, DRAFT], ids=["ngram", "draft"])
@pytest.mark.parametrize(("kind", "blocks"), [(CpuKernels, 400), (CpuKernels, 42), (LikeAGpu, 400), (LikeAGpu, 42)])
def test_answers_are_those_of_plain_decoding(random_guessing, plain, settings, kind, blocks):
    with Driver(speculating(settings, kind), replace(SIZES, blocks=blocks + 2)) as engine:
        assert engine.run(long_requests()) == plain
        assert 20 < engine.load.accepted_tokens < engine.load.guessed_tokens
        assert bool(engine.load.preemptions) == (blocks < 400) and not engine.load.held_blocks


def test_guesses_survive_a_step_being_halved(random_guessing, expected):
    with Driver(builder := speculating(DRAFT, LikeAGpu, graphs=False), SIZES) as engine:
        builder.kernels.most_rows = 8
        assert engine.run(requests()) == expected
        assert engine.load.memory_retries and engine.load.accepted_tokens


@pytest.mark.parametrize("kind", [CpuKernels, LikeAGpu])
def test_a_draft_that_is_the_target_is_always_right(random_guessing, kind):
    """So it has the target's noise, and never trusts KV that a pause, a cache hit or a recycled block left stale."""
    rng = random.Random(1)
    with Driver(speculating(DRAFT, kind, max_num_batched_tokens=64), replace(SIZES, blocks=30)) as engine:
        prompts = [rng.choices(range(400), k=length) for length in (1, 15, 16, 40, 150)]
        for seed in range(4):
            sampled = [Request(0, p, 45, Sampling(seed=seed, top_k=50), choice=i) for i, p in enumerate(prompts)]
            prompts = [p + answer.tokens for p, answer in zip(prompts, engine.run(sampled), strict=True)]
        assert engine.load.accepted_tokens == engine.load.guessed_tokens > 100 and engine.load.preemptions


@pytest.mark.parametrize(("max_tokens", "worth_it"), [(200, True), (40, False)])
def test_a_prompt_without_the_drafts_kv_is_caught_up_with_in_small_parts_or_not_at_all(
    monkeypatch, max_tokens, worth_it
):
    rows, submit = [], LocalRunner.submit
    monkeypatch.setattr(CostModel, "choose", lambda _self, odds, *_: +Counter({0: len(list(odds[0]))}))
    with Driver(tiny_builder(CpuKernels), SIZES) as prefill, Driver(speculating(DRAFT), SIZES) as decode:

        def note_the_drafts(runner, step):
            rows.extend([] if step.chunks else [len(step.token_ids)])
            return submit(runner, step)

        monkeypatch.setattr(LocalRunner, "submit", note_the_drafts)
        decode.run([Request(0, random.Random(0).choices(range(400), k=641), max_tokens)], prefill)
        assert max(rows, default=0) == 34 * worth_it and bool(decode.load.guessed_tokens) == worth_it
        assert decode.load.accepted_tokens == decode.load.guessed_tokens


def test_one_sequence_at_a_time_still_leaves_room_for_guesses():
    with Driver(speculating(DRAFT, max_num_seqs=1), SIZES) as engine:
        engine.run([Request(0, [5, 6, 7], 9)])
        assert engine.load.accepted_tokens


class Reader:
    """Shows a NgramProposer a text token by token."""

    def __init__(self, **settings):
        self._lookup = NgramProposer(SpeculationConfig(**{"num_speculative_tokens": 4} | settings), CostModel())

    def guesses(self, prompt, answer=()):
        request, made = Request(0, prompt, 1), []
        for length in range(len(answer) + 1):
            tokens = [*prompt, *answer[:length]]
            guessing = self._lookup.prepare(
                Step(chunks=[ScheduledChunk(request, tokens, 0, range(1), range(1), 4)]), 100
            )
            made.append(guessing()[0] if guessing else [])
        return made


def test_the_longest_match_is_continued_and_of_equals_the_latest():
    stem, big = list(range(100, 110)), 200_000
    assert Reader().guesses([*stem, big, 2, 3, 4, *stem[-3:], 9, 9, 9, *stem])[0][:3] == [big, 2, 3]
    assert Reader().guesses([*stem, 1, 2, 3, *stem, 4, 5, 6, *stem])[0][:3] == [4, 5, 6]
    assert Reader().guesses([7, 8] * 20) == [[7, 8, 7, 8]]
    assert Reader().guesses([1, 2, 3]) == Reader(prompt_lookup_min=4).guesses([1, 2, 3, 4, 5, 1, 2, 3]) == [[]]


def test_lookups_stop_where_they_keep_failing_and_return_with_a_copy():
    rng, reader = random.Random(0), Reader()
    prompt = rng.choices(range(30), k=300)
    assert not any(reader.guesses(prompt, rng.choices(range(30), k=600))[-100:])
    assert reader.guesses(prompt, prompt[50:80])[-1] == prompt[80:84]


@pytest.mark.parametrize(
    ("settings", "config"),
    [
        ({}, None),
        ({"model": "ngram", "num_speculative_tokens": 3}, SpeculationConfig(3)),
        ({"method": "ngram", "model": None, "prompt_lookup_min": 9}, SpeculationConfig(16, None, None, None, 9, 9)),
        ({"model": "a/b", "draft_tensor_parallel_size": 1}, SpeculationConfig(4, "a/b")),
        ({"method": "draft_model", "model": "a/b", "quantization": "int4"}, SpeculationConfig(4, "a/b", None, "int4")),
    ],
)
def test_settings_are_read_as_vllm_spells_them(settings, config):
    assert read_speculation(settings) == config


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"method": "eagle3", "model": "a/b"}, "lacks the method 'eagle3'"),
        ({"method": ["ngram"]}, "lacks the method"),
        ({"method": "draft_model"}, "names no way to guess"),
        ({"num_speculative_tokens": 3}, "names no way to guess"),
        ({"method": "ngram", "model": "a/b"}, "ngram has no setting 'model'"),
        ({"model": 3}, "model must be a name"),
        ({"model": "a/b", "quantization": "fp8"}, "int8 or int4"),
        *(({"method": "ngram", "num_speculative_tokens": bad}, "from 1 to 32") for bad in (0, 33, 2.5, "4", True)),
        ({"method": "ngram", "prompt_lookup_min": 5, "prompt_lookup_max": 2}, "above prompt_lookup_max"),
    ],
)
def test_bad_settings_are_refused_by_name(settings, cause):
    with pytest.raises(StartupError, match=cause):
        read_speculation(settings)
