"""Decides how each matrix is kept in memory, from how it is stored and from --quantization."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Sequence

from baton.kernels.quantized import Packing
from baton.models.config import ModelConfig
from baton.models.quantizing import INT4, INT8, common_packing
from baton.models.weights import Inventory

Fused = tuple[str, ...]  # the tensors that make up one matrix

_AT_LOAD = {"int8": INT8, "int4": INT4}


class Plan:
    def __init__(
        self, config: ModelConfig, matrices: Sequence[Fused], stored: Callable[[str], Packing | None], quantization: str
    ) -> None:
        self.packings: dict[Fused, Packing | None] = {}
        self.rounded_again = 0  # matrices whose parts no one packing holds
        self._config = config
        self._wanted = _AT_LOAD.get(quantization)
        # One kernel call serves all of a layer's experts, so they are packed alike.
        expert = re.escape(config.naming.expert).replace(r"\{\}", r"\d+")
        families: defaultdict[str, list[Fused]] = defaultdict(list)
        for fused in matrices:
            families[re.sub(rf"\.{expert}\.", ".*.", fused[0])].append(fused)
        for key, family in families.items():
            packing = self._choose(key, [stored(name) for fused in family for name in fused], ".*." in key)
            self.packings |= dict.fromkeys(family, packing)

    def _choose(self, name: str, stored: list[Packing | None], of_experts: bool) -> Packing | None:
        wanted, packings = self._at_load(name), [packing for packing in stored if packing]
        if len(packings) < len(stored):
            return wanted
        kept = common_packing(packings)
        if not kept or (kept.order and (of_experts or self._is_table(name))):
            self.rounded_again += 1
            kept = INT8
        return wanted if wanted and wanted.bits < kept.bits else kept

    def _at_load(self, name: str) -> Packing | None:
        """Routers and positions are tiny and touchy. The head decides each token, so it keeps 8 bits."""
        naming = self._config.naming
        if not self._wanted or _is(name, naming.router, naming.positions):
            return None
        is_head = _is(name, *naming.heads) or (self._config.spec.tied_head and _is(name, naming.embedding))
        return INT8 if is_head else self._wanted

    def _is_table(self, name: str) -> bool:
        return _is(name, self._config.naming.embedding, self._config.naming.positions)


def _is(name: str, *modules: str) -> bool:
    return any(f".{name}".endswith(f".{module}.weight") for module in modules)


def weight_bytes(config: ModelConfig, quantization: str, dense_bytes: int) -> int:
    """Roughly, from the config alone. `dense_bytes` is for each weight that is not quantized."""
    spec, naming = config.spec, config.naming
    (inventory := Inventory(spec, naming)).walk()
    if not spec.tied_head:
        inventory.table(naming.heads[-1], spec.vocab_size)

    def stored(name: str) -> Packing | None:
        is_table = _is(name, naming.embedding, naming.positions, naming.router, *naming.heads)
        return Packing(config.stored_bits, 128) if config.stored_bits and not is_table else None

    def size(name: str, packing: Packing | None) -> int:
        shape = inventory.shapes[name]
        return packing.size(*shape) if packing else math.prod(shape) * dense_bytes

    plan = Plan(config, inventory.matrices, stored, quantization)
    packings = {name: packing for fused, packing in plan.packings.items() for name in fused}
    return sum(size(name, packings.get(name)) for name in inventory.shapes)
