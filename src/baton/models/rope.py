"""Rotary position embedding: its frequencies, and the table of cosines and sines that kernels read."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Parameters = Mapping[str, Any]


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # radians per position, for each pair of dimensions that turns
    scale: float = 1  # multiplies the cosines and sines
    # LongRoPE has other frequencies for contexts of up to `short_context` tokens.
    short_context: int = 0
    short_frequencies: tuple[float, ...] = ()

    def within(self, max_model_len: int) -> "Rope":
        """Picks LongRoPE's frequencies by the longest context. Picking by present length would spoil cached keys."""
        return Rope(self.short_frequencies if max_model_len <= self.short_context else self.frequencies, self.scale)


def read_rope(parameters: Parameters, head_dim: int, max_positions: int) -> Rope:
    kind = parameters["rope_type"]
    if kind not in _SCALINGS:
        raise ValueError(f"RoPE scaling {kind!r} is not supported; Baton has {', '.join(_SCALINGS)}")
    scale, known = _SCALINGS[kind]
    if unknown := {key for key, value in parameters.items() if value} - {*known.split(), *_ALWAYS_KNOWN}:
        raise ValueError(f"the RoPE setting {min(unknown)} is not supported with {kind!r}")
    rotary_dim = int(head_dim * (parameters.get("partial_rotary_factor") or 1))
    if rotary_dim % 2 or not 0 < rotary_dim <= head_dim:
        raise ValueError(f"RoPE would turn {rotary_dim} of a head's {head_dim} dimensions, and needs an even number")
    frequencies = float(parameters["rope_theta"]) ** -(np.arange(0, rotary_dim, 2) / rotary_dim)
    factor = parameters.get("factor") or max_positions / parameters.get(_ORIGINAL, max_positions)
    return scale(frequencies, parameters, factor)


def _rounded(frequencies: Floats) -> tuple[float, ...]:
    return tuple(frequencies.astype(np.float32).tolist())


def _llama3(frequencies: Floats, parameters: Parameters, factor: float) -> Rope:
    """Slows the dimensions that turned few times within the original context, and blends between."""
    turns = parameters[_ORIGINAL] * frequencies / math.tau
    kept = np.interp(turns, [parameters["low_freq_factor"], parameters["high_freq_factor"]], [0, 1])
    return Rope(_rounded(frequencies * (kept + (1 - kept) / factor)))


def _yarn(frequencies: Floats, parameters: Parameters, factor: float) -> Rope:
    """Scales like `_llama3`, but blends by a dimension's index, and sharpens the attention."""
    pairs = len(frequencies)

    def pair_that_turns(turns: float) -> float:
        return pairs * math.log(parameters[_ORIGINAL] / (turns * math.tau), parameters["rope_theta"])

    def sharpness(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    low = pair_that_turns(parameters.get("beta_fast") or 32)
    high = pair_that_turns(parameters.get("beta_slow") or 1)
    if parameters.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * pairs - 1)
    slowed = np.clip((np.arange(pairs) - low) / (high - low or 0.001), 0, 1)
    above = parameters.get("mscale")
    below = parameters.get("mscale_all_dim")
    scale = sharpness(above) / sharpness(below) if above and below else sharpness(1)
    scale *= parameters.get("attn_factor") or 1
    return Rope(_rounded(frequencies * (1 - slowed + slowed / factor)), parameters.get("attention_factor") or scale)


def _longrope(frequencies: Floats, parameters: Parameters, factor: float) -> Rope:
    long, short = (_rounded(frequencies / np.array(parameters[key])) for key in ("long_factor", "short_factor"))
    scale = math.sqrt(1 + math.log(max(factor, 1), parameters[_ORIGINAL]))
    return Rope(long, parameters.get("attention_factor") or scale, parameters[_ORIGINAL], short)


_ORIGINAL = "original_max_position_embeddings"
_ALWAYS_KNOWN = ("rope_type", "type", "rope_theta", "partial_rotary_factor", "factor", _ORIGINAL, "finetuned")
# Each kind of scaling has a function, and the names of its own settings.
_SCALINGS: dict[str, tuple[Callable[[Floats, Parameters, float], Rope], str]] = {
    "default": (lambda frequencies, _parameters, _factor: Rope(_rounded(frequencies)), ""),
    "linear": (lambda frequencies, _parameters, factor: Rope(_rounded(frequencies / factor)), ""),
    "llama3": (_llama3, "low_freq_factor high_freq_factor"),
    "yarn": (_yarn, "attention_factor attn_factor beta_fast beta_slow mscale mscale_all_dim truncate"),
    "longrope": (_longrope, "attention_factor long_factor short_factor"),
}


def rotation_table(rope: Rope, positions: int) -> NDArray[np.float32]:
    """Returns [positions, rotary dimensions], where each row has its cosines and then its sines.

    The angles are float32, as they were in training. Taylor series are summed here because libm's last bit differs
    between machines.
    """
    frequencies = np.array(rope.frequencies, np.float32)
    table = np.empty((positions, 2 * len(frequencies)), np.float32)
    for start in range(0, positions, 256):  # in pieces that stay in the processor's cache
        piece = table[start : start + 256]
        angles = np.outer(np.arange(start, start + len(piece), dtype=np.float32), frequencies).astype(np.float64)
        angles -= np.rint(angles / math.tau) * math.tau
        squares = angles * angles
        cos = np.ones_like(angles)
        sinc = np.ones_like(angles)
        for n in range(24, 0, -2):
            cos = 1 - cos * squares / (n * (n - 1))
            sinc = 1 - sinc * squares / (n * (n + 1))
        piece[:] = np.hstack([cos, sinc * angles]) * rope.scale
    return table
