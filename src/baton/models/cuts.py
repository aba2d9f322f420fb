"""Cuts a rank's part out of a checkpoint's tensors, and out of an adapter's."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from baton.kernels.protocol import Matrix
from baton.kernels.quantized import Packing, Quantized
from baton.models.adapter_memory import normalised
from baton.models.adapter_weights import AdapterWeights, Delta
from baton.models.sharding import Sharding
from baton.models.spec import Naming, Site
from baton.models.weights import Inventory


@dataclass(frozen=True)
class Cut:
    outputs: Tensor  # their indices
    inputs: range
    depth: int  # of the whole

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.outputs), len(self.inputs)

    def suits(self, packing: Packing) -> bool:
        """Whether its inputs are whole groups, or all lie in the only one."""
        whole_groups = not len(self.inputs) % packing.group or packing.group >= self.depth
        return len(self.inputs) == self.depth or (whole_groups and not packing.order)

    def of(self, weight: Tensor) -> Tensor:
        """`weight` is [outputs, inputs]. Of a mapped file, only the outputs' pages are read."""
        return weight[:, self.inputs.start : self.inputs.stop][self.outputs]

    def of_quantized(self, weight: Quantized) -> Quantized:
        groups = slice(self.inputs.start // weight.group, -(-self.inputs.stop // weight.group))
        scales, zeros = (each[:, groups][self.outputs] for each in (weight.scales, weight.zeros))
        return Quantized(self.of(weight.codes), scales, zeros, weight.group, weight.order)


class Cutter(Inventory):
    """Lists a cut for each tensor that the ranks of a stage divide. The rest, such as norms, they each hold whole."""

    def __init__(self, division: Sharding, naming: Naming, prefix: str) -> None:
        super().__init__(division.whole, naming, prefix)
        self.cuts: dict[str, Cut] = {}
        self._division = division

    def table(self, name: str) -> Matrix:
        """By tokens. Rows past the last only fill the share up."""
        tokens, hidden = self._division.shard.share(self._spec.vocab_size), self._spec.hidden_size
        rows = torch.arange(tokens.start, tokens.stop).clamp(max=self._spec.vocab_size - 1)
        self.cuts[f"{name}.weight"] = Cut(rows, range(hidden), hidden)
        return super().table(name)

    def _linear(
        self, site: Site | None, at: str, names: Sequence[str], sizes: Sequence[int], inputs: int, bias: bool
    ) -> Matrix:
        if site:
            shares = [self._division.outputs(site, part, size) for part, size in enumerate(sizes)]
            outputs = [torch.arange(share.start, share.stop) for share in shares]
            if len(names) < len(sizes):  # one tensor holds all the parts
                starts = itertools.accumulate(sizes, initial=0)
                outputs = [torch.cat([own + start for own, start in zip(outputs, starts, strict=False)])]
            for name, own in zip(names, outputs, strict=True):
                cut = Cut(own, self._division.inputs(site, inputs), inputs)
                self.cuts[f"{at}{name}.weight"] = self.cuts[f"{at}{name}.bias"] = cut
        return super()._linear(site, at, names, sizes, inputs, bias)


def cut_adapter(adapter: AdapterWeights, division: Sharding, dtype: torch.dtype) -> AdapterWeights:
    """`dtype` is that of the slots. Factors are rounded to it first, so that their bits are a single rank's."""

    def cut(site: Site, delta: Delta) -> Delta:
        (a, a_unit), (b, b_unit) = normalised(delta.a, dtype), normalised(delta.b, dtype)
        inputs, outputs = division.inputs(site, a.shape[1]), division.outputs(site, delta.part, len(b))
        a, b = a[:, inputs.start : inputs.stop].clone(), b[outputs.start : outputs.stop].clone()
        return Delta(delta.part, a, b, delta.scale * a_unit * b_unit)

    deltas = {
        (layer - division.layers.start, site): [cut(site, delta) for delta in own]
        for (layer, site), own in adapter.deltas.items()
        if layer in division.layers
    }
    return AdapterWeights(adapter.ref, deltas)
