"""Decides how many guesses are worth checking, from what steps have lately cost."""

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence

_MARGIN = 1.03  # a smaller gain would go on the guessing itself
_MOST_FIXED_ROWS = 256


class Ratio:
    """Of two running sums. With little evidence, or once that has faded, it is near whatever prior it is given."""

    def __init__(self, prior_weight: float) -> None:
        self._prior_weight = prior_weight
        self._above = self._below = 0.0

    def add(self, above: float, below: float = 1) -> None:
        self._above += above
        self._below += below

    def fade(self, keep: float) -> None:
        self._above *= keep
        self._below *= keep

    def value(self, prior: float) -> float:
        return (self._above + prior * self._prior_weight) / max(1e-9, self._below + self._prior_weight)


class CostModel:
    """A step is taken to cost `fixed_rows` plus its rows, in units of one row.

    Only consecutive steps are compared, so the contexts' lengths and the machine's other work cancel out.
    """

    def __init__(self) -> None:
        self._fixed = Ratio(prior_weight=0.5)
        self._last: tuple[int, float] | None = None

    @property
    def fixed_rows(self) -> float:
        return min(_MOST_FIXED_ROWS, max(0, self._fixed.value(prior=8)))

    def note_step(self, rows: int, samples: int, seconds: float) -> None:
        last, self._last = self._last, (rows, seconds) if rows == samples else None  # a prompt's rows cost less
        self._fixed.fade(0.998)
        if last and self._last and last[0] != rows:
            (few, few_s), (many, many_s) = sorted((last, self._last))
            # The line through both points: where it meets the axis, and its slope.
            self._fixed.add((few_s * many - many_s * few) / (few_s + many_s), (many_s - few_s) / (few_s + many_s))

    def choose(self, odds: Sequence[Iterable[float]], spare_rows: int, pass_share: float = 0) -> Counter[int]:
        """The number of guesses for each sequence that gives the most tokens a second.

        `odds` has, for each, the chances that its first guess is right, that its first two are, and so on. Making one
        more guess for all of them costs `pass_share` of a plain step.
        """
        tokens = float(len(odds))
        cost = plain_cost = self.fixed_rows + tokens
        floor = tokens / cost
        candidates = sorted(
            (-chance, depth, index)
            for index, chances in enumerate(odds)
            for depth, chance in enumerate(itertools.takewhile(floor.__lt__, chances))
        )[:spare_rows]
        best_rate, best_count, passes = floor * _MARGIN, 0, 0
        for count, (negated_chance, depth, _) in enumerate(candidates, 1):
            tokens, cost = tokens - negated_chance, cost + 1
            if depth == passes:
                passes, cost = passes + 1, cost + pass_share * plain_cost
            if tokens / cost > best_rate:
                best_rate, best_count = tokens / cost, count
        return Counter(index for _, _, index in candidates[:best_count])
