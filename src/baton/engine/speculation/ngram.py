"""Guesses that a sequence goes on as it did where its last few tokens occurred before."""

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from baton.core.request import Request
from baton.core.step import ScheduledChunk, Step
from baton.engine.speculation.config import SpeculationConfig
from baton.engine.speculation.cost_model import CostModel, Ratio
from baton.engine.speculation.runner import Guesses, Guessing

# The longer a match, the likelier it is to go on. Each of these lengths begins a class that has odds of its own.
_LENGTHS = (1, 2, 3, 4, 6, 9, 16, 32, 64)


def _class_of(matched: int) -> int:
    return bisect.bisect_right(_LENGTHS, matched) - 1


@dataclass
class _Trail:
    text: str  # a character for each token, so that it can be searched at the speed of memory
    matched: int = 0  # how many of the last tokens also come just before `source`
    source: int = 0
    odds: list[Ratio] = field(default_factory=lambda: [Ratio(prior_weight=12) for _ in _LENGTHS])


class Lookup:
    """See `Guesser`. Every token shows whether a guess would have been right, so it learns without spending rows."""

    def __init__(self, config: SpeculationConfig, payoff: CostModel) -> None:
        self._config = config
        self._payoff = payoff
        self._odds = [Ratio(prior_weight=8) for _ in _LENGTHS]  # of all sequences; each one's own start from these
        self._trails: WeakKeyDictionary[Request, _Trail] = WeakKeyDictionary()

    def prepare(self, step: Step, spare_rows: int) -> Guessing | None:
        trails = [self._follow(run) if run.room else None for run in step.chunks]
        odds = [self._chances(trail, run.room) if trail else () for trail, run in zip(trails, step.chunks, strict=True)]
        lengths = self._payoff.choose(odds, spare_rows)
        guesses = {i: _continuation(trail, lengths[i]) for i, trail in enumerate(trails) if trail and lengths[i]}
        return (lambda: guesses) if guesses else None

    def learn(self, step: Step, guesses: Guesses, right: Sequence[int], checking_s: float) -> None:
        """The next step's tokens will tell the same."""

    def close(self) -> None:
        """It has no thread."""

    def _follow(self, run: ScheduledChunk) -> _Trail:
        if not (trail := self._trails.get(run.request)):
            trail = self._trails[run.request] = _Trail("")
        known = len(trail.text)
        trail.text += "".join(map(chr, run.tokens[known:]))
        for token in trail.text[known:] if trail.matched else "":
            right, kind = token == trail.text[trail.source], _class_of(trail.matched)
            for odds, keep in ((self._odds[kind], 0.997), (trail.odds[kind], 0.98)):
                odds.fade(keep)
                odds.add(right)
            trail.matched, trail.source = (trail.matched + 1) * right, trail.source + 1
            if not right:
                break
        self._find_longer(trail)
        return trail

    def _find_longer(self, trail: _Trail) -> None:
        """The longest match, and of those the latest."""
        text, end = trail.text, len(trail.text) - 1
        while (length := max(trail.matched + 1, self._config.prompt_lookup_min)) <= self._config.prompt_lookup_max:
            if (at := text.rfind(text[-length:], 0, end)) < 0:
                break
            trail.source = end = at + length
            while length < min(end, _LENGTHS[-1]) and text[end - length - 1] == text[-length - 1]:
                length += 1
            trail.matched = length

    def _chances(self, trail: _Trail, most: int) -> Iterator[float]:
        chance = 1.0
        for matched in range(trail.matched, trail.matched + most) if trail.matched else ():
            kind = _class_of(matched)
            chance *= trail.odds[kind].value(self._odds[kind].value(prior=_LENGTHS[kind] / (_LENGTHS[kind] + 4)))
            yield chance


def _continuation(trail: _Trail, length: int) -> list[int]:
    """One that reaches the sequence's end is a loop, and goes round again."""
    period = trail.text[trail.source : trail.source + length]
    return [ord(period[i % len(period)]) for i in range(length)]
