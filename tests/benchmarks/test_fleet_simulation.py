import json

import pytest

from baton.bench.traces import Arrival
from benchmarks.fleet.simulation import Policy, Scenario, main, percentile, simulate
from benchmarks.fleet.traces import conversations

TRACE = conversations(16, answer_tokens=4)


@pytest.mark.parametrize("policy", Policy)
@pytest.mark.parametrize("prefill", [0, 1])
def test_the_hit_rate_is_the_share_of_prompt_tokens_that_nobody_computed(policy, prefill):
    trace = [Arrival(0, 1000, 5, [1, 2]), Arrival(9, 1500, 5, [1, 3, 4])]
    assert simulate(trace, Scenario(prefill, 1, blocks=256), policy).hit_rate == pytest.approx(512 / 2500)


@pytest.mark.parametrize(
    "scenario", [Scenario(3, 5, 4096), Scenario(0, 8, 4096, routers=3)], ids=["split", "colocated"]
)
def test_placement_comes_near_a_shared_cache(scenario):
    ours, in_turn, ideal = (simulate(TRACE, scenario, policy) for policy in Policy)
    assert ideal.hit_rate >= ours.hit_rate > 0.9 * ideal.hit_rate > in_turn.hit_rate
    assert percentile((t.first_token_s for t in ours.records), 90) < percentile(
        (t.first_token_s for t in in_turn.records), 90
    )


def test_an_overloaded_fleet_answers_everything_and_ends_empty():
    outcome = simulate(TRACE, Scenario(1, 2, blocks=1024, routers=2, speed=100), Policy.BATON)
    assert all(0 < record.first_token_s <= record.last_token_s for record in outcome.records)
    assert any(record.predicted_wait_s for record in outcome.records)
    for worker in outcome.workers:
        assert worker.scheduler.load().held_blocks == 0
        assert {(view.backlog.value, view.sequences.value) for view in worker.views} == {(0, 0)}


ROW = {"timestamp": 0, "input_length": 600, "output_length": 3, "hash_ids": [0, 1]}


def test_the_command_reads_a_trace(tmp_path, capsys):
    (path := tmp_path / "trace.jsonl").write_text(f"{json.dumps(ROW)}\n{json.dumps(ROW | {'timestamp': 900})}\n")
    main([str(path), "--prefill=1", "--decode=1", "--blocks=64"])
    assert capsys.readouterr().out.count("49.3%") == len(Policy)  # 592 of 1,200


@pytest.mark.parametrize(
    ("text", "flag", "complaint"),
    [
        ("", "--speed=1", "holds no requests"),
        ("{}", "--speed=1", "line 1"),
        (json.dumps(ROW | {"hash_ids": [0]}), "--speed=1", "do not cover"),
        (json.dumps(ROW), "--speed=0", "above 0"),
        (json.dumps(ROW), "--blocks=8", "raise --blocks"),
    ],
)
def test_the_command_says_what_is_wrong(tmp_path, capsys, text, flag, complaint):
    (path := tmp_path / "trace.jsonl").write_text(text)
    with pytest.raises(SystemExit):
        main([str(path), "--prefill=1", "--decode=1", flag])
    assert complaint in capsys.readouterr().err
