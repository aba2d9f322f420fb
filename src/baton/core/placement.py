"""Chooses the workers for a request."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter

from baton.core.blocks import BLOCK_TOKENS
from baton.core.request import PrefillSource

# Under `auto`, fewer uncached blocks than this are computed by the decode worker: they delay its streams by about
# one step of a full batch, and save the request a queue and a transfer.
AUTO_MIN_BLOCKS = 4


class Split(enum.StrEnum):
    AUTO = "auto"
    ALWAYS = "always"
    NEVER = "never"


class Reason(enum.Enum):
    """As RouteReason in inference.proto."""

    SPLIT = enum.auto()
    SHORT_PROMPT = enum.auto()
    CACHED = enum.auto()
    SPLIT_OFF = enum.auto()
    NO_PREFILL_WORKER = enum.auto()
    PROMPT_LOGPROBS = enum.auto()
    TRANSFER_BROKE = enum.auto()


@dataclass(frozen=True)
class Candidate:
    address: str
    fingerprint: str
    load: int


@dataclass(frozen=True)
class Placement:
    decode: str
    reason: Reason
    source: PrefillSource | None = None


def place(prompt_tokens: int, split: Split, decode: Sequence[Candidate], prefill: Sequence[Candidate]) -> Placement:
    """Pick the least loaded decode worker, and the least loaded prefill worker whose KV it can use.

    The decode worker has the last word on splitting, since it knows what its cache lacks.
    """
    chosen = min(decode, key=attrgetter("load"))
    partners = [worker for worker in prefill if worker.fingerprint == chosen.fingerprint]
    min_blocks = AUTO_MIN_BLOCKS if split is Split.AUTO else 1
    if split is Split.NEVER:
        return Placement(chosen.address, Reason.SPLIT_OFF)
    if not partners:
        return Placement(chosen.address, Reason.NO_PREFILL_WORKER)
    if (prompt_tokens - 1) // BLOCK_TOKENS < min_blocks:
        return Placement(chosen.address, Reason.SHORT_PROMPT)
    source = PrefillSource(min(partners, key=attrgetter("load")).address, min_blocks)
    return Placement(chosen.address, Reason.SPLIT, source)
