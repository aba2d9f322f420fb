"""Cuts a step that ran out of memory into two, and joins their results."""

import bisect
from array import array
from collections.abc import Sequence

from baton.core.step import Step, StepResult


def middle(step: Step) -> int:
    """Where it can be cut, or 0 if nowhere. Guesses stay with the sample that they follow."""
    rows = len(step.token_ids)
    cuts = set(range(1, rows)) - {step.sample_rows[sample] for sample in step.guesses}
    return min(cuts, key=lambda row: abs(row - rows // 2), default=0)


def cut(step: Step, row: int, previous_tokens: Sequence[int]) -> tuple[Step, Step]:
    """Two steps that do the same, one after the other. They list no runs."""
    token_ids = array("i", [token if token >= 0 else previous_tokens[~token] for token in step.token_ids])

    def part(start: int, end: int) -> Step:
        rows, samples = slice(start, end), slice(*(bisect.bisect_left(step.sample_rows, at) for at in (start, end)))
        return Step(
            token_ids=token_ids[rows],
            positions=step.positions[rows],
            table_starts=step.table_starts[rows],
            adapter_slots=step.adapter_slots[rows],
            adapters=step.adapters,
            block_tables=step.block_tables,
            sample_rows=array("i", [at - start for at in step.sample_rows[samples]]),
            sample_requests=step.sample_requests[samples],
            sample_targets=step.sample_targets[samples],
            guesses={i - samples.start: id_ for i, id_ in step.guesses.items() if samples.start <= i < samples.stop},
        )

    return part(0, row), part(row, len(token_ids))


def join(first: StepResult, second: StepResult) -> StepResult:
    offset = len(first.tokens)
    return StepResult(
        [*first.tokens, *second.tokens],
        {**first.logprobs, **{offset + sample: value for sample, value in second.logprobs.items()}},
        {**first.errors, **{offset + sample: error for sample, error in second.errors.items()}},
        memory_retries=1 + first.memory_retries + second.memory_retries,
    )
