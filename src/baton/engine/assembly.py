"""Builds an engine from a worker's settings."""

import logging
from dataclasses import dataclass

import torch
import xxhash
from tqdm import tqdm

from baton.core.blocks import BLOCK_TOKENS, blocks_for
from baton.core.errors import StartupError
from baton.core.identity import ModelIdentity
from baton.core.scheduler import Scheduler, SchedulerConfig
from baton.engine import host, sizing
from baton.engine.batch import Batch
from baton.engine.config import EngineConfig
from baton.engine.grammars import Grammars
from baton.engine.loop import Engine
from baton.engine.runner import LocalRunner
from baton.engine.steering import Steering
from baton.engine.store import PoolStore
from baton.kernels import native
from baton.kernels.cpu import CpuKernels
from baton.kernels.protocol import Kernels, KvShape
from baton.kernels.reference import ReferenceKernels
from baton.kernels.shared_memory import SharedMemory
from baton.models.config import ModelConfig, read_config
from baton.models.decoder import Decoder
from baton.models.folder import open_model
from baton.models.loading import WeightFiles
from baton.models.tokenizer import load_tokenizer, read_eos_tokens, vocabulary_digest
from baton.models.weights import parameter_count

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedEngine:
    engine: Engine
    store: PoolStore
    identity: ModelIdentity
    grammars: Grammars


def load_engine(config: EngineConfig, shared: SharedMemory, samples: bool) -> LoadedEngine:
    """With `samples` false the engine only computes KV."""
    model = read_config(folder := open_model(config))
    tokenizer = load_tokenizer(folder, model)
    threads = config.threads or host.usable_cores()
    kernels, kernels_name = _choose_kernels(config.kernels, threads, shared)
    kv_shape, sizes = _fit(config, model, shared, copies=1 if isinstance(kernels, CpuKernels) else shared.workers)

    spec, files = model.spec.within(sizes.max_model_len), WeightFiles(folder, model)
    quiet = shared.index > 0 or None
    with tqdm(total=files.tensors, desc="Loading weights", unit="tensor", leave=False, disable=quiet) as bar:
        loaded = files.load(kernels, shared, config.dtype, samples, bar.update)

    decoder = Decoder(spec, loaded.weights, kernels, sizes.max_model_len)
    cache = kernels.kv_cache(kv_shape, sizes.blocks)
    max_samples = min(config.max_num_seqs, config.max_num_batched_tokens)
    batch = Batch(config.max_num_batched_tokens, max_samples, max_samples * blocks_for(sizes.max_model_len))
    steering = Steering(max_samples, sizes.max_model_len, spec.vocab_size)
    sampleable = min(spec.vocab_size, max(tokenizer.get_vocab().values()) + 1)
    runner = LocalRunner(decoder, cache, batch, steering, sampleable)
    scheduler = Scheduler(SchedulerConfig(sizes.blocks, config.max_num_seqs, config.max_num_batched_tokens))
    identity = ModelIdentity(
        fingerprint=xxhash.xxh3_128_hexdigest(repr((loaded.digest, spec, loaded.dtype, kv_shape)).encode()),
        vocabulary_digest=vocabulary_digest(tokenizer),
        numerics=kernels.numerics,
        exact=kernels.exact,
        vocab_size=spec.vocab_size,
        max_model_len=sizes.max_model_len,
    )
    log.info(
        "loaded %s: %s weights, %s kernels on %d threads, KV cache for %d tokens (up to %s)",
        *(config.model, str(loaded.dtype).removeprefix("torch."), kernels_name, threads),
        *(sizes.blocks * BLOCK_TOKENS, sizing.readable(sizes.blocks * kv_shape.block_bytes)),
    )
    grammars = Grammars(tokenizer, spec.vocab_size, read_eos_tokens(folder, tokenizer))
    return LoadedEngine(Engine(scheduler, runner), PoolStore(kernels, cache), identity, grammars)


def _fit(config: EngineConfig, model: ModelConfig, shared: SharedMemory, copies: int) -> tuple[KvShape, sizing.Sizes]:
    """From the config alone, so that a model which is too big is refused before it is downloaded."""
    spec = model.spec
    # Activations are float32 here, so float16 serves the cache better than bfloat16: its rounding is 8 times finer.
    kv_dtype = torch.float32 if config.dtype == "float32" else torch.float16
    kv_shape = KvShape(len(spec.layers), spec.kv_heads, BLOCK_TOKENS, spec.head_dim, kv_dtype)
    weight_bytes = parameter_count(spec, model.naming) * kv_dtype.itemsize * copies
    free_bytes = host.available_bytes() + shared.written_bytes
    sizes = sizing.fit(config, spec.max_positions, kv_shape.block_bytes, weight_bytes, free_bytes, shared.workers)
    if not config.max_model_len and sizes.max_model_len < spec.max_positions:
        log.warning(
            "the context is cut from %d to %d tokens, to fit the KV cache", spec.max_positions, sizes.max_model_len
        )
    if (rope := spec.layers[0].rope) and 0 < rope.short_context < sizes.max_model_len:
        log.info("LongRoPE uses its long factors; --max-model-len %d selects the short ones", rope.short_context)
    return kv_shape, sizes


def _choose_kernels(wanted: str, threads: int, shared: SharedMemory) -> tuple[Kernels, str]:
    available = [*native.builds(), "reference"]
    name = available[0] if wanted == "auto" else wanted
    if name not in available:
        raise StartupError(f"--kernels {name} cannot run here; choose from {', '.join(available)}")
    if name != "reference":
        torch.set_num_threads(1)  # torch only copies here, and its idle threads would spin on the kernels' cores
        return CpuKernels(name, threads, shared), name
    if wanted == "auto":
        log.warning(
            "the native kernels were not built, so this worker runs on the torch reference, which is slow and not "
            "exact; install a C++ compiler, then reinstall Baton"
        )
    torch.set_num_threads(max(1, threads // shared.workers))
    return ReferenceKernels(), name
