"""Fits the pool and the context length to the memory there is."""

from collections.abc import Sequence
from dataclasses import dataclass

from baton.core.blocks import BLOCK_TOKENS, blocks_for
from baton.core.errors import StartupError
from baton.core.units import readable
from baton.engine.config import EngineConfig

# Of the memory left beside the weights. The rest is for activations, the other services and the system.
_POOL_SHARE = 0.5
_GPU_HEADROOM = 512 << 20  # left free, for what the driver allocates later
WITH_A_STEP = "the weights and the largest step (--max-num-batched-tokens, --max-num-seqs)"


@dataclass(frozen=True)
class Sizes:
    blocks: int
    max_model_len: int


@dataclass(frozen=True)
class GpuMemory:
    """In bytes."""

    total: int
    within_reach: int  # free, or this worker's already
    peak: int  # the most that this worker has held


def least(everyone: Sequence[Sizes]) -> Sizes:
    """Ranks use the same block ids, so all get the smallest pool."""
    return Sizes(min(each.blocks for each in everyone), min(each.max_model_len for each in everyone))


def step_tokens(config: EngineConfig, on_gpu: bool, makes_tokens: bool) -> int:
    """Long steps use a GPU better, and only hold up tokens on a worker that makes any."""
    return config.max_num_batched_tokens or ((2048 if makes_tokens else 8192) if on_gpu else 256)


def fit(
    config: EngineConfig,
    max_positions: int,
    block_bytes: int,
    weight_bytes: int,
    free_bytes: int,
    workers: int,
    needs: str = "the weights",
) -> Sizes:
    """`free_bytes` of the host must hold the weights once, and a pool for each of `workers`."""
    spare = (free_bytes - weight_bytes) // workers
    if spare * _POOL_SHARE < block_bytes:
        raise StartupError(
            f"{needs} need {readable(weight_bytes)} and only {readable(free_bytes)} of memory is free; "
            "free some, or serve a smaller model"
        )
    room = max(int(spare * _POOL_SHARE), min(spare, blocks_for(config.max_model_len or 0) * block_bytes))
    return _fill(config, max_positions, block_bytes, room, spare, "give the cache more memory")


def fit_gpu(
    config: EngineConfig, max_positions: int, block_bytes: int, needs: str, needed_bytes: int, memory: GpuMemory
) -> Sizes:
    """The pool gets what `needs` leave of the worker's share, or of the free memory if that is less."""
    reach, share = max(0, memory.within_reach - _GPU_HEADROOM), int(config.gpu_share * memory.total)
    by_share = share < reach and config.kv_cache_memory_bytes is None
    allowed = share if by_share else reach
    way_out = "raise --gpu-memory-utilization" if by_share else "free the GPU of other programs"
    if needed_bytes + block_bytes > allowed:
        way_out = "serve a smaller model" if needed_bytes > memory.total else f"{way_out}, or serve a smaller model"
        raise StartupError(
            f"{needs} need {readable(needed_bytes)}, and this worker can have {readable(allowed)} of its GPU's "
            f"{readable(memory.total)}; {way_out}"
        )
    return _fill(config, max_positions, block_bytes, allowed - needed_bytes, allowed - needed_bytes, way_out)


def _fill(config: EngineConfig, max_positions: int, block_bytes: int, room: int, spare: int, way_out: str) -> Sizes:
    """The pool takes `room`, or what the flags say, up to `spare`."""
    length = config.max_model_len
    if length and length > max_positions:
        raise StartupError(f"--max-model-len is {length}, but this model has only {max_positions} positions")
    if config.kv_cache_memory_bytes is not None:
        room, way_out = config.kv_cache_memory_bytes, "raise --kv-cache-memory-bytes"
        if room > spare:
            raise StartupError(
                f"--kv-cache-memory-bytes is {readable(room)}, but beside the weights only {readable(spare)} is free "
                "for each worker; lower it"
            )
        if room < block_bytes:
            raise StartupError(f"--kv-cache-memory-bytes holds no block; raise it to at least {block_bytes}")

    blocks = room // block_bytes
    capacity = blocks * BLOCK_TOKENS
    if length and length > capacity:
        raise StartupError(
            f"--max-model-len {length} needs {readable(blocks_for(length) * block_bytes)} of KV cache and there is "
            f"{readable(blocks * block_bytes)}; lower it to {capacity}, or {way_out}"
        )
    return Sizes(blocks, min(length or max_positions, capacity))
