"""Which GPUs there are, and which worker of a host gets which. On a host without any, it does not import torch."""

import ctypes
import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

from baton.core.errors import StartupError
from baton.core.placement import Split
from baton.engine.config import EngineConfig

log = logging.getLogger(__name__)

VISIBLE = "CUDA_VISIBLE_DEVICES"


@dataclass(frozen=True)
class Seat:
    role: str
    config: EngineConfig
    gpu: str | None = None  # its name in CUDA_VISIBLE_DEVICES


def usable_gpus(config: EngineConfig) -> list[str]:
    """None if these settings mean the CPU."""
    if config.kernels not in ("auto", "triton") and config.device == "cuda":
        raise StartupError(f"--kernels {config.kernels} runs on the CPU, not on --device cuda; drop one of them")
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
    names = os.environ[VISIBLE].split(",") if VISIBLE in os.environ else map(str, range(count))
    return [name.strip() for name in names][:count]


def seat_workers(config: EngineConfig, decode: int, prefill: int, split: Split, gpus: Sequence[str]) -> list[Seat]:
    """Decode workers first. Each gets a GPU of its own, and they share only if the flags leave no other way."""
    prefill = 0 if split == Split.NEVER else prefill
    if not gpus:
        return [Seat(role, replace(config, device="cpu")) for role in ["decode"] * decode + ["prefill"] * prefill]
    if (room := max(0, len(gpus) - decode)) < prefill and split != Split.ALWAYS:
        outcome = f"starting {room} of {prefill} prefill workers" if room else "serving colocated"
        log.warning(
            "%s, since each worker needs a GPU and there are %d; --split always shares them", outcome, len(gpus)
        )
        prefill = room
    roles = ["decode"] * decode + ["prefill"] * prefill
    if len(roles) < len(gpus):
        log.info("using %d of %d GPUs; --decode-workers and --prefill-workers put more to work", len(roles), len(gpus))
    own = [gpus[index % len(gpus)] for index in range(len(roles))]
    return [
        Seat(role, replace(config, device="cuda", gpu_memory_utilization=config.gpu_share / own.count(gpu)), gpu)
        for role, gpu in zip(roles, own, strict=True)
    ]


def _has_driver() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True
