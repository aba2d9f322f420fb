"""What fits: the sizes that workers will choose, and the memory that they will take."""

from dataclasses import dataclass

from baton.bench.plan.hardware import Hardware
from baton.bench.plan.outline import Outline
from baton.core.blocks import BLOCK_TOKENS, blocks_for
from baton.core.errors import StartupError
from baton.core.layout import Shard
from baton.core.units import readable
from baton.engine import sizing
from baton.engine.config import EngineConfig
from baton.engine.conflicts import check_flags, check_gpu_dtype, check_parallel_sizes
from baton.engine.footprint import Footprint
from baton.engine.gpus import ranks_of
from baton.engine.model_loader import draft_config
from baton.engine.sizing import GpuMemory
from baton.engine.speculation.config import read_speculation
from baton.models.sharding import Sharding
from baton.models.spec import ModelSpec

# Python and its libraries, measured on Linux: the files that all processes map, and what each has of its own.
_LIBRARY_BYTES, _ROUTER_BYTES, _WORKER_BYTES = 108 << 20, 84 << 20, 196 << 20
_ROUTER_TOKEN_BYTES, _WORKER_TOKEN_BYTES = 760, 680  # for each token of the vocabulary
# Assumed. The first lies outside --gpu-memory-utilization.
_CUDA_CONTEXT_BYTES, _GRAPH_BYTES = 600 << 20, 512 << 20


@dataclass(frozen=True)
class Fit:
    """Bytes are those of one GPU, the fullest of a worker's; or on a CPU, of all that `baton serve` runs."""

    max_model_len: int
    blocks: int  # in each worker's pool
    weight_bytes: int
    adapter_bytes: int
    process_bytes: int
    step_bytes: int  # for the largest step
    block_bytes: int  # a host has each block once for each worker
    idle_bytes: int  # a host takes memory for steps and blocks only once they are used
    full_bytes: int

    def sequences(self, config: EngineConfig, tokens: int, shared: int = 0) -> int:
        """How many of this length a worker runs at once, if they begin with the same `shared` tokens."""
        common = shared // BLOCK_TOKENS
        return min(config.max_num_seqs, (self.blocks - common) // (blocks_for(tokens) - common))


class Sizer:
    """For one model and its draft on one kind of hardware, under any other settings."""

    def __init__(self, config: EngineConfig, hardware: Hardware) -> None:
        self.hardware = hardware
        check_flags(config)
        self.model = Outline(config)
        check_parallel_sizes(self.model.spec, config.tensor_parallel_size, config.pipeline_parallel_size)
        if hardware.is_gpu:
            check_gpu_dtype(self.model.spec, config.dtype)
        speculation = read_speculation(config.speculative_config)
        small = draft_config(config, speculation) if speculation and speculation.model else None
        self._draft = (Outline(small), small.quantization) if small else None

    def _needs(self, config: EngineConfig, shard: Shard) -> Footprint:
        parts = [(self.model, config.quantization, shard)]
        if self._draft and not shard.rank:  # the leader runs all of it
            parts.append((*self._draft, Shard()))
        specs = [Sharding(model.spec, own).spec for model, _, own in parts]
        return Footprint.of(
            config, specs, lambda size: sum(model.weight_bytes(how, size, own) for model, how, own in parts)
        )

    def process_bytes(self, processes: int) -> int:
        """Of a router and this many workers' ranks, without the model."""
        tokens = self.model.spec.vocab_size
        router, worker = _ROUTER_BYTES + tokens * _ROUTER_TOKEN_BYTES, _WORKER_BYTES + tokens * _WORKER_TOKEN_BYTES
        return _LIBRARY_BYTES + router + processes * worker

    def fit(self, config: EngineConfig, decode: int, prefill: int) -> Fit:
        """Raises the StartupError that a worker would."""
        shards = Shard(config.tensor_parallel_size, config.pipeline_parallel_size).all_ranks()
        # The ranks of a stage are alike, but for the leader.
        ranks = [self._needs(config, shards[shard.rank - shard.index + min(1, shard.index)]) for shard in shards]
        if self.hardware.is_gpu:
            fit = self._on_gpu(config, ranks, makes_tokens=True)
            if prefill:  # whose steps are longer
                self._on_gpu(config, ranks, makes_tokens=False)
            return fit
        return self._on_host(config, ranks, decode, prefill)

    def _on_gpu(self, config: EngineConfig, ranks: list[Footprint], makes_tokens: bool) -> Fit:
        total, spec = self.hardware.memory_bytes, self.model.spec
        step = _step_bytes(config, spec, True, makes_tokens) + (0 if config.enforce_eager else _GRAPH_BYTES)
        sizes = [needs.fit_gpu(GpuMemory(total, total - _CUDA_CONTEXT_BYTES, 0), step) for needs in ranks]
        least = sizing.least(sizes)
        own = ranks[[each.blocks for each in sizes].index(least.blocks)]
        parts = (own.weight_bytes, own.adapter_bytes, _CUDA_CONTEXT_BYTES, step)
        taken = sum(parts) + least.blocks * own.block_bytes
        return Fit(least.max_model_len, least.blocks, *parts, own.block_bytes, taken, taken)

    def _on_host(self, config: EngineConfig, ranks: list[Footprint], decode: int, prefill: int) -> Fit:
        spec, workers = self.model.spec, decode + prefill
        processes, one_copy = workers * len(ranks), len(ranks) == 1 and config.kernels != "reference"
        own = self.process_bytes(processes)
        free = max(0, self.hardware.memory_bytes - own)  # a worker looks once its libraries are loaded
        try:
            sizes = sizing.least([needs.fit_host(free, processes, one_copy) for needs in ranks])
        except StartupError as refusal:
            raise StartupError(f"beside Python and its libraries ({readable(own)}), {refusal}") from refusal
        own += processes * len({layer.rope for layer in spec.layers} - {None}) * sizes.max_model_len * spec.head_dim * 4
        weights = sum(needs.weight_bytes for needs in ranks) * (1 if one_copy else workers)
        adapters = workers * sum(needs.adapter_bytes for needs in ranks)
        block = workers * sum(needs.block_bytes for needs in ranks)
        step = decode * _step_bytes(config, spec, False, True) + prefill * _step_bytes(config, spec, False, False)
        step *= ranks_of(config)
        full = weights + adapters + own + step + sizes.blocks * block
        return Fit(sizes.max_model_len, sizes.blocks, weights, adapters, own, step, block, weights + own, full)


def _step_bytes(config: EngineConfig, spec: ModelSpec, on_gpu: bool, makes_tokens: bool) -> int:
    """One layer's activations, whose memory the others use again, and the logits in float32."""
    rows, queries = sizing.step_tokens(config, on_gpu, makes_tokens), spec.heads * spec.head_dim
    attention = 3 * queries + 2 * spec.kv_heads * spec.head_dim
    mlp = max(layer.mlp_size * (spec.active_experts if layer.experts else 1) for layer in spec.layers)
    width = (4 + 2 * spec.active_experts) * spec.hidden_size
    width += (attention + (2 + spec.gated) * mlp) // config.tensor_parallel_size
    logits = min(rows, config.max_num_seqs) * spec.vocab_size if makes_tokens else 0
    return rows * width * (2 if on_gpu and config.dtype != "float32" else 4) + 4 * logits
