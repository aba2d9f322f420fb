"""Lays quantized weights out for csrc/packed.h."""

import torch
from torch import Tensor

from baton.kernels.native import STORAGE, Field
from baton.kernels.protocol import Matrix
from baton.kernels.quantized import PANEL, STRIDE, Packing, Quantized


def pack_panels(weight: Quantized, packing: Packing, region: memoryview) -> None:
    words, scales, zeros, _ = packing.pack(weight, torch.frombuffer(region, dtype=torch.uint8))
    for part in (words, scales, zeros):
        if part is not None:
            part.view(-1).copy_(part.unflatten(0, (-1, PANEL)).transpose(1, 2).flatten())


def packed_fields(weight: Matrix) -> tuple[Field, ...]:
    """Those of Packed."""
    packing = weight.packing
    assert packing
    _, *parts, _ = packing.parts(weight.data, weight.columns, weight.depth)
    offsets = (0 if part is None else part.data_ptr() - weight.data.data_ptr() for part in parts)
    layout = (packing.bits, packing.group // STRIDE, STORAGE[packing.scale_type], *offsets)
    return weight.data, *layout, weight.depth, weight.columns


def input_order(weight: Matrix) -> Tensor | None:
    return weight.packing.parts(weight.data, weight.columns, weight.depth).order if weight.packing else None
