import random

from baton.router.text.stops import StopStrings
from tests.router.answers import chop


def cut_at_first_stop(text, stops, include):
    for end in range(len(text) + 1):
        if matches := [stop for stop in stops if text[:end].endswith(stop)]:
            return text[: end if include else end - max(map(len, matches))]
    return text


def test_any_pieces_give_the_text_up_to_the_first_stop_and_hold_back_only_what_might_be_one():
    rng = random.Random(0)
    for _ in range(5000):
        text = "".join(rng.choices("ab🙂", k=rng.randrange(15)))
        include = rng.random() < 0.3
        stops = ["".join(rng.choices("ab🙂", k=rng.randint(1, 5))) for _ in range(rng.randrange(4))]
        matcher = StopStrings(stops, include)
        sent = ""
        for piece in chop(text, rng):
            sent += matcher.add(piece)
            assert not matcher.held or any(stop.startswith(matcher.held) for stop in stops)
            if matcher.matched:
                break
        assert sent + matcher.held == cut_at_first_stop(text, stops, include)
