"""Plans a run's requests: their prompts, their lengths and their times."""

import hashlib
import itertools
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace

from baton.bench.traces import PIECE_TOKENS, Arrival

# After a space, each is one token to the usual tokenizers. So a prompt's length is known without the model's.
_VOCABULARY = """
air art back bank bed big bird black blue boat body book box boy call car case cat child city class cold color
cup cut dark day deep dog door down dream early earth east end eye face fall farm fast field fire fish floor food
foot free friend game girl glass gold good green ground group hand hard head heart heat high hill home horse hot
house ice idea job key king land large law life light line long love low man map mind money moon music name new
night north note old open page paper park party place plan plant point power rain red river road rock room sea
ship short small snow song sound south star stone story sun table time town tree water wind
"""
WORDS = [f" {word}" for word in _VOCABULARY.split()]
_SPELLINGS = [WORDS[byte % len(WORDS)] for byte in range(256)]


@dataclass(frozen=True, slots=True)
class PlannedRequest:
    """A request that is yet to be sent."""

    at_s: float
    parts: Sequence[tuple[int, int]]  # the prompt's parts as (id, length). Parts with one id begin alike
    answer_tokens: int

    @property
    def prompt_tokens(self) -> int:
        return sum(length for _, length in self.parts)

    def prompt(self, salt: str) -> str:
        """Prompts of different salts have no prefix in common that a cache would hold."""
        parts = (hashlib.shake_128(f"{salt} {name}".encode()).digest(length) for name, length in self.parts)
        return "".join(map(_SPELLINGS.__getitem__, b"".join(parts)))


@dataclass(frozen=True)
class WorkloadShape:
    """A synthetic workload. Fields are named for their flags. Lengths are ranges that include both ends."""

    prompt_tokens: tuple[int, int]
    answer_tokens: tuple[int, int]
    prefix_tokens: int = 0
    prefixes: int = 1
    arrivals: str = "poisson"
    seed: int = 0

    def __str__(self) -> str:
        prompt, answer = (" to ".join(map(str, sorted({*ends}))) for ends in (self.prompt_tokens, self.answer_tokens))
        shared = f" after one of {self.prefixes} prefixes of {self.prefix_tokens}" if self.prefix_tokens else ""
        return f"{prompt} tokens in{shared}, {answer} out, {self.arrivals} arrivals, seed {self.seed}"


def synthetic(shape: WorkloadShape, count: int) -> list[PlannedRequest]:
    rng = random.Random(shape.seed)
    at_s = 0.0
    requests = []
    for own in range(shape.prefixes, shape.prefixes + count):
        parts = [(rng.randrange(shape.prefixes), shape.prefix_tokens), (own, rng.randint(*shape.prompt_tokens))]
        requests.append(PlannedRequest(at_s, parts, rng.randint(*shape.answer_tokens)))
        gap_s = rng.expovariate(1)  # drawn in any case, so that the lengths follow from the seed alone
        at_s += gap_s if shape.arrivals == "poisson" else 1
    return requests


def replayed(trace: Sequence[Arrival], scale: float = 1) -> list[PlannedRequest]:
    """Scales a trace's shared pieces along with its lengths, so that the same fraction of the prompts is shared."""

    def scaled(tokens: int) -> int:
        return max(1, round(tokens * scale))

    def parts(arrival: Arrival) -> list[tuple[int, int]]:
        ends = [*range(PIECE_TOKENS, arrival.prompt_tokens, PIECE_TOKENS), arrival.prompt_tokens]
        spans = itertools.pairwise([0, *map(scaled, ends)])
        return [(piece, end - start) for piece, (start, end) in zip(arrival.pieces, spans, strict=False)]

    return [PlannedRequest(arrival.at_s, parts(arrival), scaled(arrival.answer_tokens)) for arrival in trace]


def mean_rate(requests: Sequence[PlannedRequest]) -> float:
    return (len(requests) - 1) / requests[-1].at_s if requests[-1].at_s else math.inf


def paced(requests: Sequence[PlannedRequest], rate: float) -> list[PlannedRequest]:
    """Stretches time so that the mean rate is exactly this. Bursts keep their shape."""
    stretch = mean_rate(requests) / rate if requests[-1].at_s else 0
    return [replace(request, at_s=request.at_s * stretch) for request in requests]
