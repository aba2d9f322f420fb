"""Guesses with a smaller model, which samples with the target's noise and so tends to draw the same tokens.

Its KV lies in a pool of its own, under the same block ids as the target's. It is filled only while guessing pays, so
a block may lack it.
"""

import functools
import time
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from weakref import WeakKeyDictionary

import numpy as np

from baton.core.blocks import BLOCK_TOKENS, blocks_for
from baton.core.request import Goal, Request
from baton.core.step import DRAW, ScheduledChunk, Step
from baton.engine.runner import Runner
from baton.engine.speculation.cost_model import CostModel, Ratio
from baton.engine.speculation.runner import Guesses, Guessing
from baton.engine.store import PoolStore

_CATCH_UP_ROWS = 32  # in one step, for all sequences. It bounds the stall that missing KV can cause
# Catching up is worth a few rows for each token still to come, and most answers end within some hundred tokens.
_CATCH_UP_PER_TOKEN, _LIKELY_TOKENS = 4, 256


class Coverage:
    """How many of each block's first slots have the draft's KV. Whoever may write a block may write its count."""

    def __init__(self, blocks: int) -> None:
        self._slots = np.zeros(blocks, np.int8)

    def first_lacking(self, table: "array[int]") -> int:
        slots = self._slots[table]
        index = int(np.argmax(slots < BLOCK_TOKENS))
        return len(table) * BLOCK_TOKENS if slots[index] == BLOCK_TOKENS else index * BLOCK_TOKENS + int(slots[index])

    def drop(self, table: Sequence[int], start: int, end: int) -> None:
        """The target writes these positions, so whatever the draft has there may be of other tokens."""
        for index in range(start // BLOCK_TOKENS, blocks_for(end)):
            self._slots[table[index]] = min(self._slots[table[index]], max(0, start - index * BLOCK_TOKENS))

    def add(self, table: Sequence[int], start: int, end: int) -> None:
        for index in range(start // BLOCK_TOKENS, blocks_for(end)):
            self._slots[table[index]] = max(self._slots[table[index]], min(BLOCK_TOKENS, end - index * BLOCK_TOKENS))


@dataclass(frozen=True)
class DraftPool:
    """The draft's KV, as transfers see it."""

    fingerprint: str
    store: PoolStore
    coverage: Coverage


@dataclass(frozen=True)
class _Shadow:
    request: Request  # without all that would make sampling remember a token, since the draft's may be wrong
    odds: Ratio = field(default_factory=lambda: Ratio(prior_weight=12))


class Drafter:
    """See `Guesser`."""

    def __init__(
        self, runner: Runner, coverage: Coverage, payoff: CostModel, most_guesses: int, max_rows: int, vocab_size: int
    ) -> None:
        self._runner = runner
        self._coverage = coverage
        self._payoff = payoff
        self._most_guesses = most_guesses
        self._max_rows = max_rows
        self._last_id = vocab_size - 1  # the target's table may have more padding
        self._shadows: WeakKeyDictionary[Request, _Shadow] = WeakKeyDictionary()
        # Both fade towards hopeful priors, so that guessing which has stopped is tried again now and then.
        self._odds, self._pass_share = Ratio(prior_weight=8), Ratio(prior_weight=1)
        self._pass_s = 0.0  # in the latest step, if that was a fair sample

    def prepare(self, step: Step, spare_rows: int) -> Guessing | None:
        for run in step.chunks:
            self._coverage.drop(step.table_of(run), run.start, run.end)
        if step.chunks[0].request.goal is Goal.FILL_KV:  # a prefill worker cannot tell whether guessing pays
            return functools.partial(self._guess, step, Counter(range(len(step.chunks))))
        self._odds.fade(0.998)
        self._pass_share.fade(0.998)
        odds = [self._chances(step, run) for run in step.chunks]
        # A prompt's chunk may leave no row to spare, and is still to be followed if guessing will pay after it.
        wishes = self._payoff.choose(odds, self._max_rows, self._pass_share.value(prior=0.15))
        return functools.partial(self._guess, step, wishes, spare_rows) if wishes else None

    def learn(self, step: Step, guesses: Guesses, right: Sequence[int], checking_s: float) -> None:
        for index, own in guesses.items():
            run, count = step.chunks[index], right[index]
            self._coverage.drop(table := step.table_of(run), run.end, run.end + count)
            self._coverage.add(table, run.end, run.end + min(count, len(own) - 1))  # the last was never an input
            (odds := self._shadow(run.request).odds).fade(0.97)
            for ratio in (odds, self._odds):
                ratio.add(count, min(count + 1, len(own)))
        if self._pass_s:
            plain_rows = self._payoff.fixed_rows + len(step.chunks)
            plain_s = checking_s * plain_rows / (plain_rows + sum(map(len, guesses.values())))
            self._pass_share.add(min(2, self._pass_s / plain_s))

    def close(self) -> None:
        self._runner.close()

    def _chances(self, step: Step, run: ScheduledChunk) -> Iterator[float]:
        request, lag = run.request, run.start - self._coverage.first_lacking(step.table_of(run))
        to_come = min(_LIKELY_TOKENS, len(request.tokens) + request.max_tokens - len(run.tokens))
        if lag <= max(_CATCH_UP_ROWS, _CATCH_UP_PER_TOKEN * to_come):
            each = self._shadow(request).odds.value(self._odds.value(prior=0.8))
            yield from (each**count for count in range(1, 1 + (run.room if run.samples else self._most_guesses)))

    def _shadow(self, request: Request) -> _Shadow:
        if request not in self._shadows:
            sampling = replace(
                request.sampling, presence_penalty=0, frequency_penalty=0, repetition_penalty=1, logit_bias={}
            )
            self._shadows[request] = _Shadow(
                Request(request.id, (), request.max_tokens, sampling, request.choice, goal=request.goal)
            )
        return self._shadows[request]

    def _guess(self, step: Step, wishes: Counter[int], spare_rows: int = 0) -> Guesses:
        began, (first, lengths) = time.perf_counter(), self._first_pass(step, wishes, spare_rows)
        passes, drawing = [self._runner.submit(first)], [list(lengths)]
        for depth in range(1, max(lengths.values(), default=0)):
            later, before = Step(), drawing[-1]
            for sample, index in enumerate(before):
                if lengths[index] > depth:
                    run = step.chunks[index]
                    later.add_sample(len(later.token_ids), self._shadow(run.request).request, DRAW)
                    later.add_rows([~sample], run.end + depth - 1, step.table_of(run))
            passes.append(self._runner.submit(later))
            drawing.append([index for index in before if lengths[index] > depth])
        guesses: dict[int, list[int]] = {index: [] for index in lengths}
        for indices, future in zip(drawing, passes, strict=True):
            for index, token in zip(indices, future.result().tokens, strict=True):
                guesses[index].append(token)
        fair = lengths and len(step.token_ids) == len(step.chunks) and len(first.token_ids) <= 2 * len(lengths)
        self._pass_s = (time.perf_counter() - began) / len(passes) if fair else 0
        return guesses

    def _first_pass(self, step: Step, wishes: Counter[int], spare_rows: int) -> tuple[Step, dict[int, int]]:
        """It fills in what KV is lacking, as far as it may, and draws a guess for each run that then lacks none."""
        first, lengths = Step(), {}
        # A run whose guesses were all right lacks one token more than the step's own.
        extra = min(_CATCH_UP_ROWS + len(wishes), self._max_rows - sum(len(step.chunks[i].rows) for i in wishes))
        lacking = {index: self._coverage.first_lacking(step.table_of(step.chunks[index])) for index in wishes}
        for index in sorted(wishes, key=lambda i: step.chunks[i].start - lacking[i]):
            run, start = step.chunks[index], lacking[index]
            end = min(run.end, start + len(run.rows) + extra)
            extra -= end - start - len(run.rows)
            tokens = [min(token, self._last_id) for token in run.tokens[start:end]]
            first.add_rows(tokens, start, table := step.table_of(run))
            self._coverage.add(table, start, end)
            if end == run.end and (length := min(wishes[index], run.room, spare_rows)):
                first.add_sample(len(first.token_ids) - 1, self._shadow(run.request).request, DRAW)
                lengths[index], spare_rows = length, spare_rows - length
        return first, lengths
