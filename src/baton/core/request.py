"""What a worker is asked to do, and what it reports."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field

from baton.core.errors import RequestError, invalid

MAX_TOP_LOGPROBS = 20


@dataclass(frozen=True)
class Sampling:
    """How tokens are chosen. An instance is always valid."""

    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0

    def __post_init__(self) -> None:
        # Written so that NaN fails each test.
        if not 0 <= self.temperature <= 1e6:
            raise invalid("sampling.temperature", f"must be from 0 to 1000000, not {self.temperature}")
        if not self.top_k >= 0:
            raise invalid("sampling.top_k", f"must be at least 1, or 0 for no limit, not {self.top_k}")
        if not 0 < self.top_p <= 1:
            raise invalid("sampling.top_p", f"must be above 0 and at most 1, not {self.top_p}")
        if not 0 <= self.min_p <= 1:
            raise invalid("sampling.min_p", f"must be from 0 to 1, not {self.min_p}")


@dataclass(frozen=True)
class PrefillSource:
    """A prefill worker that can supply blocks, and how many must be lacking for that to be worth it."""

    address: str
    min_blocks: int = 1


@dataclass(frozen=True, eq=False)
class Request:
    """Continue these tokens. With `max_tokens` 0, compute their KV and pin it until the request is cancelled."""

    id: int
    tokens: Sequence[int]
    max_tokens: int
    sampling: Sampling = field(default_factory=Sampling)
    choice: int = 0
    stop_tokens: frozenset[int] = frozenset()
    top_logprobs: int | None = None  # None for no logprobs at all
    source: PrefillSource | None = None


class Finish(enum.Enum):
    STOP = enum.auto()
    LENGTH = enum.auto()


@dataclass(frozen=True)
class Provenance:
    """Where the KV of a prompt's tokens came from."""

    cached: int = 0
    transferred: int = 0
    computed: int = 0


Logprobs = Sequence[tuple[int, float]]  # (token, logprob): the chosen token, then the likeliest ones


@dataclass(frozen=True)
class Token:
    request_id: int
    position: int
    token: int
    logprobs: Logprobs = ()
    finish: Finish | None = None
    provenance: Provenance | None = None  # with the first token


@dataclass(frozen=True)
class Filled:
    """Further blocks of a request for KV alone are ready to be read."""

    request_id: int
    blocks: Sequence[int]


@dataclass(frozen=True)
class HandOff:
    """Fetch KV into these blocks, then call `end_hand_off`, come what may: until then nothing else may use them."""

    request_id: int
    address: str
    tokens: Sequence[int]  # up to the end of the last block
    first_block: int
    blocks: Sequence[int]


@dataclass(frozen=True)
class AbortHandOff:
    """Stop that hand-off soon; its request was cancelled, or its blocks are needed."""

    request_id: int


@dataclass(frozen=True)
class Refused:
    request_id: int
    error: RequestError


Event = Token | Filled | HandOff | AbortHandOff | Refused


@dataclass(frozen=True)
class Load:
    running: int = 0
    waiting: int = 0
    held_blocks: int = 0
    preemptions: int = 0
