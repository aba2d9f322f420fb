"""Chooses the workers for a prompt: those where it costs least, in seconds of its own and of other requests."""

import enum
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from baton.core.blocks import BLOCK_TOKENS, blocks_for
from baton.core.view import WorkerView

D = TypeVar("D", bound=WorkerView)
P = TypeVar("P", bound=WorkerView)

# Under `auto`, fewer uncached blocks than this are computed by the decode worker: they delay its streams by about
# one step of a full batch, and save the request a queue and a transfer.
AUTO_MIN_BLOCKS = 4
# A prompt computed by a decode worker also stalls streams that have not arrived yet. This many are assumed.
_LATER_STREAMS = 2
# Sharing a worker with one more sequence costs about a token's work in each step of an answer this long.
_ANSWER_TOKENS = 128
# A transfer that hides behind computing still takes room in a second pool. It counts as this share of computing.
_LEAST_TRANSFER_SHARE = 0.1
_UNMEASURED_TOKEN_S = 0.001  # it only ranks workers; no request is refused on its strength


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
    LOCAL_IS_FASTER = enum.auto()


_OFFERED = (Reason.SPLIT, Reason.CACHED)  # a prefill worker; cached blocks may be gone by the time that they are needed


@dataclass(frozen=True)
class Demand:
    tokens: int
    keys: Sequence[int] = ()  # of the blocks that a cache could supply
    sequences: int = 1
    priority: int = 0
    scored: bool = False  # the decode worker must compute all of it


@dataclass(frozen=True)
class Placement(Generic[D, P]):
    decode: D
    reason: Reason
    wait_s: float  # behind other requests, as far as measurements tell
    decode_has: int  # blocks
    prefill: P | None = None
    prefill_has: int = 0


def min_transfer_blocks(split: Split) -> int:
    """The decode worker has the last word, since it knows what its cache lacks by the time that there is room."""
    return AUTO_MIN_BLOCKS if split is Split.AUTO else 1


def place(demand: Demand, split: Split, decode: Sequence[D], prefill: Sequence[P]) -> Placement[D, P]:
    """Among equals, the first wins."""
    measured = [worker.pace.token_s for worker in (*decode, *prefill) if worker.pace.token_s]
    usual_s = statistics.median(measured) if measured else _UNMEASURED_TOKEN_S
    suppliers = {} if split is Split.NEVER else _quickest(demand, prefill, usual_s)
    options = [_weigh(demand, split, worker, suppliers.get(worker.fingerprint), usual_s) for worker in decode]
    _, _, worker, reason, has = min(options, key=lambda option: option[:2])

    _, supplier, supplier_has = suppliers[worker.fingerprint] if reason in _OFFERED else (0, None, 0)
    wait_s = max(_wait_s(worker), _wait_s(supplier) if supplier and reason is Reason.SPLIT else 0)
    last_priority = worker.load.last_priority
    passes_the_queue = last_priority is not None and demand.priority < last_priority
    return Placement(worker, reason, 0 if passes_the_queue else wait_s, has, supplier, supplier_has)


class Pledge:
    """Counts a placement against its workers: the prompt until it is `filled`, and the sequences until they `end`."""

    def __init__(self, demand: Demand, placement: Placement[D, P]) -> None:
        decode, prefill = placement.decode, placement.prefill if placement.reason is Reason.SPLIT else None
        self._decode: WorkerView = decode
        self._sequences = demand.sequences
        local = 0 if prefill else demand.tokens - placement.decode_has * BLOCK_TOKENS
        self._work: list[tuple[WorkerView, Sequence[int], int]] = [(decode, demand.keys[placement.decode_has :], local)]
        if prefill:
            lacking = demand.keys[placement.prefill_has :]
            self._work.append((prefill, lacking, len(lacking) * BLOCK_TOKENS))
        decode.sequences.add(demand.sequences)
        for worker, keys, tokens in self._work:
            worker.expect(keys, tokens)

    def filled(self) -> None:
        while self._work:
            worker, keys, tokens = self._work.pop()
            worker.stop_expecting(keys, tokens)

    def end(self) -> None:
        self.filled()
        self._decode.sequences.add(-self._sequences)
        self._sequences = 0


def _quickest(demand: Demand, prefill: Sequence[P], usual_s: float) -> dict[str, tuple[float, P, int]]:
    """For each fingerprint: how soon the blocks can be ready, where, and how many are there already."""
    best: dict[str, tuple[float, P, int]] = {}
    for worker in prefill:
        has = worker.blocks_of(demand.keys)
        ready_s = (worker.backlog.value + (len(demand.keys) - has) * BLOCK_TOKENS) * (worker.pace.token_s or usual_s)
        if worker.fingerprint not in best or ready_s < best[worker.fingerprint][0]:
            best[worker.fingerprint] = (ready_s, worker, has)
    return best


def _weigh(
    demand: Demand, split: Split, worker: D, supplier: tuple[float, P, int] | None, usual_s: float
) -> tuple[bool, float, D, Reason, int]:
    """Whether the prompt would have to wait for room here, and its cost; then how it would be served."""
    has, pace, streams = worker.blocks_of(demand.keys), worker.pace, worker.sequences.value
    lacking, token_s = demand.tokens - has * BLOCK_TOKENS, pace.token_s or usual_s
    compute_s = lacking * token_s
    cost_s = compute_s * (1 + streams)
    if split is Split.NEVER:
        reason = Reason.SPLIT_OFF
    elif not supplier:
        reason = Reason.NO_PREFILL_WORKER
    elif demand.scored:
        reason = Reason.PROMPT_LOGPROBS
    elif len(demand.keys) - has < (least := min_transfer_blocks(split)):
        reason = Reason.SHORT_PROMPT if len(demand.keys) < least else Reason.CACHED
    else:
        transfer_s = max(lacking * pace.transfer_token_s, compute_s * _LEAST_TRANSFER_SHARE)
        split_s = supplier[0] + transfer_s + pace.step_s
        if split is Split.ALWAYS or split_s <= cost_s + compute_s * _LATER_STREAMS:
            reason, cost_s = Reason.SPLIT, split_s
        else:
            reason, cost_s = Reason.LOCAL_IS_FASTER, cost_s + compute_s * _LATER_STREAMS
    cost_s += (worker.backlog.value + streams * _ANSWER_TOKENS) * token_s + _room_wait_s(worker)
    full = streams >= worker.room.sequences or worker.load.held_blocks + blocks_for(lacking) > worker.room.blocks
    return full, cost_s, worker, reason, has


def _room_wait_s(worker: WorkerView) -> float:
    """Each sequence that ends lets in about one."""
    reported = worker.load.waiting / max(1, worker.load.running) if worker.load.crowded else 0
    return max(reported, worker.sequences.value / worker.room.sequences - 1) * worker.pace.stay_s


def _wait_s(worker: WorkerView) -> float:
    """Waiting for room and waiting for earlier prompts overlap."""
    return max(_room_wait_s(worker), worker.backlog.value * worker.pace.token_s)
