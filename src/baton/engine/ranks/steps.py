"""Has every rank compute the leader's steps."""

from concurrent.futures import Future
from dataclasses import replace
from typing import Any

import torch

from baton.core.adapters import Adapter
from baton.core.layout import Shard
from baton.core.step import Step, StepResult
from baton.engine.ranks.messages import decode, encode
from baton.engine.ranks.world import World
from baton.engine.runner import Runner
from baton.engine.threads import start_thread
from baton.models.adapter_weights import AdapterWeights
from baton.models.cuts import cut_adapter
from baton.models.sharding import Sharding


class Leader:
    """See `Runner`. With a step for each stage in flight, all are busy."""

    def __init__(self, runner: Runner, world: World, division: Sharding, factor_dtype: torch.dtype) -> None:
        self.depth = world.shard.pipeline
        self._runner = runner
        self._world = world
        self._shards = world.shard.all_ranks()
        self._division = division
        self._factor_dtype = factor_dtype
        self._sent: dict[int, str] = {}  # by adapter slot: the digest of what the ranks were last sent for it

    def submit(self, step: Step) -> Future[StepResult]:
        leader, *followers = self._shards
        rows = (step.token_ids, step.positions, step.table_starts, step.adapter_slots)
        posted: list[Any] = []
        for shard in reversed(followers):  # the first stage first
            # They compute logits, and leave the choice of tokens to the leader.
            samples = step.sample_rows if shard.is_last else step.sample_rows[:0]
            theirs = Step(*rows, self._adapters(step, shard), step.block_tables, samples)
            posted += self._world.post(encode(theirs), shard.rank)
        future = self._runner.submit(replace(step, adapters=self._adapters(step, leader)))
        self._sent |= {slot: adapter.ref.digest for slot, adapter in step.adapters.items()}
        future.add_done_callback(lambda _: future.exception() or [message.wait() for message in posted])
        return future

    def close(self) -> None:
        self._runner.close()
        for rank in range(1, self._world.shard.ranks):
            for message in self._world.post(encode(None), rank):
                message.wait()

    def _adapters(self, step: Step, shard: Shard) -> dict[int, Adapter]:
        """Only the leader reads adapters. A rank gets its part when a slot changes, and otherwise just the name."""

        def part(slot: int, adapter: Adapter) -> Adapter:
            assert isinstance(adapter, AdapterWeights)
            if self._sent.get(slot) == adapter.ref.digest:
                return AdapterWeights(adapter.ref, {})
            return cut_adapter(adapter, replace(self._division, shard=shard), self._factor_dtype)

        return {slot: part(slot, adapter) for slot, adapter in step.adapters.items()}


class Follower:
    def __init__(self, runner: Runner, world: World) -> None:
        self._runner = runner
        self._world = world

    def start(self) -> Future[None]:
        """The future ends when the leader has closed its runner, and carries any crash."""
        return start_thread("baton-follower", self._run)

    def _run(self) -> None:
        while step := decode(self._world.next_message()):
            self._runner.submit(step).result()
