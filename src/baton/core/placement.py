"""Chooses the workers for a prompt: those where it costs least, in seconds of its own and of other requests."""

import enum
import statistics
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from baton.core.blocks import BLOCK_TOKENS, blocks_for
from baton.core.pace import Pace
from baton.core.worker_view import WorkerView

D = TypeVar("D", bound=WorkerView)
P = TypeVar("P", bound=WorkerView)

# Under `auto`, fewer uncached blocks than this are computed by the decode worker: they delay its streams by about
# one step of a full batch, and save the request a queue and a transfer.
AUTO_MIN_BLOCKS = 4
# Computing a prompt also holds up requests that have not arrived yet. This many are assumed.
_LATER_REQUESTS = 2
# Sharing a worker with one more sequence costs about a token's work in each step of an answer this long.
_ANSWER_TOKENS = 128
# Giving an adapter a slot means reading it, and may take the slot from another. It counts as this many tokens' work.
_ADAPTER_TOKENS = 512
# A transfer that hides behind computing still takes room in a second pool. It counts as this share of computing.
_LEAST_TRANSFER_SHARE = 0.1
# A pace depends on the prompts that it was measured on, so it counts as usual unless it is this many times slower.
_PACE_NOISE = 2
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
    adapter: str = ""  # its digest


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
    keys, usual = array("Q", demand.keys), _usual_pace(decode, prefill)
    holdings, offers = _holdings(keys, decode), {}
    if prefill and split is not Split.NEVER:
        decode_has = max(pull for _, _, pull in holdings)
        offers = _best_offers(keys, demand.adapter, prefill, _usual_pace(prefill, decode), decode_has)

    def rank(holding: tuple[D, int, int]) -> tuple[bool, float]:
        worker, has, pull = holding
        cost_s, _ = _route(demand, split, worker, pull, offers.get(worker.fingerprint), usual)
        return _is_full(demand, worker, has), cost_s

    worker, has, _ = min(_contenders(demand, holdings, usual), key=rank)
    offer = offers.get(worker.fingerprint)
    _, reason = _route(demand, split, worker, has, offer, usual)
    wait_s = max(_wait_s(worker, demand.adapter), _wait_s(offer.worker) if offer and reason is Reason.SPLIT else 0)
    if worker.load.last_priority is not None and demand.priority < worker.load.last_priority:
        wait_s = 0  # it passes the queue
    if offer and reason in _OFFERED:
        return Placement(worker, reason, wait_s, has, offer.worker, offer.has)
    return Placement(worker, reason, wait_s, has)


class Reservation:
    """Counts a placement against its workers: the prompt until it is `filled`, and the sequences until they `end`."""

    def __init__(self, demand: Demand, placement: Placement[D, P]) -> None:
        decode, prefill = placement.decode, placement.prefill if placement.reason is Reason.SPLIT else None
        self._decode: WorkerView = decode
        self._sequences = demand.sequences
        self._keys = array("Q", demand.keys)
        self._adapter = demand.adapter
        local = 0 if prefill else demand.tokens - placement.decode_has * BLOCK_TOKENS
        self._work: list[tuple[WorkerView, int]] = [(decode, local)]
        decode.sequences.add(demand.sequences)
        decode.expect(self._keys, placement.decode_has, local)
        if prefill:
            remote = (len(demand.keys) - placement.prefill_has) * BLOCK_TOKENS
            self._work.append((prefill, remote))
            prefill.expect(self._keys, placement.prefill_has, remote)
        for worker, _ in self._work if self._adapter else ():
            worker.use(self._adapter, 1)

    def filled(self) -> None:
        while self._work:
            worker, tokens = self._work.pop()
            worker.stop_expecting(self._keys, tokens)
            if self._adapter and worker is not self._decode:
                worker.use(self._adapter, -1)

    def shrink(self, sequences: int) -> None:
        """No more than this many are left."""
        self._decode.sequences.add(-(ended := max(0, self._sequences - sequences)))
        self._sequences -= ended
        if not sequences:
            self.filled()

    def end(self) -> None:
        self.shrink(0)
        if self._adapter:
            self._decode.use(self._adapter, -1)
            self._adapter = ""


@dataclass(frozen=True)
class _Offer(Generic[P]):
    worker: P
    has: int
    cost_s: float


def _holdings(keys: "array[int]", workers: Sequence[D]) -> list[tuple[D, int, int]]:
    """Each worker, how many of the blocks it has, and how many of those pull the prompt there."""
    holdings, has = [], 0
    for worker in workers:
        has = worker.blocks_of(keys, guess=has)  # most have the same system prompt, and no more
        holdings.append((worker, has, worker.pull(keys, has)))
    return holdings


def _contenders(demand: Demand, holdings: list[tuple[D, int, int]], usual: Pace) -> Iterator[tuple[D, int, int]]:
    """To save time: none can beat an earlier worker with room, the usual pace, the same holdings and no more load."""
    loads: dict[tuple[str, int, object], tuple[int, int]] = {}
    adapter = demand.adapter
    for worker, has, pull in holdings:
        kind = worker.fingerprint, pull, adapter and worker.lacks(adapter)
        streams, backlog = worker.sequences.value, worker.backlog.value
        if (earlier := loads.get(kind)) and earlier[0] <= streams and earlier[1] <= backlog:
            continue
        yield worker, has, pull
        slow_link = worker.pace.transfer_token_s > usual.transfer_token_s * _PACE_NOISE
        if not (slow_link or worker.pace.token_s > usual.token_s * _PACE_NOISE or _is_full(demand, worker, has)):
            loads[kind] = streams, backlog


def _best_offers(
    keys: "array[int]", adapter: str, prefill: Sequence[P], usual: Pace, decode_has: int
) -> dict[str, _Offer[P]]:
    """One for each fingerprint. It costs the time until the blocks are ready, and more if a decode worker has them."""
    best: dict[str, tuple[float, _Offer[P]]] = {}
    for worker, has, pull in _holdings(keys, prefill):
        block_s = BLOCK_TOKENS * _steadied(worker.pace.token_s, usual.token_s)
        queue_s = worker.backlog.value * (worker.pace.token_s or usual.token_s)
        rank = queue_s + (len(keys) - pull) * block_s * (1 + _LATER_REQUESTS)
        if adapter and worker.lacks(adapter):
            rank += _ADAPTER_TOKENS * usual.token_s
        if worker.fingerprint not in best or rank < best[worker.fingerprint][0]:
            blocks = len(keys) - has + max(0, decode_has - has) * _LATER_REQUESTS
            best[worker.fingerprint] = rank, _Offer(worker, has, queue_s + blocks * block_s)
    return {fingerprint: offer for fingerprint, (_, offer) in best.items()}


def _route(
    demand: Demand, split: Split, worker: WorkerView, has: int, offer: _Offer[P] | None, usual: Pace
) -> tuple[float, Reason]:
    """What the prompt costs with this decode worker, and how it would be served."""
    pace, streams, lacking = worker.pace, worker.sequences.value, demand.tokens - has * BLOCK_TOKENS
    token_s = _steadied(pace.token_s, usual.token_s)
    work = worker.backlog.value + streams * _ANSWER_TOKENS
    if demand.adapter and worker.lacks(demand.adapter):
        work += _ADAPTER_TOKENS
    load_s = work * token_s + _room_wait_s(worker, demand.adapter)
    local_s = load_s + lacking * token_s * (1 + streams + _LATER_REQUESTS)
    if not offer:
        return local_s, Reason.SPLIT_OFF if split is Split.NEVER else Reason.NO_PREFILL_WORKER
    if demand.scored:
        return local_s, Reason.PROMPT_LOGPROBS
    if len(demand.keys) - has < (least := min_transfer_blocks(split)):
        return local_s, Reason.SHORT_PROMPT if len(demand.keys) < least else Reason.CACHED
    transfer_token_s = max(_steadied(pace.transfer_token_s, usual.transfer_token_s), token_s * _LEAST_TRANSFER_SHARE)
    split_s = load_s + offer.cost_s + lacking * transfer_token_s + usual.step_s
    if split_s <= local_s or split is Split.ALWAYS:
        return split_s, Reason.SPLIT
    return local_s, Reason.LOCAL_IS_FASTER


def _usual_pace(peers: Sequence[WorkerView], others: Sequence[WorkerView]) -> Pace:
    paces = [worker.pace for worker in peers]
    token_s = _median([pace.token_s for pace in paces]) or _median([worker.pace.token_s for worker in others])
    return Pace(
        token_s=token_s or _UNMEASURED_TOKEN_S,
        step_s=_median([pace.step_s for pace in paces]),
        transfer_token_s=_median([pace.transfer_token_s for pace in paces]),
    )


def _median(seconds: list[float]) -> float:
    """Of those that were measured."""
    return statistics.median_low(list(filter(None, seconds)) or [0])


def _steadied(own_s: float, usual_s: float) -> float:
    """One that looked faster would get every prompt of an idle fleet. If it is, its shorter queue will earn it more."""
    return own_s if own_s > usual_s * _PACE_NOISE else usual_s


def _is_full(demand: Demand, worker: WorkerView, has: int) -> bool:
    blocks = worker.load.held_blocks + blocks_for(demand.tokens) - has
    crowded = worker.load.crowded or (demand.adapter != "" and worker.slots_short(demand.adapter) > 0)
    return crowded or worker.sequences.value >= worker.capacity.sequences or blocks > worker.capacity.blocks


def _room_wait_s(worker: WorkerView, adapter: str) -> float:
    """Each sequence that ends lets in about one."""
    reported = worker.load.waiting / max(1, worker.load.running) if worker.load.crowded else 0
    for_slot = worker.slots_short(adapter) / max(1, worker.capacity.adapters) if adapter else 0
    return max(reported, for_slot, worker.sequences.value / worker.capacity.sequences - 1) * worker.pace.stay_s


def _wait_s(worker: WorkerView, adapter: str = "") -> float:
    """Waiting for room and waiting for earlier prompts overlap."""
    return max(_room_wait_s(worker, adapter), worker.least_backlog() * worker.pace.token_s)
