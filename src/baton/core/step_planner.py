"""Fills a step with rows of the sequences that are admitted.

Each sequence has fewer tokens computed than known, and a step closes such gaps within its budget. Streams, which lack
one token, go first, so that prompts slow them down but never starve them.
"""

from baton.core.blocks import BLOCK_TOKENS, BlockPool, blocks_for
from baton.core.fair_queue import FairQueue
from baton.core.request import Goal
from baton.core.sequence import Sequence
from baton.core.step import DRAW, ScheduledChunk, Step

# A later, shorter prompt passes a long one, unless this many times their difference in length was computed in between.
_PATIENCE = 4


class StepPlanner:
    def __init__(
        self, pool: BlockPool, turns: FairQueue, *, max_rows: int, max_samples: int, lookahead: int, stages: int
    ) -> None:
        self._pool, self._turns = pool, turns
        self._max_rows, self._max_samples = max_rows, max_samples
        self._lookahead, self._stages = lookahead, stages
        self._steps = self._rows = 0  # planned so far

    def plan(self, admitted: list[Sequence], blocks_are_spare: bool) -> tuple[Step, list[Sequence]] | None:
        """A step, and the sequence of each of its runs. Room for guesses takes blocks only if they are spare."""
        streams, prompts = self._ready(admitted)
        self._turns.sort_for_step(streams, prompts)
        planned = streams[: min(self._max_rows, -(-len(admitted) // self._stages))]  # a step of them for each stage
        step = self._of_streams(planned, blocks_are_spare)
        self._turns.charge_streams(planned)
        for sequence in prompts:
            if len(step.token_ids) == self._max_rows or len(step.sample_rows) == self._max_samples:
                break
            self._add_chunk(step, sequence, blocks_are_spare)
            planned.append(sequence)
            self._turns.charge(sequence, len(step.chunks[-1].rows))
        if not planned:
            return None
        self._steps += 1
        self._rows += len(step.token_ids)
        return step, planned

    def _ready(self, admitted: list[Sequence]) -> tuple[list[Sequence], list[Sequence]]:
        """The streams, which lack one token and then draw the next, and the prompts, each in their order."""
        streams, prompts = list[Sequence](), list[Sequence]()
        previous_step = self._steps - 1 if self._stages == 1 else None
        for sequence in admitted:
            planned = sequence.planned
            if planned >= sequence.final_length or planned >= len(sequence.blocks) * BLOCK_TOKENS:
                continue
            if (lacking := len(sequence.tokens) - planned) <= 0:
                if sequence.last_step == previous_step:  # its token is being drawn, where the next step can take it
                    streams.append(sequence)
            elif not sequence.arriving:
                (streams if lacking == 1 and sequence.request.goal is Goal.GENERATE else prompts).append(sequence)
        for sequence in prompts:  # it never changes and the clock only runs on, so newcomers cannot pass for ever
            sequence.due = sequence.due or self._rows + _PATIENCE * (len(sequence.tokens) - sequence.planned)
        return streams, sorted(prompts, key=lambda sequence: (sequence.rank[:2], sequence.due))

    def _of_streams(self, streams: list[Sequence], blocks_are_spare: bool) -> Step:
        """What `_add_chunk` would make of them, several times quicker."""
        token_ids, runs = [], []
        for row, sequence in enumerate(streams):
            tokens, start, own = sequence.tokens, sequence.planned, range(row, row + 1)
            token_ids.append(tokens[start] if start < len(tokens) else ~sequence.last_sample)
            sequence.planned, sequence.last_step, sequence.last_sample = start + 1, self._steps, row
            sequence.writers += 1
            room = self._look_ahead(sequence, blocks_are_spare) if self._lookahead else 0
            runs.append(ScheduledChunk(sequence.request, tokens, start, own, own, room))
        return Step.of_draws(runs, token_ids, [s.blocks for s in streams], [s.adapter_slot for s in streams])

    def _add_chunk(self, step: Step, sequence: Sequence, blocks_are_spare: bool) -> None:
        request, tokens, start = sequence.request, sequence.tokens, sequence.planned
        first_row, first_sample, room = len(step.token_ids), len(step.sample_rows), 0
        # A row's logits tell of the token after it.
        first_wanted = max(start, sequence.unreported - 1) if request.goal is Goal.GENERATE else sequence.final_length
        end = min(len(tokens), start + self._max_rows - first_row, first_wanted + self._max_samples - first_sample)
        sequence.planned = end
        for position in range(first_wanted, end):
            target = request.tokens[position + 1] if position + 1 < len(request.tokens) else DRAW
            step.add_sample(first_row + position - start, request, target)
            if target == DRAW:
                sequence.last_step, sequence.last_sample = self._steps, len(step.sample_rows) - 1
                room = self._look_ahead(sequence, blocks_are_spare) if self._lookahead else 0
        step.add_rows(tokens[start:end], start, sequence.blocks, sequence.adapter_slot)
        if request.adapter:
            step.adapters[sequence.adapter_slot] = request.adapter
        sequence.writers += 1
        rows, samples = range(first_row, len(step.token_ids)), range(first_sample, len(step.sample_rows))
        step.chunks.append(ScheduledChunk(request, tokens, start, rows, samples, room))

    def _look_ahead(self, sequence: Sequence, blocks_are_spare: bool) -> int:
        """How many slots follow those planned."""
        wanted = min(sequence.planned + self._lookahead, sequence.final_length)
        if blocks_are_spare and (lacking := blocks_for(wanted) - len(sequence.blocks)) > 0:
            sequence.blocks.extend(self._pool.acquire((), lacking, sequence.request.tenant) or ())
        return min(wanted, len(sequence.blocks) * BLOCK_TOKENS) - sequence.planned
