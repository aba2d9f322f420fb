import itertools

import pytest

from baton.core.adapters import AdapterRef
from baton.core.request import Goal, PrefillSource, Request
from tests.core.simulation import Worker, solo_output
from tests.core.test_adapters import Named

_ids = itertools.count()


def add(worker, tenant, count=1, length=2, max_tokens=4, salt=None, **more):
    """Without a salt, no two share a block."""
    ids = itertools.islice(_ids, count)
    requests = [Request(i, [1] * length, max_tokens, cache_salt=salt or str(i), tenant=tenant, **more) for i in ids]
    for request in requests:
        worker.scheduler.add(request)
    return requests


def steps(worker, count):
    for _ in range(count):
        worker.plan(), worker.commit()


def begun(worker, requests):
    return sum(bool(worker.tokens.get(request.id)) for request in requests)


@pytest.mark.parametrize("tricks", [{}, {"priority": -1000}, {"generated": 1}])
def test_a_quiet_tenant_takes_the_next_place_whatever_a_flood_claims(tricks):
    worker = Worker(max_sequences=1)
    flood = add(worker, "flood", 20, **tricks)
    steps(worker, 1)
    quiet = add(worker, "quiet")
    while not begun(worker, quiet):
        steps(worker, 1)
    assert sum(bool(worker.tokens.get(r.id) or worker.scored.get(r.id)) for r in flood) == 1


def test_a_quiet_prompt_is_computed_before_a_floods_that_were_admitted_earlier():
    worker = Worker(blocks=200, max_sequences=30, max_step_tokens=16)
    flood = add(worker, "flood", 20, length=64, max_tokens=0, goal=Goal.FILL_KV, priority=-1)
    steps(worker, 1)
    (quiet,) = add(worker, "quiet", length=32, max_tokens=0, goal=Goal.FILL_KV)
    steps(worker, 4)
    assert len(worker.filled[quiet.id]) == 2 and len(worker.filled[flood[0].id]) == 3


@pytest.mark.parametrize("room", [{"max_sequences": 1}, {"max_sequences": 4}, {"blocks": 4}])
def test_tenants_are_served_by_their_weights(room):
    worker = Worker(**room)
    light, heavy = add(worker, "light", 100), add(worker, "heavy", 100, weight=3)
    while begun(worker, light + heavy) < 80:
        steps(worker, 1)
    assert 19 <= begun(worker, light) <= 21


def test_wanting_little_earns_no_credit():
    worker = Worker(blocks=2000, max_sequences=500, max_step_tokens=17)
    add(worker, "sly", max_tokens=300)
    steady = add(worker, "steady", 200, length=16, max_tokens=1)
    steps(worker, 100)
    before, burst = begun(worker, steady), add(worker, "sly", 100, length=16, max_tokens=1)
    steps(worker, 20)
    assert 9 <= begun(worker, steady) - before <= 11 and 9 <= begun(worker, burst) <= 11


@pytest.mark.parametrize("room", [{"max_sequences": 4}, {"blocks": 16}])
def test_long_answers_give_up_room_beyond_their_tenants_share_and_stay_the_same(room):
    worker = Worker(max_step_tokens=256, **room)
    flood = add(worker, "flood", 8, length=49, max_tokens=15, priority=-1)
    steps(worker, 2)
    quiet = add(worker, "quiet", 4, length=49, max_tokens=15)
    steps(worker, 6)
    assert (begun(worker, quiet), worker.scheduler.load().preemptions) == (2, 2)
    worker.run()
    assert all(worker.output(request.id) == solo_output(request) for request in flood + quiet)


def test_pinned_blocks_are_never_taken():
    worker = Worker(max_sequences=4)
    add(worker, "flood", 4, length=16, max_tokens=0, goal=Goal.FILL_KV)
    worker.run()
    add(worker, "quiet", length=16, max_tokens=0, goal=Goal.FILL_KV)
    worker.run()
    assert (worker.scheduler.load().waiting, worker.scheduler.load().preemptions) == (1, 0)


def test_a_pool_that_runs_out_preempts_the_tenant_that_holds_most():
    worker = Worker(blocks=5)
    add(worker, "flood", 4, length=15, max_tokens=30, priority=-1)
    (quiet,) = add(worker, "quiet", length=15, max_tokens=10)
    steps(worker, 12)
    assert worker.scheduler.load().preemptions and len(worker.output(quiet.id)) == 10


def test_a_full_queue_drops_from_the_longest():
    worker = Worker(max_waiting=5)
    flood = add(worker, "flood", 5, priority=-1)
    add(worker, "quiet", 2)
    worker.run()
    assert set(worker.refused) == {flood[3].id, flood[4].id}


def adapter(name):
    return Named(AdapterRef(name, name))


@pytest.mark.parametrize("names", ["x", "xz"])
def test_a_tenant_that_holds_less_cannot_keep_an_adapters_slot_for_ever(names):
    worker = Worker(max_sequences=16, max_adapters=1)
    add(worker, "rich", 6, max_tokens=60)
    add(worker, "poor", adapter=adapter("x"))
    steps(worker, 1)
    rare = add(worker, "rich", adapter=adapter("y"))
    for name in (names * 12)[:12]:
        add(worker, "poor", adapter=adapter(name))
        steps(worker, 1)
    assert begun(worker, rare)


def test_a_tenant_that_holds_less_cannot_keep_the_share_for_hand_offs_for_ever():
    worker, source = Worker(blocks=40, max_sequences=40, hand_off_share=0.1), PrefillSource("prefill")
    add(worker, "rich", 12, max_tokens=14)
    add(worker, "poor", length=17, max_tokens=1, prefill_source=source)
    steps(worker, 1)
    (long,) = add(worker, "rich", length=65, prefill_source=source)
    for _ in range(4):
        add(worker, "poor", length=17, max_tokens=1, prefill_source=source)
        steps(worker, 1)
        worker.transfer_block(min(worker.hand_offs))
    assert long.id in worker.hand_offs


def test_a_flood_that_has_kept_a_turn_still_gives_up_room():
    worker, source = Worker(max_sequences=4, hand_off_share=0.01), PrefillSource("prefill")
    first, _ = add(worker, "flood", 2, length=17, max_tokens=60, prefill_source=source)
    add(worker, "flood", 3, max_tokens=60)
    add(worker, "brief", max_tokens=1)
    steps(worker, 2)
    worker.transfer_block(first.id)
    quiet = add(worker, "quiet")
    steps(worker, 3)
    assert begun(worker, quiet)


@pytest.mark.parametrize("count", [1, 2])
def test_a_flood_does_not_preempt_long_requests_that_would_be_next_in_turn(count):
    worker = Worker(blocks=40, max_sequences=64, max_step_tokens=512)
    quiet = add(worker, "quiet", count, length=352 // count + 1, max_tokens=15)
    add(worker, "flood", 40, length=14, max_tokens=30)
    steps(worker, 16)
    assert worker.scheduler.load().preemptions and all(len(worker.output(each.id)) == 15 for each in quiet)


@pytest.mark.parametrize("flood_is_first", [False, True])
def test_blocks_that_a_tenants_sequences_share_count_once(flood_is_first):
    worker = Worker(blocks=40, max_sequences=64, max_step_tokens=1024)
    for tenant in ("flood", "chat") if flood_is_first else ("chat", "flood"):
        if tenant == "chat":
            chats = add(worker, "chat", 8, length=161, max_tokens=15, salt="system prompt")
        else:
            add(worker, "flood", 40, length=17, max_tokens=15)
        steps(worker, 2)
    steps(worker, 10)
    before = [len(worker.output(each.id)) for each in chats]
    steps(worker, 1)
    assert [len(worker.output(each.id)) - 1 for each in chats] == before
