"""What a worker is asked to do, and the events and load that its scheduler reports."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from baton.core.adapters import Adapter
from baton.core.errors import RequestError, check_range, check_size, invalid

MAX_TOP_LOGPROBS = 20
MAX_LOGIT_BIASES = 1024
MAX_STOP_TOKENS = 1024
MIN_WEIGHT = 0.01
MAX_WEIGHT = 1000

_RANGES = {
    "temperature": (0, 1_000_000),
    "min_p": (0, 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (0.01, 100),
}


@dataclass(frozen=True)
class Sampling:
    """How tokens are chosen. An instance is always valid."""

    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name, (least, most) in _RANGES.items():
            check_range(f"sampling.{name}", getattr(self, name), least, most)
        if not 0 <= self.top_k < 2**31:
            raise invalid("sampling.top_k", f"must be at least 1, or 0 for no limit, not {self.top_k}")
        if not 0 < self.top_p <= 1:
            raise invalid("sampling.top_p", f"must be above 0 and at most 1, not {self.top_p}")
        check_size("sampling.logit_bias", len(self.logit_bias), MAX_LOGIT_BIASES, "tokens")
        for bias in self.logit_bias.values():
            check_range("sampling.logit_bias", bias, -100, 100)

    @property
    def edits_logits(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1 or self.logit_bias)


class Grammar(Protocol):
    """Which tokens may come next in one sequence. Raises a RequestError if it cannot go on."""

    def mask(self) -> bytes:
        """Returns a bit for each token id, lowest first, which is set if the token is allowed."""

    def advance(self, token: int) -> None: ...

    def fork(self) -> "Grammar":
        """Returns a copy that advances independently."""


@dataclass(frozen=True)
class PrefillSource:
    """A prefill worker that can supply blocks, and how many must be missing for a hand-off to be worth it."""

    address: str
    min_blocks: int = 1


class Goal(enum.Enum):
    GENERATE = enum.auto()  # continue the tokens with up to `max_tokens` more
    FILL_KV = enum.auto()  # compute the tokens' KV, and pin it until the request is cancelled


@dataclass(frozen=True, eq=False)
class Request:
    """What one sequence on a worker is asked to do. A client's request has one of these for each choice."""

    id: int  # known only within this worker
    tokens: Sequence[int]
    max_tokens: int = 0  # at least 1 if the goal is to generate
    sampling: Sampling = field(default_factory=Sampling)
    choice: int = 0  # its index among a prompt's choices, which varies the sampling noise
    stop_tokens: frozenset[int] = frozenset()
    top_logprobs: int | None = None  # None for no logprobs at all
    source: PrefillSource | None = None
    generated: int = 0  # how many of `tokens`, at their end, an earlier attempt generated
    min_tokens: int = 0  # stop tokens are held back until this many are generated, counting `generated`
    grammar: Grammar | None = None  # already advanced past the `generated` tokens
    priority: int = 0  # among one tenant's requests, the lower goes first
    cache_salt: str = ""
    score_from: int = 0  # if not 0, `tokens` from this position on are reported too, with their logprobs
    score_logprobs: int = 0  # how many of the likeliest tokens to report with each of those
    adapter: Adapter | None = None
    tenant: str = ""
    weight: float = 1  # the tenant's weight in the fair queue
    goal: Goal = Goal.GENERATE

    def __post_init__(self) -> None:
        if (self.goal is Goal.GENERATE) != (self.max_tokens > 0):
            raise ValueError(f"A request with the goal {self.goal.name} cannot have max_tokens={self.max_tokens}.")

    @property
    def adapter_digest(self) -> str:
        return self.adapter.ref.digest if self.adapter else ""


class Finish(enum.Enum):
    STOP = enum.auto()
    LENGTH = enum.auto()


@dataclass(frozen=True)
class Provenance:
    """Where the KV of a prompt's tokens came from."""

    cached: int = 0
    transferred: int = 0
    computed: int = 0
    broken: bool = False  # whether a transfer failed


Logprobs = Sequence[tuple[int, float]]  # (token, logprob): the chosen token, then the likeliest ones


@dataclass(frozen=True)
class Admitted:
    """A request has its blocks: for the first time, or again after a preemption."""

    request_id: int


class Token(NamedTuple):
    """A token that was generated or scored. This is a tuple, since a frozen dataclass is much slower to make."""

    request_id: int
    position: int
    token: int
    logprobs: Logprobs = ()
    finish: Finish | None = None
    provenance: Provenance | None = None  # set on the first generated token


@dataclass(frozen=True)
class Filled:
    """More blocks of a FILL_KV request are written, and can be read."""

    request_id: int
    blocks: Sequence[int]


@dataclass(frozen=True)
class HandOff:
    """Asks the service to fetch KV into these blocks. They stay held until it calls `end_hand_off`, as it must."""

    request_id: int
    address: str
    tokens: Sequence[int]  # up to the end of the last block
    first_block: int
    blocks: Sequence[int]


@dataclass(frozen=True)
class AbortHandOff:
    """Asks the service to stop a hand-off soon, because its request was cancelled or preempted."""

    request_id: int


@dataclass(frozen=True)
class Failed:
    request_id: int
    error: RequestError


@dataclass(frozen=True)
class Isolated:
    """`Scheduler.isolate` has taken effect: the worker computes nothing but this request."""

    request_id: int


@dataclass(frozen=True)
class Stepped:
    """A step has finished."""

    seconds: float
    rows: int
    samples: int


@dataclass(frozen=True)
class CacheChanged:
    changes: Mapping[int, bool]  # block keys, and whether each is cached now


Event = Admitted | Token | Filled | HandOff | AbortHandOff | Failed | Isolated | Stepped | CacheChanged


@dataclass(frozen=True)
class Load:
    """A snapshot of the scheduler. See WorkerLoad in worker.proto."""

    running: int = 0
    waiting: int = 0
    held_blocks: int = 0
    preemptions: int = 0
    memory_retries: int = 0
    crowded: bool = False  # whether sequences wait for room, and not just for a prefix that another is filling
    backlog_tokens: int = 0  # the tokens of admitted prompts that this worker has yet to compute
    last_priority: int | None = None  # the last in line among the sequences that wait or have unfilled prompts
    adapters: Sequence[str] = ()  # the digests of the adapters that have a slot
    short_of_slots: bool = False  # whether sequences with adapters must wait
    guessed_tokens: int = 0  # how many guesses speculation has put into steps
    accepted_tokens: int = 0  # how many of those were right
