"""Lays quantized weights out for csrc/packed.h."""

import torch
from torch import Tensor

from baton.kernels.protocol import Matrix
from baton.kernels.quantized import PANEL, SUBGROUP, Packing, Quantized
from baton.kernels.signature import Arguments


def write_quantized_panels(weight: Quantized, packing: Packing, region: memoryview) -> None:
    words, scales, zeros, _ = packing.pack(weight, torch.frombuffer(region, dtype=torch.uint8))
    for part in (words, scales, zeros):
        if part is not None:
            part.view(-1).copy_(part.unflatten(0, (-1, PANEL)).transpose(1, 2).flatten())


def packed_fields(weight: Matrix) -> Arguments:
    """Return the fields of Packed in packed.h."""
    packing = weight.packing
    assert packing
    parts = packing.parts(weight.data, weight.columns, weight.depth)
    start = weight.data.data_ptr()
    return {
        "data": weight.data,
        "bits": packing.bits,
        "subgroups_per_group": packing.group // SUBGROUP,
        "scale_storage": packing.scale_type,
        "scales_at": parts.scales.data_ptr() - start,
        "zeros_at": 0 if parts.zeros is None else parts.zeros.data_ptr() - start,
        "depth": weight.depth,
        "columns": weight.columns,
    }


def input_order(weight: Matrix) -> Tensor | None:
    """Return `Quantized.order`, if the weight has one."""
    assert weight.packing
    return weight.packing.parts(weight.data, weight.columns, weight.depth).order
