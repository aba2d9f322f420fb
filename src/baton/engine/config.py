"""A worker's settings."""

from dataclasses import dataclass

from baton.models.source import ModelSource


@dataclass(frozen=True)
class EngineConfig(ModelSource):
    """Fields are named for their flags. None means: choose to suit the model and the machine."""

    dtype: str = "auto"
    kernels: str = "auto"
    threads: int | None = None
    max_model_len: int | None = None
    max_num_seqs: int = 256
    max_num_batched_tokens: int = 256
    kv_cache_memory_bytes: int | None = None
