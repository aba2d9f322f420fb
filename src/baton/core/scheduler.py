"""Decides which sequences hold blocks, and takes in what steps and hand-offs have written to them.

There are no phases. A prompt chunk, a prefix hit, a hand-off and a return from preemption all leave a sequence with
fewer tokens computed than known. `planner.py` closes those gaps, and `turns.py` says who is next.
"""

import bisect
import itertools
from array import array
from collections import deque
from dataclasses import dataclass, replace

from baton.core.adapters import AdapterSlots
from baton.core.blocks import BLOCK_TOKENS, BlockPool, blocks_for
from baton.core.errors import Code, RequestError, overloaded
from baton.core.fair_queue import FairQueue, by_rank
from baton.core.request import (
    AbortHandOff,
    Admitted,
    Event,
    Failed,
    Filled,
    Goal,
    HandOff,
    Isolated,
    Load,
    Provenance,
    Request,
)
from baton.core.sequence import Sequence
from baton.core.step import Step, StepResult
from baton.core.step_planner import StepPlanner


@dataclass(frozen=True)
class SchedulerConfig:
    blocks: int
    max_sequences: int
    max_step_tokens: int
    max_waiting: int = 8192
    hand_off_share: float = 0.5  # of the pool, for blocks that are still on their way
    max_adapters: int = 0
    lookahead: int = 0  # how many tokens beyond the planned one a runner may yield for a sequence
    stages: int = 1  # of a pipeline, in which a step's tokens come too late for the next to take


class Scheduler:
    """Its caller plans steps, commits them in the same order, and collects `take_events()` after each call."""

    def __init__(self, config: SchedulerConfig) -> None:
        self._pool = BlockPool(config.blocks)
        self._adapters = AdapterSlots(config.max_adapters)
        self.config = config
        self._sequences: dict[int, Sequence] = {}
        self._turns = FairQueue(self._pool, config.max_sequences)  # has those that wait; they hold no blocks
        self._planner = StepPlanner(
            self._pool,
            self._turns,
            max_rows=config.max_step_tokens,
            max_samples=config.max_sequences,
            lookahead=config.lookahead,
            stages=config.stages,
        )
        self._admitted: list[Sequence] = []  # by rank
        self._leaving: set[Sequence] = set()  # ended or preempted, but something is still writing their blocks
        self._hand_offs: dict[int, Sequence] = {}  # by request id
        self._filling: dict[bytes, Sequence] = {}  # who will publish the block with this hash
        self._in_flight: deque[tuple[Step, list[Sequence]]] = deque()  # a sequence for each run
        self._share_is_full = False  # a hand-off waits for its share; later ones must not pass it, but the rest may
        self._slots_are_full = False  # likewise for a sequence whose adapter waits for a slot
        self._crowded = False
        self._reserved_for: int | None = None
        self._clearing = False
        self._arrivals = itertools.count()
        self._events: list[Event] = []
        self._preemptions = 0
        self._memory_retries = 0
        self._guessed = self._accepted = 0

    def load(self) -> Load:
        held = self._pool.size - self._pool.free
        filling = [s for s in self._admitted if len(s.tokens) - s.computed > 1]
        return Load(
            *(len(self._admitted), self._turns.waiting, held, self._preemptions, self._memory_retries),
            crowded=self._crowded and bool(self._turns.waiting),
            backlog_tokens=sum(len(s.tokens) - s.computed for s in filling if not s.arriving),
            last_priority=max((s.request.priority for s in filling[-1:] + self._turns.lasts()), default=None),
            adapters=self._adapters.resident,
            short_of_slots=self._slots_are_full and bool(self._turns.waiting),
            guessed_tokens=self._guessed,
            accepted_tokens=self._accepted,
        )

    def take_cache_changes(self) -> dict[int, bool]:
        return self._pool.take_changes()

    def take_events(self) -> list[Event]:
        events, self._events = self._events, []
        return events

    def add(self, request: Request) -> None:
        assert request.tokens and request.id not in self._sequences
        sequence = Sequence.of(request, next(self._arrivals))
        if (needed := blocks_for(sequence.final_length)) > self._pool.size:
            message = f"the request needs {needed} KV blocks, and the pool has only {self._pool.size}"
            self._events.append(Failed(request.id, RequestError(Code.FAILED_PRECONDITION, message)))
            return
        sequence.hash_blocks()
        self._sequences[request.id] = sequence
        self._turns.join(sequence)
        if self._turns.waiting > self.config.max_waiting:
            self._fail(self._turns.least_deserving(), overloaded("the worker's queue is full"))

    def isolate(self, request_id: int | None) -> None:
        """Send every sequence back to wait, and admit none but this request, until it is called with None."""
        self._reserved_for, self._clearing = request_id, request_id is not None
        for sequence in list(self._admitted) if self._clearing else ():
            self._evict(sequence)

    def cancel(self, request_id: int) -> None:
        """End a request, whatever it is doing. One that has already ended is left alone."""
        if sequence := self._sequences.get(request_id):
            self._end(sequence)

    def end_hand_off(self, request_id: int, received: int) -> None:
        """The copy has stopped, with the first `received` of its blocks whole."""
        sequence = self._hand_offs.pop(request_id)
        expected, sequence.arriving = sequence.arriving, 0
        self._advance(sequence, sequence.computed + received * BLOCK_TOKENS)
        sequence.planned = sequence.computed
        broken = received < expected and sequence not in self._leaving
        sequence.provenance = replace(sequence.provenance, transferred=received * BLOCK_TOKENS, broken=broken)
        if broken:
            sequence.source = None  # the rest is computed here
        self._writer_done(sequence)

    def admit(self) -> None:
        """Hand out blocks, to running sequences first. Called between plans, it starts hand-offs mid-step."""
        self._crowded = self._reserved_for is None
        if self._reserved_for is not None:
            self._admit_alone(self._reserved_for)
            return
        if not self._grow_all() or not all(sequence.ended for sequence in self._leaving):
            return  # a preemption is under way, and the blocks that it frees are spoken for
        self._share_is_full = self._slots_are_full = False
        eligible = (s for s in self._turns.in_turn(self._admitted) if not (self._slots_are_full and s.request.adapter))
        for sequence in itertools.islice(eligible, self.config.max_sequences):
            if len(self._admitted) == self.config.max_sequences and not self._turns.contested:
                break
            if sequence.awaited not in self._filling and not self._try_admit(sequence):
                if not self._leaving and (excess := self._turns.excess(sequence, self._admitted)):
                    self._preempt([excess])
                break
        else:
            self._crowded = self._share_is_full

    def plan(self) -> Step | None:
        """The next step, or None if there is nothing to compute just now."""
        self.admit()
        if not (planned := self._planner.plan(self._admitted, not (self._turns.waiting or self._leaving))):
            return None
        self._in_flight.append(planned)
        return planned[0]

    def commit(self, step: Step, result: StepResult) -> None:
        oldest, sequences = self._in_flight.popleft()
        assert step is oldest
        self._memory_retries += result.memory_retries
        self._guessed += result.guessed
        for index, (sequence, run) in enumerate(zip(sequences, step.chunks, strict=True)):
            if not sequence.ended:
                self._advance(sequence, run.end)
            for sample in result.kept[index] if result.kept else run.samples:
                if sequence.ended:
                    break
                if sequence.unreported > sequence.computed:  # the token before was guessed, so it has its KV
                    self._advance(sequence, sequence.unreported)
                    sequence.planned, self._accepted = sequence.computed, self._accepted + 1
                if error := result.errors.get(sample):
                    self._fail(sequence, error)
                    break
                self._events.append(token := sequence.report(result.tokens[sample], result.logprobs.get(sample, ())))
                if token.finish:
                    self._end(sequence)
            self._writer_done(sequence)

    def _admit_alone(self, request_id: int) -> None:
        if self._leaving or not self._grow_all():
            return
        if self._clearing:
            self._clearing = False
            self._events.append(Isolated(request_id))
        if (sequence := self._sequences.get(request_id)) and not sequence.blocks:
            self._share_is_full = self._slots_are_full = False
            self._try_admit(sequence)

    def _grow_all(self) -> bool:
        """Give each sequence a slot for its next token, preempting if need be. Says whether there was room to spare."""
        roomy = True
        for sequence in [s for s in self._admitted if s.planned == len(s.blocks) * BLOCK_TOKENS < s.final_length]:
            # Blocks of a leaving sequence come back within a step, which is cheaper than another preemption.
            while not self._pool.free and not self._leaving and sequence.blocks:
                self._preempt(self._turns.greediest(self._admitted))
                roomy = False
            if sequence.blocks and sequence not in self._leaving:  # it is still admitted
                grown = self._pool.acquire((), 1, sequence.request.tenant)
                sequence.blocks.extend(grown or ())
                roomy = roomy and grown is not None
        return roomy

    def _preempt(self, among: list[Sequence]) -> None:
        """Hand-offs give way before running sequences do, and the last in rank first."""
        self._preemptions += 1
        self._evict(max(among, key=lambda s: (s.arriving > 0, s.rank)))

    def _try_admit(self, sequence: Sequence) -> bool:
        """Reserve all of a sequence's blocks, or have it wait and let others pass. False if it must wait for room."""
        adapter = sequence.request.adapter_digest
        if adapter and (self._slots_are_full or not self._adapters.has_room_for(adapter)):
            self._slots_are_full = True
            return True
        reusable = sequence.hashes[: sequence.reusable_blocks]
        cached = self._pool.match(reusable)
        lacking = reusable[len(cached) :]
        if shared := list(itertools.takewhile(self._filling.__contains__, lacking)):
            sequence.awaited = shared[-1]
            return True

        source = sequence.source if sequence.source and len(lacking) >= max(1, sequence.source.min_blocks) else None
        on_their_way = sum(other.arriving for other in self._hand_offs.values())
        over_share = on_their_way and on_their_way + len(lacking) > self.config.hand_off_share * self._pool.size
        if source and (over_share or self._share_is_full):
            self._share_is_full = True
            self._slots_are_full |= bool(adapter)  # or others would take its slot meanwhile, and then its share
            return True
        if len(self._admitted) == self.config.max_sequences:
            return False
        blocks = self._pool.acquire(cached, blocks_for(len(sequence.tokens)) - len(cached), sequence.request.tenant)
        if blocks is None:
            return False

        self._turns.stop_waiting(sequence)
        bisect.insort(self._admitted, sequence, key=by_rank)
        sequence.blocks = array("i", blocks)
        if adapter:
            sequence.adapter_slot = self._adapters.acquire(adapter)
        sequence.computed = sequence.planned = len(cached) * BLOCK_TOKENS
        sequence.provenance = Provenance(cached=sequence.computed)
        for digest in lacking:
            self._filling.setdefault(digest, sequence)
        request = sequence.request
        self._events.append(Admitted(request.id))
        if source:
            sequence.writers += 1
            self._hand_offs[request.id], sequence.arriving = sequence, len(lacking)
            tokens, targets = sequence.tokens[: len(reusable) * BLOCK_TOKENS], blocks[len(cached) : len(reusable)]
            self._events.append(HandOff(request.id, source.address, tokens, len(cached), targets))
        if cached and request.goal is Goal.FILL_KV:
            self._events.append(Filled(request.id, cached))
        return True

    def _advance(self, sequence: Sequence, computed: int) -> None:
        """Record that KV is written up to here, and publish the blocks which that completes."""
        first, end = sequence.computed // BLOCK_TOKENS, computed // BLOCK_TOKENS
        sequence.computed = computed
        if first == end:
            return
        sequence.hash_blocks()
        for index in range(first, end):
            self._pool.publish(sequence.blocks[index], sequence.hashes[index])
            self._filling.pop(sequence.hashes[index], None)
        if sequence.request.goal is Goal.FILL_KV:
            self._events.append(Filled(sequence.request.id, sequence.blocks[first:end].tolist()))

    def _fail(self, sequence: Sequence, error: RequestError) -> None:
        self._events.append(Failed(sequence.request.id, error))
        self._end(sequence)

    def _end(self, sequence: Sequence) -> None:
        del self._sequences[sequence.request.id]
        sequence.ended = True
        if not sequence.blocks:
            self._turns.stop_waiting(sequence)
        elif sequence not in self._leaving:
            self._evict(sequence)
        self._turns.leave(sequence)

    def _evict(self, sequence: Sequence) -> None:
        self._admitted.remove(sequence)
        self._leaving.add(sequence)
        for digest in sequence.hashes[sequence.computed // BLOCK_TOKENS :]:
            if self._filling.get(digest) is sequence:
                del self._filling[digest]  # whoever waits for it takes over
        if sequence.arriving:
            self._events.append(AbortHandOff(sequence.request.id))
        if not sequence.writers:
            self._release(sequence)

    def _writer_done(self, sequence: Sequence) -> None:
        sequence.writers -= 1
        if not sequence.writers and sequence in self._leaving:
            self._release(sequence)

    def _release(self, sequence: Sequence) -> None:
        self._leaving.remove(sequence)
        self._pool.release(sequence.blocks)
        del sequence.blocks[:]
        if sequence.request.adapter:
            self._adapters.release(sequence.request.adapter_digest)
        if not sequence.ended:
            sequence.hash_blocks()
            self._turns.wait(sequence)
