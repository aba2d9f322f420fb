"""One pass through the model, as flat arrays, and its result."""

from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from baton.core.request import Logprobs, Request


def _integers() -> "array[int]":
    return array("i")


@dataclass(frozen=True, eq=False)
class Step:
    # One entry for each row. A negative id stands for a token not yet known: ~id is its sample in the previous step.
    token_ids: "array[int]" = field(default_factory=_integers)
    positions: "array[int]" = field(default_factory=_integers)
    table_starts: "array[int]" = field(default_factory=_integers)
    # The block tables of the step's sequences, end to end.
    block_tables: "array[int]" = field(default_factory=_integers)
    # One entry for each sample: the row whose logits it needs, and whose settings it follows.
    sample_rows: "array[int]" = field(default_factory=_integers)
    sample_requests: list[Request] = field(default_factory=list)

    def add_rows(self, token_ids: Sequence[int], first_position: int, block_table: "array[int]") -> None:
        self.token_ids.extend(token_ids)
        self.positions.extend(range(first_position, first_position + len(token_ids)))
        self.table_starts.extend([len(self.block_tables)] * len(token_ids))
        self.block_tables.extend(block_table)

    def sample_last_row(self, request: Request) -> int:
        self.sample_rows.append(len(self.token_ids) - 1)
        self.sample_requests.append(request)
        return len(self.sample_rows) - 1


@dataclass(frozen=True)
class StepResult:
    tokens: Sequence[int]  # one for each sample
    logprobs: Mapping[int, Logprobs] = field(default_factory=dict)  # by sample, for those that asked
