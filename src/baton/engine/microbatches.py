"""Cuts a step that ran out of memory into two smaller ones, and joins their results."""

import bisect
from array import array
from collections.abc import Mapping, Sequence
from typing import TypeVar

from baton.core.step import Step, StepResult

T = TypeVar("T")


def middle_row(step: Step) -> int | None:
    """Returns the row nearest the middle that can start the second half, if any. A guess cannot start one."""
    rows = len(step.token_ids)
    guess_rows = {step.sample_rows[sample] for sample in step.guesses}
    return min(set(range(1, rows)) - guess_rows, key=lambda row: abs(row - rows // 2), default=None)


def cut(step: Step, row: int, previous_tokens: Sequence[int]) -> tuple[Step, Step]:
    """Returns two steps that, run in order, do what `step` does. They list no chunks."""
    # The first half overwrites the previous step's tokens on the device, so references to those are resolved here.
    token_ids = array("i", [token if token >= 0 else previous_tokens[~token] for token in step.token_ids])

    def part(start: int, end: int) -> Step:
        rows = slice(start, end)
        first_sample = bisect.bisect_left(step.sample_rows, start)
        end_sample = bisect.bisect_left(step.sample_rows, end)
        samples = slice(first_sample, end_sample)
        guesses = {sample: token for sample, token in step.guesses.items() if first_sample <= sample < end_sample}
        return Step(
            token_ids=token_ids[rows],
            positions=step.positions[rows],
            table_starts=step.table_starts[rows],
            adapter_slots=step.adapter_slots[rows],
            adapters=step.adapters,
            block_tables=step.block_tables,
            sample_rows=array("i", [sample_row - start for sample_row in step.sample_rows[samples]]),
            sample_requests=step.sample_requests[samples],
            sample_targets=step.sample_targets[samples],
            guesses=_renumbered(guesses, -first_sample),
        )

    return part(0, row), part(row, len(token_ids))


def join(first: StepResult, second: StepResult) -> StepResult:
    offset = len(first.tokens)
    return StepResult(
        tokens=[*first.tokens, *second.tokens],
        logprobs={**first.logprobs, **_renumbered(second.logprobs, offset)},
        errors={**first.errors, **_renumbered(second.errors, offset)},
        memory_retries=1 + first.memory_retries + second.memory_retries,
    )


def _renumbered(by_sample: Mapping[int, T], offset: int) -> dict[int, T]:
    return {sample + offset: value for sample, value in by_sample.items()}
