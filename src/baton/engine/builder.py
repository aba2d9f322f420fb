"""From weights that are in place to a warm engine. It needs no file, tokenizer or service."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from baton.core.blocks import BLOCK_TOKENS, blocks_for
from baton.core.errors import StartupError
from baton.core.layout import Shard
from baton.core.scheduler import Scheduler, SchedulerConfig
from baton.engine import devices, sizing
from baton.engine.config import EngineConfig
from baton.engine.forward import ForwardPasses
from baton.engine.input_batch import InputBatch
from baton.engine.logits_processor import LogitsProcessor
from baton.engine.loop import Engine
from baton.engine.ranks.decoder import RankDecoder
from baton.engine.ranks.steps import Leader
from baton.engine.ranks.world import World
from baton.engine.runner import LocalRunner, Runner
from baton.engine.sizing import Sizes
from baton.engine.speculation.config import SpeculationConfig, read_speculation
from baton.engine.speculation.cost_model import CostModel
from baton.engine.speculation.draft import Coverage, Drafter
from baton.engine.speculation.ngram import Lookup
from baton.engine.speculation.runner import Guesser, SpeculativeRunner
from baton.engine.store import PoolStore
from baton.kernels.protocol import Kernels, KvShape
from baton.models.adapter_memory import AdapterMemory
from baton.models.decoder import Decoder
from baton.models.sharding import Sharding
from baton.models.spec import ModelSpec
from baton.models.weights import Weights


def kv_shape(spec: ModelSpec, dtype: torch.dtype, kv_cache_dtype: str = "auto") -> KvShape:
    """`dtype` is what the flag's auto stands for."""
    dtype = torch.int8 if kv_cache_dtype == "int8" else dtype
    return KvShape(len(spec.layers), spec.kv_heads, BLOCK_TOKENS, spec.head_dim, dtype)


@contextlib.contextmanager
def naming_the_flag(needed_for: str, way_out: str) -> Iterator[None]:
    try:
        yield
    except (torch.OutOfMemoryError, MemoryError) as error:
        raise StartupError(f"there is not enough memory for {needed_for}; {way_out}") from error


class Ranks(NamedTuple):
    world: World
    division: Sharding


class Built(NamedTuple):
    engine: Engine
    store: PoolStore
    draft: tuple[PoolStore, Coverage] | None


@dataclass(frozen=True)
class EngineBuilder:
    config: EngineConfig
    spec: ModelSpec
    weights: Weights
    kernels: Kernels
    sampleable: int  # token ids from here on only pad the embedding table
    makes_tokens: bool = True  # or only KV
    draft: "EngineBuilder | None" = None
    ranks: Ranks | None = None  # if `weights` are one rank's part of the model

    @property
    def speculation(self) -> SpeculationConfig | None:
        """A worker that makes no tokens has a part in it only if there is a draft's KV to compute."""
        return read_speculation(self.config.speculative_config) if self.makes_tokens or self.draft else None

    @property
    def kv_shape(self) -> KvShape:
        return kv_shape(self._own_spec, self.kernels.cache_dtype(self.weights.dtype), self.config.kv_cache_dtype)

    @property
    def max_step_tokens(self) -> int:
        return sizing.step_tokens(self.config, self.kernels.device.type == "cuda", self.makes_tokens)

    @property
    def max_samples(self) -> int:
        """Each guess needs one, and beyond some hundred rows none pays."""
        sequences = self.config.max_num_seqs
        return min(self.max_step_tokens, max(sequences, min(256, sequences * (1 + self._most_guesses))))

    @property
    def _most_guesses(self) -> int:
        return self.speculation.num_speculative_tokens if self.speculation and self.makes_tokens else 0

    @property
    def _drafting(self) -> "EngineBuilder | None":
        """The draft, with the target's limits."""
        if not (draft := self.draft):
            return None
        config = replace(draft.config, max_num_batched_tokens=self.max_step_tokens)
        return replace(draft, config=config, sampleable=min(draft.sampleable, self.sampleable))

    @property
    def _shard(self) -> Shard:
        return self.ranks.world.shard if self.ranks else Shard()

    @property
    def _own_spec(self) -> ModelSpec:
        return self.ranks.division.spec if self.ranks else self.spec

    def profile(self, estimate: Sizes) -> Sizes:
        """On a GPU, try all but the pool, and give the pool what that leaves."""
        device = self.kernels.device
        if not devices.gpu_memory(device):
            return estimate
        devices.release_memory(device)
        trials = [each.local_runner(Sizes(1, estimate.max_model_len))[0] for each in (self, self._drafting) if each]
        while trials:
            trials.pop().close()
        memory = devices.gpu_memory(device)
        devices.release_memory(device)
        assert memory
        block_bytes = self.kv_shape.block_bytes + (self.draft.kv_shape.block_bytes if self.draft else 0)
        return sizing.fit_gpu(
            self.config, self.spec.max_positions, block_bytes, sizing.WITH_A_STEP, memory.peak, memory
        )

    def build(self, sizes: Sizes) -> Built:
        runner: Runner
        (runner, store), draft = self.local_runner(sizes), None
        if self.ranks:
            runner = Leader(runner, *self.ranks, self.kernels.cache_dtype(self.weights.dtype))
        if speculation := self.speculation:
            payoff, rows = CostModel(), self.max_step_tokens
            guesser: Guesser
            if small := self._drafting:
                drafting, draft_store = small.local_runner(sizes)
                draft = (draft_store, coverage := Coverage(sizes.blocks))
                guesser = Drafter(drafting, coverage, payoff, self._most_guesses, rows, small.spec.vocab_size)
            else:
                guesser = Lookup(speculation, payoff)
            runner = SpeculativeRunner(runner, guesser, payoff, rows, self.max_samples)
        limits = SchedulerConfig(
            *(sizes.blocks, self.config.max_num_seqs, self.max_step_tokens),
            max_adapters=self.config.max_loras,
            lookahead=self._most_guesses,
            stages=self._shard.pipeline,
        )
        return Built(Engine(Scheduler(limits), runner), store, draft)

    def local_runner(self, sizes: Sizes) -> tuple[LocalRunner, PoolStore]:
        """For what this process computes."""
        kernels, length, device, ranks = self.kernels, sizes.max_model_len, self.kernels.device, self.ranks
        store, slots, adapters = self._pool(sizes.blocks), self.config.max_loras if self.config.enable_lora else 0, None
        if slots:
            with naming_the_flag("the adapters", "lower --max-loras or --max-lora-rank"):
                adapters = AdapterMemory(self._own_spec, self.weights, kernels, slots, self.config.max_lora_rank)
        weights, samples = adapters.weights if adapters else self.weights, self.max_samples
        with naming_the_flag(
            f"a step of {self.max_step_tokens} tokens", "lower --max-num-batched-tokens or --max-num-seqs"
        ):
            decoder = (
                RankDecoder(*ranks, weights, kernels, length)
                if ranks
                else Decoder(self.spec.within(length), weights, kernels, length)
            )
            batch = InputBatch(self.max_step_tokens, samples, samples * blocks_for(length), device, slots)
            steered = 0 if self._shard.rank else length  # only the leader's tokens count
            steering = LogitsProcessor(samples if decoder.has_head else 0, steered, self.spec.vocab_size, device)
            passes = ForwardPasses(decoder, store.cache, batch, steering.edits, self.sampleable, adapters)
            # The CPU kernels use every core, so planning ahead would gain nothing and delay new requests.
            return LocalRunner(passes, steering, depth=2 if kernels.pads and not ranks else 1, halves=not ranks), store

    def _pool(self, blocks: int) -> PoolStore:
        by_share = self.kernels.device.type == "cuda" and not self.config.kv_cache_memory_bytes
        box = self._shard.box(len(self.spec.layers), self.spec.kv_heads)
        with naming_the_flag(
            "the KV cache", f"lower --{'gpu-memory-utilization' if by_share else 'kv-cache-memory-bytes'}"
        ):
            store = PoolStore(self.kernels, self.kernels.kv_cache(self.kv_shape, blocks), box.layers[0], box.heads[0])
            store.write([0], slice(0, 1), store.read([0], slice(0, 1)))  # a warm-up
        return store
