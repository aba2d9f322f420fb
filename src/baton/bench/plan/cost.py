"""Counts the weights that a step reads and the operations that it does."""

from collections import Counter
from functools import cached_property

from baton.models.spec import LayerSpec, ModelSpec


class ModelCost:
    def __init__(self, spec: ModelSpec) -> None:
        self._spec = spec
        self._layers = Counter(spec.layers).items()
        self._table = spec.vocab_size * spec.hidden_size
        self._qkv = (spec.heads + 2 * spec.kv_heads) * spec.head_dim * spec.hidden_size

    @cached_property
    def weights(self) -> int:
        """The number of weights in all the matrices."""
        in_layers = sum(count * self._in_layer(layer, 1) for layer, count in self._layers)
        return round(in_layers) + self._table * (1 if self._spec.tied_head else 2)

    def weights_read(self, rows: float) -> float:
        """Counts the weights that a sampling step reads, if its rows choose their experts at random."""

        def chosen(layer: LayerSpec) -> float:
            return float(1 - (1 - self._spec.active_experts / layer.experts) ** rows) if layer.experts else 1

        return self._table + sum(count * self._in_layer(layer, chosen(layer)) for layer, count in self._layers)

    @cached_property
    def token_flops(self) -> float:
        """The operations in matrix products for one generated token."""
        return 2 * self.weights_read(1)

    @cached_property
    def prompt_flops(self) -> float:
        """The same for a prompt's token, which skips the head and all of the last layer but its QKV."""
        last = self._spec.layers[-1]
        skipped = self._in_layer(last, self._spec.active_experts / (last.experts or 1)) - self._qkv
        return self.token_flops - 2 * (self._table + skipped)

    def attended_positions(self, context: float) -> float:
        """How many positions a token attends to, on average over the layers."""
        total = sum(count * min(context, layer.window or context) for layer, count in self._layers)
        return total / len(self._spec.layers)

    def attention_flops(self, context: float) -> float:
        spec = self._spec
        return 4 * spec.heads * spec.head_dim * len(spec.layers) * self.attended_positions(context)

    def _in_layer(self, layer: LayerSpec, share_of_experts: float) -> float:
        spec = self._spec
        mlps = layer.experts * share_of_experts or 1
        widths = spec.heads * spec.head_dim + layer.experts + mlps * (2 + spec.gated) * layer.mlp_size
        return self._qkv + widths * spec.hidden_size
