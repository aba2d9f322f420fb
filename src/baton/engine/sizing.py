"""Fits the pool and the context length to the memory there is."""

from dataclasses import dataclass

from baton.core.blocks import BLOCK_TOKENS, blocks_for
from baton.core.errors import StartupError
from baton.engine.config import EngineConfig

# Of the memory left beside the weights. The rest is for activations, the other services and the system.
_POOL_SHARE = 0.5


@dataclass(frozen=True)
class Sizes:
    blocks: int
    max_model_len: int


def readable(size: float) -> str:
    unit, name = next((pair for pair in ((2**30, "GiB"), (2**20, "MiB")) if size >= pair[0]), (2**10, "KiB"))
    return f"{size / unit:.1f} {name}"


def fit(
    config: EngineConfig, max_positions: int, block_bytes: int, weight_bytes: int, free_bytes: int, workers: int
) -> Sizes:
    """`free_bytes` must hold the weights once, and a pool for each of `workers`."""
    if config.max_model_len and config.max_model_len > max_positions:
        raise StartupError(
            f"--max-model-len is {config.max_model_len}, but this model has only {max_positions} positions"
        )
    spare = (free_bytes - weight_bytes) // workers
    if spare * _POOL_SHARE < block_bytes:
        raise StartupError(
            f"the weights need {readable(weight_bytes)} and only {readable(free_bytes)} of memory is free; "
            "free some, or serve a smaller model"
        )
    wanted_len = config.max_model_len or max_positions
    if config.kv_cache_memory_bytes is None:
        room = max(spare * _POOL_SHARE, min(spare, blocks_for(config.max_model_len or 0) * block_bytes))
        blocks = int(room // block_bytes)
    elif config.kv_cache_memory_bytes > spare:
        raise StartupError(
            f"--kv-cache-memory-bytes is {readable(config.kv_cache_memory_bytes)}, but beside the weights only "
            f"{readable(spare)} is free for each worker; lower it"
        )
    elif not (blocks := config.kv_cache_memory_bytes // block_bytes):
        raise StartupError(f"--kv-cache-memory-bytes holds no block; raise it to at least {block_bytes}")

    capacity = blocks * BLOCK_TOKENS
    if config.max_model_len and config.max_model_len > capacity:
        raise StartupError(
            f"--max-model-len {wanted_len} needs {readable(blocks_for(wanted_len) * block_bytes)} of KV cache and "
            f"there is {readable(blocks * block_bytes)}; lower it to {capacity}, or give the cache more memory"
        )
    return Sizes(blocks, min(wanted_len, capacity))
