"""N-gram speculation, or prompt lookup: guesses that a sequence goes on as it did after its last few tokens before."""

import bisect
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from baton.core.request import Request
from baton.core.step import ScheduledChunk, Step
from baton.engine.speculation.config import SpeculationConfig
from baton.engine.speculation.cost_model import CostModel, DecayingRatio
from baton.engine.speculation.runner import Guesses, Propose

# A longer match is likelier to continue, so acceptance is measured by length. Each of these lengths begins a bucket.
_BUCKET_LENGTHS = (1, 2, 3, 4, 6, 9, 16, 32, 64)


def _bucket_of(match_length: int) -> int:
    return bisect.bisect_right(_BUCKET_LENGTHS, match_length) - 1


def _acceptance_by_bucket(prior_weight: float) -> list[DecayingRatio]:
    return [DecayingRatio(prior_weight) for _ in _BUCKET_LENGTHS]


@dataclass
class _Match:
    """One sequence, and the earlier place where its last tokens also occur."""

    text: str = ""  # a character for each token, so that `str.rfind` can do the searching
    length: int = 0  # how many tokens match; 0 if there is no match
    source: int = 0  # the position just after the earlier occurrence, from which guesses are copied
    acceptance: list[DecayingRatio] = field(default_factory=lambda: _acceptance_by_bucket(prior_weight=12))


class NgramProposer:
    """Implements `Proposer`. Every new token shows whether a guess would have been right, so learning costs no rows."""

    def __init__(self, config: SpeculationConfig, costs: CostModel) -> None:
        self._config = config
        self._costs = costs
        self._acceptance = _acceptance_by_bucket(prior_weight=8)  # over all sequences, and the prior for each one
        self._matches: WeakKeyDictionary[Request, _Match] = WeakKeyDictionary()

    def prepare(self, step: Step, spare_rows: int) -> Propose | None:
        matches: dict[int, _Match] = {}
        chances: list[Iterable[float]] = [()] * len(step.chunks)
        for index, chunk in enumerate(step.chunks):
            if chunk.lookahead:
                matches[index] = self._update_match(chunk)
                chances[index] = self._chances(matches[index], chunk.lookahead)
        counts = self._costs.choose(chances, spare_rows)
        guesses = {index: _continuation(match, counts[index]) for index, match in matches.items() if counts[index]}
        return (lambda: guesses) if guesses else None

    def observe(self, step: Step, guesses: Guesses, accepted: Sequence[int], verify_s: float) -> None:
        """Does nothing, because `prepare` learns the same from the next step's tokens."""

    def close(self) -> None:
        """Does nothing, because this proposer has no thread."""

    def _update_match(self, chunk: ScheduledChunk) -> _Match:
        match = self._matches.get(chunk.request)
        if match is None:
            match = self._matches[chunk.request] = _Match()
        new_text = "".join(map(chr, chunk.tokens[len(match.text) :]))
        match.text += new_text
        for token in new_text:
            if not match.length:
                break
            is_right = token == match.text[match.source]
            bucket = _bucket_of(match.length)
            for acceptance, factor in ((self._acceptance[bucket], 0.997), (match.acceptance[bucket], 0.98)):
                acceptance.decay(factor)
                acceptance.add(is_right)
            match.length = match.length + 1 if is_right else 0
            match.source += 1
        self._find_longer(match)
        return match

    def _find_longer(self, match: _Match) -> None:
        """Moves to the longest match, and among equally long ones to the latest."""
        text = match.text
        end = len(text) - 1
        while True:
            length = max(match.length + 1, self._config.prompt_lookup_min)
            if length > self._config.prompt_lookup_max:
                return
            start = text.rfind(text[-length:], 0, end)
            if start < 0:
                return
            end = start + length
            while length < min(end, _BUCKET_LENGTHS[-1]) and text[end - length - 1] == text[-length - 1]:
                length += 1
            match.source = end
            match.length = length

    def _chances(self, match: _Match, max_guesses: int) -> Iterator[float]:
        if not match.length:
            return
        chance = 1.0
        for length in range(match.length, match.length + max_guesses):
            bucket = _bucket_of(length)
            prior = _BUCKET_LENGTHS[bucket] / (_BUCKET_LENGTHS[bucket] + 4)
            overall = self._acceptance[bucket].value(prior)
            chance *= match.acceptance[bucket].value(prior=overall)
            yield chance


def _continuation(match: _Match, count: int) -> list[int]:
    """If the copy reaches the end of the sequence, the sequence is repeating itself, and the copy wraps around."""
    period = match.text[match.source : match.source + count]
    return [ord(period[index % len(period)]) for index in range(count)]
