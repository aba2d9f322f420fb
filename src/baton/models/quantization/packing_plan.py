"""Decides how each matrix is kept in memory, from how it is stored and from --quantization."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Sequence

from baton.kernels.quantized import Packing
from baton.models.config import ModelConfig
from baton.models.quantization.rounding import INT4, INT8, common_packing
from baton.models.weights import Shapes, WeightWalker

Fused = tuple[str, ...]  # the tensors that make up one matrix

_AT_LOAD = {"int8": INT8, "int4": INT4}


class PackingPlan:
    def __init__(
        self, config: ModelConfig, matrices: Sequence[Fused], stored: Callable[[str], Packing | None], quantization: str
    ) -> None:
        self.packings: dict[Fused, Packing | None] = {}
        self.requantized = 0  # counts the matrices that become INT8, since no one packing holds all their parts
        self._config = config
        self._wanted = _AT_LOAD.get(quantization)
        # One kernel call serves all of a layer's experts, so they are packed alike.
        expert = re.escape(config.naming.expert).replace(r"\{\}", r"\d+")
        groups: defaultdict[str, list[Fused]] = defaultdict(list)
        for fused in matrices:
            groups[re.sub(rf"\.{expert}\.", ".*.", fused[0])].append(fused)
        for key, group in groups.items():
            packing, is_requantized = self._choose(
                key, [stored(name) for fused in group for name in fused], ".*." in key
            )
            self.requantized += is_requantized * len(group)
            self.packings |= dict.fromkeys(group, packing)

    def size(self, shapes: Shapes, dense_bytes: int) -> int:
        """Returns the bytes that these tensors take. A number that is not quantized takes `dense_bytes`."""
        size = 0
        dense = dict(shapes)
        for fused, packing in self.packings.items():
            if packing and fused[0] in shapes:
                parts = [dense.pop(name) for name in fused]
                size += packing.size(sum(columns for columns, _ in parts), parts[0][1])
        return size + sum(map(math.prod, dense.values())) * dense_bytes

    def _choose(self, name: str, stored: list[Packing | None], of_experts: bool) -> tuple[Packing | None, bool]:
        """Returns a matrix's packing, and whether it is INT8 only because no other packing holds all the parts."""
        wanted = self._at_load(name)
        packings = [packing for packing in stored if packing]
        if not packings or (wanted and wanted.bits < min(packing.bits for packing in packings)):
            return wanted, False
        kept = common_packing(packings) if len(packings) == len(stored) else None
        if not kept or (kept.order and (of_experts or self._is_table(name))):
            return INT8, True
        return kept, False

    def _at_load(self, name: str) -> Packing | None:
        """Applies --quantization. Routers and positions are small and sensitive, and the head keeps 8 bits."""
        naming = self._config.naming
        if not self._wanted or _is_weight_of(name, naming.router, naming.positions):
            return None
        is_head = _is_weight_of(name, *naming.heads) or (
            self._config.spec.tied_head and _is_weight_of(name, naming.embedding)
        )
        return INT8 if is_head else self._wanted

    def _is_table(self, name: str) -> bool:
        return _is_weight_of(name, self._config.naming.embedding, self._config.naming.positions)


def _is_weight_of(name: str, *modules: str) -> bool:
    return any(f".{name}".endswith(f".{module}.weight") for module in modules)


def least_weight_bytes(config: ModelConfig, quantization: str, dense_bytes: int) -> int:
    """Returns a lower bound, since a config does not say which tensors a quantizer left as they were."""
    spec = config.spec
    naming = config.naming
    walker = WeightWalker(spec, naming)
    walker.walk()
    if not spec.tied_head:
        walker.table(naming.heads[-1])
    stored = Packing(config.stored_bits, 1 << 20) if config.stored_bits else None
    return PackingPlan(config, walker.matrices, lambda _: stored, quantization).size(walker.shapes, dense_bytes)
