"""Builds an engine from a worker's settings."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from baton.core.blocks import BLOCK_TOKENS
from baton.core.identity import ModelIdentity
from baton.core.units import readable
from baton.engine import devices, heap, host, sizing
from baton.engine.adapters import AdapterCache
from baton.engine.backends import choose_kernels
from baton.engine.config import EngineConfig
from baton.engine.conflicts import check_draft_positions, check_flags
from baton.engine.footprint import Footprint
from baton.engine.grammars import GrammarCompiler
from baton.engine.loop import Engine
from baton.engine.model_loader import ModelLoader
from baton.engine.ranks.steps import Follower
from baton.engine.ranks.world import World
from baton.engine.speculation.config import read_speculation
from baton.engine.speculation.draft import DraftPool
from baton.engine.store import PoolStore
from baton.kernels.cpu import CpuKernels
from baton.kernels.protocol import Kernels
from baton.kernels.shared_memory import SharedMemory
from baton.models.spec import ModelSpec
from baton.models.tokenizer import read_eos_tokens, vocabulary_digest

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedEngine:
    engine: Engine
    store: PoolStore
    identity: ModelIdentity
    grammars: GrammarCompiler
    adapters: AdapterCache
    draft: DraftPool | None


@dataclass(frozen=True)
class LoadedRank:
    """Of any rank but the leader."""

    follower: Follower
    store: PoolStore
    identity: ModelIdentity


def load_engine(
    config: EngineConfig, shared: SharedMemory, makes_tokens: bool, world: World | None = None
) -> LoadedEngine:
    """With `makes_tokens` false the engine only computes KV."""
    ready = _Ready(config, shared, makes_tokens, world)
    target, built, length = ready.target, ready.blueprint.build(ready.sizes), ready.sizes.max_model_len
    ready.announce(built.store)
    eos_tokens = read_eos_tokens(target.folder, target.model, target.tokenizer)
    grammars = GrammarCompiler(target.tokenizer, target.model.spec.vocab_size, eos_tokens)
    # A draft may be the target's own weights, and its KV still differs, since it applies no adapter.
    draft = DraftPool(f"draft-{ready.draft.fingerprint(length)}", *built.draft) if ready.draft and built.draft else None
    return LoadedEngine(
        built.engine, built.store, ready.identity(), grammars, AdapterCache(config, target.model), draft
    )


def load_rank(config: EngineConfig, shared: SharedMemory, makes_tokens: bool, world: World) -> LoadedRank:
    """While the leader is in `load_engine`."""
    ready = _Ready(config, shared, makes_tokens, world)
    runner, store = ready.blueprint.local_runner(ready.sizes)
    return LoadedRank(Follower(runner, world), store, ready.identity())


class _Ready:
    """Weights that are in place, and the sizes that fit beside them."""

    def __init__(self, config: EngineConfig, shared: SharedMemory, makes_tokens: bool, world: World | None) -> None:
        check_flags(config)
        speculation = read_speculation(config.speculative_config)
        self.target = target = ModelLoader(config, world)
        # A draft is small, so the leader runs all of it.
        small = (
            target.draft(speculation)
            if speculation and speculation.model and not (world and world.shard.rank)
            else None
        )
        models = [target, small] if small else [target]
        kernels, self._kernels_name = choose_kernels(config, config.threads or host.usable_cores(), shared)
        one_copy = isinstance(kernels, CpuKernels) and not world
        # First from the configs alone, so that a model which is too big is refused before it is downloaded.
        _estimate(models, kernels, shared, one_copy, ModelLoader.least_weight_bytes)
        estimate = _least(_estimate(models, kernels, shared, one_copy, ModelLoader.weight_bytes), world)
        if small:
            check_draft_positions(small.model.spec, estimate.max_model_len)
        # All workers must place the same weights in shared memory, up to the target's head.
        self.draft = small.load(kernels, shared, makes_tokens=True) if small else None
        self._loaded = target.load(kernels, shared, makes_tokens)
        heap.return_free_memory()
        if kernels.device.type == "cuda" and shared.index == 0:
            log.info("compiling and capturing kernels, which takes longest the first time")
        self.blueprint = replace(self._loaded.blueprint, draft=self.draft.blueprint if self.draft else None)
        if world:  # this also waits for the slowest to load, which NCCL's first call would do only for minutes
            limits = (self.blueprint.max_step_tokens, self.blueprint.max_samples)
            world.check_same({"the kernels' numerics": kernels.numerics, "a step's limits": limits})
        self.sizes = _least(self.blueprint.profile(estimate), world)

    def identity(self) -> ModelIdentity:
        config, kernels, ranks = self.blueprint.config, self.blueprint.kernels, self.blueprint.ranks
        return ModelIdentity(
            fingerprint=self._loaded.fingerprint(self.sizes.max_model_len),
            vocabulary_digest=vocabulary_digest(self.target.vocabulary),
            numerics=kernels.numerics + (f"-tp{ranks.world.shard.tensor}" if ranks and ranks.division.sums else ""),
            exact=kernels.exact,
            vocab_size=self.blueprint.spec.vocab_size,
            max_model_len=self.sizes.max_model_len,
            max_lora_rank=config.max_lora_rank if config.enable_lora else 0,
        )

    def announce(self, store: PoolStore) -> None:
        config, speculation, blocks = self.blueprint.config, self.blueprint.speculation, self.sizes.blocks
        _explain_context(config, self.blueprint.spec, self.sizes.max_model_len)
        kept = " and ".join(f"int{bits}" for bits in sorted(self.target.files.bits))
        log.info(
            "loaded %s: %s weights, %s, %sKV cache for %d tokens (up to %s%s)%s",
            *(config.model, kept or str(self._loaded.dtype).removeprefix("torch."), self._kernels_name),
            *("int8 " * store.cache.shape.scaled, blocks * BLOCK_TOKENS, readable(blocks * store.block_bytes)),
            " a rank" if self.blueprint.ranks else "",
            f", guessing with {speculation.model or 'n-grams'}" if speculation else "",
        )


def _least(sizes: sizing.Sizes, world: World | None) -> sizing.Sizes:
    return sizing.least(world.all_gather_object(sizes)) if world else sizes


def _estimate(
    models: Sequence[ModelLoader],
    kernels: Kernels,
    shared: SharedMemory,
    one_copy: bool,
    weigh: Callable[[ModelLoader, int], int],
) -> sizing.Sizes:
    """The first of `models` is the one that is served. With `one_copy`, the host's workers share their weights."""
    needs = Footprint.of(
        models[0].config, [each.own_spec for each in models], lambda size: sum(weigh(each, size) for each in models)
    )
    if memory := devices.gpu_memory(kernels.device):
        return needs.fit_gpu(memory)
    # As it was when the first worker started, or one that is restarted would get a smaller pool each time.
    free_bytes = int.from_bytes(shared.agree(lambda: host.available_bytes().to_bytes(16)))
    return needs.fit_host(free_bytes, shared.workers, one_copy)


def _explain_context(config: EngineConfig, spec: ModelSpec, length: int) -> None:
    if not config.max_model_len and length < spec.max_positions:
        log.warning("the context is cut from %d to %d tokens, to fit the KV cache", spec.max_positions, length)
    if (rope := spec.layers[0].rope) and 0 < rope.short_context < length:
        log.info("LongRoPE uses its long factors; --max-model-len %d selects the short ones", rope.short_context)
