"""Room on the device for the adapters that steps use: a fixed number of slots beside each weight."""

import math
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from baton.core.adapters import Adapter
from baton.kernels.protocol import Kernels, LowRank, Matrix
from baton.models.adapter_weights import AdapterWeights
from baton.models.spec import ModelSpec, Site, site_shapes
from baton.models.weights import Weights


class AdapterMemory:
    def __init__(self, spec: ModelSpec, weights: Weights, kernels: Kernels, slots: int, max_rank: int) -> None:
        dtype, shapes = kernels.cache_dtype(weights.dtype), site_shapes(spec)
        self._kernels = kernels
        self._held: dict[int, str] = {}  # digests by slot
        self._sites: dict[tuple[int, Site], LowRank] = {}

        def beside(matrix: Matrix, layer: int, site: Site) -> Matrix:
            if (layer, site) not in shapes:
                return matrix
            parts, _ = shapes[layer, site]
            widths = parts if len(parts) > 1 else (matrix.columns,)  # of which a rank may have only some
            self._sites[layer, site] = LowRank.allocate(slots, max_rank, widths, matrix.depth, dtype, kernels.device)
            return replace(matrix, low_rank=self._sites[layer, site])

        layers = [
            replace(
                layer,
                qkv=beside(layer.qkv, index, "qkv"),
                attention_out=beside(layer.attention_out, index, "attention_out"),
                ups=[beside(up, index, "up") for up in layer.ups],
                downs=[beside(down, index, "down") for down in layer.downs],
            )
            for index, layer in enumerate(weights.layers)
        ]
        self.weights = replace(weights, layers=layers)  # the same, with the slots attached

    def hold(self, adapters: Mapping[int, Adapter]) -> None:
        """Overwrite the slots that hold something else. On a GPU this waits its turn behind the steps in flight."""
        for slot, adapter in adapters.items():
            if self._held.get(slot) != adapter.ref.digest:
                assert isinstance(adapter, AdapterWeights)
                self._held.pop(slot, None)
                self._write(slot, adapter)
                self._held[slot] = adapter.ref.digest

    def _write(self, slot: int, adapter: AdapterWeights) -> None:
        for low_rank in self._sites.values():
            low_rank.ranks[slot].zero_()
        for key, deltas in adapter.deltas.items():
            low_rank = self._sites[key]
            for delta in deltas:
                rank, at = len(delta.a), (slot, delta.part)
                assert rank <= low_rank.max_rank
                assert delta.a.shape == (rank, low_rank.depth) and delta.b.shape == (low_rank.widths[delta.part], rank)
                (a, a_unit), (b, b_unit) = (normalised(factor, low_rank.factors.dtype) for factor in (delta.a, delta.b))
                self._kernels.write_factors(a, b, low_rank.factors[at])
                low_rank.ranks[at].fill_(rank)
                low_rank.scales[at].fill_(_as_float32(delta.scale * a_unit * b_unit))


def adapter_memory_bytes(spec: ModelSpec, slots: int, max_rank: int, dtype: torch.dtype) -> int:
    sizes = (len(widths) * LowRank.entry_size(max_rank, widths, depth) for widths, depth in site_shapes(spec).values())
    return slots * sum(sizes) * dtype.itemsize


def normalised(factor: Tensor, dtype: torch.dtype) -> tuple[Tensor, float]:
    """In units of the power of two just above its largest number, so that float16's short range costs nothing."""
    factor = factor.float()
    least, most = factor.aminmax()
    unit = 2.0 ** min(max(math.frexp(max(-least.item(), most.item()))[1], -126), 126)
    return (factor * (1 / unit)).to(dtype), unit


def _as_float32(number: float) -> float:
    """`fill_` raises for a number that is too large, where an absurd adapter should only spoil its own rows."""
    return torch.tensor(number, dtype=torch.float64).float().item()
