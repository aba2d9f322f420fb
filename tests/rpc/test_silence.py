import asyncio
import time

import pytest

from baton.core.errors import Code, RequestError
from baton.rpc.silence import SilenceTimer, silence_timeout, wait_for_caller


def test_a_timer_expires_after_whole_intervals_of_silence_and_a_reset_starts_it_again():
    timer = SilenceTimer(3)
    assert [timer.tick(1) for _ in range(3)] == [False] * 3
    timer.reset()
    assert [timer.tick(1) for _ in range(4)] == [False, False, False, True]


def test_a_pause_of_this_process_is_not_blamed_on_the_peer():
    async def pause_and_go_on():
        async with silence_timeout(0.05):
            time.sleep(0.2)  # noqa: ASYNC251
            for _ in range(5):  # each turn of the loop lets an overdue tick run
                await asyncio.sleep(0)
            return "not timed out"

    assert asyncio.run(pause_and_go_on()) == "not timed out"


def test_a_silent_caller_fails_its_call():
    with pytest.raises(RequestError, match=r"the caller was silent for 0\.02 s") as raised:
        asyncio.run(wait_for_caller(asyncio.Event().wait(), 0.02))
    assert raised.value.code is Code.DEADLINE_EXCEEDED
