"""The int8 KV cache's number format, in plain torch. Every back end makes these bytes from the same keys and values.

A token's key or value in one head is int8 codes times one float32 scale. A few of a key's dimensions are often far
larger than the rest, and would leave the rest only a few codes. So keys are first mixed by a Hadamard transform, which
spreads every dimension over all the others. Queries are mixed too, so their products with keys do not change.
"""

import torch
from torch import Tensor

LIMIT = 65504.0  # keys and values saturate where float16 does
MAX_CODE = 127
MIN_SCALE = 2.0**-64
SCALE_BYTES = 4


def mixed_dims(head_dim: int) -> int:
    """Return how many neighbouring dimensions are mixed: the largest power of two that divides a head."""
    return head_dim & -head_dim


def mix(x: Tensor) -> Tensor:
    """Mix along the last axis. This multiplies dot products by `mixed_dims`, so callers divide queries by that."""
    for level in range(mixed_dims(x.shape[-1]).bit_length() - 1):
        low, high = x.unflatten(-1, (-1, 2, 1 << level)).unbind(-2)
        x = torch.stack([low + high, low - high], -2).flatten(-3)
    return x


def encode(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return codes [..., dim] and scales [...]."""
    scales = (x.abs().amax(-1) * (1 / MAX_CODE)).clamp(min=MIN_SCALE)
    return (x / scales[..., None]).round().to(torch.int8), scales


def parts(heads: Tensor, head_dim: int) -> tuple[Tensor, Tensor]:
    """Split heads of the shape `KvShape.head` into views of codes [..., token, dim] and scales [..., token]."""
    tokens = heads.shape[-1] // (head_dim + SCALE_BYTES)
    codes, scales = heads.tensor_split([tokens * head_dim], -1)
    return codes.unflatten(-1, (tokens, head_dim)), scales.view(torch.float32)


def decode(heads: Tensor, head_dim: int) -> Tensor:
    """Return [..., token, dim] in float32. Keys stay mixed."""
    codes, scales = parts(heads, head_dim)
    return codes * scales[..., None]
