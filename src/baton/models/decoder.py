"""The forward pass, written once for every back end."""

from dataclasses import dataclass

from torch import Tensor

from baton.kernels.protocol import Kernels, KvCache, Rows
from baton.models.spec import ModelSpec
from baton.models.weights import Weights


@dataclass(frozen=True)
class Inputs:
    token_ids: Tensor
    rows: Rows
    output_indices: Tensor  # the rows whose logits are wanted
    outputs: Rows  # where those rows stand


@dataclass(frozen=True)
class Decoder:
    spec: ModelSpec
    weights: Weights
    rotation: Tensor
    kernels: Kernels

    def forward(self, inputs: Inputs, cache: KvCache) -> Tensor | None:
        """Store every row's KV, and return the output rows' logits if this worker has a head."""
        k, weights, epsilon, rows = self.kernels, self.weights, self.spec.norm_epsilon, inputs.rows
        x = k.embed(inputs.token_ids, weights.embedding, rows.count)
        for index, layer in enumerate(weights.layers):
            qkv = k.linear(k.norm(x, layer.attention_norm, epsilon, rows.count), layer.qkv, rows.count)
            queries = k.rope_store(qkv, self.rotation, cache, index, rows)
            if layer is weights.layers[-1]:  # all KV is stored, so only the rows that yield logits go on
                rows = inputs.outputs
                x, queries = (k.select(tensor, inputs.output_indices, rows.count) for tensor in (x, queries))
            attended = k.attend(queries, self.spec.head_dim**-0.5, cache, index, rows)
            x = k.linear(attended, layer.attention_out, rows.count, residual=x)
            gate_up = k.linear(k.norm(x, layer.mlp_norm, epsilon, rows.count), layer.gate_up, rows.count)
            x = k.linear(k.gate(gate_up, rows.count), layer.down, rows.count, residual=x)
        if weights.head is None:
            return None
        return k.linear(k.norm(x, weights.final_norm, epsilon, rows.count), weights.head, rows.count)
