"""One pass through the model, as flat arrays, and its result."""

import itertools
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from baton.core.adapters import Adapter
from baton.core.blocks import blocks_for
from baton.core.errors import RequestError
from baton.core.request import Logprobs, Request

DRAW = -1
NO_ADAPTER = -1


def _integers() -> "array[int]":
    return array("i")


class ScheduledChunk(NamedTuple):
    """One sequence's part of a step."""

    request: Request
    tokens: Sequence[int]  # all that are known, which only ever grow
    start: int  # the first row's position
    rows: range
    samples: range
    room: int  # for how many guesses after the last row there are slots

    @property
    def end(self) -> int:
        return self.start + len(self.rows)


@dataclass(frozen=True, eq=False)
class Step:
    # One entry for each row. A negative id stands for a token not yet known: ~id is its sample in the previous step.
    token_ids: "array[int]" = field(default_factory=_integers)
    positions: "array[int]" = field(default_factory=_integers)
    table_starts: "array[int]" = field(default_factory=_integers)
    adapter_slots: "array[int]" = field(default_factory=_integers)
    # What each of those slots must hold.
    adapters: dict[int, Adapter] = field(default_factory=dict)
    # The block tables of the step's sequences, end to end.
    block_tables: "array[int]" = field(default_factory=_integers)
    # One entry for each sample: the row whose logits it needs, whose settings it follows, and the token to score if the
    # next is already known, or else DRAW.
    sample_rows: "array[int]" = field(default_factory=_integers)
    sample_requests: list[Request] = field(default_factory=list)
    sample_targets: "array[int]" = field(default_factory=_integers)
    # For a sample whose row is a guess: the token that the sample before it must draw, or this one is void.
    guesses: dict[int, int] = field(default_factory=dict)
    chunks: list[ScheduledChunk] = field(default_factory=list)

    @classmethod
    def of_draws(
        cls,
        chunks: list[ScheduledChunk],
        token_ids: list[int],
        block_tables: "list[array[int]]",
        adapter_slots: list[int],
    ) -> "Step":
        """Runs of one row and one draw each. Whole columns are several times quicker to make than rows are to add."""
        requests = [run.request for run in chunks]
        return cls(
            token_ids=array("i", token_ids),
            positions=array("i", [run.start for run in chunks]),
            table_starts=array("i", [0, *itertools.accumulate(map(len, block_tables))][:-1]),
            adapter_slots=array("i", adapter_slots),
            adapters={slot: each.adapter for slot, each in zip(adapter_slots, requests, strict=True) if each.adapter},
            block_tables=array("i", b"".join(block_tables)),
            sample_rows=array("i", range(len(chunks))),
            sample_requests=requests,
            sample_targets=array("i", [DRAW]) * len(chunks),
            chunks=chunks,
        )

    def add_rows(
        self, token_ids: Sequence[int], first_position: int, block_table: "array[int]", adapter_slot: int = NO_ADAPTER
    ) -> None:
        self.token_ids.extend(token_ids)
        self.positions.extend(range(first_position, first_position + len(token_ids)))
        self.table_starts.extend([len(self.block_tables)] * len(token_ids))
        self.adapter_slots.extend([adapter_slot] * len(token_ids))
        self.block_tables.extend(block_table)

    def add_sample(self, row: int, request: Request, target: int) -> None:
        self.sample_rows.append(row)
        self.sample_requests.append(request)
        self.sample_targets.append(target)

    def table_of(self, run: ScheduledChunk) -> "array[int]":
        start = self.table_starts[run.rows.start]
        return self.block_tables[start : start + blocks_for(run.end + run.room)]


@dataclass(frozen=True)
class StepResult:
    tokens: Sequence[int]  # one for each sample
    logprobs: Mapping[int, Logprobs] = field(default_factory=dict)  # by sample, for those that asked
    errors: Mapping[int, RequestError] = field(default_factory=dict)  # by sample, for those whose token is void
    memory_retries: int = 0  # how often the step, or a part of it, was halved for want of memory
    kept: Sequence[range] = ()  # if the runner added guesses: for each run, the samples that count
    guessed: int = 0
