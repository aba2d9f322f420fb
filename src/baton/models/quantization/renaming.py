"""Gives tensors their family's names again, where a quantizer has saved them under Llama's.

GPTQModel and llm-compressor do that to Mixtral's experts, and GPTQModel splits Phi-3's gate_up_proj in two.
"""

import re
from collections.abc import Set

import torch
import xxhash
from torch import Tensor

from baton.core.errors import StartupError
from baton.kernels.quantized import Packing, Quantized
from baton.models.quantization.rounding import INT8, common_packing, join, widen
from baton.models.spec import Naming
from baton.models.tensors import Tensors


class Renamed:
    """Implements `Tensors` on top of another, under the family's names."""

    def __init__(self, tensors: Tensors, naming: Naming) -> None:
        self.stamp = tensors.stamp
        self._tensors = tensors
        self._stored: dict[str, tuple[str, ...]] = {}  # one tensor, or two halves
        for name in tensors.names:
            own, parts = _in_family(name, naming)
            if self._stored.setdefault(own, parts) != parts:
                raise StartupError(f"the checkpoint holds {own} twice, as {self._stored[own][0]} and {parts[0]}")

    @property
    def names(self) -> Set[str]:
        return self._stored.keys()

    def check(self, name: str, shape: tuple[int, ...]) -> None:
        parts = self._parts(name)
        for part in parts:
            self._tensors.check(part, (shape[0] // len(parts), *shape[1:]))

    def dtype(self, name: str) -> torch.dtype:
        return self._tensors.dtype(self._parts(name)[0])

    def packing(self, name: str) -> Packing | None:
        packings = self._packings(name)
        return (common_packing(packings) or INT8) if packings else None

    def read(self, name: str) -> Tensor | Quantized:
        weights = [self._tensors.read(part) for part in self._parts(name)]
        packings = self._packings(name)
        if len(weights) == 1:
            return weights[0]
        packed = [weight for weight in weights if isinstance(weight, Quantized)]
        if len(packed) == len(weights) and (common := common_packing(packings)):
            return join([widen(weight, own, common) for weight, own in zip(packed, packings, strict=True)])
        return torch.cat([weight.dense() if isinstance(weight, Quantized) else weight.float() for weight in weights])

    def digest(self, name: str) -> bytes:
        digests = [self._tensors.digest(part) for part in self._parts(name)]
        return digests[0] if len(digests) == 1 else xxhash.xxh3_128_digest(b"".join(digests))

    @property
    def notes(self) -> list[str]:
        count = sum(not common_packing(packings) for packings in map(self._packings, self._stored) if packings)
        note = f"{count} weights have halves in differing orders or groups, and are converted to int8"
        return self._tensors.notes + ([note] if count else [])

    def _parts(self, name: str) -> tuple[str, ...]:
        return self._stored.get(name, (name,))

    def _packings(self, name: str) -> list[Packing]:
        """Returns the packing of every part, or [] unless all the parts are quantized."""
        packings = [packing for part in self._parts(name) if (packing := self._tensors.packing(part))]
        return packings if len(packings) == len(self._parts(name)) else []


def _in_family(name: str, naming: Naming) -> tuple[str, tuple[str, ...]]:
    """Returns the family's name for a stored tensor, and the one or two stored tensors that make it up."""
    if router := re.fullmatch(r"(.*)\.mlp\.gate\.weight", name):
        return f"{router[1]}.{naming.router}.weight", (name,)
    if len(naming.up) == 1 and (half := re.fullmatch(r"(.*\.mlp)\.(gate|up)_proj\.weight", name)):
        return f"{half[1]}.{naming.up[0]}.weight", (f"{half[1]}.gate_proj.weight", f"{half[1]}.up_proj.weight")
    expert = re.fullmatch(r"(.*)\.\w+\.experts\.(\d+)\.(gate|up|down)_proj\.weight", name)
    if expert and len(naming.up) == 2:
        matrix = {"gate": naming.up[0], "up": naming.up[1], "down": naming.down}[expert[3]]
        return f"{expert[1]}.{naming.expert.format(expert[2])}.{matrix}.weight", (name,)
    return name, (name,)
