"""Rotary position embedding: its frequencies, and the table of cosines and sines that kernels read."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from baton.core.errors import StartupError


def rope_frequencies(parameters: Mapping[str, Any], head_dim: int) -> tuple[float, ...]:
    frequencies = float(parameters["rope_theta"]) ** -(np.arange(0, head_dim, 2) / head_dim)
    match parameters["rope_type"]:
        case "default":
            pass
        case "linear":
            frequencies /= parameters["factor"]
        case "llama3":  # slows the dimensions that turned few times within the original context, and blends between
            turns = parameters["original_max_position_embeddings"] * frequencies / math.tau
            kept = np.interp(turns, [parameters["low_freq_factor"], parameters["high_freq_factor"]], [0, 1])
            frequencies *= kept + (1 - kept) / parameters["factor"]
        case other:
            raise StartupError(f"RoPE scaling {other!r} is not supported; Baton has default, linear and llama3")
    return tuple(frequencies.astype(np.float32).tolist())


def rotation_table(frequencies: Sequence[float], positions: int) -> torch.Tensor:
    """[position, head_dim]: cosines, then sines.

    The angles are float32, as they were in training. Their series is summed here because libm's last bit differs
    between machines.
    """
    angles = np.outer(np.arange(positions, dtype=np.float32), np.array(frequencies, np.float32)).astype(np.float64)
    angles -= np.rint(angles / math.tau) * math.tau
    squares, cos, sinc = angles * angles, np.ones_like(angles), np.ones_like(angles)
    for n in range(24, 0, -2):
        cos = 1 - cos * squares / (n * (n - 1))
        sinc = 1 - sinc * squares / (n * (n + 1))
    return torch.from_numpy(np.hstack([cos, sinc * angles]).astype(np.float32))
