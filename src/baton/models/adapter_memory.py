"""Device memory for the LoRA adapters that steps use: a fixed number of slots beside each weight."""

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
        dtype = kernels.cache_dtype(weights.dtype)
        shapes = site_shapes(spec)
        self._kernels = kernels
        self._held: dict[int, str] = {}  # the digest of the adapter in each slot
        self._sites: dict[tuple[int, Site], LowRank] = {}

        def with_slots(matrix: Matrix, layer: int, site: Site) -> Matrix:
            if (layer, site) not in shapes:
                return matrix
            parts, _ = shapes[layer, site]
            widths = parts if len(parts) > 1 else (matrix.columns,)  # a rank may have only some outputs
            self._sites[layer, site] = LowRank.allocate(slots, max_rank, widths, matrix.depth, dtype, kernels.device)
            return replace(matrix, low_rank=self._sites[layer, site])

        layers = [
            replace(
                layer,
                qkv=with_slots(layer.qkv, index, "qkv"),
                attention_out=with_slots(layer.attention_out, index, "attention_out"),
                ups=[with_slots(up, index, "up") for up in layer.ups],
                downs=[with_slots(down, index, "down") for down in layer.downs],
            )
            for index, layer in enumerate(weights.layers)
        ]
        self.weights = replace(weights, layers=layers)  # the same weights, with the slots attached

    def hold(self, adapters: Mapping[int, Adapter]) -> None:
        """Writes adapters into their slots, unless they are there. On a GPU this queues behind running steps."""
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
                rank = len(delta.a)
                at = (slot, delta.part)
                assert rank <= low_rank.max_rank
                assert delta.a.shape == (rank, low_rank.depth) and delta.b.shape == (low_rank.widths[delta.part], rank)
                a, a_unit = normalised(delta.a, low_rank.factors.dtype)
                b, b_unit = normalised(delta.b, low_rank.factors.dtype)
                self._kernels.write_factors(a, b, low_rank.factors[at])
                low_rank.ranks[at].fill_(rank)
                low_rank.scales[at].fill_(_as_float32(delta.scale * a_unit * b_unit))


def adapter_memory_bytes(spec: ModelSpec, slots: int, max_rank: int, dtype: torch.dtype) -> int:
    sizes = (len(widths) * LowRank.entry_size(max_rank, widths, depth) for widths, depth in site_shapes(spec).values())
    return slots * sum(sizes) * dtype.itemsize


def normalised(factor: Tensor, dtype: torch.dtype) -> tuple[Tensor, float]:
    """Divides a factor by the power of two just above its largest value, so that it fits float16's range."""
    factor = factor.float()
    least, most = factor.aminmax()
    _, exponent = math.frexp(max(-least.item(), most.item()))
    unit = 2.0 ** min(max(exponent, -126), 126)
    return (factor * (1 / unit)).to(dtype), unit


def _as_float32(number: float) -> float:
    """Overflows to infinity. `fill_` would raise, but an absurd adapter should spoil only its own requests."""
    return torch.tensor(number, dtype=torch.float64).float().item()
