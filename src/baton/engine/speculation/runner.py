"""Adds guesses to a step, and keeps the samples that did not rest on a wrong one.

Each sample is drawn just as it would be in a step of its own, so guesses change how many steps an answer takes, and
nothing else.
"""

import functools
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace
from typing import Protocol

from baton.core.step import DRAW, Step, StepResult
from baton.engine.runner import Runner
from baton.engine.speculation.cost_model import CostModel

Guesses = Mapping[int, Sequence[int]]  # by the index of their run
Guessing = Callable[[], Guesses]


class Guesser(Protocol):
    def prepare(self, step: Step, spare_rows: int) -> Guessing | None:
        """Called for every step, on the engine's thread. What it returns may be called just before the step runs."""

    def learn(self, step: Step, guesses: Guesses, right: Sequence[int], checking_s: float) -> None:
        """If it was called: how many guesses each run got right, and how long the step took."""

    def close(self) -> None: ...


class SpeculativeRunner:
    """See `Runner`. Where a step with guesses leaves a sequence is not known in advance, so none may overlap it."""

    def __init__(self, target: Runner, guesser: Guesser, payoff: CostModel, max_rows: int, max_samples: int) -> None:
        self.depth = target.depth
        self._target = target
        self._guesser = guesser
        self._payoff = payoff
        self._max_rows, self._max_samples = max_rows, max_samples
        self._thread = ThreadPoolExecutor(1, "baton-guesser")
        self._plain: list[Future[StepResult]] = []  # the latest step without guessing
        self._ended_at = 0.0

    def submit(self, step: Step) -> Future[StepResult]:
        spare = min(self._max_rows - len(step.token_ids), self._max_samples - len(step.sample_rows))
        guessing = self._guesser.prepare(step, spare)
        self.depth = 1 if guessing else self._target.depth
        # A token that is still on the device cannot be guessed from. At a depth of 1, the next step will have none.
        if guessing and min(step.token_ids) >= 0:
            return self._thread.submit(self._guess_and_check, step, guessing)
        began, future = time.perf_counter(), self._target.submit(step)
        future.add_done_callback(functools.partial(self._note_time, step, began))
        self._plain = [future]
        return future

    def close(self) -> None:
        self._thread.shutdown()
        self._guesser.close()
        self._target.close()

    def _guess_and_check(self, step: Step, guessing: Guessing) -> StepResult:
        wait(self._plain)
        longer = _with_guesses(step, guesses := guessing())
        began, result = time.perf_counter(), self._target.submit(longer).result()
        self._note_time(longer, began)
        kept = []
        for index, run in enumerate(longer.chunks):
            end = run.samples.stop - len(guesses.get(index, ()))
            while end < run.samples.stop and result.tokens[end - 1] == longer.guesses[end]:
                end += 1
            kept.append(range(run.samples.start, end))
        right = [len(samples) - len(run.samples) for samples, run in zip(kept, step.chunks, strict=True)]
        self._guesser.learn(step, guesses, right, self._ended_at - began)
        return replace(result, kept=kept, guessed=len(longer.guesses))

    def _note_time(self, step: Step, submitted_at: float, _: object = None) -> None:
        began, self._ended_at = max(submitted_at, self._ended_at), time.perf_counter()
        self._payoff.note_step(len(step.token_ids), len(step.sample_rows), self._ended_at - began)


def _with_guesses(step: Step, guesses: Guesses) -> Step:
    longer = Step(adapters=step.adapters)
    for index, run in enumerate(step.chunks):
        own, first_row, first_sample = guesses.get(index, ()), len(longer.token_ids), len(longer.sample_rows)
        for sample in run.samples:
            row = first_row + step.sample_rows[sample] - run.rows.start
            longer.add_sample(row, run.request, step.sample_targets[sample])
        for row, token in enumerate(own, first_row + len(run.rows)):
            longer.guesses[len(longer.sample_rows)] = token
            longer.add_sample(row, run.request, DRAW)
        tokens = [*step.token_ids[run.rows.start : run.rows.stop], *own]
        longer.add_rows(tokens, run.start, step.table_of(run), step.adapter_slots[run.rows.start])
        rows, samples = range(first_row, len(longer.token_ids)), range(first_sample, len(longer.sample_rows))
        longer.chunks.append(run._replace(rows=rows, samples=samples, room=run.room - len(own)))
    return longer
