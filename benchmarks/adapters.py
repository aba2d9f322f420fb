"""Random LoRA adapters, for measurements and tests."""

from collections.abc import Collection

import torch
from torch import Tensor

from baton.core.adapters import AdapterRef
from baton.models.adapter_weights import AdapterWeights, Delta
from baton.models.spec import ModelSpec, Site, site_shapes


def draw_adapter(spec: ModelSpec, rank: int, seed: int, sites: Collection[Site] | None = None) -> AdapterWeights:
    """Adapts every part of these sites, or of all sites. It moves an output by about a quarter of an input."""
    generator = torch.Generator().manual_seed(seed)

    def draw(outputs: int, inputs: int) -> Tensor:
        return torch.randn(outputs, inputs, generator=generator).mul_(inputs**-0.5)

    deltas = {
        key: [Delta(part, draw(rank, depth), draw(width, rank), 0.25) for part, width in enumerate(widths)]
        for key, (widths, depth) in site_shapes(spec).items()
        if sites is None or key[1] in sites
    }
    return AdapterWeights(AdapterRef(repr((rank, seed, sites)), ""), deltas)
