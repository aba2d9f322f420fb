"""One pass through the model, as flat arrays, and its result."""

from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from baton.core.errors import RequestError
from baton.core.request import Logprobs, Request

DRAW = -1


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
    # One entry for each sample: the row whose logits it needs, whose settings it follows, and the token to score if the
    # next is already known, or else DRAW.
    sample_rows: "array[int]" = field(default_factory=_integers)
    sample_requests: list[Request] = field(default_factory=list)
    sample_targets: "array[int]" = field(default_factory=_integers)

    def add_rows(self, token_ids: Sequence[int], first_position: int, block_table: "array[int]") -> None:
        self.token_ids.extend(token_ids)
        self.positions.extend(range(first_position, first_position + len(token_ids)))
        self.table_starts.extend([len(self.block_tables)] * len(token_ids))
        self.block_tables.extend(block_table)

    def add_sample(self, row: int, request: Request, target: int) -> None:
        self.sample_rows.append(row)
        self.sample_requests.append(request)
        self.sample_targets.append(target)


@dataclass(frozen=True)
class StepResult:
    tokens: Sequence[int]  # one for each sample
    logprobs: Mapping[int, Logprobs] = field(default_factory=dict)  # by sample, for those that asked
    errors: Mapping[int, RequestError] = field(default_factory=dict)  # by sample, for those whose token is void
