"""Synthetic conversations for the fleet simulation."""

import itertools
import random

from baton.bench.traces import PIECE_TOKENS, Arrival


def conversations(count: int, *, seed: int = 0, answer_tokens: int = 100) -> list[Arrival]:
    """About one conversation begins each second, with one of four system prompts, and has up to eight turns."""
    rng = random.Random(seed)
    fresh = itertools.count()
    systems = [list(itertools.islice(fresh, length)) for length in (1, 2, 4, 8)]
    arrivals = []
    for _ in range(count):
        at_s = rng.uniform(0, count)
        pieces = rng.choice(systems)
        for _ in range(rng.randint(1, 8)):
            pieces = [*pieces, *itertools.islice(fresh, rng.randint(1, 4))]
            arrivals.append(Arrival(at_s, len(pieces) * PIECE_TOKENS, rng.randint(1, 2 * answer_tokens), pieces))
            at_s += rng.uniform(10, 60)
    return sorted(arrivals, key=lambda arrival: arrival.at_s)
