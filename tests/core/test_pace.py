import pytest

from baton.core.pace import Pace, PaceMeter


def test_nothing_is_known_before_it_is_measured():
    assert PaceMeter(256).pace(0) == Pace()


def test_prompts_and_generation_are_timed_apart():
    meter = PaceMeter(256)
    meter.step(1, 0.5, rows=250, samples=4)
    meter.step(2, 0.02, rows=4, samples=4)
    assert meter.pace(2) == Pace(token_s=0.002, step_s=0.02)


def test_a_short_prompt_says_nothing_of_either():
    meter = PaceMeter(256)
    meter.step(1, 0.02, rows=10, samples=1)
    assert meter.pace(1) == Pace()


def test_lifetimes_are_averaged_by_sequence_and_transfers_by_token():
    meter = PaceMeter(256)
    for seconds, tokens in (1, 100), (3, 900):
        meter.record_lifetime(0, seconds)
        meter.transfer(0, seconds, tokens)
    assert meter.pace(0) == Pace(stay_s=2, transfer_token_s=0.004)


def test_it_follows_a_change_of_speed():
    meter = PaceMeter(256)
    for seconds in [1.0] * 1000 + [0.01] * 50:
        meter.step(0, seconds, rows=1, samples=1)
    assert meter.pace(0).step_s == pytest.approx(0.01)


def test_a_worker_that_was_slow_once_gets_another_chance():
    meter = PaceMeter(256)
    meter.step(0, 100, rows=256, samples=0)
    assert meter.pace(30).token_s > 0
    assert meter.pace(120) == Pace()
