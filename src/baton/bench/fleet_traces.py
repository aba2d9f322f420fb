"""Requests for the fleet simulation: read from a trace in Mooncake's format, or made up."""

import itertools
import json
import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

PIECE_TOKENS = 512


@dataclass(frozen=True)
class Arrival:
    at_s: float
    prompt_tokens: int
    answer_tokens: int
    pieces: Sequence[int]  # equal numbers stand for equal runs of PIECE_TOKENS tokens

    def __post_init__(self) -> None:
        if self.at_s < 0 or min(self.prompt_tokens, self.answer_tokens) < 1:
            raise ValueError("the time must be at least 0, and both lengths at least 1")
        if len(self.pieces) * PIECE_TOKENS < self.prompt_tokens:
            raise ValueError(f"{len(self.pieces)} hash ids do not cover {self.prompt_tokens} tokens")

    def tokens(self) -> list[int]:
        tokens: list[int] = []
        for piece in self.pieces:
            tokens += [piece] * PIECE_TOKENS
        return tokens[: self.prompt_tokens]


def read_trace(path: Path) -> list[Arrival]:
    """Each line is a JSON object with timestamp (in ms), input_length, output_length and hash_ids."""
    arrivals = []
    for number, line in enumerate(path.read_text().splitlines(), 1):
        try:
            row = json.loads(line)
            arrivals.append(
                Arrival(row["timestamp"] / 1000, row["input_length"], row["output_length"], row["hash_ids"])
            )
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"line {number} of {path} is not a request in Mooncake's format: {error!r}") from error
    if not arrivals:
        raise ValueError(f"{path} holds no requests")
    return arrivals


def conversations(count: int, *, seed: int = 0, answer_tokens: int = 100) -> list[Arrival]:
    """About one begins each second, with one of four system prompts, and grows over up to eight turns."""
    rng, fresh = random.Random(seed), itertools.count()
    systems = [list(itertools.islice(fresh, length)) for length in (1, 2, 4, 8)]
    arrivals = []
    for _ in range(count):
        at_s, pieces = rng.uniform(0, count), rng.choice(systems)
        for _ in range(rng.randint(1, 8)):
            pieces = [*pieces, *itertools.islice(fresh, rng.randint(1, 4))]
            arrivals.append(Arrival(at_s, len(pieces) * PIECE_TOKENS, rng.randint(1, 2 * answer_tokens), pieces))
            at_s += rng.uniform(10, 60)
    return sorted(arrivals, key=lambda arrival: arrival.at_s)
