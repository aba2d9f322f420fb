"""Which GPUs there are, and which worker of a host gets which. On a host without any, it does not import torch."""

import ctypes
import itertools
import logging
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from baton.core.errors import StartupError
from baton.core.placement import Split
from baton.engine.config import EngineConfig
from baton.engine.conflicts import check_flags, check_gpu_count

log = logging.getLogger(__name__)

VISIBLE = "CUDA_VISIBLE_DEVICES"


@dataclass(frozen=True)
class WorkerAssignment:
    role: str
    config: EngineConfig
    gpu: str | None = None  # its CUDA_VISIBLE_DEVICES, with a name for each rank


def usable_gpus(config: EngineConfig) -> list[str]:
    """None if these settings mean the CPU."""
    if config.kernels not in ("auto", "triton") or config.device == "cpu":
        return []
    count, has_driver = 0, _has_driver()
    problem = "no NVIDIA driver is installed"
    if has_driver:
        import torch

        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        problem = "torch finds no GPU that it can use" if torch.version.cuda else "this torch was built without CUDA"
    if not count and config.device == "cuda":
        raise StartupError(f"--device cuda cannot be used: {problem}")
    if not count and has_driver:
        log.warning("running on the CPU, because %s", problem)
    return _names(count)


def select_rank_gpu(local_rank: int, local_ranks: int) -> None:
    """Makes a rank's GPU the first, and so the default in every thread. Only before CUDA has started."""
    if local_rank and _has_driver():
        import torch

        if (count := torch.cuda.device_count()) >= local_ranks:  # unlike is_available, this does not start CUDA
            names = _names(count)
            os.environ[VISIBLE] = ",".join(names[local_rank:] + names[:local_rank])  # NCCL wants the others in sight


def ranks_of(config: EngineConfig) -> int:
    return config.tensor_parallel_size * config.pipeline_parallel_size


def assign_workers(
    config: EngineConfig,
    decode: int,
    prefill: int,
    split: Split,
    gpus: Sequence[str],
    of_prefill: EngineConfig | None = None,
) -> list[WorkerAssignment]:
    """Decode workers first. Each rank gets a GPU of its own, and workers share only if the flags leave no other way."""
    prefill, of_prefill = 0 if split == Split.NEVER else prefill, of_prefill or config
    check_gpu_count(config, gpus, ranks_of(config))
    if prefill:
        check_flags(of_prefill, "prefill-")
        check_gpu_count(of_prefill, gpus, ranks_of(of_prefill), "prefill-")
    room = max(0, len(gpus) - decode * ranks_of(config)) // ranks_of(of_prefill)
    if gpus and room < prefill and split != Split.ALWAYS:
        outcome = f"starting {room} of {prefill} prefill workers" if room else "serving colocated"
        log.warning("%s, since each rank needs a GPU and there are %d; --split always shares them", outcome, len(gpus))
        prefill = room
    seats = [WorkerAssignment("decode", config)] * decode + [WorkerAssignment("prefill", of_prefill)] * prefill
    if not gpus:
        return [replace(seat, config=replace(seat.config, device="cpu")) for seat in seats]
    turn = itertools.cycle(gpus)
    taken = [list(itertools.islice(turn, ranks_of(seat.config))) for seat in seats]
    if len(users := Counter(itertools.chain(*taken))) < len(gpus):
        log.info("using %d of %d GPUs; --decode-workers and --prefill-workers put more to work", len(users), len(gpus))
    shares = [config.gpu_share / max(users[gpu] for gpu in own) for own in taken]
    return [
        WorkerAssignment(seat.role, replace(seat.config, device="cuda", gpu_memory_utilization=share), ",".join(own))
        for seat, own, share in zip(seats, taken, shares, strict=True)
    ]


def _names(count: int) -> list[str]:
    names = os.environ[VISIBLE].split(",") if VISIBLE in os.environ else map(str, range(count))
    return [name.strip() for name in names][:count]


def _has_driver() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True
