"""Time is simulated here: it passes only while every task waits, or when a target says so."""

import asyncio
import selectors
import statistics
from itertools import pairwise
from types import SimpleNamespace

import pytest

from baton.bench.load import generator
from baton.bench.load.runs import RunSettings, sum_up
from baton.bench.load.targets import Tokens, Usage
from baton.bench.load.workloads import PlannedRequest, WorkloadShape, paced, synthetic


class Clock(selectors.DefaultSelector):
    now = 0.0

    def select(self, timeout=None):
        self.now += timeout
        return super().select(0)


@pytest.fixture
def offer(monkeypatch):
    """To a target that takes 100 ms for a first message of 3 tokens, and 20 ms for each of 4 more of 2 tokens."""

    def run(times_s, concurrency=99, open_loop=True, blocking_s=0, **limits):
        clock = Clock()
        monkeypatch.setattr(generator, "time", SimpleNamespace(perf_counter=lambda: clock.now, process_time=lambda: 0))

        async def ask(_prompt, _answer_tokens):
            clock.now += blocking_s
            for wait_s, count in [(0.1, 3), *[(0.02, 2)] * 4]:
                await asyncio.sleep(wait_s)
                yield Tokens(count)
            yield Usage(39, 11, 13)

        offering = generator.LoadGenerator(SimpleNamespace(ask=ask), timeout_s=9)
        with asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(clock)) as runner:
            runner.get_loop().time = lambda: clock.now
            runner.run(
                offering.offer([PlannedRequest(at_s, [(0, 39)], 11) for at_s in times_s], concurrency, open_loop)
            )
        names = dict.fromkeys(("label", "target", "model", "workload", "began"), "")
        return sum_up(RunSettings(**names, requests=len(times_s), rate=None, concurrency=None, **limits), offering)

    return run


def first_tokens(run):
    return [record.first_token_ms for record in run.records]


def test_the_figures_follow_from_the_answers(offer):
    run = offer([0, 0.01, 0.02, 1.82], price_per_hour=3.6)
    assert first_tokens(run) == [100] * 4
    assert (run.inter_token_ms.p99, run.gap_ms.p50, run.whole_ms.mean, run.duration_s) == (10, 20, 180, 2)
    assert (run.requests_per_s, run.prompt_tokens_per_s, run.answer_tokens_per_s) == (2, 78, 22)
    assert (run.cost_per_million_tokens, run.cost_per_million_answer_tokens) == (10, 45.4545)  # 0.002 in all
    assert (run.cached_share, run.goodput_per_s, run.generator_late_ms.max < 1e-6) == (0.333333, None, True)


def test_the_wait_under_a_cap_is_latency_in_an_open_loop_only(offer):
    run = offer([0, 0.01, 0.02, 5], concurrency=1)
    assert first_tokens(run) == [100, 270, 440, 100]
    assert (run.first_token_ms.p50, run.first_token_ms.p90) == (185, 389)
    assert [note[:17] for note in run.notes if "tokens" not in note] == ["2 requests waited"]
    run = offer([0] * 4, concurrency=2, open_loop=False)
    assert (first_tokens(run), run.duration_s) == ([100] * 4, 0.36)
    assert not [note for note in run.notes if "tokens" not in note]


@pytest.mark.parametrize(("first_ms", "inter_ms", "good"), [(300, None, 2), (300, 11, 2), (500, 9, 0), (None, 11, 3)])
def test_goodput_counts_answers_within_both_limits(offer, first_ms, inter_ms, good):
    run = offer([0, 0.01, 0.02], concurrency=1, first_token_limit_ms=first_ms, inter_token_limit_ms=inter_ms)
    assert run.goodput_per_s == pytest.approx(good / 0.54, rel=1e-5)


@pytest.mark.parametrize(("limit", "good"), [("inter_token_limit_ms", 3), ("gap_limit_ms", 0)])
def test_one_limit_is_on_an_answers_mean_and_another_on_its_longest_gap(offer, limit, good):
    assert [offer([0, 1, 2], **{limit: ms}).good_requests for ms in (15, 21)] == [good, 3]


def test_a_generator_that_falls_behind_says_so_and_hides_nothing(offer):
    run = offer([0, 0.01], blocking_s=0.05)
    assert first_tokens(run) == [150, 190]
    assert "fell behind: it sent requests up to 40 ms late" in run.notes[0]


@pytest.mark.parametrize(("arrivals", "deviation_s"), [("poisson", 0.25), ("even", 0)])
def test_arrivals_have_the_rate_and_follow_the_seed(arrivals, deviation_s):
    orders, again, other = (
        paced(synthetic(WorkloadShape((1, 9), (1, 9), 0, 1, arrivals, seed), 4001), 4) for seed in (1, 1, 2)
    )
    assert orders == again != other and orders[-1].at_s == pytest.approx(1000)
    gaps_s = [later.at_s - earlier.at_s for earlier, later in pairwise(orders)]
    assert statistics.stdev(gaps_s) == pytest.approx(deviation_s, rel=0.05)
