"""Which tensors of a checkpoint make up the decoder's weights."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import xxhash
from torch import Tensor

from baton.kernels.protocol import Kernels, Matrix
from baton.models.checkpoint import Checkpoint
from baton.models.spec import ModelSpec

EMBEDDING = "model.embed_tokens.weight"
_FINAL_NORM = "model.norm.weight"
_HEAD = "lm_head.weight"


@dataclass(frozen=True)
class Layer:
    attention_norm: Tensor
    qkv: Matrix
    attention_out: Matrix
    mlp_norm: Tensor
    gate_up: Matrix
    down: Matrix


@dataclass(frozen=True)
class Weights:
    embedding: Matrix
    layers: list[Layer]
    final_norm: Tensor
    head: Matrix | None  # None on a worker that only computes KV


def _layer_tensors(spec: ModelSpec, index: int) -> list[dict[str, tuple[int, ...]]]:
    """For each field of Layer in turn, the names and shapes of the tensors that are stacked to make it."""
    hidden, mlp, queries, keys = (
        spec.hidden_size,
        spec.mlp_size,
        spec.heads * spec.head_dim,
        spec.kv_heads * spec.head_dim,
    )
    fields: list[dict[str, tuple[int, ...]]] = [
        {"input_layernorm": (hidden,)},
        {"self_attn.q_proj": (queries, hidden), "self_attn.k_proj": (keys, hidden), "self_attn.v_proj": (keys, hidden)},
        {"self_attn.o_proj": (hidden, queries)},
        {"post_attention_layernorm": (hidden,)},
        {"mlp.gate_proj": (mlp, hidden), "mlp.up_proj": (mlp, hidden)},
        {"mlp.down_proj": (hidden, mlp)},
    ]
    return [{f"model.layers.{index}.{name}.weight": shape for name, shape in parts.items()} for parts in fields]


def tensor_shapes(spec: ModelSpec) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {
        EMBEDDING: (spec.vocab_size, spec.hidden_size),
        _FINAL_NORM: (spec.hidden_size,),
    }
    for index in range(spec.layers):
        for parts in _layer_tensors(spec, index):
            shapes |= parts
    return shapes if spec.tied_head else shapes | {_HEAD: shapes[EMBEDDING]}


def parameter_count(spec: ModelSpec) -> int:
    return sum(map(math.prod, tensor_shapes(spec).values()))


def weights_digest(spec: ModelSpec, checkpoint: Checkpoint) -> str:
    """Checks every tensor, and hashes their content however they are sharded."""
    shapes = tensor_shapes(spec)
    for name, shape in shapes.items():
        checkpoint.check(name, shape)
    return xxhash.xxh3_128_hexdigest(b"".join(map(checkpoint.digest, shapes)))


def load_weights(
    spec: ModelSpec,
    checkpoint: Checkpoint,
    kernels: Kernels,
    dtype: torch.dtype,
    with_head: bool,
    on_layer: Callable[[], object],
) -> Weights:
    shapes = tensor_shapes(spec)

    def vector(name: str) -> Tensor:
        return checkpoint.read(name).to(torch.float32, copy=True)

    def matrix(*names: str) -> Matrix:
        def load() -> Tensor:
            return torch.cat([checkpoint.read(name) for name in names])

        return kernels.matrix(sum(shapes[name][0] for name in names), shapes[names[0]][1], dtype, load)

    embedding, layers = matrix(EMBEDDING), []
    for index in range(spec.layers):
        attention_norm, qkv, out, mlp_norm, gate_up, down = _layer_tensors(spec, index)
        layers.append(
            Layer(
                vector(*attention_norm), matrix(*qkv), matrix(*out), vector(*mlp_norm), matrix(*gate_up), matrix(*down)
            )
        )
        on_layer()
    # The head comes last, so that workers with and without it place the rest alike in shared memory.
    head = None if not with_head else embedding if spec.tied_head else matrix(_HEAD)
    return Weights(embedding, layers, vector(_FINAL_NORM), head)
