"""Decides how many guesses are worth verifying, from what steps have lately cost."""

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence

_MIN_SPEEDUP = 1.03  # The work of guessing would use up a smaller gain.
_MAX_FIXED_ROWS = 256


class DecayingRatio:
    """The ratio of two running sums. With little evidence, or once the evidence has decayed, it is near its prior."""

    def __init__(self, prior_weight: float) -> None:
        self._prior_weight = prior_weight
        self._numerator = 0.0
        self._denominator = 0.0

    def add(self, numerator: float, denominator: float = 1) -> None:
        self._numerator += numerator
        self._denominator += denominator

    def decay(self, factor: float) -> None:
        self._numerator *= factor
        self._denominator *= factor

    def value(self, prior: float) -> float:
        return (self._numerator + prior * self._prior_weight) / max(1e-9, self._denominator + self._prior_weight)


class CostModel:
    """Models a step's cost as `fixed_rows` plus its number of rows, in units of one row's cost.

    Only consecutive steps are compared, so the lengths of the contexts and the machine's other work cancel out.
    """

    def __init__(self) -> None:
        self._fixed_rows = DecayingRatio(prior_weight=0.5)
        self._previous: tuple[int, float] | None = None  # the previous step's rows and seconds

    @property
    def fixed_rows(self) -> float:
        return min(_MAX_FIXED_ROWS, max(0, self._fixed_rows.value(prior=8)))

    def record_step(self, rows: int, samples: int, seconds: float) -> None:
        self._fixed_rows.decay(0.998)
        if rows != samples:  # The step has a prompt, whose rows cost less than a guess's.
            self._previous = None
            return
        previous = self._previous
        self._previous = (rows, seconds)
        if previous and previous[0] != rows:
            (few, few_s), (many, many_s) = sorted((previous, self._previous))
            # These are the intercept and the slope of the line through both points, times a common factor.
            intercept = (few_s * many - many_s * few) / (few_s + many_s)
            slope = (many_s - few_s) / (few_s + many_s)
            self._fixed_rows.add(intercept, slope)

    def choose(self, chances: Sequence[Iterable[float]], spare_rows: int, pass_share: float = 0) -> Counter[int]:
        """Returns the number of guesses for each sequence that gives the most tokens a second.

        For each sequence, `chances` has the probability that its first guess is right, that its first two are, and so
        on. One pass of a draft model makes one more guess for every sequence, and costs `pass_share` of a plain step.
        """
        expected_tokens = float(len(chances))
        plain_cost = self.fixed_rows + len(chances)
        plain_rate = expected_tokens / plain_cost
        # A guess can raise the rate only if its chance is above it. The likeliest guesses are taken first.
        candidates = sorted(
            (-chance, depth, index)
            for index, own in enumerate(chances)
            for depth, chance in enumerate(itertools.takewhile(lambda chance: chance > plain_rate, own))
        )[:spare_rows]

        cost = plain_cost
        passes = 0
        best_rate = plain_rate * _MIN_SPEEDUP
        best_count = 0
        for count, (negated_chance, depth, _) in enumerate(candidates, 1):
            expected_tokens -= negated_chance
            cost += 1
            if depth == passes:
                passes += 1
                cost += pass_share * plain_cost
            if expected_tokens / cost > best_rate:
                best_rate = expected_tokens / cost
                best_count = count
        return Counter(index for _, _, index in candidates[:best_count])
