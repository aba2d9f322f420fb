"""The real scheduler and pool, over a fake model whose every token depends on every KV slot before it."""

import itertools
from collections import Counter, defaultdict, deque

from baton.core.blocks import BLOCK_TOKENS
from baton.core.request import AbortHandOff, Failed, Filled, HandOff, Token
from baton.core.scheduler import Scheduler, SchedulerConfig
from baton.core.step import DRAW, StepResult

VOCABULARY = 12


def true_kv(tokens):
    return list(itertools.accumulate(tokens, lambda before, token: hash((before, token)), initial=0))[1:]


def choose(kv, request):
    return hash((*kv, request.sampling.seed, request.choice)) % VOCABULARY


def solo_output(request):
    """The tokens that a request gets from the fake model when nothing is batched, cached or moved."""
    kv = true_kv(request.tokens)
    output = []
    while len(output) < request.max_tokens:
        token = choose(kv, request)
        output.append(token)
        if token in request.stop_tokens:
            break
        kv.append(hash((kv[-1], token)))
    return output


class Worker:
    """Steps write memory as late as they can, at commit, so a block that was freed too early is corrupted."""

    def __init__(self, blocks=64, max_sequences=8, max_step_tokens=64, **more):
        self.scheduler = Scheduler(SchedulerConfig(blocks, max_sequences, max_step_tokens, **more))
        self.max_step_tokens, self.max_sequences = max_step_tokens, max_sequences
        self.memory = [[None] * BLOCK_TOKENS for _ in range(blocks)]
        self.steps = deque()
        self.hand_offs = {}  # by request id: [event, blocks received]
        self.aborted = set()
        self.tokens, self.filled, self.refused = defaultdict(list), defaultdict(list), {}
        self.scored = defaultdict(list)
        self.ended = set()  # the ids of the requests that have finished or been refused
        self.counts = Counter()
        self._previous_tokens = []

    def output(self, request_id):
        return [event.token for event in self.tokens[request_id]]

    def plan(self):
        if step := self.scheduler.plan():
            assert len(step.token_ids) <= self.max_step_tokens and len(step.sample_rows) <= self.max_sequences
            self.steps.append(step)
            self.counts["rows"] += len(step.token_ids)
            self.counts["chained"] += min(step.token_ids) < 0
        self.collect()
        return step

    def commit(self):
        step = self.steps.popleft()

        def block_at(row, position):
            return self.memory[step.block_tables[step.table_starts[row] + position // BLOCK_TOKENS]]

        def context(row, length):
            slots = []
            for position in range(0, length, BLOCK_TOKENS):
                slots += block_at(row, position)
            return slots[:length]

        for row, (token, position) in enumerate(zip(step.token_ids, step.positions, strict=True)):
            before = block_at(row, position - 1)[(position - 1) % BLOCK_TOKENS] if position else 0
            known_token = token if token >= 0 else self._previous_tokens[~token]
            block_at(row, position)[position % BLOCK_TOKENS] = hash((before, known_token))
        contexts = [context(row, step.positions[row] + 1) for row in step.sample_rows]
        samples = zip(contexts, step.sample_requests, step.sample_targets, strict=True)
        self._previous_tokens = [choose(kv, request) if target == DRAW else target for kv, request, target in samples]
        logprobs = {sample: [(0, hash(tuple(kv)))] for sample, kv in enumerate(contexts)}
        self.scheduler.commit(step, StepResult(self._previous_tokens, logprobs))
        self.collect()

    def transfer_block(self, request_id):
        event, received = self.hand_offs[request_id]
        start = (event.first_block + received) * BLOCK_TOKENS
        self.memory[event.blocks[received]] = true_kv(event.tokens)[start : start + BLOCK_TOKENS]
        self.hand_offs[request_id][1] += 1
        if received + 1 == len(event.blocks):
            self.end_transfer(request_id)

    def end_transfer(self, request_id):
        event, received = self.hand_offs.pop(request_id)
        if received < len(event.blocks):
            self.memory[event.blocks[received]] = ["torn"] * BLOCK_TOKENS
            self.counts["broken"] += 1
        self.aborted.discard(request_id)
        self.scheduler.end_hand_off(request_id, received)
        self.collect()

    def collect(self):
        self.scheduler.admit()  # as the engine does after every call
        for event in self.scheduler.take_events():
            self.counts[type(event).__name__] += 1
            match event:
                case Token() if not (event.provenance or self.tokens[event.request_id]):
                    self.counts["scored"] += 1
                    self.scored[event.request_id].append(event)
                case Token():
                    self.tokens[event.request_id].append(event)
                    if event.finish:
                        self.ended.add(event.request_id)
                case Filled():
                    self.filled[event.request_id] += event.blocks
                case HandOff():
                    assert event.request_id not in self.hand_offs
                    self.hand_offs[event.request_id] = [event, 0]
                case AbortHandOff():
                    self.aborted.add(event.request_id)
                case Failed():
                    self.refused[event.request_id] = event.error
                    self.ended.add(event.request_id)

    def run(self):
        """Until nothing more happens. Hand-offs are left for the caller to move."""
        while self.steps or self.plan():
            self.commit()
