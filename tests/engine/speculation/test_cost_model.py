import random

import pytest

from baton.engine.speculation.cost_model import CostModel


def taught(fixed_rows, noise=0.0):
    costs, rng = CostModel(), random.Random(0)
    for step in range(600):
        rows, drift = rng.choice([1, 1, 2, 5, 9]), 1 + step / 200  # contexts grow, and everything with them
        costs.record_step(rows, rows, (fixed_rows + rows) * drift * rng.uniform(1 - noise, 1 + noise))
    return costs


def run_of(each, most=8):
    return [each**count for count in range(1, most + 1)]


@pytest.mark.parametrize(("fixed_rows", "tolerance"), [(2, 0.2), (10, 0.2), (100, 0.4)])
def test_the_cost_of_a_row_is_learned_through_noise_and_drift(fixed_rows, tolerance):
    assert taught(fixed_rows, noise=0.1).fixed_rows == pytest.approx(fixed_rows, rel=tolerance)


def test_prompts_teach_nothing():
    costs = CostModel()
    for rows in (200, 1, 100, 1) * 20:
        costs.record_step(rows, 1, rows)
    assert costs.fixed_rows == CostModel().fixed_rows


def test_guesses_shrink_to_none_as_they_fail_and_as_the_load_grows():
    costs = taught(8)
    by_odds = [costs.choose([run_of(each)], 100)[0] for each in (0.99, 0.7, 0.4, 0.1)]
    by_load = [costs.choose([run_of(0.8)] * load, 1000)[0] for load in (1, 3, 10, 32)]
    for lengths in (by_odds, by_load):
        assert lengths == sorted(set(lengths), reverse=True) and lengths[-1] == 0


def test_a_costly_draft_must_be_right_more_often():
    costs = taught(8)
    assert costs.choose([run_of(0.6)], 100, pass_share=0.05) and not costs.choose([run_of(0.6)], 100, pass_share=0.5)


def test_scarce_rows_go_to_the_likeliest_guesses():
    assert taught(100).choose([run_of(0.5), (), run_of(0.95)], 4) == {2: 4}
